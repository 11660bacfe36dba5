package exposure

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
)

// Outbound is all that leads from the node's host into the tailnet.
type Outbound struct {
	// Egress is in order of precedence.
	Egress []Egress
	// Closed holds the sockets at which the callers of refused objects arrive. They have no Target, and lead nowhere.
	Closed       []Egress
	AcceptRoutes bool
	// ExitNode is the zero Host if none is to be used.
	ExitNode Host
	// AcceptDNS sends the host's own DNS questions to the tailnet's resolver.
	AcceptDNS bool

	// OnDevice puts the node's addresses on a device of the host, whose kernel then gets
	// the ports that no Listener names. ShieldsUp lets no peer open a flow to them.
	OnDevice, ShieldsUp bool
	// Target, if set, gets all that reaches the host from elsewhere. It needs OnDevice.
	Target       Host
	TargetOrigin Origin
}

// Uses reports whether anything is asked for.
func (o Outbound) Uses() bool { return len(o.Egress) > 0 || o.OnDevice }

// Socket is a port of the host. Without an address, it is on all of them.
type Socket struct {
	Protocol Protocol
	Addr     netip.AddrPort
}

// Address returns it as package net takes it.
func (s Socket) Address() string {
	host := ""
	if s.Addr.Addr().IsValid() {
		host = s.Addr.Addr().String()
	}
	return net.JoinHostPort(host, strconv.Itoa(int(s.Addr.Port())))
}

// IsWildcard reports whether it is on every address.
func (s Socket) IsWildcard() bool { return !s.Addr.Addr().IsValid() || s.Addr.Addr().IsUnspecified() }

// EgressRole is what is spoken on an Egress's socket.
type EgressRole string

// The roles.
const (
	// EgressForward carries every flow to one target.
	EgressForward EgressRole = "egress"
	EgressSOCKS5  EgressRole = "socks5"
	EgressHTTP    EgressRole = "http-proxy"
	// EgressDNS answers for the names of the targets.
	EgressDNS EgressRole = "dns"
)

func (r EgressRole) isProxy() bool { return r == EgressSOCKS5 || r == EgressHTTP }

// Egress is a socket on the host whose callers are carried into the tailnet.
type Egress struct {
	Origin Origin
	Role   EgressRole
	Socket Socket
	Target Endpoint
	// ClusterIPs are the addresses of a Kubernetes Service that leads to the Socket.
	ClusterIPs []netip.AddrPort
	// Implied marks one that nobody asked for. Failing to listen on it is no Problem.
	Implied bool
}

// EgressFacts is what only the host and the tailnet can say of an Outbound.
type EgressFacts struct {
	// Sockets says why each could not be had, or holds "" for one that is open.
	Sockets map[Socket]string
	// Targets has the addresses of each target to which the tailnet has a route.
	Targets map[Host]Answer
	// ExitNode is control's name for it. ExitNodeErr says why there is none.
	ExitNode, ExitNodeErr string
}

// PlannedEgress is an Egress with its target found.
type PlannedEgress struct {
	Egress
	// Neither is set until the socket has been tried.
	Listening, Failed bool
	// To is not valid while the target cannot be found.
	To netip.AddrPort
	// Down says why the target's last flow failed, if it did.
	Down string
}

// PlannedOutbound is what a Plan has of an Outbound.
type PlannedOutbound struct {
	Outbound
	Sockets []PlannedEgress
	// TargetAddrs are those of Target, with at most one of each family.
	TargetAddrs []netip.Addr
}

// Settled reports whether every flag's socket is open, and every object's has been tried. One object's fault must not stop the rest.
func (o *PlannedOutbound) Settled() bool {
	return !slices.ContainsFunc(o.Sockets, func(e PlannedEgress) bool {
		return !e.Listening && !e.Implied && (!e.Failed || e.Origin.Object == "")
	})
}

// HasClusterIPs reports whether a Kubernetes Service sends callers here.
func (o *PlannedOutbound) HasClusterIPs() bool {
	return slices.ContainsFunc(o.Sockets, func(e PlannedEgress) bool { return len(e.ClusterIPs) > 0 })
}

// TailnetDNS is the tailnet's DNS settings. Names are in lower case, with no final dot.
type TailnetDNS struct {
	// Domain is that of MagicDNS.
	Domain string
	Search []string
	// Routes has the resolvers of each suffix. One with none has only the names that control lists.
	Routes map[string][]netip.AddrPort
	// Resolvers replace the host's own.
	Resolvers []netip.AddrPort
}

func (c *compiler) outbound(out Outbound) {
	c.plan.Outbound.Outbound = out
	byPort, asked := map[Socket][]Egress{}, map[Socket][]Egress{}
	for _, e := range slices.Concat(out.Egress, out.Closed) {
		asked[e.Socket.anywhere()] = append(asked[e.Socket.anywhere()], e)
	}
	for _, e := range slices.Concat(out.Egress, c.ownPorts(out)) {
		port := e.Socket.anywhere()
		rival := slices.IndexFunc(asked[port], e.wouldMisleadCallersOf)
		i := slices.IndexFunc(byPort[port], e.conflictsWith)
		switch {
		case rival >= 0:
			c.report(NewProblem(e.Origin, PortConflict,
				fmt.Sprintf("the callers of %s arrive at %s %s too, and cannot be told apart, so it is closed to all",
					asked[port][rival].Origin, e.Socket.Protocol, e.Socket.Address()), cureForSharedSocket))
		case i < 0:
			byPort[port] = append(byPort[port], e)
			c.egress(e)
		case !e.Implied:
			c.report(NewProblem(e.Origin, PortConflict,
				fmt.Sprintf("%s %s is already taken by %s, whose target its callers would reach", e.Socket.Protocol, e.Socket.Address(), byPort[port][i].Origin),
				cureForSharedSocket))
		}
	}
	if out.Target != (Host{}) {
		c.plan.Outbound.TargetAddrs = c.findTarget(out.TargetOrigin, out.Target)
	}
	if why := c.facts.Egress.ExitNodeErr; why != "" {
		c.report(NewProblem(Origin{}, ExitNodeUnavailable, fmt.Sprintf("the exit node %s %s, so the internet is not reached", out.ExitNode, why),
			"check its name, that it is approved as an exit node, and that the access rules let this node use one"))
	}
}

const cureForSharedSocket = "give each another port or address; a Service takes them as its targetPort and, in a file, its clusterIP"

// anywhere returns the same port on every address.
func (s Socket) anywhere() Socket {
	return Socket{s.Protocol, netip.AddrPortFrom(netip.Addr{}, s.Addr.Port())}
}

// wouldMisleadCallersOf reports whether e's socket would take other's callers to a target that is not theirs.
func (e Egress) wouldMisleadCallersOf(other Egress) bool {
	return !e.Implied && e.Role == EgressForward && other.Role == EgressForward && e.Target != other.Target && e.conflictsWith(other)
}

func (e Egress) conflictsWith(other Egress) bool {
	if e.Socket == other.Socket {
		return !e.Role.isProxy() || !other.Role.isProxy()
	}
	return e.Socket.IsWildcard() || other.Socket.IsWildcard()
}

// ownPorts lets the host's programs reach what the node serves. The kernel keeps their
// packets for its addresses to itself. A port that some backend has is left to that.
func (c *compiler) ownPorts(out Outbound) (own []Egress) {
	if !out.OnDevice {
		return nil
	}
	var ports []uint16
	for _, l := range c.plan.Listeners {
		ports = append(ports, l.Port)
	}
	for _, s := range c.plan.Streams {
		if s.Protocol == TCP && s.Port != 0 {
			ports = append(ports, s.Port)
		}
	}
	for _, pool := range c.plan.Pools {
		for _, e := range pool.Endpoints {
			ports = slices.DeleteFunc(ports, func(port uint16) bool { return port == e.Port })
		}
	}
	for _, addr := range c.plan.Addrs {
		for _, port := range ports {
			at := netip.AddrPortFrom(addr, port)
			own = append(own, Egress{Role: EgressForward, Socket: Socket{TCP, at}, Target: EndpointAt(at), Implied: true})
		}
	}
	return own
}

func (c *compiler) egress(e Egress) {
	failure, tried := c.facts.Egress.Sockets[e.Socket]
	planned := PlannedEgress{Egress: e, Listening: tried && failure == "", Failed: failure != ""}
	if e.Implied {
		planned.To = e.Socket.Addr
		c.plan.Outbound.Sockets = append(c.plan.Outbound.Sockets, planned)
		return
	}
	if failure != "" {
		c.report(NewProblem(e.Origin, ListenFailed, failure,
			"free the port or choose another; one below 1024 needs the sysctl net.ipv4.ip_unprivileged_port_start=0"))
	}
	if e.Role == EgressForward {
		if addrs := c.findTarget(e.Origin.Whole(), e.Target.Host); len(addrs) > 0 {
			planned.To = netip.AddrPortFrom(addrs[0], e.Target.Port)
		}
		if e.Socket.Protocol == TCP { // only a dial shows it
			planned.Down = c.facts.Down[planned.To]
		}
	}
	if planned.Down != "" {
		c.report(NewProblem(e.Origin.Whole(), BackendDown, fmt.Sprintf("the target %s cannot be reached: %s", e.Target, planned.Down),
			"check that it listens on that port, and that the tailnet's access rules let this node reach it"))
	}
	if object := e.Origin.Object; object != "" {
		outcome, known := c.plan.Outcomes[object]
		outcome.Accepted = (outcome.Accepted || !known) && planned.Listening && planned.To.IsValid()
		c.plan.Outcomes[object] = outcome
	}
	c.plan.Outbound.Sockets = append(c.plan.Outbound.Sockets, planned)
}

func (c *compiler) findTarget(origin Origin, target Host) []netip.Addr {
	answer := c.facts.Egress.Targets[target]
	if answer.Err != "" && len(c.plan.Addrs) > 0 { // before login, the tailnet has said nothing either way
		c.report(NewProblem(origin, TargetUnresolved, fmt.Sprintf("%s: %s", target, answer.Err),
			"check the target, and that the access rules let this node see it; one behind a subnet router needs --accept-routes"))
	}
	return answer.Addrs
}

// TakesPort reports whether a port of the node's own addresses is not left to the host's kernel.
func (p *Plan) TakesPort(proto Protocol, port uint16) bool {
	return p.stream(proto, port) != nil || p.stream(proto, 0) != nil || proto == TCP && (port == p.AdminPort || p.Listener(port) != nil)
}

// HidesAdminPort reports whether the host's kernel would get a flow to dst, were that not the admin port.
func (p *Plan) HidesAdminPort(proto Protocol, dst netip.AddrPort) bool {
	return p.Outbound.OnDevice && proto == TCP && dst.Port() == p.AdminPort && slices.Contains(p.Addrs, dst.Addr())
}

func (d *describer) addOutbound() {
	out := &d.Outbound
	for _, e := range out.Sockets {
		if e.Implied {
			continue
		}
		row := Exposure{Origin: e.Origin, Backends: []Endpoint{}, Reply: ReplyEgress, State: d.state(&d.PlannedSite, e.Listening, NotListening)}
		row.Frontend = fmt.Sprintf("%s %s/%s", e.Role, e.Socket.Protocol, e.Socket.Address())
		if e.Role == EgressForward {
			row.Backends = append(row.Backends, e.Target)
		}
		if e.To.IsValid() && e.Target.Host.Name != "" {
			row.Resolved = []Endpoint{EndpointAt(e.To)}
		}
		if row.State == Serving && e.Role == EgressForward {
			row.State = cmp.Or(stateUnless(e.To.IsValid(), NoBackend), stateUnless(e.Down == "", Down), Serving)
		}
		d.visit(Detail{Exposure: row})
	}
	if out.Target != (Host{}) {
		d.visit(Detail{Exposure: Exposure{
			Origin: out.TargetOrigin, Frontend: "egress *", Backends: []Endpoint{{Host: out.Target}}, Reply: ReplyEgress,
			State: d.state(&d.PlannedSite, len(out.TargetAddrs) > 0, NoBackend),
		}})
	}
	if out.OnDevice && !out.ShieldsUp && d.Whole() == nil {
		for _, frontend := range []string{"tcp/*", "udp/*"} {
			d.visit(Detail{Exposure: Exposure{
				Origin: Origin{Field: "the pod"}, Frontend: frontend, Backends: []Endpoint{}, Reply: ReplyPod, State: d.state(&d.PlannedSite, true, ""),
			}})
		}
	}
}

func stateUnless(ok bool, lack State) State {
	if ok {
		return ""
	}
	return lack
}

// CheckExitNodes fails for a node that would both be an exit node and use one, which Tailscale forbids.
func (n Node) CheckExitNodes() error {
	i := slices.IndexFunc(n.Routes, func(r Route) bool { return r.Prefix.Bits() == 0 })
	if i < 0 || n.Outbound.ExitNode == (Host{}) {
		return nil
	}
	return Mistakef("%s makes this node an exit node, so it cannot use %s as one", n.Routes[i].Origin, n.Outbound.ExitNode).Cure("keep one of the two")
}
