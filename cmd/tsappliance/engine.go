package main

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/dnat"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

type engineFlags struct {
	Engine   string `default:"userspace" help:"userspace, or kernel, which needs CAP_NET_ADMIN and /dev/net/tun."`
	Firewall string `default:"auto" help:"For the kernel engine: auto, nftables or iptables."`
}

// check passes the zero value, which is that of a command without these flags.
func (f engineFlags) check() error {
	switch {
	case f == engineFlags{}:
	case f.Engine != "userspace" && f.Engine != "kernel":
		return usagef("--engine: %q is not an engine; use userspace or kernel", f.Engine)
	case !isFirewall(f.Firewall):
		return usagef("--firewall: %q is not a firewall; use auto, nftables or iptables", f.Firewall)
	}
	return nil
}

func isFirewall(name string) bool {
	return slices.Contains([]dnat.Firewall{dnat.Auto, dnat.NFTables, dnat.IPTables}, dnat.Firewall(name))
}

// firewall returns "" for the userspace engine.
func (f engineFlags) firewall() dnat.Firewall {
	if f.Engine != "kernel" {
		return ""
	}
	return dnat.Firewall(f.Firewall)
}

// exampleRuleset makes up what only the tailnet and DNS could say, and grants everything.
func exampleRuleset(spec exposure.Spec, offline *exposure.Plan) string {
	var b strings.Builder
	facts := exposure.Facts{DNS: map[string]exposure.Answer{}, Issued: map[string]exposure.Issued{}, Grants: exposure.Grants{
		Addrs: []netip.Addr{netip.MustParseAddr("100.64.0.1"), netip.MustParseAddr("fd7a:115c:a1e0::1")}, FQDN: offline.FQDN,
		AllowedIPs: offline.Prefixes(), Services: map[exposure.ServiceName][]netip.Addr{}, Tags: spec.ExpectedTags(),
	}}
	facts.Shared.Owned = map[exposure.ServiceName]bool{}
	for _, service := range spec.Services {
		facts.Shared.Owned[service.Name] = true
	}
	b.WriteString("# " + joinAddrs(facts.Grants.Addrs) + " stand for the node\n")
	next := netip.MustParseAddr("198.18.0.0")
	madeUp := func(name string) []netip.Addr {
		next = next.Next()
		b.WriteString("# " + next.String() + " stands for " + name + "\n")
		return []netip.Addr{next}
	}
	for _, site := range offline.Sites() {
		facts.Grants.CertDomains = append(facts.Grants.CertDomains, site.FQDN)
		facts.Issued[site.FQDN] = exposure.Issued{Pair: exposure.KeyPair{Cert: "made up"}}
		if site.VIP.Service != "" {
			facts.Grants.Services[site.VIP.Service] = madeUp(site.VIP.String())
		}
	}
	relayed := exposure.Pools{}
	for _, site := range offline.Sites() {
		for _, stream := range site.Streams {
			for _, backend := range stream.Backends {
				relayed[backend.Pool] = spec.Pools[backend.Pool]
			}
		}
	}
	for _, name := range relayed.Names() {
		facts.DNS[name] = exposure.Answer{Addrs: madeUp(name)}
	}
	return b.String() + dnat.Compile(exposure.Compile(spec, facts), dnat.ExampleHost()).String()
}
