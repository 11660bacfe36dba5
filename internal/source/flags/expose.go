// Package flags turns the flags that expose something, and those that lead into the tailnet, into a Spec.
// It fails on anything that would be a Problem, since flags cannot be mended live. It does no I/O.
package flags

import (
	"fmt"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Expose says what the home node serves.
type Expose struct {
	DNAT          []string `name:"dnat" placeholder:"HOST" sep:"none" help:"Forward every TCP and UDP port to this address or DNS name."`
	TCP           []string `name:"tcp" placeholder:"PORT=HOST:PORT" sep:"none" help:"Forward one TCP port, or a range as in 8000-8009=HOST. Repeatable; wins over --dnat."`
	UDP           []string `name:"udp" placeholder:"PORT=HOST:PORT" sep:"none" help:"Forward one UDP port, or a range. Repeatable; wins over --dnat."`
	Route         []string `placeholder:"CIDR" help:"Act as a subnet router for this prefix, which may be a 4via6 one. Repeatable."`
	ExitNode      bool     `help:"Act as an exit node."`
	ProxyProtocol string   `placeholder:"v1|v2" help:"Give the TCP backends of --dnat and --tcp the client's address in a PROXY header."`

	HTTP          []string `name:"http" placeholder:"PORT=URL" sep:"none" help:"Proxy HTTP on this port to an http://, h2c://, https:// or unix: backend. Repeatable."`
	HTTPS         []string `name:"https" placeholder:"PORT=URL" sep:"none" help:"The same over HTTPS, with the tailnet's certificate. Repeatable."`
	Funnel        bool     `help:"Publish the --https ports to the internet."`
	AcceptAppCaps []string `placeholder:"CAP" help:"Pass these peer capabilities to the backends of --http and --https."`
}

// Listens reports whether a port is asked for.
func (f Expose) Listens() bool { return len(f.DNAT)+len(f.TCP)+len(f.UDP)+len(f.HTTP)+len(f.HTTPS) > 0 }

// IsSet reports whether anything is to be exposed.
func (f Expose) IsSet() bool { return f.Listens() || len(f.Route) > 0 || f.ExitNode }

// Spec serves on the VIPs, if there are any. hasCertificates says that the user supplies some.
func (f Expose) Spec(vips []exposure.VIP, hasCertificates bool) (spec exposure.Spec, err error) {
	var site exposure.Site
	if err := f.addRules(&site, &spec.Pools, hasCertificates); err != nil {
		return spec, err
	}
	if err := f.addStreams(&site, &spec.Pools); err != nil {
		return spec, err
	}
	if f.Listens() {
		spec.Expose(site, vips...)
	}
	for _, text := range f.Route {
		prefix, err := exposure.ParseRoute(strings.TrimSpace(text))
		if err != nil {
			return spec, fmt.Errorf("--route: %w", err)
		}
		spec.Routes = append(spec.Routes, exposure.Route{Origin: exposure.Origin{Field: "--route"}, Prefix: prefix})
	}
	if f.ExitNode {
		spec.Routes = append(spec.Routes, exposure.ExitRoutes(exposure.Origin{Field: "--exit-node"})...)
	}
	if problems := exposure.Compile(spec, exposure.Facts{}).Problems; len(problems) > 0 {
		return spec, fmt.Errorf("%s: %s; %s", problems[0].Origin, problems[0].Message, problems[0].Cure)
	}
	return spec, nil
}

func (f Expose) addStreams(site *exposure.Site, pools *exposure.Pools) error {
	proxy := exposure.ProxyProtocol(f.ProxyProtocol)
	if proxy != "" && proxy != exposure.ProxyV1 && proxy != exposure.ProxyV2 {
		return fmt.Errorf("--proxy-protocol: %q is not a version; use v1 or v2", proxy)
	}
	for _, text := range f.DNAT {
		host, err := exposure.ParseHost(text)
		if endpoint, withPort := exposure.ParseEndpoint(text); err != nil && withPort == nil {
			return fmt.Errorf("--dnat: %q has a port; leave it out, or use --tcp %d=%s", text, endpoint.Port, endpoint)
		} else if err != nil {
			return fmt.Errorf("--dnat: %w", err)
		}
		pool := pools.Add(exposure.Endpoint{Host: host})
		site.Listeners = append(site.Listeners, exposure.ForwardAll(exposure.Origin{Field: "--dnat"}, pool, proxy)...)
	}
	for _, flag := range []struct {
		proto  exposure.Protocol
		values []string
	}{{exposure.TCP, f.TCP}, {exposure.UDP, f.UDP}} {
		name := "--" + string(flag.proto)
		for _, text := range flag.values {
			forwards, err := parseForwards(name, text, flag.proto)
			if err != nil {
				return err
			}
			for _, forward := range forwards {
				l := exposure.Forward(exposure.Origin{Field: name}, flag.proto, forward.Port, pools.Add(forward.To), proxy)
				l.Streams[0].InRange = len(forwards) > 1
				site.Listeners = append(site.Listeners, l)
			}
		}
	}
	return nil
}

// cutPort splits PORT=REST.
func cutPort(flag, text, form, example string) (port uint16, rest string, err error) {
	portText, rest, ok := strings.Cut(text, "=")
	if !ok {
		return 0, "", fmt.Errorf("%s: %q is not %s; write one such as %s", flag, text, form, example)
	}
	if port, err = exposure.ParsePort(portText); err != nil {
		return 0, "", fmt.Errorf("%s %s: %w", flag, text, err)
	}
	return port, rest, nil
}
