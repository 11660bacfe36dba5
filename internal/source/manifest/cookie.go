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
func (in *ingress) affinityCookie() exposure.AffinityCookie {
	if in.oneOf(annotationAffinity, "cookie") == "" {
		return exposure.AffinityCookie{}
	}
	cookie := exposure.AffinityCookie{
		Name: cmp.Or(in.text(annotationCookieName), "INGRESSCOOKIE"), Path: in.text(annotationCookiePath),
		Domain: in.text(annotationCookieDomain), SameSite: in.oneOf(annotationCookieSameSite, "none", "lax", "strict"),
		Secure: in.isTrue(annotationCookieSecure),
	}
	for _, key := range []string{annotationCookieExpires, annotationCookieMaxAge} {
		text, set := in.lookup(key)
		if seconds, err := strconv.ParseUint(text, 10, 31); err == nil {
			cookie.MaxAge = int(seconds)
		} else if set {
			in.report(in.origin(key), in.reason, fmt.Sprintf("%q is not a number of seconds", text), "write one such as 3600")
		}
	}
	if err := (&http.Cookie{Name: cookie.Name, Path: cookie.Path, Domain: cookie.Domain}).Valid(); err != nil {
		in.report(in.origin(annotationAffinity), in.reason, "no cookie is set: "+strings.TrimPrefix(err.Error(), "http: "),
			"correct the cookie's name, path or domain")
		return exposure.AffinityCookie{}
	}
	return cookie
}
