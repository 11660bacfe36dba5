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

// nginxFilters are those of one Ingress.
type nginxFilters struct {
	httpSettings
	// plain and rewritten are the edits of a rule whose path stays, and of one whose path does not. Either may be nil.
	plain, rewritten *exposure.Edits
	// redirectTo stands in for every backend, if it has a Location.
	redirectTo exposure.Redirect
	appRoot    string
	// usesPatterns makes a pattern of each path that is not exact, as rewriting it does.
	usesPatterns bool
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
	in.httpSettings = in.readHTTPSettings()
	edits := in.edits
	edits.CORS = in.readCORS()
	in.plain = orNil(edits)
	edits.Target = exposure.EscapeTarget(in.text(annotationRewrite))
	if edits.Target != "" && (edits.Target[0] != '/' && edits.Target[0] != '$' || otherVariable.MatchString(edits.Target)) {
		in.breakWith(annotationRewrite, exposure.Mistakef("%q is not a path with only $1 to $9 in it", edits.Target).Cure("write one such as /$2"))
	}
	in.rewritten = orNil(edits)
	if edits.HSTS != "" && !in.redirects() {
		in.warn(in.origin(annotationHSTS), exposure.AnnotationIgnored, "it is sent only where port 80 redirects to HTTPS",
			"add "+annotationSSLRedirect+`: "true", or run with --http-redirect`)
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
	return in.rewritten != nil && in.rewritten.Target != "" && in.rewritten.Target != exposure.EscapeTarget(path)
}

func (in *ingress) editsFor(path string) *exposure.Edits {
	if in.rewrites(path) {
		return in.rewritten
	}
	return in.plain
}

func (in *ingress) readRedirect(key, codeKey string, usual int) exposure.Redirect {
	if in.text(key) == "" {
		return exposure.Redirect{}
	}
	location, err := parseURLTemplate(in.text(key))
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
		r.Action = exposure.Redirect{Location: exposure.Template(in.appRoot), Code: http.StatusFound}
		roots = append(roots, r)
	}
	return roots
}
