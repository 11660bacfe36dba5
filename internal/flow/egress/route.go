package egress

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"tailscale.com/net/tsaddr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// onTailnet reports whether the tailnet carries the flows to addr. An exit node has a route to every
// address, but gets only those of the internet.
func (s *Server) onTailnet(addr netip.Addr) bool {
	if site := s.plan.Load().SiteAt(addr); site != nil && site.State.Granted() {
		return true
	}
	route, routed := s.opts.Tailnet.RouteTo(addr)
	return routed && !exposure.IsNeverRouted(addr) && (route.Bits() > 0 || exposure.IsInternet(addr))
}

func (s *Server) findTarget(target exposure.Host) exposure.Answer {
	addrs := []netip.Addr{target.Addr}
	if target.Name != "" {
		addrs = s.opts.Tailnet.AddrsOf(target.Name)
	}
	if len(addrs) == 0 {
		return exposure.Answer{Err: "no peer or Service has this name"}
	}
	addrs = slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return !s.onTailnet(addr) })
	if len(addrs) == 0 {
		return exposure.Answer{Err: dial.ErrNoRoute.Error()}
	}
	return exposure.Answer{Addrs: slices.CompactFunc(addrs, func(a, b netip.Addr) bool { return a.Is4() == b.Is4() })}
}

// route says which way a proxy's caller reaches an address, or counts its refusal.
func (s *Server) route(protocol exposure.Protocol, client netip.Addr, to netip.AddrPort) (onTailnet bool, err error) {
	onTailnet = s.onTailnet(to.Addr())
	if !onTailnet {
		err = s.checkDirect(protocol, client, to)
	} else if !client.IsLoopback() && s.forwardsToLoopback(protocol, to) {
		err = dial.ErrForbidden
	}
	if err != nil {
		s.opts.Stack.Refused(protocol, err)
	}
	return onTailnet, err
}

// forwardsToLoopback reports whether to is the node's own, and would lead back to the host's private ports.
func (s *Server) forwardsToLoopback(protocol exposure.Protocol, to netip.AddrPort) bool {
	pool := s.plan.Load().Lookup(protocol, exposure.Flow{Src: to, Dst: to}).Pool
	return pool != nil && slices.ContainsFunc(pool.Addrs, func(backend netip.AddrPort) bool { return backend.Addr().IsLoopback() })
}

// checkDirect says whether a proxy's caller may reach an address through the host's own network.
func (s *Server) checkDirect(protocol exposure.Protocol, client netip.Addr, to netip.AddrPort) error {
	plan, addr := s.plan.Load(), to.Addr()
	switch {
	case tsaddr.IsTailscaleIP(addr), exposure.IsInternet(addr) && plan.Outbound.ExitNode != (exposure.Host{}):
		return dial.ErrNoRoute
	case addr.IsUnspecified(), addr.IsMulticast(), s.opts.Guard.Forbids(protocol, to):
		return dial.ErrForbidden
	case client.IsLoopback():
		return nil
	case exposure.IsNeverRouted(addr), to.Port() == plan.AdminPort && backend.IsLocal(addr):
		return dial.ErrForbidden
	}
	return nil
}

// dialFor connects a proxy's caller to the first address of target that takes it.
func (s *Server) dialFor(c *proxyConn, target exposure.Endpoint) (call dial.Call, err error) {
	addrs, err := s.lookUp(c.flows, target.Host)
	if err != nil {
		s.opts.Stack.Refused(exposure.TCP, err)
	}
	var first error
	for _, addr := range addrs {
		call, err = s.dialTCP(c.flows, c.client, c.memory, netip.AddrPortFrom(addr, target.Port))
		if first == nil {
			first = err
		}
		// A peer's other address would say the same, or over IPv6 nothing at all.
		if err == nil || errors.Is(err, dial.ErrDenied) || tsaddr.IsTailscaleIP(addr) {
			break
		}
	}
	if err == nil {
		return call, nil
	}
	if first != nil {
		err = first
	}
	s.logFailure(target, err)
	return nil, err
}

func (s *Server) dialTCP(ctx context.Context, client dial.Client, memory *limit.Budget, to netip.AddrPort) (dial.Call, error) {
	onTailnet, err := s.route(exposure.TCP, client.Peer, to)
	if err != nil {
		return nil, err
	} else if onTailnet {
		return s.opts.Stack.DialTCP(ctx, client, to)
	}
	return s.dialDirectTCP(ctx, memory, to)
}

func (s *Server) dialUDP(client dial.Client, to netip.AddrPort, receiver dial.Receiver) (dial.Session, error) {
	onTailnet, err := s.route(exposure.UDP, client.Peer, to)
	if err != nil {
		return nil, err
	} else if onTailnet {
		return s.opts.Stack.DialUDP(client, to, receiver)
	}
	return s.dialDirectUDP(client, to, receiver)
}
