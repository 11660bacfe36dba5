package exposure

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// NodeHost stands for a Site's own name where a Spec cannot know it.
const NodeHost = "@"

// Match is how a Rule's path is compared with a request's.
type Match string

// The kinds of match, in order of precedence for one path.
const (
	Exact  Match = "exact"
	Prefix Match = "prefix"
	// Default takes the requests that no other rule matches.
	Default Match = "default"
)

// Reply is what a Rule does with a request. The zero value proxies it.
type Reply string

// The replies other than proxying.
const (
	// RedirectToHTTPS answers 301.
	RedirectToHTTPS Reply = "redirect"
	// Deny answers 403. It keeps a request that must not be served from
	// falling through to a wider rule.
	Deny Reply = "deny"
	// Text answers with the rule's Content.
	Text Reply = "text"
	// Redirect sends the client to Content, in which ${HOST} and ${REQUEST_URI} are the request's.
	Redirect Reply = "location"
	// Static serves the file or directory Content.
	Static Reply = "files"
	// Stream carries the whole connection to the backend, as it is or once TLS is ended.
	// It is its port's only rule.
	Stream Reply = "stream"
)

// NodeName stands for the node's FQDN in a rule's Content.
const NodeName = "${TS_CERT_DOMAIN}"

// hasContent reports whether the reply gives the client something, and not only turns it away.
func (r Reply) hasContent() bool { return r != Deny && r != RedirectToHTTPS }

// Scheme is how an HTTP backend is spoken to.
type Scheme string

// The schemes.
const (
	HTTP  Scheme = "http"
	H2C   Scheme = "h2c"
	HTTPS Scheme = "https"
)

// Rule routes HTTP requests on one port.
type Rule struct {
	Origin Origin
	VIP    VIP
	// Rank settles a conflict with a Forward: the lower wins. Among Rules, the
	// first in the Spec does.
	Rank int
	Port uint16
	TLS  bool
	// Host is a lower-case name, a *.wildcard, or empty for any host.
	Host  string
	Match Match
	// Path is percent-decoded. A prefix has no trailing slash, unless it is "/".
	Path string
	// Implied marks a rule that the user did not spell out. It yields to any
	// other, with a Problem only if that is another object's.
	Implied bool
	// Optional marks a TLS rule that is wanted only if it can be served. Its twin
	// on a plain port is the one that reports Problems.
	Optional bool
	// NotFor leaves a plain rule out if that TLS host turns out to be another name
	// for its own, as a short name and an FQDN are.
	NotFor string

	Reply    Reply
	Upstream Upstream
	Content  string
	// Code is the status of a Redirect.
	Code int
	// Mount, if set, is taken off the request's path, and the Upstream's is put before the rest.
	Mount string
	// ProxyProtocol is for a Stream.
	ProxyProtocol ProxyProtocol
	// AppCaps are the peer capabilities to pass to the backend.
	AppCaps []string
	// Funnel holds the path prefixes that are open to the internet.
	Funnel []string
	// FunnelHosts, if set, are the names that Funnel is allowed for. The node must have one.
	FunnelHosts []string
	// InCluster serves the rule on the host's own address as well.
	InCluster bool
}

// Upstream is an HTTP backend. One with no endpoints answers 503.
type Upstream struct {
	Backend Backend
	Scheme  Scheme
	// Path, which is percent-encoded, and Query go with a rule's Mount.
	Path, Query string
	// Public verifies the backend against the system's authorities.
	Public bool
	// ServerName is sent in the TLS handshake, and verified if CA or Public is set.
	ServerName string
	CA         string // PEM
}

// KeyPair is a certificate chain and its key, in PEM. It prints as a placeholder.
type KeyPair struct {
	Cert, Key string `json:"-"`
}

func (KeyPair) String() string { return "[key pair]" }

// Format covers the verbs that pass String by, such as %#v.
func (p KeyPair) Format(f fmt.State, _ rune) { fmt.Fprint(f, p.String()) }

// Certificate asks for TLS on a host.
type Certificate struct {
	Origin Origin
	VIP    VIP
	// Host is a name, a *.wildcard or NodeHost.
	Host string
	// Pair is the user's own. Without one, only the node's name can be served.
	Pair KeyPair
	// Names are those that Pair is valid for.
	Names []string
	// Missing says why there is no Pair.
	Missing string
	// Awaited is set if something else is to supply the Pair.
	Awaited bool
	// Implied marks one that is welcome but was not asked for.
	Implied bool
}

// TailnetLabel returns the node name that host asks for, if it is a bare label
// or a name under ts.net.
func TailnetLabel(host string) (label string, ok bool) {
	label, rest, _ := strings.Cut(host, ".")
	return label, dnsLabel.MatchString(label) && (rest == "" || strings.HasSuffix(rest, ".ts.net"))
}

// Wildcard returns the one wildcard that covers host, or "" if there is none.
func Wildcard(host string) string {
	if i := strings.IndexByte(host, '.'); i > 0 {
		return "*" + host[i:]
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
		return "", fmt.Errorf("%q is not a host name; write one such as app.example.com or *.example.com, with no port or scheme", s)
	}
	return name, nil
}

// ParseRulePath reads the path of a rule, in the form that Rule.Path has.
func ParseRulePath(s string, match Match) (string, error) {
	path := DecodePath(s)
	if match == Prefix && len(path) > 1 {
		path = strings.TrimSuffix(path, "/")
	}
	switch {
	case !strings.HasPrefix(path, "/"):
		return "", fmt.Errorf("%q does not start with a slash; write /%s", s, s)
	case strings.Contains(s, "//") || strings.ContainsAny(s, "?#") || strings.Contains(strings.ToLower(s), "%2f") ||
		slices.ContainsFunc(strings.Split(path, "/"), func(segment string) bool { return segment == "." || segment == ".." }):
		return "", fmt.Errorf("%q is not a plain path; leave out //, dot segments, %%2F, ? and #", s)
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
		return nil, errors.New("the list of paths is empty; write one such as /hooks,/public")
	}
	return prefixes, nil
}

// ParseAppCaps reads a comma-separated list of peer capabilities.
func ParseAppCaps(s string) ([]string, error) {
	var caps []string
	for name := range listOf(s) {
		domain, path, _ := strings.Cut(name, "/")
		if host, err := ParseHost(domain); err != nil || !strings.Contains(host.Name, ".") || path == "" || strings.ContainsAny(path, " \t\r\n") {
			return nil, fmt.Errorf("%q is not a capability; write one such as example.com/cap/admin", name)
		}
		caps = append(caps, name)
	}
	return caps, nil
}

func (r Rule) frontend() string {
	if r.Reply == Stream && r.TLS {
		return fmt.Sprintf("tls/%d", r.Port)
	} else if r.Reply == Stream {
		return fmt.Sprintf("tcp/%d", r.Port)
	}
	scheme, host := "http", cmp.Or(r.Host, "*")
	if r.TLS {
		scheme = "https"
	}
	if r.TLS && r.Port != 443 || !r.TLS && r.Port != 80 {
		host += ":" + strconv.Itoa(int(r.Port))
	}
	text := scheme + "://" + host + r.Path
	if r.Match != Prefix {
		text += " (" + string(r.Match) + ")"
	}
	return text
}
