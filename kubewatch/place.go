package kubewatch

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// place is where on the tailnet an object is. On a VIP, every replica finds the same.
type place struct {
	// name starts a condition's message. hostname is empty for a plain VIP.
	name, hostname string
	// addrs are those that are served, and claimed those that are asked for.
	addrs, claimed []netip.Addr
	joined         bool
}

func (w *writer) placeOf(plan *exposure.Plan, share served, observed *status) place {
	at := place{name: plan.FQDN, hostname: plan.FQDN, addrs: plan.Addrs, joined: len(plan.Addrs) > 0}
	if !share.accepted && w.client.Manager() != kube.FieldManager {
		at.name = w.client.Manager() // the same whichever replica leads
	}
	if len(share.sites) == 0 || !share.sites[0].IsVIP() {
		return at
	}
	at.name, at.hostname, at.addrs = share.sites[0].VIP.String(), "", nil
	for _, site := range share.sites {
		if site.VIP.Service != "" {
			at.hostname = site.FQDN
		}
		at.claimed = append(at.claimed, site.Addrs...)
		// A Service whose backends are away is not advertised, but keeps its address.
		if site.Granted && observed.shows(site.Addrs) {
			at.addrs = append(at.addrs, site.Addrs...)
		} else {
			at.addrs = append(at.addrs, site.Published...)
		}
	}
	return at
}

func (s *status) shows(addrs []netip.Addr) bool {
	return slices.ContainsFunc(cmp.Or(s.LoadBalancer, new(loadBalancer)).Ingress, func(e corev1.LoadBalancerIngress) bool {
		addr, _ := netip.ParseAddr(e.IP)
		return slices.Contains(addrs, addr)
	})
}

// addressLike returns the address of clusterIP's family; IPv4 if there is none.
func (at place) addressLike(clusterIP string) string {
	like, _ := netip.ParseAddr(clusterIP)
	return at.addrs[max(0, slices.IndexFunc(at.addrs, func(a netip.Addr) bool { return a.Is6() == like.Is6() }))].String()
}
