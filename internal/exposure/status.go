package exposure

import (
	"net/netip"
	"slices"
	"time"
)

// Status is what a running appliance reports. Its JSON form is a public format.
type Status struct {
	Version string `json:"version"`
	Ready   bool   `json:"ready"`
	Engine  string `json:"engine"`
	// Firewall is set for the kernel engine.
	Firewall  string       `json:"firewall,omitempty"`
	Hostname  string       `json:"hostname"`
	FQDN      string       `json:"fqdn"`
	Addresses []netip.Addr `json:"addresses"`
	// Leader is present only among replicas that share a Lease.
	Leader    *bool       `json:"leader,omitempty"`
	VIPs      []VIPStatus `json:"vips"`
	Exposures []Exposure  `json:"exposures"`
	Peers     []Peer      `json:"peers"`
	Problems  []Problem   `json:"problems"`
	// Apps has the worst first.
	Apps []AppStatus `json:"apps"`
	// Nodes is present only where each object has one. The name and the addresses above are those of the home node, if it runs.
	Nodes []NodeStatus `json:"nodes,omitzero"`
	// Pods is present only where several share the nodes. The one that has answered comes first.
	Pods []PodStatus `json:"pods,omitzero"`
}

// PodStatus describes one of the pods that share the nodes.
type PodStatus struct {
	Name  string `json:"name"`
	Ready bool   `json:"ready"`
	// Leads is set for the one that keeps the list of nodes, and has the home node.
	Leads bool `json:"leads"`
}

// VIPStatus says whether this node serves a VIP.
type VIPStatus struct {
	Name VIP `json:"name"`
	// FQDN is set for a Service.
	FQDN      string       `json:"fqdn,omitempty"`
	Addresses []netip.Addr `json:"addresses"`
	State     State        `json:"state"`
}

// NodeStatus describes the node of one app.
type NodeStatus struct {
	// Object is the app's holder. Objects has that first, and then the others.
	Object    string       `json:"object"`
	Objects   []string     `json:"objects,omitempty"`
	Hostname  string       `json:"hostname"`
	FQDN      string       `json:"fqdn"`
	Addresses []netip.Addr `json:"addresses"`
	Ready     bool         `json:"ready"`
	Peers     []Peer       `json:"peers"`
	// Pod has the node, where several share them.
	Pod string `json:"pod,omitempty"`
	// ForgetAt is set once the object has gone. The node is removed then, if all runs well meanwhile.
	ForgetAt time.Time `json:"forgetAt,omitzero"`
	// Kept is set instead while the object only seems to have gone, and says why.
	Kept string `json:"kept,omitempty"`
}

// Forgotten is the answer to a request to forget a node.
type Forgotten struct {
	Name string `json:"forgotten"`
}

// Report is what became of one node's Spec. It is for those who record that elsewhere.
type Report struct {
	Revision uint64
	Plan     *Plan
	// Objects are those of the node's app, the holder first.
	Objects []string
	// NodeID is control's stable name for the node.
	NodeID   string
	Problems []Problem
	// Incomplete is the Spec's.
	Incomplete bool
	// Follower is set while another replica speaks for this one.
	Follower bool
	// Draining is set from SIGTERM on. What was recorded until then still holds.
	Draining bool
}

// Has reports whether there is a Problem with one of the reasons.
func (r Report) Has(reasons ...Reason) bool {
	return slices.ContainsFunc(r.Problems, func(p Problem) bool { return slices.Contains(reasons, p.Reason) })
}

// State says whether an exposure carries traffic.
type State string

// The states.
const (
	Serving       State = "serving"
	NoBackend     State = "no-backend"
	Down          State = "backend-down"
	NotApproved   State = "not-approved"
	Standby       State = "standby"
	NoCertificate State = "no-certificate"
	NoAddress     State = "no-address"
	NotListening  State = "not-listening"
	Refused       State = "refused"
)

// Exposure describes one frontend and where it leads.
type Exposure struct {
	Origin Origin `json:"origin"`
	// App is that of its AppStatus.
	App      string     `json:"app,omitempty"`
	VIP      VIP        `json:"vip,omitzero"`
	Frontend string     `json:"frontend"`
	Backends []Endpoint `json:"backends"`
	// Resolved holds the addresses in use, when a backend is a DNS name or a Service's address.
	Resolved []Endpoint `json:"resolved,omitempty"`
	// Scheme is how an HTTP backend is spoken to.
	Scheme Scheme `json:"scheme,omitempty"`
	// Reply is set for an HTTP rule that answers by itself.
	Reply Reply `json:"reply,omitempty"`
	// Funnel holds the path prefixes that are open to the internet.
	Funnel []string `json:"funnel,omitempty"`
	// Policy names the kinds of check that a request must pass.
	Policy []string `json:"policy,omitempty"`
	State  State    `json:"state,omitempty"`
}

// Path says how packets reach a peer.
type Path string

// The paths.
const (
	Direct  Path = "direct"
	Relayed Path = "relayed"
)

// Peer is a node that has exchanged traffic with this one.
type Peer struct {
	Name      string       `json:"name"`
	Addresses []netip.Addr `json:"addresses"`
	Path      Path         `json:"path"`
	// Via is the peer's endpoint, or the relay.
	Via     string `json:"via"`
	Active  bool   `json:"active"`
	RxBytes int64  `json:"rxBytes"`
	TxBytes int64  `json:"txBytes"`
}

// Identity is who a peer is. A host behind a subnet router has the zero Identity.
type Identity struct {
	Node string
	// Tags is comma-separated. A tagged node has no user.
	Tags                 string
	Login, Name, Picture string
	// Caps is a JSON object of the capabilities that were asked for and granted.
	Caps string
	// NodeCaps is the same at the node's own address. Only the Kubernetes API on a VIP asks for it.
	NodeCaps string `json:"-"`
	// Addrs are the node's own, of each family. Either may be missing.
	Addrs [2]netip.Addr `json:"-"`
}

// Logging is what a running appliance logs. In a change, a field that is left out stays as it is.
type Logging struct {
	Level     string `json:"logLevel,omitempty"`
	AccessLog *bool  `json:"accessLog,omitempty"`
}
