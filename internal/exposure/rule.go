package exposure

import (
	"slices"
	"strings"
)

// NodeHost stands for a Site's own name where a Spec cannot know it.
const NodeHost = "@"

// NodeName stands for the node's FQDN in the text of an Action.
const NodeName = "${TS_CERT_DOMAIN}"

// Rule routes HTTP requests.
type Rule struct {
	Origin Origin
	// Host is a lower-case name, a *.wildcard, NodeHost, or empty for any host.
	Host string
	// ManyLabels makes a wildcard Host cover names of any depth.
	ManyLabels bool
	Match      Match
	// OpenEnded is set if the author may have meant all that begins with the path, as nginx reads it.
	OpenEnded bool
	// EndsInSlash is set if a prefix was written so. nginx counts that in its length.
	EndsInSlash bool
	// When holds what else a request must have.
	When []Condition
	// Priority decides between rules for the same host whose paths fit equally well: the higher wins, and then the older.
	Priority int64
	Reach    Reach
	// Policy is nil if all who can reach the Rule are served.
	Policy *Policy
	// Unenforced is set if the Rule may ask for a policy that cannot be read. Its Guard then admits nobody.
	Unenforced bool
	// SparesOtherHosts is for the Guard that it leaves.
	SparesOtherHosts bool
	Filters          Filters
	Action           Action
}

// Denies reports whether the Rule only keeps its requests from wider ones.
func (r Rule) Denies() bool { return r.Action.Reply() == ReplyDeny }

// Backends returns those of a Proxy.
func (r Rule) Backends() []Backend {
	proxy, _ := r.Action.(Proxy)
	return proxy.Backends
}

// AllBackends also returns those of its mirrors and its policy.
func (r Rule) AllBackends() []Backend {
	return slices.Concat(r.mirrorBackends(), r.Policy.backends(), r.Backends())
}

func (r Rule) mirrorBackends() (backends []Backend) {
	if r.Filters.Edits != nil {
		for _, mirror := range r.Filters.Edits.Mirrors {
			backends = append(backends, mirror.Backend)
		}
	}
	return backends
}

func (p *Policy) backends() (backends []Backend) {
	for part := range p.Chain {
		if part.LoginPath().Host != "" {
			backends = append(backends, part.Forward.Backend)
		}
	}
	return backends
}

// Part is where in a request a Condition looks.
type Part string

// The parts, in order of precedence.
const (
	InMethod Part = "method"
	InHeader Part = "header"
	InQuery  Part = "query"
)

// Condition is a value that a request must have. With IsPattern, it is an RE2 pattern.
type Condition struct {
	Part        Part
	Name, Value string
	IsPattern   bool
}

// PathKind is how a Rule's path is compared with a request's.
type PathKind string

// The kinds of path, in order of precedence.
const (
	Exact PathKind = "exact"
	// Pattern is in RE2's syntax, with its own anchors.
	Pattern PathKind = "pattern"
	Prefix  PathKind = "prefix"
	// Default takes the requests that no other rule matches.
	Default PathKind = "default"
)

// NginxAnchor starts the Pattern for a path of ingress-nginx's, which ignores case and may end anywhere.
const NginxAnchor = "(?is)^"

// Match says which of a host's requests a Rule takes.
type Match struct {
	Kind PathKind
	// Path is percent-decoded. A prefix has no trailing slash, unless it is "/".
	Path string
	// First is tried before the host's other prefixes and patterns. It stands in for a path that is
	// restricted and cannot be read, so its Guard has no holes.
	First bool
}

// Reach says who is served, besides the tailnet.
type Reach struct {
	// Cluster serves callers on the host's own address.
	Cluster bool
	// Funnel holds the path prefixes that are open to the internet.
	Funnel []string
	// FunnelHosts, if set, are the names that Funnel is allowed for. The node must have one.
	FunnelHosts []string
}

// Action is what a Rule does with a request. It is one of the types below.
type Action interface{ Reply() Reply }

type (
	// Proxy passes the request on to one of its Backends. With no endpoint to go to, it answers 503.
	Proxy struct{ Backends []Backend }
	// Redirect sends the client to Location.
	Redirect struct {
		Location Template
		Code     int
	}
	// Relocate sends the client to the path that the Filters give. What it leaves empty stays as it is.
	Relocate struct {
		Scheme, Host string
		Port         uint16
		Code         int
	}
	// ToHTTPS sends the client to the same path over HTTPS, at a name that has a certificate: with 301, or with 308 to keep the method.
	ToHTTPS struct{ KeepMethod bool }
	// Respond answers with a text.
	Respond struct{ Text string }
	// Files serves a file or a directory at the path Mount.
	Files struct{ Root, Mount string }
	// Deny answers 403, so that a request which must not be served does not fall through to a wider rule.
	// It leaves a Guard that closes its place, unless it is for OnlyThisPort.
	Deny struct{ OnlyThisPort bool }
)

// ProxyTo returns a Proxy with one Backend.
func ProxyTo(backend Backend) Proxy { return Proxy{Backends: []Backend{backend}} }

// Reply names, in a Status, what serves an exposure other than an HTTP backend or an engine.
type Reply string

// The replies.
const (
	ReplyToHTTPS  Reply = "redirect"
	ReplyDeny     Reply = "deny"
	ReplyText     Reply = "text"
	ReplyRedirect Reply = "location"
	ReplyFiles    Reply = "files"
	ReplyStream   Reply = "stream"
	ReplyEgress   Reply = "egress"
	ReplyPod      Reply = "pod"
)

func (Proxy) Reply() Reply    { return "" }
func (Redirect) Reply() Reply { return ReplyRedirect }
func (Relocate) Reply() Reply { return ReplyRedirect }
func (ToHTTPS) Reply() Reply  { return ReplyToHTTPS }
func (Respond) Reply() Reply  { return ReplyText }
func (Files) Reply() Reply    { return ReplyFiles }
func (Deny) Reply() Reply     { return ReplyDeny }

// hasContent reports whether the Rule gives the client something, and not only turns it away.
func (r Rule) hasContent() bool { return !r.Denies() && r.Action.Reply() != ReplyToHTTPS }

// withNodeName spells out NodeName.
func withNodeName(action Action, fqdn string) Action {
	switch a := action.(type) {
	case Redirect:
		a.Location = Template(strings.ReplaceAll(string(a.Location), NodeName, fqdn))
		return a
	case Respond:
		return Respond{strings.ReplaceAll(a.Text, NodeName, fqdn)}
	case Files:
		a.Root = strings.ReplaceAll(a.Root, NodeName, fqdn)
		return a
	}
	return action
}
