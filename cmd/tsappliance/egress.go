package main

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// egressFlags lead from this host into the tailnet. They go with any source. run and dev share them.
type egressFlags struct {
	Egress       []string `placeholder:"[ADDR:]PORT=TARGET:PORT" sep:"none" help:"Carry a local TCP port to a peer, a Service or a routed address. On loopback, unless ADDR is given. Repeatable."`
	EgressUDP    []string `name:"egress-udp" placeholder:"[ADDR:]PORT=TARGET:PORT" sep:"none" help:"The same for UDP."`
	SOCKS5       string   `name:"socks5" placeholder:"[ADDR:]PORT" help:"Serve a SOCKS5 proxy into the tailnet."`
	HTTPProxy    string   `name:"http-proxy" placeholder:"[ADDR:]PORT" help:"Serve an HTTP proxy into the tailnet. It may share the port of --socks5."`
	EgressDNS    string   `name:"egress-dns" placeholder:"[ADDR:]PORT" help:"Answer DNS questions for the targets' names with the addresses that lead to them."`
	AcceptRoutes bool     `help:"Use the subnet routes that peers advertise."`
	UseExitNode  string   `placeholder:"NAME|IP" help:"Send what the proxies' callers want from the internet through this peer."`
}

// outbound fails on anything that would be a Problem: flags cannot be mended live.
func (f egressFlags) outbound() (out exposure.Outbound, err error) {
	out.AcceptRoutes = f.AcceptRoutes
	for _, flag := range []struct {
		name     string
		role     exposure.EgressRole
		protocol exposure.Protocol
		values   []string
	}{
		{"--egress", exposure.EgressForward, exposure.TCP, f.Egress},
		{"--egress-udp", exposure.EgressForward, exposure.UDP, f.EgressUDP},
		{"--socks5", exposure.EgressSOCKS5, exposure.TCP, strings.Fields(f.SOCKS5)},
		{"--http-proxy", exposure.EgressHTTP, exposure.TCP, strings.Fields(f.HTTPProxy)},
		{"--egress-dns", exposure.EgressDNS, exposure.UDP, strings.Fields(f.EgressDNS)},
		{"--egress-dns", exposure.EgressDNS, exposure.TCP, strings.Fields(f.EgressDNS)},
	} {
		for _, text := range flag.values {
			e, err := parseEgress(text, flag.role)
			if err != nil {
				return out, usagef("%s %s: %w", flag.name, text, err)
			}
			e.Origin.Field, e.Socket.Protocol = flag.name+" "+e.Socket.Address(), flag.protocol
			out.Egress = append(out.Egress, e)
		}
	}
	if f.UseExitNode != "" {
		if out.ExitNode, err = exposure.ParseTarget(f.UseExitNode); err != nil {
			return out, usagef("--use-exit-node: %w", err)
		}
	}
	if problems := exposure.Compile(exposure.Spec{Node: exposure.Node{Outbound: out}}, exposure.Facts{}).Problems; len(problems) > 0 {
		return out, usagef("%s: %s; give each another port or address", problems[0].Origin, problems[0].Message)
	}
	return out, nil
}

func parseEgress(text string, role exposure.EgressRole) (e exposure.Egress, err error) {
	e.Role = role
	if role == exposure.EgressForward {
		var target string
		var hasTarget bool
		text, target, hasTarget = strings.Cut(text, "=")
		if !hasTarget {
			return e, exposure.Mistakef("it is not [ADDR:]PORT=TARGET:PORT").Cure("write one such as 5432=db:5432")
		}
		if e.Target, err = exposure.ParseTargetPort(target); err != nil {
			return e, err
		}
	}
	e.Socket.Addr, err = exposure.ParseSocketAddr(text)
	return e, err
}

// withOutbound returns source with out in each of its Specs. source may be nil, and is then
// left so unless out listens somewhere.
func withOutbound(source appliance.Source, out exposure.Outbound) appliance.Source {
	if source == nil && len(out.Egress) > 0 {
		source = appliance.Fixed(exposure.Spec{})
	}
	if source == nil || !asksForOutbound(out) {
		return source
	}
	return func(ctx context.Context, publish func(exposure.Spec)) error {
		return source(ctx, func(spec exposure.Spec) {
			own := &spec.Outbound
			own.Egress = slices.Concat(out.Egress, own.Egress)
			own.AcceptRoutes, own.ExitNode = own.AcceptRoutes || out.AcceptRoutes, cmp.Or(out.ExitNode, own.ExitNode)
			if err := spec.CheckExitNodes(); err != nil {
				spec.Problems = append(slices.Clip(spec.Problems), exposure.ProblemFrom(exposure.Origin{}, exposure.ExitNodeUnavailable, err))
				spec.Routes = slices.DeleteFunc(slices.Clone(spec.Routes), func(r exposure.Route) bool { return r.Prefix.Bits() == 0 })
			}
			publish(spec)
		})
	}
}

func asksForOutbound(out exposure.Outbound) bool {
	return len(out.Egress) > 0 || out.AcceptRoutes || out.ExitNode != (exposure.Host{})
}
