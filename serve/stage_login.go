package serve

import (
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
		why := admitted
		if c.Basic != nil {
			why = x.checkPassword(r, c.Basic)
		}
		if c.Forward != nil && why == admitted {
			why = x.askAuthService(r, c)
		}
		if why != admitted {
			return why
		}
	}
	return admitted
}

// editRequest removes what only the checks may see or set, and adds what an authentication service has vouched for.
func (loginStage) editRequest(x *exchange) {
	if x.checks == nil {
		return
	}
	header := x.call.Request.Header
	if slices.ContainsFunc(x.checks, func(c *check) bool { return c.Basic != nil }) {
		delete(header, "Authorization")
	}
	maps.DeleteFunc(header, func(name string, _ []string) bool { return x.isOursToSet(name) })
	editCall(&x.call, &exposure.Edits{Request: exposure.HeaderChanges{Set: x.vouched}})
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
			x.user = user
			return admitted
		}
	}
	x.out.Header().Set("WWW-Authenticate", "Basic realm="+strconv.QuoteToASCII(basic.Realm))
	return refusedNoLogin
}
