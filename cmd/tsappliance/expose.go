package main

import (
	"cmp"
	"os"
	"strings"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// exposeFlags say what to expose. run and dev share them.
type exposeFlags struct {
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

	Files fileFlags `embed:""`
}

type fileFlags struct {
	File         []string         `short:"f" placeholder:"FILE|DIR" sep:"none" help:"Take what to expose from Kubernetes manifests. Repeatable."`
	Select       selectFlags      `embed:""`
	Certificates certificateFlags `embed:""`
}

func (f fileFlags) source() (files.Source, manifest.Options, error) {
	opts, err := f.Select.options()
	opts.HasCertificateFiles = len(f.Certificates.TLSCert) > 0
	inFiles := opts
	inFiles.DefaultTLSSecret.Namespace = cmp.Or(opts.DefaultTLSSecret.Namespace, "default")
	return manifest.Files(f.File, os.Stdin, inFiles), opts, err
}

// source returns nil if nothing is to be exposed.
func (f *exposeFlags) source() (appliance.Source, error) {
	manifests, opts, err := f.Files.source()
	if err != nil {
		return nil, err
	}
	spec, err := f.spec(opts.VIPs)
	switch byFlags := spec.Listens() || len(spec.Routes) > 0; {
	case err != nil:
		return nil, err
	case byFlags && len(f.Files.File) > 0:
		return nil, usagef("-f %s cannot be combined with flags that expose something; put those in a manifest too", f.Files.File[0])
	case byFlags && opts.ProxyGroup != "":
		return nil, usagef("--proxy-group %s serves Ingresses and Services; for flags that expose something, use --service", opts.ProxyGroup)
	case byFlags && opts.DefaultTLSSecret.Name != "":
		return nil, usagef("--default-tls-secret is for Ingresses; with flags that expose something, use --tls-cert and --tls-key")
	case byFlags:
		return appliance.Fixed(spec), nil
	case len(f.Files.File) == 0:
		return nil, nil
	}
	if err := checkRereadable("-f", f.Files.File); err != nil {
		return nil, err
	}
	return follow("-f", manifests)
}

func checkRereadable(flag string, paths []string) error {
	for _, path := range paths {
		if info, err := os.Stat(path); path == "-" || err == nil && !info.IsDir() && !info.Mode().IsRegular() {
			return usagef("%s: %q cannot be read again when it changes; save it to a file", flag, path)
		}
	}
	return nil
}

// follow fails for files that are broken now: there is no last good version to fall back on yet.
func follow(setting string, source files.Source) (appliance.Source, error) {
	if _, err := load(setting, source); err != nil {
		return nil, err
	}
	return source.Watch, nil
}

func load(setting string, source files.Source) (exposure.Spec, error) {
	spec, ok := source.Load()
	if !ok {
		return spec, usagef("%s %s: %s; %s", setting, spec.Problems[0].File, spec.Problems[0].Message, spec.Problems[0].Cure)
	}
	return spec, nil
}

// spec fails on anything that would be a Problem: flags cannot be mended live.
func (f *exposeFlags) spec(vips []exposure.VIP) (spec exposure.Spec, err error) {
	var site exposure.Site
	if err := f.addRules(&site, &spec.Pools); err != nil {
		return spec, err
	}
	if err := f.addStreams(&site, &spec.Pools); err != nil {
		return spec, err
	}
	spec.Expose(site, vips...)
	if err := f.addRedirect(&spec); err != nil {
		return spec, err
	}
	if len(vips) > 0 && len(f.Route) > 0 && !spec.Listens() {
		return spec, usagef("%s has nothing to serve, since routes have addresses of their own; add --dnat, --tcp, --udp, --http or --https", vips[0])
	}
	for _, text := range f.Route {
		prefix, err := exposure.ParseRoute(strings.TrimSpace(text))
		if err != nil {
			return spec, usagef("--route: %w", err)
		}
		spec.Routes = append(spec.Routes, exposure.Route{Origin: exposure.Origin{Field: "--route"}, Prefix: prefix})
	}
	if f.ExitNode {
		spec.Routes = append(spec.Routes, exposure.ExitRoutes(exposure.Origin{Field: "--exit-node"})...)
	}
	if problems := exposure.Compile(spec, exposure.Facts{}).Problems; len(problems) > 0 {
		return spec, usagef("%s: %s; %s", problems[0].Origin, problems[0].Message, problems[0].Cure)
	}
	return spec, nil
}

func (f *exposeFlags) addStreams(site *exposure.Site, pools *exposure.Pools) error {
	proxy := exposure.ProxyProtocol(f.ProxyProtocol)
	switch {
	case proxy != "" && proxy != exposure.ProxyV1 && proxy != exposure.ProxyV2:
		return usagef("--proxy-protocol: %q is not a version; use v1 or v2", proxy)
	case proxy != "" && len(f.DNAT)+len(f.TCP) == 0:
		return usagef("--proxy-protocol %s has no TCP backend to apply to; add --dnat or --tcp", proxy)
	case len(f.DNAT) > 1:
		return usagef("--dnat: %q is a second backend; give one, or a DNS name with several addresses", f.DNAT[1])
	}
	for _, text := range f.DNAT {
		host, err := exposure.ParseHost(text)
		if endpoint, withPort := exposure.ParseEndpoint(text); err != nil && withPort == nil {
			return usagef("--dnat: %q has a port; leave it out, or use --tcp %d=%s", text, endpoint.Port, endpoint)
		} else if err != nil {
			return usagef("--dnat: %w", err)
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
				l := exposure.Forward(exposure.Origin{Field: name}, flag.proto, forward.port, pools.Add(forward.to), proxy)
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
		return 0, "", usagef("%s: %q is not %s; write one such as %s", flag, text, form, example)
	}
	if port, err = exposure.ParsePort(portText); err != nil {
		return 0, "", usagef("%s %s: %w", flag, text, err)
	}
	return port, rest, nil
}
