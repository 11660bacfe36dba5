package dataplane

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// screen decides which packets the stack sees.
func (e *Engine) screen(p packets.IP) bool {
	switch {
	case !p.Valid():
		e.refuse(labelOther, tuple{}, refusedMalformed, nil)
		return false
	case p.IsSegment():
		if isSYN(p.Transport()) {
			if !e.makeWayFor(p) {
				return false
			}
			if e.plan.Load().Lookup(exposure.TCP, tupleIn(&p).flow()).Action == exposure.Hold {
				e.held.keep(p)
			}
		}
		return true
	case p.IsTCP(), p.IsUDP():
		return true
	case p.IsICMP():
		return e.screenICMP(p)
	default:
		e.refuse(labelOther, tupleIn(&p), refusedNotExposed, nil)
		return false
	}
}

// admit decides a new flow and returns the addresses that may serve it. e.mu must be held.
func (e *Engine) admit(proto exposure.Protocol, t tuple) (exposure.Verdict, []netip.AddrPort, refusal) {
	plan, dst := e.plan.Load(), t.dst
	verdict := plan.Lookup(proto, t.flow())
	if why := refusalOf(verdict); why == refusedNotExposed && plan.HidesAdminPort(proto, dst) {
		return verdict, nil, refusedForbidden
	} else if why != admitted {
		return verdict, nil, why
	}
	isPaused := e.paused != nil && e.paused(dst.Addr())
	if isPaused && (proto == exposure.TCP || e.closed) || e.closed && plan.IsVIP(dst.Addr()) {
		return verdict, nil, refusedHandover
	} else if e.closed {
		return verdict, nil, refusedDraining
	}
	if verdict.Action == exposure.Serve && e.serveConn != nil {
		return verdict, nil, admitted
	}
	if proto == exposure.UDP && e.isLateAnswer(plan, t) {
		return verdict, nil, refusedUnsolicited
	}
	addrs := candidates(verdict, dst)
	if len(addrs) == 0 {
		return verdict, nil, refusedNoBackend
	}
	if proto == exposure.TCP && dst.Port() == plan.AdminPort && reachesThisHost(verdict, addrs) {
		return verdict, nil, refusedForbidden
	}
	if proto == exposure.TCP && backend.CheckAdminPort(verdict.Pool, addrs...) != nil {
		return verdict, nil, refusedForbidden
	}
	if slices.ContainsFunc(addrs, func(addr netip.AddrPort) bool { return e.guard.Forbids(proto, addr) }) {
		return verdict, nil, refusedForbidden
	}
	return verdict, addrs, admitted
}

// isLateAnswer reports whether a datagram has passed the tunnel's filter only because the node
// once sent to its source. The filter remembers that for longer than any session lasts.
func (e *Engine) isLateAnswer(plan *exposure.Plan, t tuple) bool {
	mayHaveSent := e.hasSentDatagrams || plan.Outbound.OnDevice
	return mayHaveSent && e.mayOpen != nil && slices.Contains(plan.Addrs, t.dst.Addr()) && plan.SiteAt(t.src.Addr()) == nil &&
		!e.mayOpen(t.flow())
}

// candidates returns where a flow to dst may be sent.
func candidates(v exposure.Verdict, dst netip.AddrPort) []netip.AddrPort {
	switch v.Action {
	case exposure.Pass:
		return []netip.AddrPort{netip.AddrPortFrom(v.Dst, dst.Port())}
	case exposure.Relay:
		addrs := make([]netip.AddrPort, len(v.Pool.Addrs))
		for i, addr := range v.Pool.Addrs {
			addrs[i] = addr
			if addr.Port() == 0 {
				addrs[i] = netip.AddrPortFrom(addr.Addr(), dst.Port())
			}
		}
		return addrs
	default:
		return nil
	}
}

// reachesThisHost reports whether a flow that keeps the client's choice of port
// would land on this host.
func reachesThisHost(v exposure.Verdict, addrs []netip.AddrPort) bool {
	if v.Action == exposure.Relay && v.Stream.Port != 0 && !v.Stream.InRange {
		return false
	}
	return slices.ContainsFunc(addrs, func(addr netip.AddrPort) bool { return backend.IsLocal(addr.Addr()) })
}

func refusalOf(v exposure.Verdict) refusal {
	switch v.Action {
	case exposure.Refuse:
		return refusedNotExposed
	case exposure.Forbid:
		return refusedForbidden
	case exposure.Hold:
		return refusedNotApproved
	default:
		return admitted
	}
}

// dialRefusal names the reason for which a backend could not be reached.
func dialRefusal(err error) refusal {
	switch {
	case errors.Is(err, dial.ErrDenied):
		return refusedDenied
	case errors.Is(err, dial.ErrNoRoute), errors.Is(err, dial.ErrNoName):
		return refusedNoRoute
	case errors.Is(err, dial.ErrForbidden):
		return refusedForbidden
	case errors.Is(err, dial.ErrLimit):
		return refusedFlowLimit
	case errors.Is(err, syscall.ECONNREFUSED):
		return refusedByBackend
	case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE), errors.Is(err, syscall.ENOBUFS),
		errors.Is(err, syscall.EADDRNOTAVAIL):
		return refusedNoSocket
	default:
		return refusedUnreachable
	}
}
