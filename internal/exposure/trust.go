package exposure

import (
	"fmt"
	"net/netip"
	"slices"
)

// BackendForbidden is the Reason for a backend that leads where its author may not send a client.
const BackendForbidden Reason = "BackendForbidden"

// Author says who has named a Pool's endpoints, which decides where they may lead.
type Author uint8

// The authors.
const (
	// ByAdmin is a flag, a variable or a serve config. It may name any address.
	ByAdmin Author = iota
	// ByFile is an object in a file. It never leads to the admin port.
	ByFile
	// ByAPI is an object from an API server, which any tenant may have written. Nor does it
	// lead to an address that means something only to this host or its link.
	ByAPI
)

// MayName reports whether a backend may have addr, on some port.
func (a Author) MayName(addr netip.Addr) bool { return a != ByAPI || !IsNeverRouted(addr.Unmap()) }

// Fence knows the addresses of other namespaces. Bars must be pure.
type Fence struct{ Bars func(netip.Addr) bool }

// CureOtherNamespace is for TCP or UDP that leads to another namespace.
const CureOtherNamespace = "expose it from that namespace, or use an Ingress; or get leave by a ReferenceGrant there, or by the admin's setting forwardTo"

// Suspect is an endpoint that is the admin port if its host is this one.
type Suspect struct {
	Endpoint
	// ClusterIP, if it is set, leads to the Endpoint.
	ClusterIP Endpoint
}

// Suspects returns the endpoints of objects that have the admin port's number.
func (p Pools) Suspects(adminPort uint16) (suspects []Suspect) {
	for _, pool := range p {
		for _, e := range pool.Endpoints {
			if pool.Author != ByAdmin && adminPort != 0 && e.Port == adminPort {
				suspects = append(suspects, Suspect{e, pool.ClusterIP})
			}
		}
	}
	return suspects
}

// AdminAddrs returns, sorted, the addresses by which suspects lead to the admin port.
func AdminAddrs(suspects []Suspect, dns map[string]Answer, isOwn func(netip.Addr) bool) (found []netip.AddrPort) {
	for _, s := range suspects {
		addrs := []netip.Addr{s.Host.Addr}
		if s.Host.Name != "" {
			addrs = dns[s.Host.Name].Addrs
		}
		for _, addr := range addrs {
			if !isOwn(addr.Unmap()) {
				continue
			}
			found = append(found, netip.AddrPortFrom(addr.Unmap(), s.Port))
			if s.ClusterIP.Host.Addr.IsValid() {
				found = append(found, netip.AddrPortFrom(s.ClusterIP.Host.Addr, s.ClusterIP.Port))
			}
		}
	}
	slices.SortFunc(found, netip.AddrPort.Compare)
	return slices.Compact(found)
}

// LeadsToAdmin reports whether the Pool must not be dialled at addr, over TCP. isOwn says whether
// an address is this host's, and is asked only about the admin port. The Pool may be nil.
func (p *PlannedPool) LeadsToAdmin(addr netip.AddrPort, isOwn func(netip.Addr) bool) bool {
	if p == nil || p.adminPort == 0 {
		return false
	}
	return slices.Contains(p.adminAddrs, addr) || addr.Port() == p.adminPort && isOwn(addr.Addr())
}

// confine takes out the addresses that the Pool's author may not name.
func (p *PlannedPool) confine(facts Facts) {
	if p.Author == ByAdmin {
		return
	}
	p.adminPort, p.adminAddrs = facts.AdminPort, facts.AdminAddrs
	forbidden := func(addr netip.AddrPort) bool { return !p.Author.MayName(addr.Addr()) }
	if i := slices.IndexFunc(p.Addrs, forbidden); i >= 0 {
		p.problems = append(p.problems, NewProblem(Origin{}, BackendForbidden,
			fmt.Sprintf("the backend %s leads to %s, which is a loopback, link-local or metadata address", p.ID, p.Addrs[i].Addr()),
			"name a Service or another host; only flags and files may name such an address"))
		p.Addrs = slices.DeleteFunc(p.Addrs, forbidden)
	}
	isBarred := func(addr netip.AddrPort) bool { return p.Fence != nil && p.Fence.Bars(addr.Addr()) }
	if i := slices.IndexFunc(p.Addrs, isBarred); i >= 0 {
		p.problems = append(p.problems, NewProblem(Origin{}, BackendForbidden,
			fmt.Sprintf("the backend %s leads to %s, which is in another namespace", p.ID, p.Addrs[i].Addr()), CureOtherNamespace))
		p.Addrs = slices.DeleteFunc(p.Addrs, isBarred)
	}
	isAdmin := func(addr netip.AddrPort) bool { return p.LeadsToAdmin(addr, netip.Addr.IsLoopback) }
	if slices.ContainsFunc(p.Addrs, isAdmin) {
		p.problems = append(p.problems, NewProblem(Origin{}, BackendForbidden,
			fmt.Sprintf("the backend %s leads to the appliance's admin port", p.ID),
			"name another port, or move the admin port with --admin-addr"))
		p.Addrs = nil // the others are the admin ports of its replicas
	}
}
