package manifest

import (
	"slices"

	"github.com/tsappliance/tsappliance/internal/kube"
)

// annotationRow is some annotations that are honoured. docs/annotations.md is made from these rows.
type annotationRow struct {
	keys    []string
	kinds   []kube.Kind
	meaning string
}

// annotationSection is the rows for one topic.
type annotationSection struct {
	title string
	rows  []annotationRow
}

var (
	onIngress  = []kube.Kind{kube.KindIngress}
	onService  = []kube.Kind{kube.KindService}
	onGateway  = []kube.Kind{kube.KindGateway}
	onRoutes   = []kube.Kind{kube.KindHTTPRoute, kube.KindGRPCRoute}
	onStreams  = []kube.Kind{kube.KindTLSRoute, kube.KindTCPRoute, kube.KindUDPRoute}
	onRequests = slices.Concat(onIngress, onGateway, onRoutes)
	onNamed    = slices.Concat(onIngress, onService, onGateway)
)

func row(kinds []kube.Kind, meaning string, keys ...string) annotationRow {
	return annotationRow{keys, kinds, meaning}
}

var catalog = []annotationSection{
	{"Names and addresses", []annotationRow{
		row(onService, "`true` exposes it.", annotationExpose),
		row(onNamed, "The name of its node or Tailscale Service.", annotationHostname),
		row(slices.Concat(onNamed, onRoutes, onStreams), "The only tags to serve it under.", annotationTags),
		row(slices.Concat(onIngress, onService), "The addresses to serve it on.", annotationVIP),
		row(onNamed, "The group that makes a Tailscale Service of it.", annotationProxyGroup),
		row(slices.Concat(onNamed, onRoutes), "The namespaces that may use its name, hosts and VIPs, or `*`.", annotationShareWith),
		row(onRequests, "`true` publishes it to the internet; the prefixes to publish.", annotationFunnel, annotationFunnelPaths),
		row(onIngress, "`true` serves it on the pod's address too.", annotationInCluster),
		row(onIngress, "Further names for its hosts, with all their paths in this namespace.", annotationAlias),
		row(onIngress, "`true` redirects the host with or without `www.` to its own.", annotationWWWRedirect),
	}},
	{"Ports", []annotationRow{
		row(onIngress, "`enabled` serves everything on port 80 too.", annotationHTTPEndpoint),
		row(onIngress, "`true` redirects port 80 with 301.", annotationHTTPRedirect),
		row(onIngress, "`true` redirects it with 308: for its TLS hosts, or for all.", annotationSSLRedirect, annotationForceSSLRedirect),
		row(onIngress, "`false` keeps every host off port 80.", annotationAllowHTTP),
		row(onRequests, "`true`, or a value of `Strict-Transport-Security`. It is sent only where port 80 redirects.", annotationHSTS),
		row(onIngress, "`true` passes each host's TLS, unopened, to the backend of its path `/`.", annotationPassthrough),
	}},
	{"Who is served", []annotationRow{
		row(onRequests, "Peers with one of these logins, `tag:NAME` or `cap:NAME`.", annotationAllow),
		row(slices.Concat(onRequests, onStreams), "The only sources to admit.", annotationAllowlist, annotationWhitelist),
		row(onService, "The same, beside `loadBalancerSourceRanges`.", annotationSourceRanges),
		row(onRequests, "Sources to refuse. A peer is refused by either of its addresses.", annotationDenylist),
		row(onRequests, "`basic` asks for a password in a Secret, with a bcrypt, MD5 or SHA hash.",
			annotationAuthType, annotationAuthSecret, annotationAuthSecretType, annotationAuthRealm),
		row(onRequests, "A service that must answer 2xx within 10 s.", annotationAuthURL, annotationAuthMethod),
		row(onRequests, "Where its 401 sends a browser, and the parameter for the way back.", annotationAuthSignIn, annotationAuthReturnParameter),
		row(onRequests, "The headers of its answer that the backend gets, and that no client can set.", annotationAuthHeadersBack),
		row(onRequests, "Headers for the question: from a snippet, a ConfigMap, or `X-Auth-Request-Redirect`.",
			annotationAuthSnippet, annotationAuthHeaders, annotationAuthRedirect),
		row(onRoutes, "`false` spares a route of the Gateway's own namespace the Gateway's `auth-url`.", annotationGatewayAuth),
		row(onRequests, "`any` makes one of the allowed sources, the password and the service enough.", annotationSatisfy),
		row(onRequests, "A client certificate from the Secret's `ca.crt`, and not in its `ca.crl`.", annotationClientCA, annotationClientVerify,
			annotationClientDepth, annotationClientSubject, annotationClientErrorPage, annotationClientPassOn),
	}},
	{"Limits", []annotationRow{
		row(onRequests, "Each caller's requests a second, a minute, and at once. More get 503.",
			annotationPerSecond, annotationPerMinute, annotationInFlight, annotationBurst, annotationRateAllowlist, annotationRateWhitelist),
		row(onRequests, "Counts those by `user`, by `node`, or by `address` as nginx does.", annotationRateBy),
		row(onRequests, "A longer body gets 413. By default there is no limit.", annotationBodySize),
		row(onRequests, "A longer wait for the backend gets 504. By default only connecting has a limit.",
			annotationConnectTimeout, annotationSendTimeout, annotationReadTimeout),
		row(onRequests, "`on` gives the backend the length of a chunked body, of up to 64 MiB.", annotationBuffering),
	}},
	{"Requests and answers", []annotationRow{
		row(onRequests, "Directives that set or clear a header, on the object's own paths only.", annotationSnippet, annotationServerSnippet),
		row(onRequests, "A ConfigMap of headers for each answer.", annotationCustomHeaders),
		row(onRequests, "The backend's Host, and its `X-Forwarded-Prefix`.", annotationUpstreamHost, annotationForwardedPrefix),
		row(slices.Concat(onIngress, onRoutes), "The capabilities to pass on.", annotationAppCaps),
		row(onIngress, "Makes RE2 patterns of its hosts' paths.", annotationUseRegex),
		row(onIngress, "The same, and replaces the path. `$1` to `$9` are the captures.", annotationRewrite),
		row(onIngress, "Redirects `/` there.", annotationAppRoot),
		row(onIngress, "A redirect in place of the backend.", annotationPermanent, annotationPermanentCode, annotationTemporal, annotationTemporalCode),
		row(onIngress, "CORS, with nginx's defaults.", annotationCORS, annotationCORSOrigin, annotationCORSMethods, annotationCORSHeaders,
			annotationCORSExpose, annotationCORSCredentials, annotationCORSMaxAge),
	}},
	{"Backends", []annotationRow{
		row(onRequests, "`http`, `h2c` or `https`; in nginx's, `HTTP`, `HTTPS`, `GRPC` or `GRPCS`.", annotationBackendProtocol, annotationNginxProtocol),
		row(onRequests, "A Secret whose `ca.crt` verifies the backends, and the name to verify.", annotationBackendCA, annotationBackendName),
		row(onRequests, "The same once `proxy-ssl-verify` is `on`. The Secret's pair is shown to the backend.", annotationProxySecret,
			annotationProxyVerify, annotationProxyDepth, annotationProxyName, annotationProxyProtocols),
		row(slices.Concat(onIngress, onRoutes, onStreams), "`true` dials the ClusterIP, and not the pods.", annotationServiceUpstream),
		row(slices.Concat(onIngress, onRoutes), "The same.", annotationNginxUpstream),
		row(slices.Concat(onService, onStreams), "`v1` or `v2` sends a PROXY header.", annotationProxyProtocol),
		row(onRequests, "`cookie` keeps a browser on one pod. Any mode acts as `persistent`.", annotationAffinity, annotationAffinityMode,
			annotationCookieName, annotationCookiePath, annotationCookieDomain, annotationCookieSameSite, annotationCookieSecure,
			annotationCookieMaxAge, annotationCookieExpires),
		row(onRequests, "Requests with the same value go to the same pod.", annotationHashBy),
		row(onIngress, "Takes some requests from the Ingress of the same namespace, host and path, under that one's annotations.",
			annotationCanary, annotationCanaryHeader, annotationCanaryValue, annotationCanaryPattern, annotationCanaryCookie,
			annotationCanaryWeight, annotationCanaryTotal, annotationCanaryAffinity),
	}},
}

var honouredOn = func() map[kube.Kind][]string {
	keys := map[kube.Kind][]string{}
	for _, section := range catalog {
		for _, r := range section.rows {
			for _, kind := range r.kinds {
				keys[kind] = append(keys[kind], r.keys...)
			}
		}
	}
	return keys
}()

// Annotations returns those that are honoured on a kind. The caller must not change them.
func Annotations(kind kube.Kind) []string { return honouredOn[kind] }

// unheededRow is some of nginx's annotations that have no effect. They get a warning, unless they change no answer.
type unheededRow struct {
	names   []string
	instead string
}

var unheeded = []unheededRow{
	{[]string{
		"auth-always-set-cookie", "auth-keepalive", "auth-keepalive-requests", "auth-keepalive-share-vars", "auth-keepalive-timeout",
		"client-body-buffer-size", "enable-global-auth", "enable-rewrite-log", "preserve-trailing-slash", "proxy-buffer-size", "proxy-buffering",
		"proxy-buffers-number", "proxy-busy-buffers-size", "proxy-max-temp-file-size", "proxy-ssl-server-name", "session-cookie-change-on-failure",
		"websocket-services",
	}, ""},
	{[]string{"auth-cache-duration", "auth-cache-key"}, "the authentication service is asked about every request"},
	{[]string{"custom-http-errors", "default-backend", "disable-proxy-intercept-errors"}, "errors are passed on as they are"},
	{[]string{"proxy-cookie-domain", "proxy-cookie-path", "proxy-redirect-from", "proxy-redirect-to"}, "the backend's cookies and redirects are passed on as they are"},
	{[]string{"proxy-next-upstream", "proxy-next-upstream-timeout", "proxy-next-upstream-tries"}, "a request is repeated only if no endpoint has answered it, and that is safe"},
	{[]string{"limit-rate", "limit-rate-after"}, "answers are sent at full speed"},
	{[]string{"global-rate-limit", "global-rate-limit-ignored-cidrs", "global-rate-limit-key", "global-rate-limit-window"}, "only limit-rps and limit-rpm are counted"},
	{[]string{"mirror-host", "mirror-request-body", "mirror-target"}, "only an HTTPRoute can mirror"},
	{[]string{"load-balance", "upstream-hash-by-subset", "upstream-hash-by-subset-size"}, "a request goes to the less busy of two pods, or to the one that its hash gives"},
	{[]string{"proxy-ssl-ciphers", "ssl-ciphers", "ssl-prefer-server-ciphers"}, "Go's cipher suites are used"},
}

// unheededRowOf returns nil for a name that has none.
func unheededRowOf(name string) *unheededRow {
	for i := range unheeded {
		if slices.Contains(unheeded[i].names, name) {
			return &unheeded[i]
		}
	}
	return nil
}
