package exposure

import (
	"cmp"
	"fmt"
	"slices"
)

// nodeOf returns an app's node. The holder's tags stand, and Compile refuses the members that ask for others.
func (a *assignment) nodeOf(app *app) FleetNode {
	holder := app.holder()
	n := FleetNode{ID: app.id, File: holder.Origin.File, Refused: app.isRefused, listsNoMore: app.listsNoMore}
	n.Hostname, n.DefaultHostname, n.DefaultTags = app.name, holder.Name.Default, []string{DefaultTag}
	n.Joining = holder.Joining
	n.NamedBy = cmp.Or(holder.Name.Origin, holder.Origin)
	if app.name != app.label {
		n.Alias = app.label
	}
	n.Tags = a.wantedTags(app)
	if stored := a.identities.nodes[app.id]; len(holder.ownTags()) == 0 && stored.Name != "" && !slices.Equal(stored.Tags, n.Tags) {
		n.Tags = a.Tags
	}
	n.TagLimit = a.tagLimit(app, a.identities.nodes[app.id])
	for _, o := range app.members {
		n.TagLimit.Objects = append(n.TagLimit.Objects, o.Origin)
		n.Objects = append(n.Objects, o.Origin.Object)
		a.noteAskedTags(&n.Node, o)
		n.expose(o)
	}
	return n
}

func (n *FleetNode) expose(o *placed) {
	n.Problems = append(n.Problems, o.Problems...)
	n.Routes = append(n.Routes, o.Routes...)
	if !o.Address.Unusable {
		n.Expose(o.Site, o.vips...)
	}
}

func (a *assignment) noteAskedTags(n *Node, o *placed) {
	if a.IgnoreTags || o.Address.Unusable {
		return
	}
	for _, asked := range o.Tags {
		if o.Address.Service != nil {
			asked.Service = o.Address.Service.Name
		}
		n.AskedTags = append(n.AskedTags, asked)
	}
}

func (a *assignment) homeOf(all Spec, objects []*placed) FleetNode {
	home := FleetNode{Node: all.Node, Problems: all.Problems}
	a.takeTags(&home.Node, objects)
	a.takeName(&home.Node, objects)
	a.divide(objects, a.namesOf(home.Node))
	for _, o := range objects {
		a.noteAskedTags(&home.Node, o)
		home.expose(o)
	}
	a.reserveHosts(&home.Node)
	if len(a.Tags) > 0 {
		home.Tags = a.Tags
	}
	if err := home.CheckExitNodes(); err != nil {
		home.Problems = append(home.Problems, ProblemFrom(Origin{}, ExitNodeUnavailable, err))
		home.Routes = slices.DeleteFunc(home.Routes, func(r Route) bool { return r.Prefix.Bits() == 0 })
	}
	home.Provisional = home.Provisional && !home.Serves()
	return home
}

// namesOf returns all that the home node is called, as far as that is known.
func (a *assignment) namesOf(home Node) (names []string) {
	for _, name := range a.homeNames {
		names = append(names, shortened(name))
	}
	if len(names) == 0 && a.Hostname == "" && home.Hostname == "" {
		names = append(names, home.DefaultHostname)
	}
	return append(names, a.Hostname, home.Hostname)
}

// chooser returns the object whose wish for the home node counts, or nil. Those that are served there with
// no wish of their own keep newcomers from other namespaces from changing it.
func (a *assignment) chooser(kind AssetKind, wishing, others []*placed) *placed {
	asset := Asset{Kind: kind}
	var bids []bid
	for i, o := range slices.Concat(wishing, others) {
		if i < len(wishing) || o.Serves() && !o.Address.Unusable && !o.isOnService() {
			b := o.bid(asset)
			b.isWeak = i >= len(wishing)
			bids = append(bids, b)
		}
	}
	a.ledger.settle(bids, kind)
	holder, _ := a.ledger.holderOf(asset)
	i := slices.IndexFunc(wishing, func(o *placed) bool { return o.Origin.Object == holder.Object })
	if i < 0 {
		i = slices.IndexFunc(wishing, func(o *placed) bool { return a.ledger.has(o.Object, asset) })
	}
	if i < 0 {
		return nil
	}
	return wishing[i]
}

// takeTags has the home node ask for an object's tags.
func (a *assignment) takeTags(home *Node, objects []*placed) {
	var asking []*placed
	for _, o := range objects {
		if len(o.ownTags()) > 0 && !a.IgnoreTags && !o.Address.Unusable && o.Address.Service == nil {
			asking = append(asking, o)
		}
	}
	if o := a.chooser(assetHomeTags, asking, objects); o != nil && len(home.Tags) == 0 {
		home.Tags = o.ownTags()
	}
}

// mayName is false of an object that will not be served under the home node's name.
func (a *assignment) mayName(home Node, o *placed) bool {
	if o.isOnService() || a.NodePerObject && o.Address.Exclusive {
		return false
	}
	// An object whose name is a host keeps it even if it is refused, or refusing it would rename the node.
	tags := o.ownTags()
	return a.IgnoreTags || o.Address.Unusable || len(tags) == 0 || o.Name.IsHost || slices.Equal(tags, home.Tags) || slices.Equal(tags, TagSet(a.Tags))
}

// takeName names the home node after one of its objects. Each that asks for another name gets a Problem.
func (a *assignment) takeName(home *Node, objects []*placed) {
	var named []*placed
	for _, o := range objects {
		if a.mayName(*home, o) {
			home.DefaultHostname = cmp.Or(home.DefaultHostname, o.Name.Default)
			if o.Name.Label != "" && !o.Address.Unusable {
				named = append(named, o)
			}
		}
	}
	slices.SortStableFunc(named, func(x, y *placed) int {
		return cmp.Or(compareBools(x.Name.Label != a.Hostname, y.Name.Label != a.Hostname), compareBools(x.Name.Yields, y.Name.Yields))
	})
	allowed, why := a.namesOf(*home), "another namespace is served under the node's present name"
	if holder := a.chooser(assetHomeName, named, objects); holder != nil {
		home.Hostname, allowed = holder.Name.Label, []string{holder.Name.Label, a.Hostname}
		why = fmt.Sprintf("%s has asked for %q", holder.Name.Origin.Whole(), holder.Name.Label)
		home.NamedBy = holder.Name.Origin
	}
	for _, o := range named {
		if slices.Contains(allowed, o.Name.Label) {
			continue
		}
		o.report(NewProblem(o.Name.Origin, IdentityConflict, fmt.Sprintf("it asks for the hostname %q, but %s", o.Name.Label, why),
			"give each object a node with --node-per-object, or a Tailscale Service with --service-per-object; or make them agree"))
		if o.Name.IsHost {
			o.Site = o.withoutName()
		}
	}
}
