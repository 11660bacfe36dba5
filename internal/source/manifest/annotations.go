package manifest

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

const (
	annotationExpose       = "tailscale.com/expose"
	annotationHostname     = "tailscale.com/hostname"
	annotationTags         = "tailscale.com/tags"
	annotationFunnel       = "tailscale.com/funnel"
	annotationHTTPEndpoint = "tailscale.com/http-endpoint"
	annotationHTTPRedirect = "tailscale.com/http-redirect"
	annotationInCluster    = "tailscale.com/experimental-forward-cluster-traffic-via-ingress"
	annotationVIP          = "tailscale.com/expose-via-vip"
	annotationProxyGroup   = "tailscale.com/proxy-group"

	annotationFunnelPaths     = "tsappliance.io/funnel-paths"
	annotationAppCaps         = "tsappliance.io/accept-app-caps"
	annotationBackendProtocol = "tsappliance.io/backend-protocol"
	annotationBackendCA       = "tsappliance.io/backend-ca-secret"
	annotationBackendName     = "tsappliance.io/backend-server-name"
	annotationProxyProtocol   = "tsappliance.io/proxy-protocol"
	annotationShareWith       = "tsappliance.io/share-with"
	annotationServiceUpstream = "tsappliance.io/service-upstream"

	annotationAllowHTTP     = "kubernetes.io/ingress.allow-http"
	annotationNginxProtocol = "nginx.ingress.kubernetes.io/backend-protocol"

	annotationSSLRedirect      = "nginx.ingress.kubernetes.io/ssl-redirect"
	annotationForceSSLRedirect = "nginx.ingress.kubernetes.io/force-ssl-redirect"
	annotationNginxUpstream    = "nginx.ingress.kubernetes.io/service-upstream"
	annotationAffinity         = "nginx.ingress.kubernetes.io/affinity"
	annotationAffinityMode     = "nginx.ingress.kubernetes.io/affinity-mode"
	annotationCookieName       = "nginx.ingress.kubernetes.io/session-cookie-name"
	annotationCookiePath       = "nginx.ingress.kubernetes.io/session-cookie-path"
	annotationCookieDomain     = "nginx.ingress.kubernetes.io/session-cookie-domain"
	annotationCookieSameSite   = "nginx.ingress.kubernetes.io/session-cookie-samesite"
	annotationCookieSecure     = "nginx.ingress.kubernetes.io/session-cookie-secure"
	annotationCookieMaxAge     = "nginx.ingress.kubernetes.io/session-cookie-max-age"
	annotationCookieExpires    = "nginx.ingress.kubernetes.io/session-cookie-expires"
)

var (
	// otherController matches the annotation prefixes of other Ingress controllers.
	otherController = regexp.MustCompile(`(^|\.)(ingress\.kubernetes\.io|nginx\.(org|com)|haproxy\.(org|com)|haproxy-ingress\.github\.io|` +
		`ngrok\.com|higress\.io|citrix\.com|konghq\.com|projectcontour\.io|apisix\.apache\.org|pomerium\.io|ingress\.cilium\.io|zalando\.org|router\.openshift\.io)$`)
	// accessControl matches the names that restrict who is served. Snippets,
	// middlewares, plugins and filters are in it because they may.
	accessControl = regexp.MustCompile(`auth|(white|black|allow|deny|block)[-_]?list|source-?range|cidrs|security-groups|` +
		`waf|modsecurity|owasp|jwt|oidc|snippet|middleware|plugins|modules|skipper-|polic(y|ies)$|allowed_|client-ca|tls\.options`)
	// plainlyAccessControl matches the names that do so under any prefix.
	plainlyAccessControl = regexp.MustCompile(`^auth($|-)|basic-auth|(white|black|allow|deny)-?list|source-?range`)
	// allowList matches the names that hold the only sources to admit.
	allowList = regexp.MustCompile(`^((white|allow)-?list(-source-range)?|load-balancer-source-ranges)$`)
	// moot matches the names that are about limits, and those that only look like access control.
	moot = regexp.MustCompile(`body-size|buffer|timeout|websocket|^service-upstream$|(ssl|retry)-policy$`)
	// changesAnswers matches those among them that set a limit.
	changesAnswers = regexp.MustCompile(`body-size|timeout|request-buffering|(ssl|retry)-policy$`)
)

// annotations reads those of one object.
type annotations struct {
	*translator
	object *Object
	reason exposure.Reason // for a bad value
}

func (a annotations) origin(key string) exposure.Origin {
	return a.object.origin("metadata.annotations[" + key + "]")
}

func (a annotations) lookup(key string) (string, bool) {
	return annotation(a.object.Value, key)
}

func plainKey(key string) string { return strings.ToLower(strings.TrimSpace(key)) }

// annotation forgives spaces around a key or a value, and a key's case. If that makes two
// keys one, it takes the first, and vet refuses the object.
func annotation(object metav1.Object, key string) (value string, ok bool) {
	var found string
	for written, text := range object.GetAnnotations() {
		if len(written) >= len(key) && strings.EqualFold(strings.TrimSpace(written), key) && (!ok || written < found) {
			found, value, ok = written, strings.TrimSpace(text), true
		}
	}
	return value, ok
}

func (a annotations) text(key string) string {
	value, _ := a.lookup(key)
	return value
}

// oneOf returns the value in lower case, or "" if it is absent or not a choice.
func (a annotations) oneOf(key string, choices ...string) string {
	value, ok := a.lookup(key)
	if lower := strings.ToLower(value); !ok || slices.Contains(choices, lower) {
		return lower
	}
	a.report(a.origin(key), a.reason, fmt.Sprintf("%q is not understood", value), "use "+strings.Join(choices, " or "))
	return ""
}

func (a annotations) isTrue(key string) bool { return a.oneOf(key, "true", "false") == "true" }

// vet reports the annotations that are not honoured, and whether the object may
// be served in spite of them.
func (a annotations) vet() bool {
	honoured := Annotations(a.object.Kind)
	safe := a.vetMisplaced(honoured)
	all := a.object.Value.GetAnnotations()
	seen := map[string]bool{}
	for _, key := range slices.Sorted(maps.Keys(all)) {
		prefix, name, _ := strings.Cut(plainKey(key), "/")
		repeated := seen[plainKey(key)]
		seen[plainKey(key)] = true
		foreign := a.object.Kind != kube.KindService && (otherController.MatchString(prefix) || plainlyAccessControl.MatchString(name)) ||
			strings.HasSuffix(name, "load-balancer-source-ranges")
		switch value := strings.ToLower(strings.TrimSpace(all[key])); {
		case slices.Contains(honoured, plainKey(key)) && repeated:
			safe = false
			a.report(a.origin(key), a.reason, "the annotation is given twice, so the object is not served", "keep one of the two")
		case slices.Contains(honoured, plainKey(key)) && slices.Contains(snippetAnnotations, plainKey(key)):
			safe = a.vetSnippet(key, all[key]) && safe
		case slices.Contains(honoured, plainKey(key)):
		case foreign && prefix+"/" == nginx && unheededRowOf(name) != nil:
			if instead := unheededRowOf(name).instead; instead != "" {
				a.warn(a.origin(key), exposure.AnnotationIgnored, "this annotation has no effect: "+instead, "check that the app works so, then remove it")
			}
		// A misspelt funnel-paths or backend-ca-secret would open more than was meant.
		case meantDomain(prefix) == "tsappliance.io", strings.Contains(name, "funnel") && a.object.Kind != kube.KindService:
			safe = false
			a.report(a.origin(key), a.reason, "there is no such annotation for this kind, so the object is not served",
				"use one of "+strings.Join(slices.DeleteFunc(slices.Clone(honoured), func(key string) bool { return !isOurKey(key) }), ", "))
		case a.refuseNearMiss(key, all[key], honoured), !foreign && a.refuseNginxControl(key, value):
			safe = false
		case meantKey(key, honoured) != "":
			a.warn(a.origin(key), exposure.AnnotationIgnored, "there is no such annotation, so it has no effect", "write "+meantKey(key, honoured))
		case isOurKey(key):
			a.warn(a.origin(key), exposure.AnnotationIgnored, "this annotation has no effect here", cureForOperators(name))
		case !foreign || moot.MatchString(name) && !changesAnswers.MatchString(name):
		case allowList.MatchString(name) && admitsEveryone(value):
		case accessControl.MatchString(name) && !moot.MatchString(name) && value != "" && value != "false":
			safe = false
			a.reportAccessControl(key)
		default:
			a.warn(a.origin(key), exposure.AnnotationIgnored, "this annotation is for another controller and has no effect",
				"check that the backend works without it, then remove it")
		}
	}
	return safe
}

func (a annotations) reportAccessControl(key string) {
	a.report(a.origin(key), exposure.AccessControlNotEnforced,
		"this annotation may restrict access and is not enforced, so the object is not served",
		"restrict access in the tailnet's policy or in the backend, then remove the annotation")
}

// admitsEveryone takes all of IPv4 for everyone, as charts do. Each peer has an address in it.
func admitsEveryone(ranges string) bool {
	return slices.Contains(strings.Fields(strings.ReplaceAll(ranges, ",", " ")), "0.0.0.0/0")
}

func cureForOperators(name string) string {
	switch name {
	case "hostname":
		return "put it on the Gateway"
	case "proxy-class":
		return "put the pod's settings on the appliance's own pod"
	}
	return "check its spelling, or remove it"
}
