package manifest

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func namesAddress(g *gatewayv1.Gateway) bool {
	return slices.ContainsFunc(g.Spec.Addresses, func(a gatewayv1.GatewaySpecAddress) bool { return a.Value != "" })
}

// reserveAddresses keeps for each Gateway what it has, before any gets a new one. Its status is the record that replicas share.
func (t *translator) reserveAddresses(gateways []*Object) {
	reserve := func(addr netip.Addr, o *Object) {
		if _, taken := t.gateways.holders[exposure.VIP{Addr: addr}]; !taken && addr.IsValid() {
			t.gateways.holders[exposure.VIP{Addr: addr}] = o.Ref
		}
	}
	var waiting []*Object
	for _, o := range gateways {
		g := o.Value.(*gatewayv1.Gateway)
		for _, named := range g.Spec.Addresses {
			addr, _ := netip.ParseAddr(named.Value)
			reserve(addr, o)
		}
		if namesAddress(g) {
			continue
		}
		var shown netip.Addr
		if len(g.Status.Addresses) > 0 {
			shown, _ = netip.ParseAddr(g.Status.Addresses[0].Value)
		}
		if t.Gateways.Pool.Contains(shown) {
			reserve(shown, o)
		} else {
			waiting = append(waiting, o)
		}
	}
	for _, o := range waiting {
		reserve(t.Gateways.Assigned[o.Ref], o)
	}
}

// locateGateway gives o an address that no other Gateway has.
func (t *translator) locateGateway(o *Object) *destination {
	g := o.Value.(*gatewayv1.Gateway)
	a := annotations{t, o, exposure.InvalidGateway}
	lose := func(verdict *verdict, reason gatewayv1.GatewayConditionReason, err error) *destination {
		*verdict = a.reject("spec.addresses", string(reason), err)
		return &destination{lost: true}
	}
	for _, named := range g.Spec.Addresses {
		if kind := ptr.Deref(named.Type, gatewayv1.IPAddressType); kind != gatewayv1.IPAddressType && (kind != gatewayv1.NamedAddressType || !strings.HasPrefix(named.Value, "svc:")) {
			return lose(&o.verdicts.accepted, gatewayv1.GatewayReasonUnsupportedAddress,
				exposure.Mistakef("an address of the type %.100q cannot be had", kind).Cure("use an IPAddress, or a NamedAddress such as svc:web"))
		}
	}
	switch group := groupOf(o); {
	case group != "" && group != t.ProxyGroup:
		return lose(&o.verdicts.programmed, gatewayv1.GatewayReasonAddressNotAssigned,
			exposure.Mistakef("it belongs to the proxy group %.63q", group).Cure("run with that as --proxy-group, or remove the annotation"))
	case namesAddress(g):
		vips, err := t.namedAddresses(o, g)
		if err != nil {
			return lose(&o.verdicts.programmed, gatewayv1.GatewayReasonAddressNotUsable, err)
		}
		return &destination{vips: vips}
	case t.NodePerObject:
		return new(destination)
	case t.ProxyGroup != "":
		return t.locateMember(a)
	case t.Gateways.Pool.IsValid():
		vip, err := t.takeFromPool(o)
		if err != nil {
			return lose(&o.verdicts.programmed, gatewayv1.GatewayReasonAddressNotAssigned, err)
		}
		return &destination{vips: []exposure.VIP{vip}}
	}
	if holder, taken := t.gateways.holders[exposure.VIP{}]; taken {
		return lose(&o.verdicts.programmed, gatewayv1.GatewayReasonAddressNotAssigned, exposure.Mistakef("%s has the appliance's own address", holder).
			Cure("give it one with spec.addresses, --vip-pool, --node-per-object or --proxy-group"))
	}
	t.gateways.holders[exposure.VIP{}] = o.Ref
	return &destination{vips: t.VIPs}
}

func (t *translator) namedAddresses(o *Object, g *gatewayv1.Gateway) (vips []exposure.VIP, err error) {
	for _, named := range g.Spec.Addresses {
		var parsed []exposure.VIP
		if strings.HasPrefix(named.Value, "svc:") {
			parsed = make([]exposure.VIP, 1)
			parsed[0].Service, err = exposure.ParseServiceName(named.Value)
		} else if named.Value != "" {
			parsed, err = exposure.ParseVIPs(named.Value)
		}
		if err != nil {
			return nil, err
		}
		for _, vip := range parsed {
			if holder, taken := t.gateways.holders[vip]; taken && holder != o.Ref {
				return nil, exposure.Mistakef("%s is the address of %s", vip, holder).Cure("choose another")
			} else if !slices.Contains(vips, vip) {
				t.gateways.holders[vip], vips = o.Ref, append(vips, vip)
			}
		}
	}
	if len(vips) > maxVIPs {
		return nil, exposure.Mistakef("%d addresses are past the limit of %d", len(vips), maxVIPs).Cure("give fewer")
	}
	return vips, nil
}

func (t *translator) takeFromPool(o *Object) (exposure.VIP, error) {
	pool := t.Gateways.Pool
	for vip, holder := range t.gateways.holders {
		if holder == o.Ref && pool.Contains(vip.Addr) {
			t.needs.Assigned[o.Ref] = vip.Addr
			return vip, nil
		}
	}
	addr := pool.Addr()
	if pool.Bits() < addr.BitLen()-1 {
		addr = addr.Next() // the first stands for the network, to many people
	}
	for ; pool.Contains(addr); addr = addr.Next() {
		vip := exposure.VIP{Addr: addr}
		_, taken := t.gateways.holders[vip]
		_, reserved := exposure.ParseVIPs(addr.String())
		if !taken && reserved == nil && !slices.Contains(t.VIPs, vip) && !slices.ContainsFunc(t.spec.Sites, func(s exposure.Site) bool { return s.VIP == vip }) {
			t.gateways.holders[vip], t.needs.Assigned[o.Ref] = o.Ref, addr
			return vip, nil
		}
	}
	return exposure.VIP{}, exposure.Mistakef("every address of %s is taken", pool).Cure("widen --vip-pool")
}

// ParseVIPPool reads the range from which Gateways get their addresses.
func ParseVIPPool(text string) (netip.Prefix, error) {
	pool, err := netip.ParsePrefix(strings.TrimSpace(text))
	if err != nil || pool != pool.Masked() {
		return pool, exposure.Mistakef("%q is not a range", text).Cure("write one such as 100.64.200.0/24")
	}
	if _, err := exposure.ParseVIPs(pool.Addr().String()); err != nil {
		return pool, fmt.Errorf("in %s, %w", pool, err)
	}
	return pool, nil
}
