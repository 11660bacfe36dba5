package serve

import (
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
	"github.com/tsappliance/tsappliance/internal/web/match"
)

func changeHeader(h http.Header, changes exposure.HeaderChanges) {
	for _, name := range changes.Remove {
		delete(h, name)
	}
	for _, field := range changes.Set {
		h[field.Name] = []string{field.Value}
	}
	for _, field := range changes.Add {
		h[field.Name] = append(slices.Clip(h[field.Name]), field.Value)
	}
}

// editRequest also changes the fields that describe the caller, since users set those too.
func editRequest(call *httpclient.Call, edits *exposure.Edits) {
	if edits == nil {
		return
	}
	r := call.Request
	for _, field := range call.Fields {
		r.Header[field.Name] = []string{field.Value}
	}
	call.Fields = nil
	changeHeader(r.Header, edits.Request)
	if edits.Host != "" {
		call.Request = r.WithContext(r.Context())
		call.Request.Host = edits.Host
	}
}

// editAnswer is for any answer under the route, ours included.
func (x *exchange) editAnswer(h http.Header) {
	if edits := x.route.Filters.Edits; edits != nil {
		x.allowOrigin(h, edits.CORS)
		changeHeader(h, edits.Answer)
	}
	if x.backend != nil && x.backend.Edits != nil {
		changeHeader(h, x.backend.Edits.Answer)
	}
	if x.authCookies != nil {
		h["Set-Cookie"] = slices.Concat(x.authCookies, h["Set-Cookie"])
	}
}

var capture = regexp.MustCompile(`\$[1-9]`)

// rewrite captures from the path as the client wrote it, so that nothing is decoded on the way. It
// fails if that reads otherwise than the path that was matched, or would climb out of the target.
func (x *exchange) rewrite(target string) (path, query string, ok bool) {
	path, query, _ = strings.Cut(target, "?")
	if !capture.MatchString(target) {
		return path, query, true
	}
	groups := []string{x.path}
	if x.route.pattern != nil {
		groups = x.route.pattern.FindStringSubmatch(x.path)
	}
	fill := func(text string, escape func(string) string) string {
		return capture.ReplaceAllStringFunc(text, func(name string) string {
			if i, _ := strconv.Atoi(name[1:]); i < len(groups) {
				return escape(groups[i])
			}
			return ""
		})
	}
	path = fill(path, func(text string) string { return text })
	query = fill(query, func(text string) string { return url.QueryEscape(exposure.DecodePath(text)) })
	// Two slashes at the start would make the next segment a host, to some.
	return "/" + strings.TrimLeft(path, "/"), query, groups != nil && !match.HasParent("/"+path)
}

// requestURI returns the path and the query, even of a target that was a whole URL.
func (x *exchange) requestURI(r *http.Request) string {
	if _, query, hasQuery := strings.Cut(r.RequestURI, "?"); hasQuery {
		return x.path + "?" + query
	}
	return x.path
}

func (x *exchange) scheme() string {
	if x.tls {
		return "https"
	}
	return "http"
}

func (x *exchange) fillVariables(text string, r *http.Request) string {
	uri := exposure.EscapeTarget(x.requestURI(r))
	return strings.NewReplacer(
		exposure.VariableScheme, x.scheme(), exposure.VariableHost, r.Host, exposure.VariableURI, uri, exposure.VariableEscapedURI, url.QueryEscape(uri),
	).Replace(text)
}
