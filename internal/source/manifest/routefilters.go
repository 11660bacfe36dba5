package manifest

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// routeRule is one rule of a route, before its matches.
type routeRule struct {
	*attachment
	exposure.Rule
	field string
	// newPrefix replaces the one that is matched, if it is set.
	newPrefix string
	fault     error
}

func unsupported(what string) error {
	return exposure.Mistakef("%s is not supported, so the rule answers 500", what).Cure("remove it")
}

// read resolves every backend even if it fails, so that the route's status is whole.
func (r *routeRule) read(written gatewayv1.HTTPRouteRule) (err error) {
	var proxy exposure.Proxy
	cookie := r.readPersistence(written.SessionPersistence)
	for i, named := range written.BackendRefs {
		backend := r.backend(fmt.Sprintf("%s.backendRefs[%d]", r.field, i), named.BackendObjectReference)
		if backend.Pool != "" {
			backend.Cookie = cmp.Or(cookie, backend.Cookie)
		}
		var edits exposure.Edits
		for _, f := range named.Filters {
			err = cmp.Or(err, readHeaderFilter(&edits, f))
			backend.Edits = &edits
		}
		proxy.Backends = addWeighted(proxy.Backends, backend, named.Weight)
	}
	if len(proxy.Backends) == 0 {
		proxy.Backends = []exposure.Backend{{}}
	}
	r.Action = proxy
	var edits exposure.Edits
	for _, f := range written.Filters {
		err = cmp.Or(err, r.readFilter(&edits, f))
	}
	err = cmp.Or(err, readTiming(&edits, written))
	r.Filters.Edits = orNil(joinEdits(r.settings.edits, edits))
	return err
}

// readPersistence returns a cookie with no Name unless the rule asks for one.
func (r *routeRule) readPersistence(written *gatewayv1.SessionPersistence) (cookie exposure.AffinityCookie) {
	if written == nil {
		return cookie
	}
	cookie = exposure.AffinityCookie{Name: ptr.Deref(written.SessionName, "INGRESSCOOKIE"), Path: "/"}
	lasts, err := parseDuration(written.AbsoluteTimeout)
	if written.CookieConfig != nil && ptr.Deref(written.CookieConfig.LifetimeType, "") == gatewayv1.PermanentCookieLifetimeType {
		cookie.MaxAge = int(lasts.Seconds())
	}
	if err != nil || ptr.Deref(written.Type, "") == gatewayv1.HeaderBasedSessionPersistence || (&http.Cookie{Name: cookie.Name}).Valid() != nil {
		r.warn(r.Origin, exposure.SettingIgnored, "sessionPersistence has no effect as it stands", "use the type Cookie, with a plain sessionName")
		return exposure.AffinityCookie{}
	}
	return cookie
}

// knownFilters are those that say nothing of who is served.
var knownFilters = []gatewayv1.HTTPRouteFilterType{
	gatewayv1.HTTPRouteFilterRequestHeaderModifier, gatewayv1.HTTPRouteFilterResponseHeaderModifier,
	gatewayv1.HTTPRouteFilterRequestRedirect, gatewayv1.HTTPRouteFilterURLRewrite,
	gatewayv1.HTTPRouteFilterRequestMirror, gatewayv1.HTTPRouteFilterCORS,
}

// hasUnknownFilter reports whether a rule or one of its backends has a filter that may be a login.
func hasUnknownFilter(rule gatewayv1.HTTPRouteRule) bool {
	isUnknown := func(f gatewayv1.HTTPRouteFilter) bool { return !slices.Contains(knownFilters, f.Type) }
	hasUnknown := func(b gatewayv1.HTTPBackendRef) bool { return slices.ContainsFunc(b.Filters, isUnknown) }
	return slices.ContainsFunc(rule.Filters, isUnknown) || slices.ContainsFunc(rule.BackendRefs, hasUnknown)
}

// parseDuration takes nil for none.
func parseDuration(text *gatewayv1.Duration) (time.Duration, error) {
	duration, err := time.ParseDuration(string(ptr.Deref(text, "0s")))
	if err != nil || duration < 0 {
		return 0, exposure.Mistakef("%.60q is not a time", *text).Cure("write one such as 30s")
	}
	return duration, nil
}

// readTiming reads timeouts and retry. A request that is sent only once has the shorter of its two time-outs.
func readTiming(edits *exposure.Edits, rule gatewayv1.HTTPRouteRule) error {
	timeouts := ptr.Deref(rule.Timeouts, gatewayv1.HTTPRouteTimeouts{})
	whole, wholeErr := parseDuration(timeouts.Request)
	each, eachErr := parseDuration(timeouts.BackendRequest)
	if rule.Retry == nil {
		edits.Timeout = exposure.Narrower(whole, each)
		return cmp.Or(wholeErr, eachErr)
	}
	backoff, err := parseDuration(rule.Retry.Backoff)
	edits.Timeout, edits.Retry = whole, &exposure.Retry{Attempts: ptr.Deref(rule.Retry.Attempts, 1), Backoff: backoff, Timeout: each}
	for _, code := range rule.Retry.Codes {
		edits.Retry.Codes = append(edits.Retry.Codes, int(code))
	}
	if attempts := edits.Retry.Attempts; attempts < 0 || attempts > maxRetries {
		err = exposure.Mistakef("it asks for %d further attempts", attempts).Cure("give up to %d", maxRetries)
	}
	return cmp.Or(wholeErr, eachErr, err)
}

func (r *routeRule) readFilter(edits *exposure.Edits, f gatewayv1.HTTPRouteFilter) error {
	switch {
	case f.Type == gatewayv1.HTTPRouteFilterRequestRedirect && f.RequestRedirect != nil:
		return r.readRedirect(edits, f.RequestRedirect)
	case f.Type == gatewayv1.HTTPRouteFilterURLRewrite && f.URLRewrite != nil:
		edits.Host = cmp.Or(exposure.Template(ptr.Deref(f.URLRewrite.Hostname, "")), edits.Host)
		return cmp.Or(checkHost(string(edits.Host)), r.readPath(edits, f.URLRewrite.Path))
	case f.Type == gatewayv1.HTTPRouteFilterRequestMirror && f.RequestMirror != nil:
		r.readMirror(edits, f.RequestMirror)
		return nil
	case f.Type == gatewayv1.HTTPRouteFilterCORS && f.CORS != nil:
		return readCORSFilter(edits, f.CORS)
	}
	return readHeaderFilter(edits, f)
}

func checkHost(host string) error {
	if !httpguts.ValidHostHeader(host) {
		return exposure.Mistakef("%.100q is not a host", host).Cure("write one such as app.example.com")
	}
	return nil
}

func readHeaderFilter(edits *exposure.Edits, f gatewayv1.HTTPRouteFilter) (err error) {
	changes, written := &edits.Request, f.RequestHeaderModifier
	if f.Type == gatewayv1.HTTPRouteFilterResponseHeaderModifier {
		changes, written = &edits.Answer, f.ResponseHeaderModifier
	} else if f.Type != gatewayv1.HTTPRouteFilterRequestHeaderModifier {
		written = nil
	}
	if written == nil {
		return unsupported(fmt.Sprintf("the filter %.60q, as it stands here,", f.Type))
	}
	read := func(fields []gatewayv1.HTTPHeader) (headers []exposure.Header) {
		for _, field := range fields {
			h := exposure.Header{Name: http.CanonicalHeaderKey(string(field.Name)), Value: exposure.Template(field.Value)}
			if h.Name == "Host" && changes == &edits.Request {
				edits.Host, err = h.Value, cmp.Or(err, checkHost(field.Value))
			} else if !slices.ContainsFunc(headers, func(other exposure.Header) bool { return other.Name == h.Name }) {
				headers, err = append(headers, h), cmp.Or(err, checkHeader(h.Name, field.Value))
			}
		}
		return headers
	}
	changes.Set, changes.Add = append(changes.Set, read(written.Set)...), append(changes.Add, read(written.Add)...)
	for _, name := range written.Remove {
		if isIdentityHeader(name) {
			err = cmp.Or(err, checkHeader(name, ""))
		}
		changes.Remove = append(changes.Remove, http.CanonicalHeaderKey(name))
	}
	return err
}

func (r *routeRule) readRedirect(edits *exposure.Edits, written *gatewayv1.HTTPRequestRedirectFilter) error {
	to := exposure.Relocate{
		Scheme: ptr.Deref(written.Scheme, ""), Host: string(ptr.Deref(written.Hostname, "")),
		Port: uint16(ptr.Deref(written.Port, 0)), Code: ptr.Deref(written.StatusCode, http.StatusFound),
	}
	r.Action = to
	if !slices.Contains([]string{"", "http", "https"}, to.Scheme) || !slices.Contains([]int{301, 302, 303, 307, 308}, to.Code) || written.Port != nil && !validPort(*written.Port) {
		return unsupported("the redirect's scheme, port or status code")
	}
	return cmp.Or(checkHost(to.Host), r.readPath(edits, written.Path))
}

// plainPath keeps a path from reading as a query or a capture.
var plainPath = strings.NewReplacer("?", "%3F", "$", "%24")

func (r *routeRule) readPath(edits *exposure.Edits, written *gatewayv1.HTTPPathModifier) error {
	escape := func(text string) string {
		return "/" + strings.TrimPrefix(plainPath.Replace(exposure.EscapeTarget(text)), "/")
	}
	switch {
	case written == nil:
	case written.Type == gatewayv1.FullPathHTTPPathModifier && written.ReplaceFullPath != nil:
		edits.Target = escape(*written.ReplaceFullPath)
	case written.Type == gatewayv1.PrefixMatchHTTPPathModifier && written.ReplacePrefixMatch != nil:
		r.newPrefix = escape(*written.ReplacePrefixMatch)
	default:
		return unsupported(fmt.Sprintf("the change of path %.60q, as it stands here,", written.Type))
	}
	return nil
}

// readMirror leaves out one whose backend cannot be used.
func (r *routeRule) readMirror(edits *exposure.Edits, written *gatewayv1.HTTPRequestMirrorFilter) {
	share := ptr.Deref(written.Fraction, gatewayv1.Fraction{Numerator: ptr.Deref(written.Percent, 100)})
	if backend := r.backend(r.field+".filters", written.BackendRef); backend.Pool != "" {
		edits.Mirrors = append(edits.Mirrors, exposure.Mirror{Backend: backend, Share: float64(share.Numerator) / float64(max(ptr.Deref(share.Denominator, 100), 1))})
	}
}

func joinNames[T ~string](names []T) string {
	var texts []string
	for _, name := range names {
		if name == "*" {
			return "*"
		}
		texts = append(texts, string(name))
	}
	return strings.Join(texts, ", ")
}

func readCORSFilter(edits *exposure.Edits, written *gatewayv1.HTTPCORSFilter) error {
	const usualAge = 5
	cors := &exposure.CORS{
		Methods: joinNames(written.AllowMethods), Headers: joinNames(written.AllowHeaders), Expose: joinNames(written.ExposeHeaders),
		MaxAge: int(cmp.Or(written.MaxAge, usualAge)), Credentials: ptr.Deref(written.AllowCredentials, false),
	}
	for _, origin := range written.AllowOrigins {
		cors.Origins = append(cors.Origins, strings.ToLower(string(origin)))
	}
	edits.CORS = cors
	if !httpguts.ValidHeaderFieldValue(cors.Methods+cors.Headers+cors.Expose) || slices.ContainsFunc(cors.Origins, func(origin string) bool { return !corsOrigin.MatchString(origin) }) {
		return exposure.Mistakef("the CORS filter has a value that is no origin or no name").Cure("write origins such as https://*.example.com")
	}
	return nil
}
