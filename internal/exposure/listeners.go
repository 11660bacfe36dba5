package exposure

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
)

// Listener is a TCP port of the node on which HTTP is served.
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

// Issued is the outcome so far of asking the tailnet for a certificate.
type Issued struct {
	Pair KeyPair
	Err  string
}

// canonical spells every name of the node as its FQDN.
func (c *compiler) canonical(host string) string {
	label, isTailnet := TailnetLabel(host)
	if host == NodeHost || isTailnet && slices.Contains(c.plan.Aliases, label) {
		return c.plan.FQDN
	}
	return host
}

func (c *compiler) names(spec Spec) {
	p := c.plan
	kept := c.facts.Grants.Hostname
	if kept == DefaultHostname {
		kept = ""
	}
	p.Hostname = cmp.Or(c.facts.Hostname, spec.Hostname, kept, spec.DefaultHostname, DefaultHostname)
	p.FQDN = cmp.Or(c.facts.Grants.FQDN, p.Hostname)
	// Control may have changed the name, to keep it unique.
	given, _ := TailnetLabel(p.FQDN)
	for _, name := range []string{p.Hostname, given, spec.Hostname} {
		if name != "" && !slices.Contains(p.Aliases, name) {
			p.Aliases = append(p.Aliases, name)
		}
	}
}

// certificates fills in the Plan's certificates, and returns the hosts that have
// one or can expect one.
func (c *compiler) certificates(spec Spec) map[string]bool {
	p := c.plan
	p.Certificates = map[string]KeyPair{}
	hosts := map[string]bool{}
	owners := map[string]Origin{}
	for _, cert := range spec.Certificates {
		host := c.canonical(cert.Host)
		if c.yieldsToTailnet(cert) {
			continue
		}
		if have, taken := p.Certificates[host]; cert.Pair != (KeyPair{}) && !taken {
			p.Certificates[host], owners[host], hosts[host] = cert.Pair, cert.Origin, true
		} else if cert.Pair != (KeyPair{}) && have != cert.Pair {
			c.report(NewProblem(cert.Origin, RuleConflict,
				fmt.Sprintf("%s already has its certificate from %s", host, owners[host]), "name one Secret for each host"))
		}
	}
	nodeIsRouted := slices.ContainsFunc(spec.Rules, func(r Rule) bool {
		return r.TLS && r.Reply != Deny && HostsOverlap(c.canonical(r.Host), p.FQDN)
	})
	for _, cert := range spec.Certificates {
		host := c.canonical(cert.Host)
		_, own := owners[host]
		_, ownWildcard := owners[Wildcard(host)]
		switch {
		case own || ownWildcard:
		case host != p.FQDN:
			c.report(NewProblem(cert.Origin, CertificateMissing,
				fmt.Sprintf("%s has no certificate: %s", host, cert.Missing),
				"supply a TLS Secret for the host; the tailnet certifies only this node's own name"))
		case nodeIsRouted && c.tailnetCertificate(cert):
			hosts[host] = true
		}
	}
	return hosts
}

// yieldsToTailnet reports whether cert is a Secret for the node's name that is not
// valid for it. Charts often bring one, and the operator never reads it.
func (c *compiler) yieldsToTailnet(cert Certificate) bool {
	fqdn := c.plan.FQDN
	if cert.Pair == (KeyPair{}) || c.canonical(cert.Host) != fqdn || !slices.Contains(c.facts.Grants.CertDomains, fqdn) ||
		slices.Contains(cert.Names, fqdn) || slices.Contains(cert.Names, Wildcard(fqdn)) {
		return false
	}
	c.report(NewProblem(cert.Origin, CertificateInvalid, "the Secret is not valid for "+fqdn+", so the tailnet's certificate is used",
		"remove secretName").AsWarning())
	return true
}

// tailnetCertificate reports whether the node's name has a certificate or may get one.
func (c *compiler) tailnetCertificate(cert Certificate) bool {
	p, grants := c.plan, c.facts.Grants
	if len(grants.Addrs) == 0 {
		return !cert.Implied // before login, the tailnet has said nothing either way
	}
	if !slices.Contains(grants.CertDomains, p.FQDN) {
		if !cert.Implied {
			c.report(NewProblem(cert.Origin.Whole(), HTTPSNotEnabled, "this tailnet issues no certificate for "+p.FQDN,
				"enable HTTPS in the tailnet's DNS settings; headscale cannot, so there supply a TLS Secret or serve plain HTTP"))
		}
		return false
	}
	p.WantedCertificates = []string{p.FQDN}
	issued := c.facts.Issued[p.FQDN]
	if issued.Pair != (KeyPair{}) {
		p.Certificates[p.FQDN] = issued.Pair
	}
	switch {
	case issued.Err != "":
		failed := NewProblem(cert.Origin.Whole(), CertificateFailed, fmt.Sprintf("get a certificate for %s: %s", p.FQDN, issued.Err),
			"check that the certificate authority can be reached; a rate limit is waited out")
		failed.Warning = cert.Implied || issued.Pair != KeyPair{}
		c.report(failed)
	case issued.Pair == KeyPair{}:
		c.report(NewProblem(Origin{}, CertificatePending, "a certificate for "+p.FQDN+" has been ordered", "wait").AsWarning())
	}
	return true
}

// listeners plans the HTTP ports, and returns the Forwards that they leave room for.
func (c *compiler) listeners(spec Spec) []Forward {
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
	// An optional rule with no certificate is no reason to open a port. If the port
	// opens anyway the rule stays, or its host would fall through to a wider one.
	opensPort := func(r Rule) bool {
		covered := certified[r.Host] || r.Host == "" && len(certified) > 0 || r.Host != "" && (certified[Wildcard(r.Host)] || wildcards[r.Host])
		return r.Reply != Deny && (!r.Optional || covered)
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
			c.listener(port, rules[first].TLS, rules)
		}
	}
	c.reportUnpublished(spec.Rules)
	return forwards
}

// reportUnpublished finds the objects that ask for Funnel and get nothing.
func (c *compiler) reportUnpublished(rules []Rule) {
	explained := map[Origin]bool{}
	for _, p := range c.plan.Problems {
		explained[p.Origin] = explained[p.Origin] || p.Reason == FunnelNotEnabled || p.Reason == HTTPSNotEnabled
	}
	for _, l := range c.plan.Listeners {
		for _, r := range l.Rules {
			explained[r.Origin.Whole()] = explained[r.Origin.Whole()] || len(r.Funnel) > 0
		}
	}
	for _, r := range rules {
		if len(r.Funnel) > 0 && r.Reply == "" && !explained[r.Origin.Whole()] {
			c.report(NewProblem(r.Origin.Whole(), NothingPublished, "Funnel is asked for, but no rule is for "+c.plan.FQDN+" and a published path",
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
	if first.Port == peerAPIPort {
		c.report(reservedPort(first.Origin))
		return false
	}
	for _, f := range *forwards {
		if f.Protocol == TCP && (f.Port == first.Port && f.Rank < first.Rank || first.Optional && (f.Port == first.Port || f.Port == 0)) {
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
	l := Listener{Port: port, TLS: tls, Open: !tls || len(c.plan.Certificates) > 0}
	owners := map[key]Origin{}
	for _, r := range rules {
		k := key{r.Host, r.Path, r.Match}
		owner, taken := owners[k]
		switch {
		case r.TLS != tls:
			c.report(takenPort(r.Origin, fmt.Sprintf("tcp/%d", port), rules[0].Origin))
		case !taken:
			owners[k] = r.Origin
			r.Funnel = c.funnel(r)
			l.Funnel = l.Funnel || len(r.Funnel) > 0
			l.InCluster = l.InCluster || r.InCluster
			l.Rules = append(l.Rules, PlannedRule{r, c.resolve(r.Origin, r.Upstream.Backend)})
		case r.wanted() && !c.lost[r.Origin]:
			c.lost[r.Origin] = true // once, though it may lose on both ports
			c.report(NewProblem(r.Origin, RuleConflict,
				fmt.Sprintf("%s is already routed by %s", r.frontend(), owner), "remove one of the two, or change its host or path"))
		}
	}
	c.plan.Listeners = append(c.plan.Listeners, l)
}

// funnel returns the prefixes of r that can be published.
func (c *compiler) funnel(r Rule) []string {
	grants := c.facts.Grants
	if len(r.Funnel) == 0 || !r.TLS || r.Reply != "" || !HostsOverlap(r.Host, c.plan.FQDN) {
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

// Listener returns the HTTP listener on port, or nil.
func (p *Plan) Listener(port uint16) *Listener {
	for i := range p.Listeners {
		if p.Listeners[i].Port == port {
			return &p.Listeners[i]
		}
	}
	return nil
}

// FunnelPorts returns the ports that are open to the internet.
func (p *Plan) FunnelPorts() []uint16 {
	var ports []uint16
	for _, l := range p.Listeners {
		if l.Funnel && l.Open {
			ports = append(ports, l.Port)
		}
	}
	return ports
}

// Certified reports whether some name that matches host has a certificate.
func (p *Plan) Certified(host string) bool {
	if _, ok := p.Certificates[host]; ok {
		return true
	}
	if _, ok := p.Certificates[Wildcard(host)]; ok || host != "" && host[0] != '*' {
		return ok
	}
	for have := range p.Certificates {
		if HostsOverlap(have, host) {
			return true
		}
	}
	return false
}
