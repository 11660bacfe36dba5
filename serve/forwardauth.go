package serve

import (
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// isOursToSet reports whether no client may supply a header.
func (x *exchange) isOursToSet(name string) bool {
	isVouchedFor := func(c *check) bool {
		return c.Forward != nil && spelledLike(name, c.Forward.Headers) || c.Certificate != nil && beginsLike(name, certificateFields)
	}
	return isReserved(name) || slices.ContainsFunc(x.checks, isVouchedFor)
}

// askAuthService sends the request's header, and what ingress-nginx adds to it.
func (x *exchange) askAuthService(r *http.Request, c *check) refusal {
	s, auth := x.server, c.Forward
	x.checking = c
	defer func() { x.checking = nil }()
	service := exposure.Closest(c.authServices, x.fullHost, func(s *authService) string { return s.host })
	if service == nil || service.group == nil {
		return refusedAuthFailed
	}
	target, isClear := service.targetFor(x.fillURL(auth.Target))
	if !isClear {
		return refusedAuthFailed
	}
	call := x.copyOf(r, target)
	defer call.Finish()
	if x.hasOthersPassword() {
		delete(call.Request.Header, "Authorization")
	}
	giveWay := limit.Ender(func() { call.Abort(errGaveWay) })
	var hold limit.Hold
	if s.inFlight.room.Take(&hold, x.owner, giveWay) != limit.Taken {
		return refusedRequestLimit
	}
	defer hold.Release()
	var charge limit.Charge
	if !s.admit(&charge, x.caller, x.owner, giveWay, requestCost) {
		return refusedMemoryLimit
	}
	defer charge.Release()

	whole, uri := x.fillURL(wholeURL), x.value(exposure.VariableURI)
	call.Request.Method = auth.Method
	describing := []httpclient.Field{
		{Name: "X-Original-Url", Value: whole}, {Name: "X-Original-Uri", Value: uri}, {Name: "X-Original-Method", Value: r.Method},
		{Name: "X-Forwarded-Uri", Value: uri}, {Name: "X-Forwarded-Method", Value: r.Method}, {Name: "X-Auth-Request-Redirect", Value: uri},
	}
	for _, field := range describing {
		maps.DeleteFunc(call.Request.Header, func(name string, _ []string) bool { return spelledLike(name, []string{field.Name}) })
	}
	call.Fields = slices.Concat(call.Fields, describing)
	if x.certificate != nil {
		setFields(call, x.certificate.fields(x.passesCertificateOn()))
	}
	x.editCall(call, &auth.Edits)
	x.failure = s.subrequest(service.group, call)
	if x.failure != nil {
		return refusedAuthFailed
	}
	return x.takeVerdict(c, call.Response, whole)
}

// targetFor returns what the service's rule makes of a path and its query.
func (s *authService) targetFor(written string) (target string, ok bool) {
	asked, query, _ := strings.Cut(written, "?")
	path, added, ok := s.rewriter.backendPath(asked)
	query = added + textIf(added != "" && query != "", "&") + query
	return path + textIf(query != "", "?") + query, ok
}

func (x *exchange) takeVerdict(c *check, answer *http.Response, whole string) refusal {
	auth := c.Forward
	if answer.StatusCode/100 == 2 {
		x.services = append(x.services, auth)
	}
	x.authCookies = append(x.authCookies, answer.Header["Set-Cookie"]...)
	switch code := answer.StatusCode; {
	case code/100 == 2 && c.namespace != x.route.Origin.Namespace() && !slices.Contains(x.route.checks, c):
		return admitted // its headers may hold tokens, which are not for another team's backend, unless that has joined its Gateway
	case code/100 == 2:
		for _, name := range auth.Headers {
			if values := answer.Header[name]; len(values) > 0 {
				x.vouched = append(x.vouched, httpclient.Field{Name: name, Value: strings.Join(values, ", ")})
			}
		}
		return admitted
	case code == http.StatusUnauthorized && auth.SignIn != "":
		x.out.Header().Set("Location", withReturn(x.fillURL(auth.SignIn), auth.ReturnParameter, whole))
		return refusedSignIn
	case code == http.StatusUnauthorized:
		x.out.Header()["Www-Authenticate"] = append(x.out.Header()["Www-Authenticate"], answer.Header["Www-Authenticate"]...)
		return refusedNoLogin
	case code == http.StatusForbidden:
		return refusedPolicy
	}
	return refusedAuthFailed
}

// withReturn tells the sign-in page where the caller was going, unless its URL does.
func withReturn(signIn, parameter, whole string) string {
	_, query, hasQuery := strings.Cut(signIn, "?")
	switch {
	case !hasQuery:
		return signIn + "?" + parameter + "=" + url.QueryEscape(whole)
	case strings.Contains("&"+query, "&"+parameter+"="):
		return signIn
	}
	return signIn + "&" + parameter + "=" + url.QueryEscape(whole)
}
