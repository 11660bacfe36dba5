package exposure

import "strings"

// NodeHost stands for a Site's own name where a Spec cannot know it.
const NodeHost = "@"

// NodeName stands for the node's FQDN in the text of an Action.
const NodeName = "${TS_CERT_DOMAIN}"

// Rule routes HTTP requests.
type Rule struct {
	Origin Origin
	// Host is a lower-case name, a *.wildcard, NodeHost, or empty for any host.
	Host    string
	Match   Match
	Reach   Reach
	Filters Filters
	Action  Action
}

// Denies reports whether the Rule only keeps its requests from wider ones.
func (r Rule) Denies() bool { return r.Action.Reply() == ReplyDeny }

// Backends returns those of a Proxy.
func (r Rule) Backends() []Backend {
	proxy, _ := r.Action.(Proxy)
	return proxy.Backends
}

// PathKind is how a Rule's path is compared with a request's.
type PathKind string

// The kinds of path, in order of precedence.
const (
	Exact  PathKind = "exact"
	Prefix PathKind = "prefix"
	// Default takes the requests that no other rule matches.
	Default PathKind = "default"
)

// Match says which of a host's requests a Rule takes.
type Match struct {
	Kind PathKind
	// Path is percent-decoded. A prefix has no trailing slash, unless it is "/".
	Path string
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

// Filters change a request on its way to a backend.
type Filters struct {
	// AppCaps are the peer capabilities to pass on.
	AppCaps []string
	Mount   Mount
	// NameServer adds a Server header to an answer that has none.
	NameServer bool
}

// Mount takes From off a request's path, puts To before the rest, and adds Query. To is percent-encoded.
type Mount struct{ From, To, Query string }

// Action is what a Rule does with a request. It is one of the types below.
type Action interface{ Reply() Reply }

type (
	// Proxy passes the request on. With no endpoint to go to, it answers 503.
	Proxy struct{ Backends []Backend }
	// Redirect sends the client to Location, in which ${HOST} and ${REQUEST_URI} are the request's.
	Redirect struct {
		Location string
		Code     int
	}
	// ToHTTPS sends the client to the same URL over HTTPS: with 301, or with 308 to keep the method.
	ToHTTPS struct{ KeepMethod bool }
	// Respond answers with a text.
	Respond struct{ Text string }
	// Files serves a file or a directory at the path Mount.
	Files struct{ Root, Mount string }
	// Deny answers 403, so that a request which must not be served does not fall through to a wider rule.
	Deny struct{}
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
		a.Location = strings.ReplaceAll(a.Location, NodeName, fqdn)
		return a
	case Respond:
		return Respond{strings.ReplaceAll(a.Text, NodeName, fqdn)}
	case Files:
		a.Root = strings.ReplaceAll(a.Root, NodeName, fqdn)
		return a
	}
	return action
}
