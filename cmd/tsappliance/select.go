package main

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// selectFlags say which objects are ours, and where on the tailnet exposures go.
type selectFlags struct {
	Class      []string `placeholder:"NAME" default:"${classes}" help:"The Ingress, Gateway and load balancer classes to serve (default ${default})."`
	VIP        []string `name:"vip" placeholder:"ADDR" help:"Serve on this address instead of the node's own. Repeatable."`
	VIPPool    string   `name:"vip-pool" placeholder:"CIDR" help:"Give each Gateway that asks for no address the next of these."`
	Service    string   `placeholder:"svc:NAME" help:"Serve as a host of this Tailscale Service instead."`
	ProxyGroup string   `placeholder:"NAME" help:"Make a Tailscale Service of each Ingress and Service that is annotated for this group."`

	ServicePerObject bool   `help:"With --proxy-group, also take each Ingress and Service of our class that has no such annotation."`
	HTTPRedirect     bool   `name:"http-redirect" help:"Send port 80 to HTTPS for every TLS host."`
	DefaultTLSSecret string `name:"default-tls-secret" placeholder:"[NAMESPACE/]NAME" help:"The certificate of the TLS hosts that name no Secret."`
	IgnoreObjectTags bool   `env:"TSAPPLIANCE_IGNORE_OBJECT_TAGS" help:"Serve each object under whatever tags its node or Service has, and not only under those that it asks for."`

	// fromCommand has what the command's other flags say.
	fromCommand manifest.Options
}

func (f selectFlags) options() (opts manifest.Options, err error) {
	opts = f.fromCommand
	opts.Classes, opts.Hostname = f.Class, strings.TrimSpace(opts.Hostname)
	opts.ServicePerObject, opts.HTTPRedirect = f.ServicePerObject, f.HTTPRedirect
	opts.IgnoreTags = f.IgnoreObjectTags
	switch {
	case opts.NodePerObject && (len(f.VIP) > 0 || f.Service != "" || f.ProxyGroup != "" || f.ServicePerObject):
		return opts, usagef("--node-per-object gives each object an address of its own; leave out --vip, --service, --proxy-group and --service-per-object")
	case f.ServicePerObject && f.ProxyGroup == "":
		return opts, usagef("--service-per-object needs a group to host the Services; add --proxy-group NAME")
	}
	if opts.DefaultTLSSecret, err = parseSecretName(f.DefaultTLSSecret); err != nil {
		return opts, usagef("--default-tls-secret: %w", err)
	}
	if f.VIPPool != "" && (opts.NodePerObject || f.ProxyGroup != "") {
		return opts, usagef("--vip-pool is not used where each Gateway gets a node or a Tailscale Service; leave it out")
	} else if f.VIPPool != "" {
		if opts.Gateways.Pool, err = manifest.ParseVIPPool(f.VIPPool); err != nil {
			return opts, usagef("--vip-pool: %w", err)
		}
	}
	if len(f.VIP) > 0 {
		if opts.VIPs, err = exposure.ParseVIPs(strings.Join(f.VIP, ",")); err != nil {
			return opts, usagef("--vip: %w", err)
		}
	}
	if f.Service != "" {
		name, err := exposure.ParseServiceName(f.Service)
		if err != nil {
			return opts, usagef("--service: %w", err)
		} else if len(f.VIP) > 0 {
			return opts, usagef("--service %s and --vip exclude each other; keep one", name)
		}
		opts.VIPs = []exposure.VIP{{Service: name}}
	}
	if f.ProxyGroup != "" {
		if opts.ProxyGroup, err = exposure.ParseHostname(f.ProxyGroup); err != nil {
			return opts, usagef("--proxy-group: %w", err)
		}
	}
	return opts, nil
}

func parseSecretName(text string) (kube.Ref, error) {
	ref := kube.Ref{Kind: kube.KindSecret, Name: strings.TrimSpace(text)}
	namespace, name, qualified := strings.Cut(ref.Name, "/")
	if qualified {
		ref.Namespace, ref.Name = namespace, name
	}
	if text != "" && (validation.IsDNS1123Subdomain(ref.Name) != nil || qualified && validation.IsDNS1123Label(namespace) != nil) {
		return ref, fmt.Errorf("%q is not the name of a Secret; write NAME or NAMESPACE/NAME, in lower case", text)
	}
	return ref, nil
}
