package kubewatch

import (
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"tailscale.com/net/tsaddr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// standing finds the address of an object.
func (w *writer) standing(plan *exposure.Plan, outcome exposure.Outcome, observed *manifest.Status) manifest.Standing {
	s := manifest.Standing{Outcome: outcome, Name: plan.FQDN, Hostname: plan.FQDN, Addrs: plan.Addrs, Joined: len(plan.Addrs) > 0}
	if !outcome.Accepted && w.client.Manager() != kube.FieldManager || s.Name == "" {
		s.Name = w.client.Manager() // the same whichever replica leads
	}
	if len(outcome.VIPs) == 0 {
		return s
	}
	s.Name, s.Hostname, s.Addrs = outcome.VIPs[0].VIP.String(), "", nil
	for _, vip := range outcome.VIPs {
		if vip.VIP.Service != "" {
			s.Hostname = vip.FQDN
		}
		// A Service whose backends are away is not advertised, but keeps its address.
		shown := hasEntry(observed, func(_ string, addr netip.Addr) bool { return slices.Contains(vip.Addrs, addr) })
		if vip.State.Granted() && shown {
			s.Addrs = append(s.Addrs, vip.Addrs...)
		} else {
			s.Addrs = append(s.Addrs, vip.Published...)
		}
	}
	return s
}

// hasEntry reports whether some address in a status meets a condition.
func hasEntry(s *manifest.Status, meets func(hostname string, addr netip.Addr) bool) bool {
	return s.LoadBalancer != nil && slices.ContainsFunc(s.LoadBalancer.Ingress, func(e corev1.LoadBalancerIngress) bool {
		addr, _ := netip.ParseAddr(e.IP)
		return meets(e.Hostname, addr)
	})
}

// namesNode reports whether a status was written for the node fqdn, perhaps by an earlier
// process. A Service that can hold no address has the name only in its condition.
func namesNode(s *manifest.Status, fqdn string) bool {
	if fqdn == "" {
		return false
	}
	return hasEntry(s, func(hostname string, _ netip.Addr) bool { return hostname == fqdn }) ||
		len(s.Conditions) > 0 && strings.HasPrefix(s.Conditions[0].Message, fqdn+": ")
}

// heldByAnother reports whether a status has an address that is not a tailnet's.
func heldByAnother(s *manifest.Status, standing manifest.Standing) bool {
	return hasEntry(s, func(hostname string, addr netip.Addr) bool {
		claimed := slices.ContainsFunc(standing.VIPs, func(vip exposure.VIPOutcome) bool { return slices.Contains(vip.Addrs, addr) })
		ownName := hostname != "" && hostname == standing.Hostname || strings.HasSuffix(hostname, ".ts.net")
		return !claimed && !ownName && !tsaddr.IsTailscaleIP(addr)
	})
}
