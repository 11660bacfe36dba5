package serve

import (
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/match"
)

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

// backendPath returns what the backend is asked for, still as the client encoded it. It
// fails for a path that does not spell its mount plainly, or could climb out of the
// backend's own.
func (x *exchange) backendPath() (path, query string, ok bool) {
	if edits := x.route.Filters.Edits; edits != nil && edits.Target != "" {
		return x.rewrite(edits.Target)
	}
	path, ok = x.mountedPath()
	return path, x.route.Filters.Mount.Query, ok
}

func (x *exchange) mountedPath() (string, bool) {
	mount, base := strings.TrimSuffix(x.route.Filters.Mount.From, "/"), x.route.Filters.Mount.To
	if mount == "" && base == "" {
		return x.path, true
	}
	segments := strings.SplitAfterN(x.path, "/", strings.Count(mount, "/")+2)
	head := strings.TrimSuffix(strings.Join(segments[:min(len(segments), strings.Count(mount, "/")+1)], ""), "/")
	rest := x.path[len(head):]
	switch {
	case exposure.DecodePath(head) != mount || base != "" && match.HasParent(rest):
		return "", false
	case rest == "" && base != "":
		return base, true
	}
	return strings.TrimSuffix(base, "/") + "/" + strings.TrimPrefix(rest, "/"), true
}
