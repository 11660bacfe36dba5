package serve

import (
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

const corsPrefix = "Access-Control-"

// corsStage tells a browser whether its page may read the answer.
type corsStage struct{ passes }

func (corsStage) admit(x *exchange, r *http.Request) refusal {
	x.origin = r.Header.Get("Origin")
	return admitted
}

// editAnswer replaces what the backend has said of the matter.
func (corsStage) editAnswer(x *exchange, h http.Header) {
	cors := x.route.Filters.Edits.CORS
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
	exposed := cors.Expose
	if exposed == "*" && cors.Credentials && !cors.KeepsStar { // a browser would take the star for a name
		exposed = strings.Join(slices.Sorted(maps.Keys(h)), ", ")
	}
	if exposed != "" {
		h.Set(corsPrefix+"Expose-Headers", exposed)
	}
}

// preflightStage answers a browser's question before any login, since that comes with no credentials.
type preflightStage struct{ passes }

func (preflightStage) admit(x *exchange, r *http.Request) refusal {
	if r.Method != http.MethodOptions || x.origin == "" || r.Header[corsPrefix+"Request-Method"] == nil {
		return admitted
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
	if cors := x.route.Filters.Edits.CORS; cors.AllowedOrigin(x.origin) != "" {
		allow("Allow-Methods", cors.Methods, "Request-Method")
		allow("Allow-Headers", cors.Headers, "Request-Headers")
		h.Set(corsPrefix+"Max-Age", strconv.Itoa(cors.MaxAge))
	}
	x.out.WriteHeader(http.StatusNoContent)
	return answered
}
