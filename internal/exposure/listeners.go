package exposure

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
)

// Listener is a TCP port of a Site on which HTTP is served.
type Listener struct {
	Port uint16
	TLS  bool
	// Open is false for a TLS port that has no certificate yet.
	Open bool
	// Funnel is set if some of the rules are open to the internet.
	Funnel bool
	// InCluster is set if some are served on the host's own address.
	InCluster bool
	// Rules never share a host, match and path.
	Rules []PlannedRule
}

// PlannedRule is a Rule with its backend resolved and the node's name spelt in full.
type PlannedRule struct {
	Rule
	Addrs []netip.AddrPort
}

// canonical spells every name of the Site as its FQDN.
func (c *compiler) canonical(host string) string {
	label, isTailnet := TailnetLabel(host)
	if host == NodeHost || isTailnet && slices.Contains(c.site.Aliases, label) {
		return c.site.FQDN
	}
	return host
}

// listeners plans the HTTP ports, and returns the Forwards that they leave room for.
func (c *compiler) listeners(spec Spec) []Forward {
	// A VIP with only refused objects is left alone, so that it draws no traffic.
	if c.site.IsVIP() && len(spec.Forwards) == 0 && !slices.ContainsFunc(spec.Rules, func(r Rule) bool { return r.Reply != Deny }) {
		return nil
	}
	c.hosts(spec.Hosts)
	certified := c.certificates(spec)
	wildcards := map[string]bool{}
	for host := range certified {
		wildcards[Wildcard(host)] = true
	}
	byPort := map[uint16][]Rule{}
	for _, r := range spec.Rules {
		r.Host = c.canonical(r.Host)
		if r.NotFor == "" || c.canonical(r.NotFor) != r.Host {
			byPort[r.Port] = append(byPort[r.Port], r)
		}
	}
	// An optional or refused rule with no certificate is no reason to open a port. If the port
	// opens anyway the rule stays, or its host would fall through to a wider one.
	opensPort := func(r Rule) bool {
		covered := certified[r.Host] || r.Host == "" && len(certified) > 0 || r.Host != "" && (certified[Wildcard(r.Host)] || wildcards[r.Host])
		return !r.TLS || covered
	}
	forwards := slices.Clone(spec.Forwards)
	for _, port := range slices.Sorted(maps.Keys(byPort)) {
		rules := byPort[port]
		slices.SortStableFunc(rules, func(a, b Rule) int { return compareBools(a.Implied, b.Implied) })
		first := slices.IndexFunc(rules, func(r Rule) bool { return r.Reply != Deny && !r.Optional })
		if first < 0 {
			first = slices.IndexFunc(rules, opensPort)
		}
		if first >= 0 && c.claim(rules[first], rules, &forwards) {
			tls := rules[first].TLS
			c.listener(port, tls, c.settleDefaults(rules))
		}
	}
	c.reportSharedNode()
	if c.site.IsVIP() {
		c.reportNodeOnly(spec.Rules)
	} else {
		c.reportUnpublished(spec.Rules)
	}
	return forwards
}

// reportNodeOnly finds the objects that ask for what a VIP cannot have.
func (c *compiler) reportNodeOnly(rules []Rule) {
	for _, r := range rules {
		if len(r.Funnel) > 0 && r.Reply.hasContent() {
			c.report(NewProblem(r.Origin.Whole(), NothingPublished, "Funnel reaches only a node's own name, never a VIP", "turn Funnel off, or use no VIP"))
		}
		if r.InCluster {
			c.report(NewProblem(r.Origin.Whole(), AnnotationIgnored, "what is on a VIP is not served on the pod's address",
				"call the backend's Service from inside the cluster").AsWarning())
		}
	}
}

// reportUnpublished finds the objects that ask for Funnel and get nothing.
func (c *compiler) reportUnpublished(rules []Rule) {
	explained := map[Origin]bool{}
	for _, p := range c.plan.Problems {
		explained[p.Origin] = explained[p.Origin] || p.Reason == FunnelNotEnabled || p.Reason == HTTPSNotEnabled
	}
	for _, l := range c.site.Listeners {
		for _, r := range l.Rules {
			explained[r.Origin.Whole()] = explained[r.Origin.Whole()] || len(r.Funnel) > 0
		}
	}
	for _, r := range rules {
		if len(r.Funnel) > 0 && r.Reply.hasContent() && !explained[r.Origin.Whole()] {
			c.report(NewProblem(r.Origin.Whole(), NothingPublished, "Funnel is asked for, but no rule is for "+c.site.FQDN+" and a published path",
				"Funnel serves only the node's own name; check the rules' hosts and the funnel paths"))
		}
	}
}

// wanted reports whether losing r is a Problem.
func (r Rule) wanted() bool { return !r.Implied && !r.Optional && r.Reply != Deny }

func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

// claim settles whether first's port serves HTTP or is forwarded.
func (c *compiler) claim(first Rule, rules []Rule, forwards *[]Forward) bool {
	if c.isReserved(first.Port) {
		c.report(reservedPort(first.Origin, first.Port))
		return false
	}
	yields := first.Optional || first.Reply == Deny
	for _, f := range *forwards {
		if f.Protocol == TCP && (f.Port == first.Port && f.Rank < first.Rank || yields && (f.Port == first.Port || f.Port == 0)) {
			for _, r := range rules {
				if r.wanted() {
					c.report(takenPort(r.Origin, f.frontend(), f.Origin))
				}
			}
			return false
		}
	}
	*forwards = slices.DeleteFunc(*forwards, func(f Forward) bool {
		lost := f.Protocol == TCP && f.Port == first.Port
		if lost {
			c.report(takenPort(f.Origin, f.frontend(), first.Origin))
		}
		return lost
	})
	return true
}

func (c *compiler) listener(port uint16, tls bool, rules []Rule) {
	type key struct {
		host, path string
		match      Match
	}
	l := Listener{Port: port, TLS: tls, Open: !tls || len(c.site.Certificates) > 0}
	owners := map[key]Origin{}
	for _, r := range rules {
		k := key{r.Host, r.Path, r.Match}
		owner, taken := owners[k]
		switch {
		case r.TLS != tls:
			c.report(takenPort(r.Origin, fmt.Sprintf("tcp/%d", port), rules[0].Origin))
		case !taken:
			owners[k] = r.Origin
			r.Funnel, r.InCluster = c.funnel(r), r.InCluster && !c.site.IsVIP()
			r.Content = strings.ReplaceAll(r.Content, NodeName, c.plan.FQDN)
			l.Funnel = l.Funnel || len(r.Funnel) > 0
			l.InCluster = l.InCluster || r.InCluster
			l.Rules = append(l.Rules, PlannedRule{r, c.resolve(r.Origin, r.Upstream.Backend)})
		default:
			c.lose(r, owner)
		}
	}
	c.site.Listeners = append(c.site.Listeners, l)
}

// funnel returns the prefixes of r that can be published.
func (c *compiler) funnel(r Rule) []string {
	grants := c.facts.Grants
	if len(r.Funnel) == 0 || c.site.IsVIP() || !r.TLS && r.Reply != Stream || !r.Reply.hasContent() || !HostsOverlap(r.Host, c.site.FQDN) {
		return nil
	}
	if owners := c.site.OwnersOf(c.site.FQDN); len(owners) > 0 && !slices.Contains(owners, r.Origin.Object) && (r.Host == "" || r.Implied) {
		return nil
	}
	if r.FunnelHosts != nil && !slices.Contains(r.FunnelHosts, NodeHost) && !slices.Contains(r.FunnelHosts, c.site.FQDN) {
		return nil
	}
	if len(grants.Addrs) > 0 && !slices.Contains(grants.FunnelPorts, r.Port) {
		c.report(NewProblem(r.Origin.Whole(), FunnelNotEnabled,
			fmt.Sprintf("the tailnet does not allow this node Funnel on port %d", r.Port),
			"enable HTTPS, give the node the funnel attribute in the tailnet's policy, and use port 443, 8443 or 10000"))
		return nil
	}
	return slices.DeleteFunc(slices.Clone(r.Funnel), func(prefix string) bool {
		return r.Match != Default && !UnderPrefix(r.Path, prefix) && (r.Match == Exact || !UnderPrefix(prefix, r.Path))
	})
}
