package exposure

import (
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// TailnetLabel returns the node name that host asks for, if it is a bare label
// or a name under ts.net.
func TailnetLabel(host string) (label string, ok bool) {
	label, rest, _ := strings.Cut(host, ".")
	return label, (rest == "" || strings.HasSuffix(rest, ".ts.net")) && dnsLabel.MatchString(label)
}

// Wildcard returns the one wildcard that covers host, or "" if there is none.
func Wildcard(host string) string {
	if i := strings.IndexByte(host, '.'); i > 0 {
		return "*" + host[i:]
	}
	return ""
}

// DomainOf takes the first label off a host or a domain, and keeps the dot. It returns "" if there is no more.
func DomainOf(name string) string {
	if dot := strings.IndexByte(name[min(1, len(name)):], '.'); dot >= 0 {
		return name[1+dot:]
	}
	return ""
}

// HostsOverlap reports whether some name matches both patterns.
func HostsOverlap(a, b string) bool {
	return a == "" || b == "" || a == b || Wildcard(a) == b || Wildcard(b) == a
}

// ParseRuleHost reads the host of a rule or certificate.
func ParseRuleHost(s string) (string, error) {
	name := strings.TrimSuffix(strings.ToLower(strings.TrimSpace(s)), ".")
	if host, err := ParseHost(strings.TrimPrefix(name, "*.")); err != nil || host.Name == "" || strings.HasSuffix(name, ".") {
		return "", Mistakef("%q is not a host name", s).
			Cure("write one such as app.example.com or *.example.com, with no port or scheme")
	}
	return name, nil
}

// ParseRulePath reads the path of a rule, in the form that Match.Path has.
func ParseRulePath(s string, kind PathKind) (string, error) {
	path := DecodePath(s)
	if kind == Prefix && len(path) > 1 {
		path = strings.TrimSuffix(path, "/")
	}
	switch {
	case !strings.HasPrefix(path, "/"):
		return "", Mistakef("%q does not start with a slash", s).Cure("write /%s", s)
	case strings.Contains(s, "//") || strings.ContainsAny(s, "?#") || strings.Contains(strings.ToLower(s), "%2f") ||
		slices.ContainsFunc(strings.Split(path, "/"), func(segment string) bool { return segment == "." || segment == ".." }):
		return "", Mistakef("%q is not a plain path", s).Cure("leave out //, dot segments, %%2F, ? and #")
	}
	return path, nil
}

// DecodePath undoes percent-encoding, and leaves alone what is not valid as such.
func DecodePath(s string) string {
	if !strings.Contains(s, "%") {
		return s
	}
	out := make([]byte, 0, len(s))
	for i := 0; i < len(s); i++ {
		if s[i] == '%' && i+2 < len(s) {
			if b, err := strconv.ParseUint(s[i+1:i+3], 16, 8); err == nil {
				out = append(out, byte(b))
				i += 2
				continue
			}
		}
		out = append(out, s[i])
	}
	return string(out)
}

// UnderPrefix reports whether path is prefix or lies below it.
func UnderPrefix(path, prefix string) bool {
	rest, ok := strings.CutPrefix(path, prefix)
	return ok && (prefix == "/" || rest == "" || rest[0] == '/')
}

// ParsePrefixes reads a comma-separated list of path prefixes.
func ParsePrefixes(s string) ([]string, error) {
	var prefixes []string
	for text := range strings.FieldsFuncSeq(s, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		prefix, err := ParseRulePath(text, Prefix)
		if err != nil {
			return nil, err
		}
		prefixes = append(prefixes, prefix)
	}
	if len(prefixes) == 0 {
		return nil, Mistakef("the list of paths is empty").Cure("write one such as /hooks,/public")
	}
	return prefixes, nil
}

// ParseAppCaps reads a comma-separated list of peer capabilities.
func ParseAppCaps(s string) ([]string, error) {
	var caps []string
	for name := range listOf(s) {
		domain, path, _ := strings.Cut(name, "/")
		if host, err := ParseHost(domain); err != nil || !strings.Contains(host.Name, ".") || path == "" || strings.ContainsAny(path, " \t\r\n") {
			return nil, Mistakef("%q is not a capability", name).Cure("write one such as example.com/cap/admin")
		}
		caps = append(caps, name)
	}
	return caps, nil
}
