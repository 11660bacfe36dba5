package exposure

import (
	"fmt"
	"net/netip"
	"slices"
)

func addressAsset(vip VIP) Asset {
	if vip.Service != "" {
		return Asset{Kind: assetAddress, Name: vip.String()}
	}
	return routeAsset(hostPrefix(vip.Addr))
}

func routeAsset(prefix netip.Prefix) Asset { return Asset{Kind: assetAddress, Name: prefix.String()} }
func gatewayAsset(vip VIP) Asset           { return Asset{Kind: assetGatewayAddress, At: vip} }
func serviceAsset(name ServiceName) Asset  { return Asset{Kind: assetService, Name: string(name)} }

// settleAddresses fills in each object's VIPs, or denies it its Address.
func (a *assignment) settleAddresses() {
	fromPool := map[string]netip.Addr{}
	for _, h := range a.ledger.stored {
		if h.Kind == assetGatewayAddress && a.VIPPool.Contains(h.At.Addr) {
			fromPool[h.Object] = h.At.Addr
		}
	}
	var bids []bid
	for _, o := range a.objects {
		if o.Address.Unusable && o.Address.Service == nil || o.Forbidden {
			continue
		}
		o.vips = o.Address.VIPs
		for _, addr := range []netip.Addr{fromPool[o.Origin.Object], o.Address.Recorded} {
			if a.UsesPool(o.Address) && a.VIPPool.Contains(addr) && o.vips == nil {
				o.vips = []VIP{{Addr: addr}}
			}
		}
		for _, asset := range a.addressesOf(o) {
			bids = append(bids, o.bid(asset))
		}
		for _, r := range o.Routes {
			if r.Prefix.Bits() > 0 { // a client chooses its exit node
				bids = append(bids, o.bid(routeAsset(r.Prefix)))
			}
		}
	}
	a.ledger.settle(bids, assetAddress, assetGatewayAddress, assetService)
	for _, o := range a.objects {
		a.dropLostRoutes(o)
		if problem := a.place(o); problem != nil {
			o.denyAddress(*problem)
		}
	}
}

// addressesOf returns the Assets that an object needs in order to be served at its VIPs.
func (a *assignment) addressesOf(o *placed) (assets []Asset) {
	switch {
	case o.Address.Service != nil && o.Address.Service.Name != "":
		return []Asset{serviceAsset(o.Address.Service.Name), addressAsset(VIP{Service: o.Address.Service.Name})}
	case o.Address.Exclusive && len(o.vips) == 0 && !o.getsNode && !a.UsesPool(o.Address):
		return []Asset{gatewayAsset(VIP{})}
	}
	for _, vip := range o.vips {
		if o.Address.Exclusive {
			assets = append(assets, gatewayAsset(vip))
		}
		if !slices.Contains(a.VIPs, vip) { // the admin's are for everyone on the home node
			assets = append(assets, addressAsset(vip))
		}
	}
	return assets
}

func (a *assignment) dropLostRoutes(o *placed) {
	o.Routes = slices.DeleteFunc(slices.Clone(o.Routes), func(r Route) bool {
		rival, lost := a.ledger.lostTo(o.Object, routeAsset(r.Prefix))
		if lost {
			o.report(NewProblem(r.Origin, InvalidVIP, fmt.Sprintf("%s belongs to %s", r.Prefix, rival.holder()),
				"leave it out, or have its holder name this namespace in "+ShareAnnotation))
		}
		return lost
	})
}

// place returns why the object cannot have its Address, if it cannot.
func (a *assignment) place(o *placed) *Problem {
	problem := a.lossOfAddress(o)
	switch asked := o.Address; {
	case asked.Service != nil:
		o.vips = []VIP{{Service: asked.Service.Name}}
	case asked.Unusable || o.Forbidden:
		return nil
	case a.UsesPool(asked) && (o.vips == nil || problem != nil):
		return a.takeFromPool(o)
	case len(o.vips) == 0 && !o.getsNode:
		o.vips = a.VIPs
	}
	return problem
}

func (a *assignment) lossOfAddress(o *placed) *Problem {
	origin := o.Address.Origin
	if origin == (Origin{}) {
		origin = o.Origin
	}
	if service := o.Address.Service; service != nil && service.Name != "" {
		holder, isHeld := a.ledger.holderOf(Asset{Kind: assetName, Name: service.Name.Label()})
		if isHeld && holder.owner() != o.Origin.Namespace() && !o.Forbidden {
			return new(NewProblem(origin, IdentityConflict, fmt.Sprintf("the name of %s belongs to %s", service.Name, holder.holder()), "choose another"))
		} else if slices.Contains(a.VIPs, VIP{Service: service.Name}) {
			return new(NewProblem(origin, IdentityConflict, string(service.Name)+" is the appliance's own", "choose another name"))
		}
	}
	if o.getsNode && slices.ContainsFunc(o.vips, func(vip VIP) bool { return slices.Contains(a.VIPs, vip) }) {
		return new(NewProblem(origin, InvalidVIP, "it asks for the appliance's own address", "choose another"))
	}
	for _, asset := range a.addressesOf(o) {
		rival, lost := a.ledger.lostTo(o.Object, asset)
		holder := rival.holder()
		if (Origin{Object: rival.Object}).Namespace() == o.Origin.Namespace() || o.owner() == "" {
			holder = rival.Object
		}
		switch {
		case !lost:
		case o.Address.Service != nil:
			return new(NewProblem(origin, IdentityConflict, fmt.Sprintf("%s is already the Service of %s", o.Address.Service.Name, holder),
				"give each object a name of its own"))
		case asset == gatewayAsset(VIP{}):
			return new(NewProblem(origin, InvalidGateway, holder+" has the appliance's own address",
				"give it one with spec.addresses, --vip-pool, --node-per-object or --proxy-group"))
		case asset.Kind == assetGatewayAddress:
			return new(NewProblem(origin, InvalidGateway, fmt.Sprintf("%s is the address of %s", asset.At, holder), "choose another"))
		default:
			return new(NewProblem(origin, InvalidVIP, fmt.Sprintf("%s belongs to %s", asset.Name, holder),
				"choose another, or have its holder name this namespace in "+ShareAnnotation))
		}
	}
	return nil
}

func (a *assignment) takeFromPool(o *placed) *Problem {
	addr := a.VIPPool.Addr()
	if a.VIPPool.Bits() < addr.BitLen()-1 {
		addr = addr.Next() // the first stands for the network, to many people
	}
	for ; a.VIPPool.Contains(addr); addr = addr.Next() {
		vip := VIP{Addr: addr}
		if len(a.ledger.won[addressAsset(vip)])+len(a.ledger.won[gatewayAsset(vip)]) > 0 || slices.Contains(a.VIPs, vip) {
			continue
		}
		if _, unusable := ParseVIPs(addr.String()); unusable == nil {
			o.vips = []VIP{vip}
			a.ledger.settle([]bid{o.bid(gatewayAsset(vip)), o.bid(addressAsset(vip))})
			return nil
		}
	}
	return new(NewProblem(o.Address.Origin, InvalidGateway, fmt.Sprintf("every address of %s is taken", a.VIPPool), "widen --vip-pool"))
}
