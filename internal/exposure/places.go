package exposure

import (
	"cmp"
	"fmt"
	"slices"
)

// contender is an app, with a node or on the home node, that needs a place under the limits.
type contender struct {
	holder *placed
	refuse func(reason Reason, message, cure string)
	// app is nil on the home node.
	app *app
}

// settlePlaces refuses the newcomers past the limit of nodes, and past their namespace's limit of apps.
// It sorts the apps, so that those which have run longest come first.
func (a *assignment) settlePlaces(apps []*app) {
	contenders := a.contendersAtHome()
	for _, app := range apps {
		app.isRefused = app.isRefused || !app.serves()
		if !app.isRefused {
			contenders[Asset{Kind: assetNode, Name: app.id}] = contender{app.holder(), app.refuse, app}
		}
	}
	var bids []bid
	for asset, c := range contenders {
		bids = append(bids, c.holder.bid(asset))
	}
	slices.SortFunc(bids, func(x, y bid) int { return contenders[x.Asset].holder.age - contenders[y.Asset].holder.age })

	nodes, byNamespace := map[string]int{}, map[string]int{}
	decided := map[Asset]bool{}
	var stopped []bid
	for _, b := range a.ledger.ranked(bids, assetNode, assetApp) {
		if decided[b.Asset] {
			continue
		}
		decided[b.Asset] = true
		switch c, isLive := contenders[b.Asset]; {
		case isLive && b.Kind == assetNode && len(nodes) >= a.MaxNodes:
			c.refuse(NodeLimit, fmt.Sprintf("it gets no node, since other apps have reached the limit of %d", a.MaxNodes),
				"raise --max-nodes and the pod's memory, or give some objects to another appliance")
		case isLive && c.holder.MostApps > 0 && byNamespace[b.owner()] >= c.holder.MostApps:
			c.refuse(NodeLimit, fmt.Sprintf("its namespace has reached its limit of %d apps", c.holder.MostApps), "remove one, or ask the admin to raise maxApps")
		case c.app != nil && !a.store(c.app):
		default:
			if isLive {
				a.ledger.win(b)
			} else {
				stopped = append(stopped, b)
			}
			byNamespace[b.owner()]++
			if b.Kind == assetNode {
				nodes[b.Name] = len(nodes)
			}
		}
	}
	// These keep their places, but others may have their memory now. A restart must start those others first.
	for _, b := range stopped {
		b.rank = newcomer
		a.ledger.win(b)
	}
	slices.SortStableFunc(apps, func(x, y *app) int { return cmp.Or(compareBools(x.isRefused, y.isRefused), nodes[x.id]-nodes[y.id]) })
}

// contendersAtHome counts as one app the objects that have one Service, or one first host.
func (a *assignment) contendersAtHome() map[Asset]contender {
	members := map[Asset][]*placed{}
	for _, o := range a.objects {
		if o.getsNode || o.MostApps == 0 || o.Address.Unusable || !o.Serves() {
			continue
		}
		name := o.Origin.Object
		if hosts := o.Site.namedHosts(); o.Address.Service == nil && len(hosts) > 0 {
			name = o.Origin.Namespace() + " " + shortened(hosts[0])
		}
		asset := Asset{Kind: assetApp, Name: name}
		members[asset] = append(members[asset], o)
	}
	contenders := map[Asset]contender{}
	for asset, objects := range members {
		contenders[asset] = contender{holder: objects[0], refuse: func(reason Reason, message, cure string) {
			for _, o := range objects {
				o.report(NewProblem(o.Origin, reason, message, cure))
				o.Site, o.Routes = Site{Guards: o.Site.ownGuards()}, nil
			}
		}}
	}
	return contenders
}
