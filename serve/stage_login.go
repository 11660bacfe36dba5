package serve

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"strconv"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

var (
	refusedNoLogin    = refusal{"no_login", http.StatusUnauthorized, "a login is required"}
	refusedSignIn     = refusal{"sign_in", http.StatusFound, "a login is required"}
	refusedAuthFailed = refusal{"auth_failed", http.StatusInternalServerError, "the login could not be checked"}
)

// loginStage checks a password and asks an authentication service, for each policy that wants either.
type loginStage struct{ passes }

func (loginStage) admit(x *exchange, r *http.Request) refusal {
	for _, c := range x.checks {
		if why := x.logIn(r, c); why != admitted {
			return why
		}
	}
	return admitted
}

func (x *exchange) logIn(r *http.Request, c *check) refusal {
	if c.isExcused(x.caller) {
		return admitted
	}
	byPassword := admitted
	if c.Basic != nil {
		byPassword = x.checkPassword(r, c.Basic)
		if c.Forward == nil || c.AnyOne == (byPassword == admitted) {
			return byPassword
		}
	}
	if c.Forward == nil {
		return admitted
	}
	byService := x.askAuthService(r, c)
	switch byService {
	case admitted:
		x.out.Header().Del("WWW-Authenticate")
	case refusedPolicy:
		return cmp.Or(byPassword, byService) // a password could still let the caller in
	}
	return byService
}

// isExcused reports whether the caller's address stands in for the policy's logins.
func (c *check) isExcused(from *caller) bool {
	return c.AnyOne && c.Allow != nil && c.AllowsSource(from.addr.Addr())
}

// editRequest removes what only the checks may see or set, and adds what they have vouched for.
func (loginStage) editRequest(x *exchange) {
	if x.checks == nil {
		return
	}
	header := x.call.Request.Header
	if slices.ContainsFunc(x.checks, func(c *check) bool { return c.Basic != nil }) {
		x.authorization = header.Get("Authorization")
		delete(header, "Authorization")
	}
	maps.DeleteFunc(header, func(name string, _ []string) bool { return x.isOursToSet(name) })
	setFields(&x.call, x.vouched)
}

func (loginStage) editAnswer(x *exchange, h http.Header) {
	if x.authCookies != nil {
		h["Set-Cookie"] = slices.Concat(x.authCookies, h["Set-Cookie"])
	}
}

func (x *exchange) checkPassword(r *http.Request, basic *exposure.BasicAuth) refusal {
	user, given, hasLogin := r.BasicAuth()
	if hash, known := basic.Users[user]; hasLogin && known {
		matches, checked := x.server.passwords.Check(r.Context(), hash, given)
		if !checked {
			return refusedRequestLimit
		} else if matches {
			x.user, x.passwords = user, append(x.passwords, hash)
			return admitted
		}
	}
	x.out.Header().Set("WWW-Authenticate", "Basic realm="+strconv.QuoteToASCII(basic.Realm))
	return refusedNoLogin
}
