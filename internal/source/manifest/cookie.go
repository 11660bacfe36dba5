package manifest

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// affinityCookie reads ingress-nginx's annotations. Without a path, each rule gives its own.
func (a annotations) affinityCookie() exposure.AffinityCookie {
	if a.oneOf(annotationAffinity, "cookie") == "" {
		return exposure.AffinityCookie{}
	}
	cookie := exposure.AffinityCookie{
		Name: cmp.Or(a.text(annotationCookieName), "INGRESSCOOKIE"), Path: a.text(annotationCookiePath),
		Domain: a.text(annotationCookieDomain), SameSite: a.oneOf(annotationCookieSameSite, "none", "lax", "strict"),
		Secure: a.isTrue(annotationCookieSecure),
	}
	for _, key := range []string{annotationCookieExpires, annotationCookieMaxAge} {
		text, set := a.lookup(key)
		if seconds, err := strconv.ParseUint(text, 10, 31); err == nil {
			cookie.MaxAge = int(seconds)
		} else if set {
			a.report(a.origin(key), a.reason, fmt.Sprintf("%q is not a number of seconds", text), "write one such as 3600")
		}
	}
	if err := (&http.Cookie{Name: cookie.Name, Path: cookie.Path, Domain: cookie.Domain}).Valid(); err != nil {
		a.report(a.origin(annotationAffinity), a.reason, "no cookie is set: "+strings.TrimPrefix(err.Error(), "http: "),
			"correct the cookie's name, path or domain")
		return exposure.AffinityCookie{}
	}
	return cookie
}
