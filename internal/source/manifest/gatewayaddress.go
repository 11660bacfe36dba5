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

// gatewayAddress asks for one that no other Gateway has.
func (t *translator) gatewayAddress(o *Object) exposure.Address {
	g := o.Value.(*gatewayv1.Gateway)
	a := annotations{t, o, exposure.InvalidGateway}
	refuse := func(verdict *verdict, reason gatewayv1.GatewayConditionReason, err error) exposure.Address {
		*verdict = a.reject("spec.addresses", string(reason), err)
		return exposure.Address{Unusable: true}
	}
	for _, named := range g.Spec.Addresses {
		kind := ptr.Deref(named.Type, gatewayv1.IPAddressType)
		if kind != gatewayv1.IPAddressType && (kind != gatewayv1.NamedAddressType || !strings.HasPrefix(named.Value, "svc:")) {
			return refuse(&t.subject(o).verdicts.accepted, gatewayv1.GatewayReasonUnsupportedAddress,
				exposure.Mistakef("an address of the type %.100q cannot be had", kind).Cure("use an IPAddress, or a NamedAddress such as svc:web"))
		}
	}
	vips, err := namedAddresses(g)
	switch group := groupOf(o); {
	case group != "" && group != t.ProxyGroup:
		return refuse(&t.subject(o).verdicts.programmed, gatewayv1.GatewayReasonAddressNotAssigned,
			exposure.Mistakef("it belongs to the proxy group %.63q", group).Cure("run with that as --proxy-group, or remove the annotation"))
	case err != nil:
		return refuse(&t.subject(o).verdicts.programmed, gatewayv1.GatewayReasonAddressNotUsable, err)
	case len(vips) == 0 && t.ProxyGroup != "" && (group != "" || t.ServicePerObject || !t.NodePerObject):
		return a.ownService()
	}
	address := exposure.Address{Origin: o.origin("spec.addresses"), VIPs: vips, Exclusive: true}
	if len(g.Status.Addresses) > 0 { // its status is the record that replicas share
		address.Recorded, _ = netip.ParseAddr(g.Status.Addresses[0].Value)
	}
	return address
}

func namedAddresses(g *gatewayv1.Gateway) (vips []exposure.VIP, err error) {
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
		vips = append(vips, slices.DeleteFunc(parsed, func(vip exposure.VIP) bool { return slices.Contains(vips, vip) })...)
	}
	return vips, checkCount(vips)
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
