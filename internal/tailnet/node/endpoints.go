package node

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

const (
	// maxEndpoints bounds what every peer has to try.
	maxEndpoints = 16
	// nameInterval is how often the name of an endpoint is resolved.
	nameInterval = 30 * time.Second
)

// keepEndpointsAdvertised follows Config.Endpoints, their names and the public address.
func (n *Node) keepEndpointsAdvertised(ctx context.Context) {
	if n.cfg.Endpoints == nil {
		return
	}
	inner := n.internals.Load()
	finder := endpointFinder{lookup: net.DefaultResolver.LookupNetIP}
	for again := true; again; again = retry.Sleep(ctx, untilTick(time.Second), nil) {
		addrs, problems := finder.find(ctx, n.cfg.Endpoints(), inner.NATReport(ctx))
		last := n.latest()
		if last.running() && last.Port != n.cfg.Port {
			problems = append(problems, endpointProblem(fmt.Sprintf("WireGuard could not have UDP port %d, to which the endpoints lead", n.cfg.Port),
				"free the port and restart, or choose another with --wireguard-port"))
		}
		if !slices.Equal(addrs, last.endpoints) {
			n.log.Info("advertising endpoints", zap.Stringers("endpoints", addrs), zap.Uint16("wireguardPort", n.cfg.Port))
			inner.SetEndpoints(addrs)
		}
		if !slices.Equal(addrs, last.endpoints) || !slices.Equal(problems, last.endpointProblems) {
			n.changeSeen(func(s *observed) { s.endpoints, s.endpointProblems = addrs, problems })
		}
	}
}

func endpointProblem(message, cure string) exposure.Problem {
	return exposure.NewProblem(exposure.Origin{}, exposure.EndpointUnusable, message, cure).AsWarning()
}

// endpointFinder turns endpoints into addresses.
type endpointFinder struct {
	lookup func(ctx context.Context, network, name string) ([]netip.Addr, error)
	names  map[string]resolvedName
	// public outlasts a round of STUN that fails.
	public netip.Addr
}

// resolvedName keeps its last addresses while DNS fails.
type resolvedName struct {
	addrs  []netip.Addr
	failed bool
	asked  time.Time
}

func (f *endpointFinder) find(ctx context.Context, wanted []exposure.Endpoint, nat upstream.NATReport) (found []netip.AddrPort, problems []exposure.Problem) {
	f.public = cmp.Or(nat.Public, f.public)
	names := map[string]resolvedName{}
	for _, e := range wanted {
		addrs := []netip.Addr{e.Host.Addr}
		if name := e.Host.Name; name != "" {
			names[name] = f.resolve(ctx, name)
			addrs = names[name].addrs
			if names[name].failed {
				problems = append(problems, endpointProblem("the name of the endpoint "+e.String()+" does not resolve", "check the name and the DNS server"))
			}
		} else if !e.Host.Addr.IsValid() {
			addrs = []netip.Addr{f.public}
			if nat.Tried && !f.public.IsValid() {
				problems = append(problems, endpointProblem(fmt.Sprintf("STUN finds no public IPv4 address for the endpoint on port %d", e.Port),
					"allow UDP out to the relays, or name the address in --advertise-endpoint"))
			}
		}
		for _, addr := range addrs {
			if addr.IsValid() {
				found = append(found, netip.AddrPortFrom(addr.Unmap(), e.Port))
			}
		}
	}
	f.names = names
	slices.SortFunc(found, netip.AddrPort.Compare)
	found = slices.Compact(found)
	if len(found) > maxEndpoints {
		found = found[:maxEndpoints]
		problems = append(problems, endpointProblem(fmt.Sprintf("only the first %d addresses of the endpoints are advertised", maxEndpoints), "name fewer"))
	}
	return found, problems
}

func (f *endpointFinder) resolve(ctx context.Context, name string) resolvedName {
	last := f.names[name]
	if time.Since(last.asked) < nameInterval {
		return last
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	addrs, err := f.lookup(ctx, "ip", name)
	if err != nil {
		addrs = last.addrs
	}
	return resolvedName{addrs: addrs, failed: err != nil, asked: time.Now()}
}
