package manifest

import (
	"cmp"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/match"
)

const (
	annotationAuthURL             = nginx + "auth-url"
	annotationAuthMethod          = nginx + "auth-method"
	annotationAuthSignIn          = nginx + "auth-signin"
	annotationAuthReturnParameter = nginx + "auth-signin-redirect-param"
	annotationAuthHeadersBack     = nginx + "auth-response-headers"
	annotationAuthHeaders         = nginx + "auth-proxy-set-headers"
	annotationAuthRedirect        = nginx + "auth-request-redirect"
	annotationGatewayAuth         = nginx + "enable-global-auth"
)

// parseURLTemplate reads a URL with nginx's variables.
func parseURLTemplate(text string) (exposure.Template, error) {
	return exposure.ParseTemplate(exposure.EscapeTarget(text))
}

var parameterName = regexp.MustCompile(`^[-\w.]+$`)

func (a annotations) readForwardAuth(policy *exposure.Policy) bool {
	if a.text(annotationAuthURL) == "" {
		// A snippet or a page for a login says that one was meant, as by nginx's global-auth-url.
		keys := []string{annotationAuthSignIn, annotationAuthSnippet, annotationAuthHeaders, annotationAuthRedirect}
		i := slices.IndexFunc(keys, func(key string) bool { return a.text(key) != "" })
		return i < 0 || a.refuse(keys[i], exposure.Mistakef("nothing checks the login").Cure("add %s, or remove this", annotationAuthURL))
	}
	auth := &exposure.ForwardAuth{
		Method: strings.ToUpper(cmp.Or(a.text(annotationAuthMethod), http.MethodGet)), ReturnParameter: cmp.Or(a.text(annotationAuthReturnParameter), "rd"),
	}
	policy.Forward = auth
	if err := a.locateAuthService(auth); err != nil {
		return a.refuse(annotationAuthURL, err)
	}
	methods := []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodOptions}
	if !slices.Contains(methods, auth.Method) {
		return a.refuse(annotationAuthMethod, exposure.Mistakef("%q is not a method for this", auth.Method).Cure("use one such as GET or POST"))
	}
	if !parameterName.MatchString(auth.ReturnParameter) {
		return a.refuse(annotationAuthReturnParameter, exposure.Mistakef("%.40q is not a parameter's name", auth.ReturnParameter).Cure("write one such as rd"))
	}
	for _, name := range splitList(a.text(annotationAuthHeadersBack)) {
		if err := checkHeader(name, ""); err != nil {
			return a.refuse(annotationAuthHeadersBack, err)
		}
		auth.Headers = append(auth.Headers, http.CanonicalHeaderKey(name))
	}
	var err error
	auth.SignIn, err = parseURLTemplate(a.text(annotationAuthSignIn))
	if err != nil {
		return a.refuse(annotationAuthSignIn, err)
	}
	return a.readAuthHeaders(auth)
}

// readAuthHeaders reads what the question is to have besides the request's own.
func (a annotations) readAuthHeaders(auth *exposure.ForwardAuth) bool {
	if redirect := a.text(annotationAuthRedirect); redirect != "" {
		if err := setRequestHeader(&auth.Edits, "X-Auth-Request-Redirect", redirect); err != nil {
			return a.refuse(annotationAuthRedirect, err)
		}
	}
	headers, err := a.headersIn(annotationAuthHeaders)
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		err = cmp.Or(err, setRequestHeader(&auth.Edits, name, headers[name]))
	}
	auth.Edits = joinEdits(auth.Edits, a.snippet(annotationAuthSnippet))
	return err == nil || a.refuse(annotationAuthHeaders, err)
}

// locateAuthService never lets a request choose the host that is dialled.
func (a annotations) locateAuthService(auth *exposure.ForwardAuth) error {
	whole, err := parseURLTemplate(a.text(annotationAuthURL))
	if err != nil {
		return err
	}
	scheme, rest, _ := strings.Cut(string(whole), "://")
	end := strings.IndexAny(rest+"/", "/?")
	host, target := exposure.Template(rest[:end]), "/"+strings.TrimPrefix(rest[end:], "/")
	path, _, _ := strings.Cut(target, "?")
	auth.Target = exposure.Template(target)
	auth.At = exposure.LoginPath{Namespace: a.object.Namespace, Method: auth.Method}
	sample := exposure.Template(path).Sample()
	auth.At.Path, auth.At.IsUnclear = exposure.DecodePath(sample), !match.IsPlain(sample)
	auth.At.Stem = exposure.DecodePath(stemOf(exposure.Template(path)))
	isOwnHost := host == exposure.VariableHost.Template() || host == exposure.VariableHostHeader.Template()
	if isOwnHost && exposure.Template(path).IsPlain() {
		return nil
	}
	ports := map[string]string{"http": "80", "https": "443"}
	parsed, err := url.Parse(scheme + "://" + string(host))
	if err != nil || ports[scheme] == "" || parsed.Host != string(host) {
		return exposure.Mistakef("it is not a URL with a fixed host, or with $host and a fixed path").Cure("write one such as http://auth.example.svc:4180/verify")
	}
	port, err := strconv.ParseUint(cmp.Or(parsed.Port(), ports[scheme]), 10, 16)
	if err != nil || port == 0 {
		return exposure.Mistakef("%q is not a port", parsed.Port()).Cure("use a number from 1 to %d", maxPort)
	}
	auth.At.Host, auth.At.Port = strings.ToLower(parsed.Hostname()), uint16(port)
	auth.Edits.Host, auth.Backend.Scheme = host, exposure.Scheme(scheme)
	if auth.Backend.Scheme == exposure.HTTPS {
		auth.Backend.TLS = exposure.BackendTLS{ServerName: parsed.Hostname(), Public: true}
	}
	auth.Backend.Pool, err = a.hostPool(a.origin(annotationAuthURL), parsed.Hostname(), int32(port))
	return err
}

// stemOf returns the text before a path's first variable, or "" if it has none.
func stemOf(path exposure.Template) string {
	if path.IsPlain() {
		return ""
	}
	const mark = "?" // no path has one
	stem, _, _ := strings.Cut(path.Fill(func(exposure.Variable) string { return mark }), mark)
	return stem
}

// vetLoginSettings refuses a route that sets a part of its Gateway's login, which only the Gateway can.
// A client could otherwise supply a header that the route takes for the service's word.
func (a *attachment) vetLoginSettings() bool {
	if a.gateway.policy == nil || a.gateway.policy.Forward == nil || a.text(annotationAuthURL) != "" {
		return true
	}
	auth := a.gateway.policy.Forward
	isMissing := func(name string) bool { return !slices.Contains(auth.Headers, http.CanonicalHeaderKey(name)) }
	var key string
	switch {
	case slices.ContainsFunc(splitList(a.text(annotationAuthHeadersBack)), isMissing):
		key = annotationAuthHeadersBack
	case a.text(annotationAuthHeadersBack) != "" && a.asksToBeSpared():
		return a.refuse(annotationAuthHeadersBack, exposure.Mistakef("nothing checks the login").Cure("remove this, or %s", annotationGatewayAuth))
	case !strings.EqualFold(cmp.Or(a.text(annotationAuthMethod), auth.Method), auth.Method):
		key = annotationAuthMethod
	case cmp.Or(a.text(annotationAuthReturnParameter), auth.ReturnParameter) != auth.ReturnParameter:
		key = annotationAuthReturnParameter
	default:
		return true
	}
	return a.refuse(key, exposure.Mistakef("a route cannot change its Gateway's login").
		Cure("put this on the Gateway, or give the route its own %s", annotationAuthURL))
}

func (a *attachment) asksToBeSpared() bool { return plainKey(a.text(annotationGatewayAuth)) == "false" }
