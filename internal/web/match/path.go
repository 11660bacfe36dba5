package match

import (
	"regexp"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// A path reaches its backend byte for byte, and backends disagree on what the
// bytes mean. So a request is served only if every reading of its path that some
// server is known to make leads to the same rule.

// normalization is one thing that some servers do to a path and others do not.
type normalization func(string) string

var (
	encodedSlash     = strings.NewReplacer("%2f", "/", "%2F", "/")
	encodedDot       = strings.NewReplacer("%2e", ".", "%2E", ".")
	encodedSemicolon = strings.NewReplacer("%3b", ";", "%3B", ";")
	encodedBackslash = strings.NewReplacer("%5c", "/", "%5C", "/")
	// keptSlash survives decoding as an escape, so that it stays within its segment.
	keptSlash  = strings.NewReplacer("%2f", "%252F", "%2F", "%252F")
	parameters = regexp.MustCompile(`;[^/]*`)
	authority  = regexp.MustCompile(`^//+[^/]*/?`)
	// A parent segment beside an unusual separator has more readings than can be listed.
	parent           = regexp.MustCompile(`(?i)(/|\\|%(25)*(2f|5c))(\.|%(25)*2e){2}($|[/\\;%#])`)
	unusualSeparator = regexp.MustCompile(`(?i)[\\;]|%(25)*(2f|5c|3b)`)
	slashes          = regexp.MustCompile(`//+`)
)

// normalizations are in the order in which a server would apply them.
var normalizations = []normalization{
	func(p string) string { return strings.ReplaceAll(p, "%25", "%") }, // decoding twice
	func(p string) string { p, _, _ = strings.Cut(p, "#"); p, _, _ = strings.Cut(p, "%00"); return p },
	encodedSlash.Replace,
	encodedDot.Replace,
	encodedSemicolon.Replace,
	func(p string) string { return strings.ReplaceAll(p, `\`, "/") },
	func(p string) string { return authority.ReplaceAllLiteralString(p, "/") }, // as a browser's URL parser does
	encodedBackslash.Replace,
	func(p string) string { return parameters.ReplaceAllLiteralString(p, "") },
	func(p string) string { return slashes.ReplaceAllLiteralString(p, "/") },
	removeDotSegments,
}

// maxReadings bounds the work for one path. No honest path comes near it.
const maxReadings = 32

// IsPlain reports whether raw has only one reading, which is raw itself.
func IsPlain(raw string) bool {
	return !strings.ContainsAny(raw, `%;\#`) && !strings.Contains(raw, "//") && !strings.Contains(raw, "/.")
}

// Readings returns each distinct way to read raw, decoded, with the literal one
// first. It returns nil if there are too many.
func Readings(raw string) []string {
	if parent.MatchString(raw) && unusualSeparator.MatchString(raw) {
		return nil
	}
	all := []string{raw}
	for _, apply := range normalizations {
		for _, before := range all {
			if after := apply(before); !slices.Contains(all, after) {
				all = append(all, after)
			}
		}
		if len(all) > maxReadings {
			return nil
		}
	}
	for i, path := range all {
		all[i] = exposure.DecodePath(keptSlash.Replace(path))
	}
	return all
}

var twoDots = regexp.MustCompile(`(?i)(\.|%(25)*2e){2}`)

// Floor returns a prefix that every reading of raw lies under. It counts each pair of dots
// as a parent segment, and only plain slashes as the start of another.
func Floor(raw string) string {
	segments := strings.Split(raw[1:], "/")
	floor, depth := len(segments)-1, 0
	for i, segment := range segments {
		if segment == "" || !IsPlain("/"+segment) {
			floor = min(floor, i)
		}
		if segment != "" && IsAlphanumeric(segment[0]) {
			depth++
		}
		depth -= len(twoDots.FindAllStringIndex(segment, -1))
		if twoDots.MatchString(segment) {
			floor = min(floor, depth)
		}
	}
	return "/" + strings.Join(segments[:max(floor, 0)], "/")
}

// HasParent reports whether some server would find a parent segment in a path.
func HasParent(raw string) bool { return parent.MatchString(raw) }

// removeDotSegments follows RFC 3986, section 5.2.4.
func removeDotSegments(path string) string {
	if !strings.Contains(path, "/.") {
		return path
	}
	var kept []string
	var dots bool
	for segment := range strings.SplitSeq(path[1:], "/") {
		dots = segment == "." || segment == ".."
		if !dots {
			kept = append(kept, segment)
		} else if segment == ".." && len(kept) > 0 {
			kept = kept[:len(kept)-1]
		}
	}
	if dots {
		kept = append(kept, "")
	}
	return "/" + strings.Join(kept, "/")
}

// RawPath returns the path of a request target as the client wrote it.
func RawPath(target string) (path string, ok bool) {
	path, _, _ = strings.Cut(target, "?")
	if strings.HasPrefix(path, "/") {
		return path, true
	}
	_, rest, absolute := strings.Cut(path, "://")
	if slash := strings.IndexByte(rest, '/'); slash >= 0 {
		return rest[slash:], absolute
	}
	return "/", absolute
}
