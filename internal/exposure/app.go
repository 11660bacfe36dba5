package exposure

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// app is a name on the tailnet, and all the objects that ask for it. It gets one node.
type app struct {
	// members has the holder first.
	members []*placed
	// label is the name that they ask for. name is the node's, which differs only if the node had it before another took label.
	label, name string
	// id is that of its identity.
	id        string
	isRefused bool
	// listsNoMore is set if its entry in the list of nodes may not grow.
	listsNoMore bool
}

func (a *app) holder() *placed { return a.members[0] }

func (a *app) serves() bool {
	return slices.ContainsFunc(a.members, func(o *placed) bool { return !o.Address.Unusable && o.Serves() })
}

// askedTags returns those of the first member that asks for any.
func (a *app) askedTags() []string {
	for _, o := range a.members {
		if tags := o.ownTags(); len(tags) > 0 {
			return tags
		}
	}
	return nil
}

// refuse gives the app no node, and each member the Problem.
func (a *app) refuse(reason Reason, message, cure string) {
	a.isRefused = true
	for _, o := range a.members {
		o.report(NewProblem(cmp.Or(o.Name.Origin, o.Origin), reason, message, cure))
	}
}

// inNamespace is a name or a host, within one namespace.
type inNamespace struct{ namespace, name string }

// gathering divides objects into apps. Those of different namespaces stay apart.
type gathering struct {
	apps   []*app
	byName map[inNamespace]*app
	byHost map[inNamespace]membership
}

type membership struct {
	app    *app
	member *placed
}

// gather returns the apps, oldest first. An object with no name of its own joins the app that has its host.
func (a *assignment) gather() []*app {
	g := gathering{byName: map[inNamespace]*app{}, byHost: map[inNamespace]membership{}}
	var nameless []*placed
	for _, o := range a.objects {
		if o.getsNode && o.Name.Label != "" {
			g.add(o, g.named(o, o.Name.Label))
		} else if o.getsNode {
			nameless = append(nameless, o)
		}
	}
	for _, o := range nameless {
		host, found := g.withHostOf(o)
		if !found || a.keepsApart(o, host.app) {
			g.add(o, g.named(o, o.Name.Default))
			continue
		}
		o.Address.VIPs = host.member.Address.VIPs
		g.add(o, host.app)
	}
	slices.SortStableFunc(g.apps, func(a, b *app) int { return a.holder().age - b.holder().age })
	return g.apps
}

// named returns the app of the object's namespace that has a name, or a new one.
func (g *gathering) named(o *placed, label string) *app {
	if o.Forbidden {
		label = ""
	}
	key := inNamespace{o.Origin.Namespace(), label}
	if label == "" || g.byName[key] == nil {
		g.byName[key] = &app{label: label, name: label}
		g.apps = append(g.apps, g.byName[key])
	}
	return g.byName[key]
}

func (g *gathering) add(o *placed, to *app) {
	to.members = append(to.members, o)
	if to.label == "" || o.Address.Exclusive {
		return
	}
	for _, host := range append(o.Site.namedHosts(), to.label) {
		key := inNamespace{o.Origin.Namespace(), shortened(host)}
		if g.byHost[key].app == nil {
			g.byHost[key] = membership{to, o}
		}
	}
}

func (g *gathering) withHostOf(o *placed) (_ membership, found bool) {
	if o.Name.IsUnreadable || o.Address.Exclusive || o.Address.Unusable || o.Forbidden {
		return membership{}, false
	}
	for _, host := range o.Site.namedHosts() {
		m := g.byHost[inNamespace{o.Origin.Namespace(), shortened(host)}]
		if m.app != nil && (len(o.Address.VIPs) == 0 || slices.Equal(o.Address.VIPs, m.member.Address.VIPs)) {
			return m, true
		}
	}
	return membership{}, false
}

// namedHosts leaves out the node's own name, which every node has.
func (s Site) namedHosts() (hosts []string) {
	for _, named := range s.Hosts {
		hosts = append(hosts, named.Host)
	}
	for _, g := range s.Guards {
		hosts = append(hosts, g.Host)
	}
	return slices.DeleteFunc(hosts, func(host string) bool { return host == "" || host == NodeHost })
}

// shortened gives a tailnet's short and full names one spelling.
func shortened(host string) string {
	if label, isTailnet := TailnetLabel(host); isTailnet {
		return label
	}
	return host
}

// keepsApart reports whether an object has a node of its own, under other tags than the app's.
func (a *assignment) keepsApart(o *placed, other *app) bool {
	_, hasNode := a.identities.ledBy(o.Origin.Object)
	return hasNode && len(o.ownTags()) > 0 && !slices.Equal(o.ownTags(), a.wantedTags(other))
}

func (a *assignment) wantedTags(of *app) []string {
	if tags := of.askedTags(); len(tags) > 0 && !a.IgnoreTags {
		return tags
	}
	return TagSet(a.Tags)
}

// settleNames gives each name on the tailnet to one namespace. It returns the apps, less those that have joined another's.
func (a *assignment) settleNames(apps []*app) []*app {
	var bids []bid
	appOf, isGiven := map[string]*app{}, map[inNamespace]bool{}
	for _, app := range apps {
		if own := a.identities.nameInPlaceOf(app); own.Alias != "" {
			app.name = own.Name
		}
		for _, o := range app.members {
			appOf[o.Origin.Object] = app
		}
		if given := a.identities.givenTo(app); given != "" {
			isGiven[inNamespace{app.holder().Origin.Namespace(), given}] = true
			bids = append(bids, bid{Holding: app.holder().bid(Asset{Kind: assetName, Name: given}).Holding}) // it cannot be shared
		}
	}
	for _, o := range a.objects {
		if name := o.nameOnTailnet(appOf[o.Origin.Object]); name != "" && !o.Forbidden {
			b := o.bid(Asset{Kind: assetName, Name: name})
			b.isWeak = !o.Serves() || o.getsNode && o.Name.Label == ""
			bids = append(bids, b)
		}
	}
	a.ledger.settle(bids, assetName)

	return slices.DeleteFunc(apps, func(app *app) (hasJoined bool) {
		asset := Asset{Kind: assetName, Name: app.name}
		holder, isHeld := a.ledger.holderOf(asset)
		switch host := appOf[holder.Object]; {
		case app.name == "":
		case a.isAdminsName(app.name), a.isHomeName(app):
			app.refuse(IdentityConflict, fmt.Sprintf("the name %q is the appliance's own", app.name), "choose another")
		case isGiven[inNamespace{app.holder().Origin.Namespace(), app.name}] && len(a.identities.byName[app.name]) == 0:
			app.refuse(IdentityConflict, fmt.Sprintf("control has given the name %q to another app of this namespace", app.name), "choose another")
		case isHeld && holder.owner() == app.holder().Origin.Namespace():
			slices.SortStableFunc(app.members, func(x, y *placed) int {
				return compareBools(x.Origin.Object != holder.Object, y.Origin.Object != holder.Object)
			})
		case a.ledger.has(app.holder().Object, asset) && host != nil && host.name == app.name:
			host.members = append(host.members, app.members...)
			return true
		case !a.keepsGivenName(app):
			app.refuse(IdentityConflict, fmt.Sprintf("the name %q belongs to %s", app.name, holder.holder()),
				"choose another, or have its holder name this namespace in "+ShareAnnotation)
		}
		return false
	})
}

func (o *placed) nameOnTailnet(of *app) string {
	switch {
	case of != nil:
		return of.name
	case o.Address.Service != nil:
		return o.Address.Service.Name.Label()
	}
	return ""
}

// isAdminsName reports whether a flag has given the name to the home node, or to its Service.
func (a *assignment) isAdminsName(name string) bool {
	return name == a.Hostname || slices.ContainsFunc(a.VIPs, func(vip VIP) bool { return vip.Service.Label() == name })
}

// isHomeName reports whether an app newly asks for a name that the home node has, or would get by default.
func (a *assignment) isHomeName(app *app) bool {
	if len(a.identities.byName[app.name]) > 0 {
		return false
	}
	if a.Hostname == "" && app.name == a.defaultHomeName {
		return true
	}
	// Before there was a node for each app, this one's namespace may have named the only node.
	_, hasNamedIt := a.ledger.ranks[seat{Asset{Kind: assetHomeName}, app.holder().owner()}]
	return !hasNamedIt && slices.ContainsFunc(a.homeNames, func(name string) bool { return shortened(name) == app.name })
}

// keepsGivenName lets an app whose name is another's go on, if control has long given its node a name with a suffix.
func (a *assignment) keepsGivenName(app *app) bool {
	given := a.identities.nameInPlaceOf(app).Label()
	asset := Asset{Kind: assetName, Name: given}
	if _, isHeld := a.ledger.holderOf(asset); isHeld || !strings.HasPrefix(given, app.label+"-") {
		return false
	}
	a.ledger.settle([]bid{app.holder().bid(asset)})
	app.name = given
	return true
}

// refuseFurtherGateways leaves one to an app, since nothing checks their listeners against each other.
func (a *app) refuseFurtherGateways() {
	first := slices.IndexFunc(a.members, func(o *placed) bool { return o.Address.Exclusive && len(o.Address.VIPs) == 0 })
	for _, o := range a.members[first+1:] {
		if o.Address.Exclusive && len(o.Address.VIPs) == 0 {
			o.denyAddress(NewProblem(o.Address.Origin, InvalidGateway,
				fmt.Sprintf("%s has the address of the node %q", a.members[first].Origin.Object, a.name), "give each Gateway a name of its own"))
		}
	}
}
