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

// rewriter is what a rule does to a path. Its zero value changes none.
type rewriter struct {
	target  string
	pattern *regexp.Regexp
	mount   exposure.Mount
}

func (x *exchange) backendPath() (path, query string, ok bool) {
	return rewriter{x.route.edits().Target, x.route.pattern, x.route.Filters.Mount}.backendPath(x.path)
}

// rewrite captures from the path as the client wrote it, so that nothing is decoded on the way. It
// fails if that reads otherwise than the path that was matched, or would climb out of the target.
func (r rewriter) rewrite(asked string) (path, query string, ok bool) {
	path, query, _ = strings.Cut(r.target, "?")
	if !capture.MatchString(r.target) {
		return path, query, true
	}
	groups := []string{asked}
	if r.pattern != nil {
		groups = r.pattern.FindStringSubmatch(asked)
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
func (r rewriter) backendPath(asked string) (path, query string, ok bool) {
	if r.target != "" {
		return r.rewrite(asked)
	}
	path, ok = r.mountedPath(asked)
	return path, r.mount.Query, ok
}

func (r rewriter) mountedPath(asked string) (string, bool) {
	mount, base := strings.TrimSuffix(r.mount.From, "/"), r.mount.To
	if mount == "" && base == "" {
		return asked, true
	}
	segments := strings.SplitAfterN(asked, "/", strings.Count(mount, "/")+2)
	head := strings.TrimSuffix(strings.Join(segments[:min(len(segments), strings.Count(mount, "/")+1)], ""), "/")
	rest := asked[len(head):]
	switch {
	case exposure.DecodePath(head) != mount || base != "" && match.HasParent(rest):
		return "", false
	case rest == "" && base != "":
		return base, true
	}
	return strings.TrimSuffix(base, "/") + "/" + strings.TrimPrefix(rest, "/"), true
}
