package exposure

import (
	"maps"
	"net/netip"
	"slices"
)

// Outcome is what became of one object. Status writers only render it.
type Outcome struct {
	// Accepted is set if clients can reach some of what the object asks for.
	Accepted bool
	// Named is set if a host name leads to one of its rules: its own, or the Site's.
	Named bool
	// VIPs is empty for an object on the node's own addresses.
	VIPs []VIPOutcome
	// Ports are those of its rules.
	Ports []uint16
	// Uncertified are its virtual hosts that have no certificate.
	Uncertified []Origin
	// DNAT is the backend that gets every port.
	DNAT     string
	Routes   []netip.Prefix
	ExitNode bool
	// Fault is its first Problem that is no warning. Only a Report fills it in.
	Fault *Problem
	// Node is the ID of the one that it is on. Only a FleetReport fills it in.
	Node string
}

// VIPOutcome has the fields of a PlannedSite that say where an object is.
type VIPOutcome struct {
	VIP              VIP
	State            VIPState
	FQDN             string
	Addrs, Published []netip.Addr
}

// Outcomes returns the Plan's, with each object's fault.
func (r Report) Outcomes() map[string]Outcome {
	outcomes := map[string]Outcome{}
	maps.Copy(outcomes, r.Plan.Outcomes)
	for _, p := range r.Problems {
		// Status says where an object is served, and not whether its backend is alive.
		if outcome := outcomes[p.Object]; !p.Warning && p.Reason != BackendDown && outcome.Fault == nil {
			outcome.Fault = &p
			outcomes[p.Object] = outcome
		}
	}
	return outcomes
}

// Outcomes returns those of all nodes. An object that joins others, as a route does, has that of a node where it has a fault, if any.
func (r FleetReport) Outcomes() map[string]Outcome {
	all := r.Nodes[Home].Outcomes()
	hasNode := map[string]bool{}
	for _, node := range r.Nodes {
		for _, object := range node.Objects {
			hasNode[object] = true
		}
	}
	for _, key := range slices.Sorted(maps.Keys(r.Nodes)) {
		if key == Home {
			continue
		}
		own := r.Nodes[key].Outcomes()
		for object, outcome := range own {
			if !hasNode[object] && all[object].Fault == nil {
				outcome.Node = key
				all[object] = outcome
			}
		}
		for _, object := range r.Nodes[key].Objects {
			outcome := own[object]
			outcome.Node = key
			all[object] = outcome
		}
	}
	for object, problem := range r.Copies {
		all[object] = Outcome{Fault: &problem}
	}
	return all
}

func (o *Outcome) accept(site *PlannedSite) {
	o.Accepted = true
	if site.IsVIP() && !slices.ContainsFunc(o.VIPs, func(v VIPOutcome) bool { return v.VIP == site.VIP }) {
		o.VIPs = append(o.VIPs, VIPOutcome{site.VIP, site.State, site.FQDN, site.Addrs, site.Published})
	}
}

// recordSite credits each object with what it has at a Site that is complete.
func (c *compiler) recordSite(site *PlannedSite, asked Site) {
	c.recordVirtualHosts(site, asked)
	for _, l := range site.Listeners {
		if !l.isShared() {
			continue // a route's status follows from its Gateway's
		}
		for _, r := range l.Rules {
			if !r.Denies() && site.Reaches(l.TLS, r.Rule) {
				c.recordRule(site, l.Port, r.Rule)
			}
		}
		for _, stream := range slices.Concat(l.Streams, l.namedStreams()) {
			c.recordStream(site, stream)
		}
	}
	for _, stream := range site.Streams {
		c.recordStream(site, stream)
	}
}

func (c *compiler) recordRule(site *PlannedSite, port uint16, r Rule) {
	outcome := c.plan.Outcomes[r.Origin.Object]
	if !slices.Contains(outcome.Ports, port) {
		outcome.Ports = append(outcome.Ports, port)
	}
	if r.hasContent() { // a redirect to HTTPS alone leads nowhere
		outcome.accept(site)
		outcome.Named = outcome.Named || r.Host != "" || site.OwnersOf(site.FQDN).AdmitHostless(r.Origin.Object)
	}
	c.plan.Outcomes[r.Origin.Object] = outcome
	for _, b := range r.Backends() {
		if b.Canary != nil {
			c.plan.Outcomes[b.Canary.Object] = outcome
		}
	}
}

func (c *compiler) recordStream(site *PlannedSite, stream PlannedStream) {
	outcome := c.plan.Outcomes[stream.Object]
	outcome.accept(site)
	outcome.Named = outcome.Named || stream.Host != ""
	if stream.Port == 0 {
		outcome.DNAT = joinEndpoints(c.plan.PoolOf(&stream).Endpoints, 1)
	}
	c.plan.Outcomes[stream.Object] = outcome
}

func (c *compiler) recordRoute(r Route) {
	outcome := c.plan.Outcomes[r.Origin.Object]
	outcome.Accepted = true
	if r.Prefix.Bits() == 0 {
		outcome.ExitNode = true
	} else {
		outcome.Routes = append(outcome.Routes, r.Prefix)
	}
	c.plan.Outcomes[r.Origin.Object] = outcome
}
