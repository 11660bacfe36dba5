package exposure

import (
	"cmp"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
)

// Placement is the admin's word on where objects go.
type Placement struct {
	// Hostname names the home node. An object that asks for it wins over older ones.
	Hostname string
	// Tags are the home node's, and those of each other node whose object asks for none.
	Tags []string
	// IgnoreTags reads no object's tags.
	IgnoreTags bool
	// NodePerObject gives each object a node, up to MaxNodes. The home node then runs only while
	// it has something to serve, unless KeepsHome is set.
	NodePerObject, KeepsHome bool
	MaxNodes                 int
	// VIPs are for the objects on the home node that ask for no address.
	VIPs []VIP
	// VIPPool has the addresses of the exclusive objects that ask for none. It may be invalid.
	VIPPool netip.Prefix
	// HTTPRedirect sends port 80 to HTTPS for every TLS host.
	HTTPRedirect bool
}

// GivesNode reports whether an object is to have a node of its own.
func (p Placement) GivesNode(o Object) bool {
	return p.NodePerObject && !o.StaysHome && o.Address.Service == nil && !p.UsesPool(o.Address)
}

// UsesPool reports whether an object that asks for an Address gets one from the pool.
func (p Placement) UsesPool(a Address) bool {
	return a.Exclusive && len(a.VIPs) == 0 && a.Service == nil && p.VIPPool.IsValid()
}

// Assign joins the Specs of all sources, and gives each Object its node and its addresses. In a conflict the first wins.
func (p Placement) Assign(specs ...Spec) Fleet { return p.assign(specs, nil) }

// assign takes the last Fleet's Addresses, so that each object keeps the one that it has from the pool.
func (p Placement) assign(specs []Spec, last map[string][]VIP) Fleet {
	all := joinSpecs(specs)
	copies := all.dropCopies()
	if p.HTTPRedirect {
		all.RedirectToHTTPS(Origin{Field: "--http-redirect"})
	}
	fleet := Fleet{Shared: all, Addresses: map[string][]VIP{}, Copies: copies}
	fleet.Shared.Node, fleet.Shared.Objects, fleet.Shared.Problems = Node{}, nil, nil
	if p.NodePerObject { // the home node may not run, and its readiness does not depend on others' objects
		fleet.Shared.Problems, all.Problems = all.Problems, nil
	}

	book := newAddressBook(p, all.Objects, last)
	limits := nodeLimits{most: p.MaxNodes, names: map[string]string{}}
	var atHome []placed
	for _, o := range all.Objects {
		member := book.place(o)
		fleet.Addresses[o.Origin.Object] = member.vips
		if member.Address.Service != nil {
			fleet.Shared.Services = append(fleet.Shared.Services, p.serviceOf(member))
		}
		if !p.GivesNode(o) {
			atHome = append(atHome, member)
			continue
		}
		fleet.add(limits.admit(p.nodeOf(member)))
	}
	home := p.homeOf(all, atHome)
	if !p.NodePerObject || p.KeepsHome || home.Serves() {
		fleet.Nodes = slices.Insert(fleet.Nodes, 0, home)
	} else {
		fleet.Shared.Problems = append(fleet.Shared.Problems, home.Problems...)
	}
	fleet.Shared.Problems = Compile(Spec{Problems: fleet.Shared.Problems}, Facts{}).Problems // each once
	return fleet
}

func (p Placement) serviceOf(o placed) Service {
	service := *o.Address.Service
	service.Refused = o.Address.Unusable || !o.Serves()
	if !p.IgnoreTags {
		service.Tags = o.ownTags()
	}
	if !p.IgnoreTags && len(service.Tags) == 0 {
		service.Tags = []string{DefaultTag}
	}
	return service
}

func (p Placement) nodeOf(o placed) FleetNode {
	n := FleetNode{Object: o.Origin.Object, File: o.Origin.File, Node: Node{DefaultTags: []string{DefaultTag}}}
	p.fill(&n, []placed{o})
	n.Hostname = cmp.Or(n.Hostname, n.DefaultHostname)
	if len(n.Tags) == 0 {
		n.Tags = p.Tags
	}
	return n
}

func (p Placement) homeOf(all Spec, objects []placed) FleetNode {
	home := FleetNode{Node: all.Node, Problems: all.Problems}
	p.fill(&home, objects)
	if len(p.Tags) > 0 {
		home.Tags = p.Tags
	}
	if err := home.CheckExitNodes(); err != nil {
		home.Problems = append(home.Problems, ProblemFrom(Origin{}, ExitNodeUnavailable, err))
		home.Routes = slices.DeleteFunc(home.Routes, func(r Route) bool { return r.Prefix.Bits() == 0 })
	}
	home.Provisional = home.Provisional && !home.Serves()
	return home
}

// fill puts objects on a node, which takes its tags and its name from them.
func (p Placement) fill(n *FleetNode, objects []placed) {
	var named []placed
	for _, o := range objects {
		namesNode := !o.isOnService() && !(p.NodePerObject && n.Object == Home && o.Address.Exclusive)
		if p.takeTags(&n.Node, o) && namesNode {
			n.DefaultHostname = cmp.Or(n.DefaultHostname, o.Name.Default)
			if o.Name.Label != "" && !o.Address.Unusable {
				named = append(named, o)
			}
		}
	}
	conflicts := p.takeName(&n.Node, named)
	for _, o := range objects {
		conflict, isDenied := conflicts[o.Origin.Object]
		if isDenied {
			n.Problems = append(n.Problems, conflict)
		}
		if (isDenied || o.Name.IsUnreadable) && o.Name.IsHost {
			o.Site = o.withoutName()
		}
		n.Problems = append(n.Problems, o.Problems...)
		n.Routes = append(n.Routes, o.Routes...)
		if !o.Address.Unusable {
			n.Expose(o.Site, o.vips...)
		}
	}
}

// takeTags has the node ask for an object's tags, if no older object has given it any. It reports whether the
// object may name the node, which one that will not be served there may not.
func (p Placement) takeTags(n *Node, o placed) (mayName bool) {
	if p.IgnoreTags || o.Address.Unusable {
		return true
	}
	for _, asked := range o.Tags {
		if o.Address.Service != nil {
			asked.Service = o.Address.Service.Name
		}
		n.AskedTags = append(n.AskedTags, asked)
	}
	tags := o.ownTags()
	if len(tags) == 0 || o.Address.Service != nil {
		return true
	}
	if len(n.Tags) == 0 {
		n.Tags = tags
	}
	// An object whose name is a host keeps it even if it is refused, or refusing it would rename the node.
	return o.Name.IsHost || slices.Equal(tags, n.Tags) || slices.Equal(tags, TagSet(p.Tags))
}

// takeName names the node after one of the objects, and returns the Problem of each that asks for another name.
func (p Placement) takeName(n *Node, named []placed) map[string]Problem {
	if len(named) == 0 {
		return nil
	}
	given := slices.IndexFunc(named, func(o placed) bool { return o.Name.Label == p.Hostname })
	holder := named[max(given, 0)].Name
	n.Hostname = holder.Label
	conflicts := map[string]Problem{}
	for _, o := range named {
		if o.Name.Label != holder.Label {
			conflicts[o.Origin.Object] = NewProblem(o.Name.Origin, IdentityConflict,
				fmt.Sprintf("it asks for the hostname %q, but %s has asked for %q", o.Name.Label, holder.Origin.Whole(), holder.Label),
				"give each object a node with --node-per-object, or a Tailscale Service with --service-per-object; or make them agree")
		}
	}
	return conflicts
}

// nodeLimits counts the nodes of objects, and has the first object to ask for each name.
type nodeLimits struct {
	most, running int
	names         map[string]string
}

func (l *nodeLimits) admit(n FleetNode) FleetNode {
	origin := Origin{File: n.File, Object: n.Object}
	n.Refused = !n.Serves()
	if !n.Refused && l.running >= l.most {
		n.Refused = true
		n.Problems = append(n.Problems, NewProblem(origin, NodeLimit,
			fmt.Sprintf("it gets no node, since older objects have reached the limit of %d", l.most),
			"raise --max-nodes and the pod's memory, or give some objects to another appliance"))
	}
	if n.Refused {
		return n
	}
	l.running++
	if first, taken := l.names[n.Hostname]; taken {
		n.Problems = append(n.Problems, NewProblem(origin, IdentityConflict,
			fmt.Sprintf("%s asks for the hostname %q too, so control adds a suffix to one of the two nodes", first, n.Hostname),
			"give each a name of its own, or join the two objects").AsWarning())
	} else {
		l.names[n.Hostname] = n.Object
	}
	return n
}

// Assigner assigns again and again. It remembers the addresses from the pool, and a change of endpoints alone costs it only the Pools.
type Assigner struct {
	Placement Placement

	specs []Spec
	fleet Fleet
}

// Assign is like that of the Placement.
func (a *Assigner) Assign(specs ...Spec) Fleet {
	if slices.EqualFunc(a.specs, specs, sameButForPools) {
		a.fleet.Shared.Pools = joinPools(specs)
	} else {
		a.fleet = a.Placement.assign(specs, a.fleet.Addresses)
	}
	a.specs = specs
	return a.fleet
}

// sameButForPools is quick for the slices that two Specs share.
func sameButForPools(a, b Spec) bool {
	a.Pools, b.Pools = nil, nil
	return a.Revision == b.Revision && reflect.DeepEqual(a, b)
}
