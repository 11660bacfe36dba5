package manifest

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"tailscale.com/net/tsaddr"

	"golang.org/x/net/http/httpguts"
	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/auth"
)

const (
	annotationAllow        = "tsappliance.io/allow"
	annotationSourceRanges = "service.beta.kubernetes.io/load-balancer-source-ranges"

	nginx                    = "nginx.ingress.kubernetes.io/"
	annotationWhitelist      = nginx + "whitelist-source-range"
	annotationAllowlist      = nginx + "allowlist-source-range"
	annotationDenylist       = nginx + "denylist-source-range"
	annotationAuthType       = nginx + "auth-type"
	annotationAuthSecret     = nginx + "auth-secret"
	annotationAuthSecretType = nginx + "auth-secret-type"
	annotationAuthRealm      = nginx + "auth-realm"
	annotationSatisfy        = nginx + "satisfy"
)

var policyAnnotations = []string{
	annotationAllow, annotationWhitelist, annotationAllowlist, annotationDenylist, annotationAuthType, annotationAuthSecret, annotationAuthSecretType,
	annotationAuthRealm, annotationAuthURL, annotationAuthMethod, annotationAuthSignIn, annotationAuthHeadersBack, annotationClientCA, annotationClientSubject,
}

// refuse reports a policy that cannot be enforced as it is written. It returns false.
func (a annotations) refuse(key string, err error) bool {
	a.add(exposure.ProblemFrom(a.origin(key), exposure.InvalidPolicy, fmt.Errorf("nobody is served, because %w", err)))
	return false
}

// allowedSources returns nil for everyone.
func allowedSources(text string) ([]netip.Prefix, error) {
	ranges, err := exposure.ParseRanges(text)
	if admitsEveryone(text) {
		return nil, err
	} else if err == nil && ranges == nil && text != "" {
		return nil, exposure.Mistakef("%q has no range in it", text).Cure("list some, or leave it out")
	}
	return ranges, err
}

func (a annotations) readAudience(policy *exposure.Policy) bool {
	text, set := a.lookup(annotationAllow)
	if !set {
		return true
	}
	audience, err := exposure.ParseAudience(text)
	policy.Audiences = append(policy.Audiences, audience)
	return err == nil || a.refuse(annotationAllow, err)
}

// readPolicy returns nil for an object that has none. The part about certificates is the last of its chain.
func (a annotations) readPolicy() (_ *exposure.Policy, ok bool) {
	if len(a.object.Value.GetAnnotations()) == 0 {
		return nil, true
	}
	policy := new(exposure.Policy)
	ok = a.readAudience(policy) && a.readRanges(policy) && a.readBasicAuth(policy) && a.readForwardAuth(policy) && a.readRateLimit(policy)
	policy.AnyOne = a.oneOf(annotationSatisfy, "any", "all") == "any" && (policy.Basic != nil || policy.Forward != nil)
	if policy.AnyOne && policy.Allow == nil && admitsEveryone(a.text(annotationAllowlist)+" "+a.text(annotationWhitelist)) {
		policy.Allow = []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}
	}
	if reflect.ValueOf(*policy).IsZero() {
		policy = nil
	} else {
		policy.Namespace = a.object.Namespace
	}
	certificate, certificateOK := a.readCertificatePolicy()
	return policy.Inside(certificate), ok && certificateOK
}

// checkSources warns of a list that no peer is in. A cluster's lists were written for another network.
func (a annotations) checkSources(origin exposure.Origin, allowed []netip.Prefix) {
	hasPeers := func(p netip.Prefix) bool {
		return p.Overlaps(tsaddr.CGNATRange()) || p.Overlaps(tsaddr.TailscaleULARange())
	}
	if allowed != nil && !slices.ContainsFunc(allowed, hasPeers) && plainKey(a.text(annotationFunnel)) != "true" {
		a.warn(origin, exposure.NoTailnetSource, "no range holds a tailnet address, so it admits no peer that calls from its own",
			fmt.Sprintf("add %s and %s, or the peers' own addresses", tsaddr.CGNATRange(), tsaddr.TailscaleULARange()))
	}
}

func (a annotations) readRanges(policy *exposure.Policy) bool {
	key := annotationAllowlist
	if a.text(key) == "" {
		key = annotationWhitelist
	} else if other := a.text(annotationWhitelist); other != "" && other != a.text(key) {
		return a.refuse(key, exposure.Mistakef("%s has other ranges", annotationWhitelist).Cure("keep one of the two"))
	}
	var err error
	policy.Allow, err = allowedSources(a.text(key))
	if err != nil {
		return a.refuse(key, err)
	}
	a.checkSources(a.origin(key), policy.Allow)
	policy.Deny, err = exposure.ParseRanges(a.text(annotationDenylist))
	if admitsEveryone(a.text(annotationDenylist)) {
		policy.Deny = append(policy.Deny, netip.PrefixFrom(netip.IPv6Unspecified(), 0)) // each peer has both
	}
	return err == nil || a.refuse(annotationDenylist, err)
}

func (a annotations) readBasicAuth(policy *exposure.Policy) bool {
	switch kind := strings.ToLower(a.text(annotationAuthType)); {
	case kind == "" && a.text(annotationAuthSecret) == "":
		return true
	case kind != "basic":
		return a.refuse(annotationAuthType, exposure.Mistakef("the type %q is not enforced", kind).Cure("use basic"))
	}
	o, err := a.ownSecret(annotationAuthSecret)
	if err != nil {
		return a.refuse(annotationAuthSecret, err)
	}
	secret := o.Value.(*corev1.Secret)
	lines := []string{secretValue(secret, "auth")}
	if strings.EqualFold(a.text(annotationAuthSecretType), "auth-map") {
		lines = nil
		for _, user := range slices.Concat(slices.Sorted(maps.Keys(secret.Data)), slices.Sorted(maps.Keys(secret.StringData))) {
			lines = append(lines, user+":"+strings.TrimSpace(secretValue(secret, user)))
		}
	}
	users, err := auth.ParsePasswordFile(strings.Join(lines, "\n"))
	if err != nil {
		return a.refuse(annotationAuthSecret, fmt.Errorf("in the Secret %q, whose key auth is to hold an htpasswd file, %w", o.Name, err))
	}
	policy.Basic = &exposure.BasicAuth{Realm: cmp.Or(a.text(annotationAuthRealm), "Authentication Required"), Users: users}
	return true
}

func splitList(text string) []string { return strings.Fields(strings.ReplaceAll(text, ",", " ")) }

// checkHeader refuses one that would break a message's framing, or pass for the tailnet's word.
func checkHeader(name, value string) error {
	framing := []string{"Connection", "Content-Length", "Keep-Alive", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade"}
	switch {
	case !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value):
		return exposure.Mistakef("the header %q has a character that no header can", name).Cure("keep its name and its value to one plain line")
	case slices.Contains(framing, http.CanonicalHeaderKey(name)), isIdentityHeader(name):
		return exposure.Mistakef("the header %s is not a user's to change", name).Cure("leave it out")
	}
	return nil
}

var identityHeader = regexp.MustCompile(`(?i)^tailscale[^a-z0-9]`)

func isIdentityHeader(name string) bool { return identityHeader.MatchString(name) }
