package flags

import (
	"fmt"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Egress leads from this host into the tailnet.
type Egress struct {
	Egress       []string `placeholder:"[ADDR:]PORT=TARGET:PORT" sep:"none" help:"Carry a local TCP port to a peer, a Service or a routed address. On loopback, unless ADDR is given. Repeatable."`
	EgressUDP    []string `name:"egress-udp" placeholder:"[ADDR:]PORT=TARGET:PORT" sep:"none" help:"The same for UDP."`
	SOCKS5       string   `name:"socks5" placeholder:"[ADDR:]PORT" help:"Serve a SOCKS5 proxy into the tailnet."`
	HTTPProxy    string   `name:"http-proxy" placeholder:"[ADDR:]PORT" help:"Serve an HTTP proxy into the tailnet. It may share the port of --socks5."`
	EgressDNS    string   `name:"egress-dns" placeholder:"[ADDR:]PORT" help:"Answer DNS questions for the targets' names with the addresses that lead to them."`
	AcceptRoutes bool     `help:"Use the subnet routes that peers advertise."`
	UseExitNode  string   `placeholder:"NAME|IP" help:"Send what the proxies' callers want from the internet through this peer."`
}

// Listens reports whether a socket is asked for.
func (f Egress) Listens() bool {
	return len(f.Egress)+len(f.EgressUDP) > 0 || strings.TrimSpace(f.SOCKS5+f.HTTPProxy+f.EgressDNS) != ""
}

// IsSet reports whether any of the flags is given.
func (f Egress) IsSet() bool { return f.Listens() || f.AcceptRoutes || f.UseExitNode != "" }

// Outbound is for the home node.
func (f Egress) Outbound() (out exposure.Outbound, err error) {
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
				return out, fmt.Errorf("%s %s: %w", flag.name, text, err)
			}
			e.Origin.Field, e.Socket.Protocol = flag.name+" "+e.Socket.Address(), flag.protocol
			out.Egress = append(out.Egress, e)
		}
	}
	if f.UseExitNode != "" {
		if out.ExitNode, err = exposure.ParseTarget(f.UseExitNode); err != nil {
			return out, fmt.Errorf("--use-exit-node: %w", err)
		}
	}
	if problems := exposure.Compile(exposure.Spec{Node: exposure.Node{Outbound: out}}, exposure.Facts{}).Problems; len(problems) > 0 {
		return out, fmt.Errorf("%s: %s; give each another port or address", problems[0].Origin, problems[0].Message)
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
