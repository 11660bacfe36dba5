package main

import (
	"cmp"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
	"github.com/tsappliance/tsappliance/internal/source/manifest/tenancy"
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
	GatewayServices  bool   `help:"Put the labels and annotations of a Gateway's infrastructure on a Service for its address, as external-dns needs."`
	IgnoreObjectTags bool   `env:"TSAPPLIANCE_IGNORE_OBJECT_TAGS" help:"Serve each object under whatever tags its node or Service has, and not only under those that it asks for."`

	NamespaceSettings string `placeholder:"FILE" help:"What the objects of each namespace may ask for: names, hosts, tags, Funnel, egress, backends and apps."`
	MaxRules          int    `placeholder:"N" help:"The most rules of all objects together (default 50000, or what the memory limit holds)."`
}

// addressFlag returns a flag that puts exposures on another address than the node's, or "".
func (f selectFlags) addressFlag() string {
	switch {
	case len(f.VIP) > 0:
		return "--vip"
	case f.VIPPool != "":
		return "--vip-pool"
	case f.Service != "":
		return "--service"
	case f.ProxyGroup != "":
		return "--proxy-group"
	}
	return ""
}

// options checks the settings against each other, and reads those that say which objects are ours and where they go.
func (s *settings) options() (opts manifest.Options, err error) {
	if s.Files.Apps.isSet() && len(s.Files.File)+len(s.Cluster.Watch) == 0 {
		s.PerObject.NodePerObject = true
	}
	if err := cmp.Or(s.Engine.check(), s.checkConflicts()); err != nil {
		return opts, err
	}
	if _, err := s.Files.Certificates.domainName(); err != nil {
		return opts, err
	}
	f := s.Files.Select
	opts = manifest.Options{Classes: f.Class, ServicePerObject: f.ServicePerObject, HasCertificateFiles: s.Files.Certificates.isSet()}
	if opts.Placement, err = s.placement(); err != nil {
		return opts, err
	}
	if opts.DefaultTLSSecret, err = parseSecretName(f.DefaultTLSSecret); err != nil {
		return opts, usagef("--default-tls-secret: %w", err)
	}
	opts.MaxRules, opts.Gateways.MakesServices = f.MaxRules, f.GatewayServices
	if f.MaxRules < 0 {
		return opts, usagef("--max-rules: %d is below zero; write a number such as %d", f.MaxRules, manifest.DefaultMaxRules)
	}
	if opts.Settings, err = readNamespaceSettings(f.NamespaceSettings); err != nil {
		return opts, usagef("--namespace-settings %s: %w", f.NamespaceSettings, err)
	}
	if f.ProxyGroup != "" {
		if opts.ProxyGroup, err = exposure.ParseHostname(f.ProxyGroup); err != nil {
			return opts, usagef("--proxy-group: %w", err)
		}
	}
	return opts, nil
}

func (s *settings) placement() (p exposure.Placement, err error) {
	f := s.Files.Select
	p = exposure.Placement{
		IgnoreTags: f.IgnoreObjectTags, NodePerObject: s.PerObject.NodePerObject, MaxNodes: s.PerObject.MaxNodes,
		KeepsHome: s.Socket != "" || f.ProxyGroup != "", HTTPRedirect: f.HTTPRedirect,
	}
	if s.Node.Hostname != "" {
		if p.Hostname, err = exposure.ParseHostname(s.Node.Hostname); err != nil {
			return p, usagef("--hostname: %w", err)
		}
	}
	if p.Tags, err = exposure.ParseTags(strings.Join(s.Node.Tags, ",")); err != nil {
		return p, usagef("--tags: %w", err)
	}
	if f.VIPPool != "" {
		if p.VIPPool, err = manifest.ParseVIPPool(f.VIPPool); err != nil {
			return p, usagef("--vip-pool: %w", err)
		}
	}
	if len(f.VIP) > 0 {
		if p.VIPs, err = exposure.ParseVIPs(strings.Join(f.VIP, ",")); err != nil {
			return p, usagef("--vip: %w", err)
		}
	}
	if f.Service != "" {
		name, err := exposure.ParseServiceName(f.Service)
		if err != nil {
			return p, usagef("--service: %w", err)
		}
		p.VIPs = []exposure.VIP{{Service: name}}
	}
	return p, nil
}

// readNamespaceSettings returns nil for no path.
func readNamespaceSettings(path string) (*tenancy.Settings, error) {
	if path == "" {
		return nil, nil
	}
	text, err := files.ReadText(path)
	if err != nil {
		return nil, err
	}
	return tenancy.Parse(text)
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
