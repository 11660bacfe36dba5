package manifest

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/web/auth"
)

const (
	annotationAllow        = "tsappliance.io/allow"
	annotationSourceRanges = "service.beta.kubernetes.io/load-balancer-source-ranges"

	nginx                     = "nginx.ingress.kubernetes.io/"
	annotationWhitelist       = nginx + "whitelist-source-range"
	annotationAllowlist       = nginx + "allowlist-source-range"
	annotationDenylist        = nginx + "denylist-source-range"
	annotationAuthType        = nginx + "auth-type"
	annotationAuthSecret      = nginx + "auth-secret"
	annotationAuthSecretType  = nginx + "auth-secret-type"
	annotationAuthRealm       = nginx + "auth-realm"
	annotationAuthURL         = nginx + "auth-url"
	annotationAuthMethod      = nginx + "auth-method"
	annotationAuthSignIn      = nginx + "auth-signin"
	annotationAuthHeadersBack = nginx + "auth-response-headers"
)

var policyAnnotations = []string{
	annotationAllow, annotationWhitelist, annotationAllowlist, annotationDenylist, annotationAuthType, annotationAuthSecret, annotationAuthSecretType,
	annotationAuthRealm, annotationAuthURL, annotationAuthMethod, annotationAuthSignIn, annotationAuthHeadersBack,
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

// readPolicy returns nil for an Ingress that has none.
func (a annotations) readPolicy() (_ *exposure.Policy, ok bool) {
	policy := new(exposure.Policy)
	ok = a.readAudience(policy) && a.readRanges(policy) && a.readBasicAuth(policy) && a.readForwardAuth(policy)
	if policy.Audiences == nil && policy.Allow == nil && policy.Deny == nil && policy.Basic == nil && policy.Forward == nil {
		return nil, ok
	}
	return policy, ok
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
	policy.Deny, err = exposure.ParseRanges(a.text(annotationDenylist))
	if admitsEveryone(a.text(annotationDenylist)) {
		policy.Deny = append(policy.Deny, netip.PrefixFrom(netip.IPv6Unspecified(), 0)) // each peer has both
	}
	return err == nil || a.refuse(annotationDenylist, err)
}

func (a annotations) readBasicAuth(policy *exposure.Policy) bool {
	kind, name := strings.ToLower(a.text(annotationAuthType)), strings.TrimPrefix(a.text(annotationAuthSecret), a.object.Namespace+"/")
	switch {
	case kind == "" && name == "":
		return true
	case kind != "basic":
		return a.refuse(annotationAuthType, exposure.Mistakef("the type %q is not enforced", kind).Cure("use basic"))
	case name == "" || strings.Contains(name, "/"):
		return a.refuse(annotationAuthSecret, exposure.Mistakef("no Secret of this namespace is named").Cure("name one"))
	}
	o, err := a.secret(kube.Ref{Kind: kube.KindSecret, Namespace: a.object.Namespace, Name: name})
	if err != nil {
		return a.refuse(annotationAuthSecret, exposure.Mistakef("%w", err).Cure("create it, and in the chart name it in tlsSecrets"))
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
		return a.refuse(annotationAuthSecret, fmt.Errorf("in the Secret %q, whose key auth is to hold an htpasswd file, %w", name, err))
	}
	policy.Basic = &exposure.BasicAuth{Realm: cmp.Or(a.text(annotationAuthRealm), "Authentication Required"), Users: users}
	return true
}

var (
	nginxVariable  = regexp.MustCompile(`\$(\{[^}]*\}|\w*)`)
	nginxVariables = map[string]string{
		"scheme": exposure.VariableScheme, "pass_access_scheme": exposure.VariableScheme,
		"host": exposure.VariableHost, "http_host": exposure.VariableHost, "best_http_host": exposure.VariableHost,
		"request_uri": exposure.VariableURI, "escaped_request_uri": exposure.VariableEscapedURI,
	}
)

// withVariables gives a URL of nginx's our own variables.
func withVariables(text string) (_ string, err error) {
	text = nginxVariable.ReplaceAllStringFunc(exposure.EscapeTarget(text), func(written string) string {
		ours, known := nginxVariables[strings.Trim(written, "${}")]
		if !known {
			err = exposure.Mistakef("the variable %s is not known", written).Cure("use $scheme, $host, $request_uri or $escaped_request_uri")
		}
		return ours
	})
	return text, err
}

func (a annotations) readForwardAuth(policy *exposure.Policy) bool {
	if a.text(annotationAuthURL) == "" {
		return a.text(annotationAuthSignIn) == "" ||
			a.refuse(annotationAuthSignIn, exposure.Mistakef("nothing checks the login").Cure("add %s, or remove this", annotationAuthURL))
	}
	auth := &exposure.ForwardAuth{Method: strings.ToUpper(cmp.Or(a.text(annotationAuthMethod), http.MethodGet))}
	policy.Forward = auth
	if err := a.locateAuthService(auth); err != nil {
		return a.refuse(annotationAuthURL, err)
	}
	if !slices.Contains([]string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut}, auth.Method) {
		return a.refuse(annotationAuthMethod, exposure.Mistakef("%q is not a method for this", auth.Method).Cure("use GET, HEAD, POST or PUT"))
	}
	for _, name := range splitList(a.text(annotationAuthHeadersBack)) {
		if err := checkHeader(name, ""); err != nil {
			return a.refuse(annotationAuthHeadersBack, err)
		}
		auth.Headers = append(auth.Headers, http.CanonicalHeaderKey(name))
	}
	var err error
	auth.SignIn, err = withVariables(a.text(annotationAuthSignIn))
	return err == nil || a.refuse(annotationAuthSignIn, err)
}

// locateAuthService never lets a request choose the host that is dialled.
func (a annotations) locateAuthService(auth *exposure.ForwardAuth) error {
	text, err := withVariables(a.text(annotationAuthURL))
	if err != nil {
		return err
	}
	scheme, rest, _ := strings.Cut(text, "://")
	host, target, _ := strings.Cut(rest, "/")
	auth.Target = "/" + target
	if path, _, _ := strings.Cut(target, "?"); host == exposure.VariableHost && !strings.Contains(path, "$") {
		return nil
	}
	ports := map[string]string{"http": "80", "https": "443"}
	parsed, err := url.Parse(scheme + "://" + host)
	if err != nil || ports[scheme] == "" || parsed.Host != host {
		return exposure.Mistakef("it is not a URL with a fixed host, or with $host and a fixed path").Cure("write one such as http://auth.example.svc:4180/verify")
	}
	port, err := strconv.ParseUint(cmp.Or(parsed.Port(), ports[scheme]), 10, 16)
	if err != nil || port == 0 {
		return exposure.Mistakef("%q is not a port", parsed.Port()).Cure("use a number from 1 to %d", maxPort)
	}
	auth.Host, auth.Backend.Scheme = host, exposure.Scheme(scheme)
	if auth.Backend.Scheme == exposure.HTTPS {
		auth.Backend.TLS = exposure.BackendTLS{ServerName: parsed.Hostname(), Public: true}
	}
	auth.Backend.Pool, err = a.hostPool(a.origin(annotationAuthURL), parsed.Hostname(), int32(port))
	return err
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
