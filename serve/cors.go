package serve

import (
	"net/http"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const corsPrefix = "Access-Control-"

// allowOrigin replaces what the backend has said of the matter.
func (x *exchange) allowOrigin(h http.Header, cors *exposure.CORS) {
	if cors == nil {
		return
	}
	for _, name := range []string{"Allow-Origin", "Allow-Credentials", "Expose-Headers"} {
		delete(h, corsPrefix+name)
	}
	allowed := cors.AllowedOrigin(x.origin)
	if allowed != "*" {
		h.Add("Vary", "Origin")
	}
	if allowed == "" {
		return
	}
	h.Set(corsPrefix+"Allow-Origin", allowed)
	if cors.Credentials {
		h.Set(corsPrefix+"Allow-Credentials", "true")
	}
	if cors.Expose != "" {
		h.Set(corsPrefix+"Expose-Headers", cors.Expose)
	}
}

// answerPreflight reports whether r was one. A browser sends no credentials with it.
func (x *exchange) answerPreflight(r *http.Request) bool {
	edits := x.route.Filters.Edits
	if edits == nil || edits.CORS == nil || r.Method != http.MethodOptions || x.origin == "" || r.Header[corsPrefix+"Request-Method"] == nil {
		return false
	}
	h := x.out.Header()
	allow := func(name, allowed, askedIn string) {
		if allowed == "*" {
			allowed = strings.Join(r.Header[corsPrefix+askedIn], ", ")
		}
		if allowed != "" {
			h.Set(corsPrefix+name, allowed)
		}
	}
	if cors := edits.CORS; cors.AllowedOrigin(x.origin) != "" {
		allow("Allow-Methods", cors.Methods, "Request-Method")
		allow("Allow-Headers", cors.Headers, "Request-Headers")
		h.Set(corsPrefix+"Max-Age", strconv.Itoa(cors.MaxAge))
	}
	x.out.WriteHeader(http.StatusNoContent)
	return true
}
