package manifest

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	annotationRewrite         = nginx + "rewrite-target"
	annotationUseRegex        = nginx + "use-regex"
	annotationAppRoot         = nginx + "app-root"
	annotationForwardedPrefix = nginx + "x-forwarded-prefix"
	annotationUpstreamHost    = nginx + "upstream-vhost"
	annotationPermanent       = nginx + "permanent-redirect"
	annotationPermanentCode   = nginx + "permanent-redirect-code"
	annotationTemporal        = nginx + "temporal-redirect"
	annotationTemporalCode    = nginx + "temporal-redirect-code"
	annotationPassthrough     = nginx + "ssl-passthrough"
	annotationCORS            = nginx + "enable-cors"
	annotationCORSOrigin      = nginx + "cors-allow-origin"
	annotationCORSMethods     = nginx + "cors-allow-methods"
	annotationCORSHeaders     = nginx + "cors-allow-headers"
	annotationCORSExpose      = nginx + "cors-expose-headers"
	annotationCORSCredentials = nginx + "cors-allow-credentials"
	annotationCORSMaxAge      = nginx + "cors-max-age"
)

var filterAnnotations = []string{
	annotationRewrite, annotationUseRegex, annotationAppRoot, annotationForwardedPrefix, annotationUpstreamHost,
	annotationPermanent, annotationPermanentCode, annotationTemporal, annotationTemporalCode, annotationPassthrough, annotationCORS,
	annotationCORSOrigin, annotationCORSMethods, annotationCORSHeaders, annotationCORSExpose, annotationCORSCredentials, annotationCORSMaxAge,
}

// nginxFilters are those of one Ingress.
type nginxFilters struct {
	edits *exposure.Edits
	// redirectTo stands in for every backend, if it has a Location.
	redirectTo exposure.Redirect
	appRoot    string
	// usesPatterns makes a pattern of each path that is not exact, as rewriting it does.
	usesPatterns bool
	// isBroken is set if a backend would not get the requests that are meant for it.
	isBroken bool
}

func (in *ingress) breakWith(key string, err error) {
	if err != nil {
		in.isBroken = true
		in.add(exposure.ProblemFrom(in.origin(key), in.reason, err))
	}
}

// plainValue returns one that can stand in a header.
func (in *ingress) plainValue(key string) string {
	value := strings.Join(strings.Fields(in.text(key)), " ")
	if !httpguts.ValidHeaderFieldValue(value) || strings.Contains(value, "$") {
		in.breakWith(key, exposure.Mistakef("%q is not plain text", value).Cure("leave out variables and control characters"))
		return ""
	}
	return value
}

var otherVariable = regexp.MustCompile(`\$([^1-9]|$)`)

func (in *ingress) readFilters() {
	edits := exposure.Edits{Host: in.plainValue(annotationUpstreamHost), Target: exposure.EscapeTarget(in.text(annotationRewrite)), CORS: in.readCORS()}
	if !httpguts.ValidHostHeader(edits.Host) {
		in.breakWith(annotationUpstreamHost, exposure.Mistakef("%q is not a host", edits.Host).Cure("write one such as app.internal:8080"))
	}
	if edits.Target != "" && (edits.Target[0] != '/' && edits.Target[0] != '$' || otherVariable.MatchString(edits.Target)) {
		in.breakWith(annotationRewrite, exposure.Mistakef("%q is not a path with only $1 to $9 in it", edits.Target).Cure("write one such as /$2"))
	}
	if prefix := in.plainValue(annotationForwardedPrefix); prefix != "" {
		edits.Request.Set = []exposure.Header{{Name: "X-Forwarded-Prefix", Value: prefix}}
	}
	if edits.Host != "" || edits.Target != "" || edits.CORS != nil || edits.Request.Set != nil {
		in.edits = &edits
	}
	in.usesPatterns = in.isTrue(annotationUseRegex)
	in.redirectTo = cmp.Or(
		in.readRedirect(annotationTemporal, annotationTemporalCode, http.StatusFound),
		in.readRedirect(annotationPermanent, annotationPermanentCode, http.StatusMovedPermanently))
	in.appRoot = exposure.EscapeTarget(in.plainValue(annotationAppRoot))
	if in.appRoot != "" && (in.appRoot[0] != '/' || strings.HasPrefix(in.appRoot, "//")) {
		in.breakWith(annotationAppRoot, exposure.Mistakef("%q is not a path", in.appRoot).Cure("write one such as /app"))
	}
}

// rewrites is false for a path that is its own target, which nginx leaves alone.
func (in *ingress) rewrites(path string) bool {
	return in.edits != nil && in.edits.Target != "" && strings.TrimSuffix(in.edits.Target, "/") != strings.TrimSuffix(path, "/")
}

func (in *ingress) editsFor(m exposure.Match) *exposure.Edits {
	if in.edits == nil || in.edits.Target == "" || in.rewrites(strings.TrimPrefix(m.Path, exposure.NginxAnchor)) {
		return in.edits
	}
	others := *in.edits
	others.Target = ""
	return &others
}

func (in *ingress) readRedirect(key, codeKey string, usual int) exposure.Redirect {
	if in.text(key) == "" {
		return exposure.Redirect{}
	}
	location, err := withVariables(in.text(key))
	in.breakWith(key, err)
	code, _ := strconv.Atoi(in.oneOf(codeKey, "301", "302", "303", "307", "308")) // it reports any other
	return exposure.Redirect{Location: location, Code: cmp.Or(code, usual)}
}

func (in *ingress) readCORS() *exposure.CORS {
	if !in.isTrue(annotationCORS) {
		return nil
	}
	const usualAge = 20 * 24 * 60 * 60
	cors := &exposure.CORS{
		Origins:     splitList(strings.ToLower(cmp.Or(in.text(annotationCORSOrigin), "*"))),
		Methods:     cmp.Or(in.plainValue(annotationCORSMethods), "GET, PUT, POST, DELETE, PATCH, OPTIONS"),
		Headers:     cmp.Or(in.plainValue(annotationCORSHeaders), "DNT,Keep-Alive,User-Agent,X-Requested-With,If-Modified-Since,Cache-Control,Content-Type,Range,Authorization"),
		Expose:      in.plainValue(annotationCORSExpose),
		Credentials: in.oneOf(annotationCORSCredentials, "true", "false") != "false",
		MaxAge:      in.number(annotationCORSMaxAge, usualAge), KeepsStar: true,
	}
	cors.Origins = slices.DeleteFunc(cors.Origins, func(origin string) bool {
		if !corsOrigin.MatchString(origin) {
			in.report(in.origin(annotationCORSOrigin), in.reason, fmt.Sprintf("%q is not an origin", origin), "write one such as https://app.example.com")
		}
		return !corsOrigin.MatchString(origin)
	})
	return cors
}

var corsOrigin = regexp.MustCompile(`^(\*|null|[a-z][-a-z0-9+.]*://(\*|(\*\.)?[-a-z0-9.]+)(:[0-9]+)?)$`)

func (a annotations) number(key string, usual int) int {
	text, set := a.lookup(key)
	number, err := strconv.ParseUint(text, 10, 31)
	if err == nil {
		return int(number)
	} else if set {
		a.report(a.origin(key), a.reason, fmt.Sprintf("%q is not a whole number", text), fmt.Sprintf("write one such as %d", usual))
	}
	return usual
}

// checkPattern takes one as the user wrote it.
func checkPattern(text string) error {
	if len(text) > maxPattern {
		return exposure.Mistakef("the pattern is past the limit of %d bytes", maxPattern).Cure("shorten it")
	}
	// An unfinished quotation would take in whatever is put after the pattern.
	for _, whole := range []string{text, "(?:" + text + ")"} {
		if _, err := regexp.Compile(whole); err != nil {
			return exposure.Mistakef("%q is not a pattern of RE2: %w", text, err).Cure("write it without lookaround or backreferences")
		}
	}
	return nil
}

// appRootRules sends the root of each host that has rules to the app's.
func (in *ingress) appRootRules(rules []ingressRule) (roots []ingressRule) {
	seen := map[string]bool{}
	for _, r := range rules {
		if in.appRoot == "" || in.appRoot == "/" || in.isBroken || seen[r.Host] {
			continue
		}
		seen[r.Host] = true
		r.Origin, r.Match = in.origin(annotationAppRoot), exposure.Match{Kind: exposure.Exact, Path: "/"}
		r.Action = exposure.Redirect{Location: in.appRoot, Code: http.StatusFound}
		roots = append(roots, r)
	}
	return roots
}
