package exposure

import (
	"cmp"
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
	// MintsKeys is set if nodes log in with an OAuth client, and so get just the tags that they ask for. An auth key may bring more.
	MintsKeys bool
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

// Assign joins the Specs of all sources, and gives each Object its node and its addresses. Nothing is stored, so in a conflict the first wins.
func (p Placement) Assign(specs ...Spec) Fleet { return p.assign(specs, Stored{}) }

// placed is an Object while it is assigned.
type placed struct {
	Object
	// age is its place among all objects, the oldest first.
	age      int
	getsNode bool
	// vips are the addresses that it gets. With none, those are its node's.
	vips []VIP
}

func (o *placed) isOnService() bool { return len(o.vips) > 0 && o.vips[0].Service != "" }

// report puts a Problem first, since an object's status shows its first.
func (o *placed) report(p Problem) { o.Problems = slices.Concat([]Problem{p}, o.Problems) }

func (o *placed) denyAddress(why Problem) {
	o.Address, o.vips = Address{Unusable: true}, nil
	o.report(why)
}

// assignment is the work of one Assign.
type assignment struct {
	Placement
	objects    []*placed
	ledger     *ledger
	identities identities
	storage    *storage
	homeNames  []string
	// defaultHomeName is the one that the home node gets if nothing names it.
	defaultHomeName string
	givesServices   bool
}

func (p Placement) newAssignment(all Spec, stored Stored) *assignment {
	a := &assignment{Placement: p, identities: newIdentities(stored.Nodes), storage: newStorage(stored.Nodes), homeNames: stored.HomeNames}
	a.defaultHomeName, a.givesServices = cmp.Or(all.DefaultHostname, DefaultHostname), all.GivesServices
	isBroken := make(map[string]bool, len(all.Objects))
	for i, o := range all.Objects {
		if o.Name.IsUnreadable && o.Name.IsHost {
			o.Site = o.withoutName()
		}
		if o.Name.IsUnreadable && p.GivesNode(o) {
			a.keepName(&o, stored.Holdings)
		}
		a.objects = append(a.objects, &placed{Object: o, age: i, getsNode: p.GivesNode(o)})
		isBroken[o.Origin.Object] = !o.Forbidden && (!o.Serves() || o.Address.Unusable)
	}
	isStalled := func(object string) bool {
		broken, isThere := isBroken[object]
		return broken || !isThere && (all.Inventory.IsPartial || all.Inventory.Stalled[object] || all.Inventory.Held[object] != "")
	}
	a.ledger = newLedger(slices.Concat(stored.Holdings, a.identities.holdings()), isStalled)
	a.ledger.isBroken = isBroken
	return a
}

func (p Placement) assign(specs []Spec, stored Stored) Fleet {
	all := joinSpecs(specs)
	fleet := Fleet{Addresses: map[string][]VIP{}, Copies: all.dropCopies()}
	if p.HTTPRedirect {
		all.RedirectToHTTPS(Origin{Field: "--http-redirect"})
	}
	fleet.Shared = all
	fleet.Shared.Node, fleet.Shared.Objects, fleet.Shared.Problems = Node{}, nil, nil
	if p.NodePerObject { // the home node may not run, and its readiness does not depend on others' objects
		fleet.Shared.Problems, all.Problems = all.Problems, nil
	}

	a := p.newAssignment(all, stored)
	apps := a.settleNames(a.gather())
	a.settleAddresses()
	for _, app := range apps {
		app.refuseFurtherGateways()
	}
	a.settleOwnHosts(apps)
	a.settleDomains()
	a.identify(apps)
	a.settlePlaces(apps)

	var atHome []*placed
	for _, o := range a.objects {
		fleet.Addresses[o.Origin.Object] = o.vips
		if o.Address.Service != nil {
			fleet.Shared.Services = append(fleet.Shared.Services, p.serviceOf(o))
		}
		if !o.getsNode {
			atHome = append(atHome, o)
		}
	}
	if home := a.homeOf(all, atHome); !p.NodePerObject || p.KeepsHome || home.Serves() {
		fleet.Nodes = append(fleet.Nodes, home)
	} else {
		fleet.Shared.Problems = append(fleet.Shared.Problems, home.Problems...)
	}
	for _, app := range apps {
		fleet.add(a.nodeOf(app))
	}
	fleet.findNamedLogins()
	fleet.Shared.Problems = Compile(Spec{Problems: fleet.Shared.Problems}, Facts{}).Problems // each once
	fleet.Holdings = append(stored.ruleHoldings(all.Inventory), a.ledger.holdings()...)
	return fleet
}

func (p Placement) serviceOf(o *placed) Service {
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

// Assigner assigns again and again, and remembers who holds what. A change of endpoints alone costs it only the Pools.
type Assigner struct {
	Placement Placement
	// Stored may be changed between calls. That takes effect when a Spec changes, or after Reconsider.
	Stored Stored

	specs []Spec
	fleet Fleet
}

// Reconsider makes the next Assign start afresh from what is Stored.
func (a *Assigner) Reconsider() { a.specs = nil }

// Assign is like that of the Placement, except that a holder keeps what it has.
func (a *Assigner) Assign(specs ...Spec) Fleet {
	if a.specs != nil && slices.EqualFunc(a.specs, specs, sameButForPools) {
		a.fleet.Shared.Pools = joinPools(specs)
	} else {
		a.fleet = a.Placement.assign(specs, a.Stored)
		if !a.fleet.Shared.Incomplete {
			a.Stored.Holdings = a.fleet.Holdings
		}
	}
	a.specs = specs
	return a.fleet
}

// sameButForPools is quick for the slices that two Specs share.
func sameButForPools(a, b Spec) bool {
	a.Pools, b.Pools = nil, nil
	return a.Revision == b.Revision && reflect.DeepEqual(a, b)
}
