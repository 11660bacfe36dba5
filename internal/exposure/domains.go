package exposure

import (
	"fmt"
	"slices"
	"strings"
)

// Where apps have nodes or Services of their own, nothing on the tailnet keeps two from serving one host. But the admin's
// certificates would serve both, and a DNS controller would publish both addresses. So such a host belongs to one namespace.

// domainAsset is not needed for a name on the tailnet, which leads to one node anyway.
func domainAsset(host string) (_ Asset, isNeeded bool) {
	_, isTailnet := TailnetLabel(host)
	return Asset{Kind: assetDomain, Name: host}, host != "" && host != NodeHost && !isTailnet && !strings.HasSuffix(host, ".ts.net")
}

// domainBids returns those of an object, or of a Gateway's routes.
func (o *placed) domainBids() (bids []bid) {
	made := map[seat]bool{}
	ask := func(origin Origin, host string, isWeak, isProvisional bool) {
		asset, isNeeded := domainAsset(host)
		if !isNeeded || made[seat{asset, origin.Object}] {
			return
		}
		made[seat{asset, origin.Object}] = true
		b := o.bid(asset)
		if origin.Object != o.Origin.Object {
			b = o.route(origin).bid(asset)
		}
		b.isWeak, b.isProvisional = isWeak, isProvisional
		bids = append(bids, b)
	}
	for i := range o.Site.Listeners {
		l := &o.Site.Listeners[i]
		onGateway := l.VirtualHost != nil
		for j := range l.Rules {
			if r := &l.Rules[j]; !onGateway || !l.isCommon(r.Host) {
				ask(r.Origin, r.Host, false, onGateway && (r.Denies() || o.isOwnRedirect(l, r)))
			}
		}
		for _, s := range l.Streams {
			ask(s.Origin, s.Host, false, false)
		}
	}
	for _, named := range o.Site.Hosts {
		if !strings.HasPrefix(named.Host, "*") { // many namespaces have copies of one wildcard certificate
			ask(o.Origin, named.Host, true, false)
		}
	}
	return bids
}

// settleOwnHosts keeps each OwnHost for the app that has the name, running or not, whoever has held the host before.
func (a *assignment) settleOwnHosts(apps []*app) {
	for _, app := range apps {
		for _, o := range app.members {
			label, domain, hasOwnHost := strings.Cut(o.Name.OwnHost, ".")
			if hasOwnHost && app.isRefused {
				o.Site = Site{}
			}
			for _, named := range o.Site.Hosts {
				other, isUnder := strings.CutSuffix(named.Host, "."+domain)
				_, isHeld := a.ledger.holderOf(Asset{Kind: assetName, Name: other})
				if hasOwnHost && isUnder && other != label && isHeld {
					o.report(NewProblem(o.Origin, HostConflict, fmt.Sprintf("the host %s goes with the app %s", named.Host, other), "choose another"))
					o.Site = Site{}
					break
				}
			}
		}
	}
}

// settleDomains refuses each object and each route that names a host which another namespace has.
// It is refused whole, since the address in its status would stand for all its hosts.
func (a *assignment) settleDomains() {
	if !a.NodePerObject && !a.givesServices {
		return
	}
	var all []bid
	bidsOf := map[*placed][]bid{}
	for _, o := range a.objects {
		if !o.Address.Unusable {
			bidsOf[o] = o.domainBids()
		}
		all = append(all, bidsOf[o]...)
	}
	a.ledger.settle(all, assetDomain)
	for _, o := range a.objects {
		isRefused, isHere := map[string]bool{}, map[string]bool{}
		for _, b := range bidsOf[o] {
			isHere[b.Object] = true
		}
		for _, b := range bidsOf[o] {
			rival, lost := a.ledger.lost[seat{b.Asset, b.Object}]
			addsPaths := b.owner() == o.owner() && isHere[rival.Object] // as a Gateway's own namespace may, to any route on it
			if lost && !addsPaths && !isRefused[b.Object] {
				isRefused[b.Object], a.ledger.isBroken[b.Object] = true, true
				o.report(lossOf(Origin{File: o.Origin.File, Object: b.Object}, b.Asset, rival))
			}
		}
		o.leaveOut(isRefused)
	}
}

// leaveOut takes away all that the object itself, or some of its routes, would serve. What they protect stays protected.
func (o *placed) leaveOut(objects map[string]bool) {
	if len(objects) == 0 {
		return
	}
	if objects[o.Origin.Object] {
		o.Site = Site{Guards: o.Site.ownGuards()}
		return
	}
	o.Site.Listeners, o.Site.Guards = slices.Clone(o.Site.Listeners), slices.Clone(o.Site.Guards)
	for i := range o.Site.Listeners {
		l := &o.Site.Listeners[i]
		l.Streams = slices.DeleteFunc(slices.Clone(l.Streams), func(s Stream) bool { return objects[s.Origin.Object] })
		l.Rules = slices.DeleteFunc(slices.Clone(l.Rules), func(r Rule) bool {
			if g, leavesOne := r.Guard(); leavesOne && objects[r.Origin.Object] {
				g.OnlyOwnNamespace = true
				o.Site.Guards = append(o.Site.Guards, g)
			}
			return objects[r.Origin.Object]
		})
	}
}
