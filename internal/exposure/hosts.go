package exposure

import (
	"fmt"
	"slices"
	"strings"
)

// NamedHost says that an object names a host, in a rule or for TLS. Rules with no
// host that other objects have then never answer for it, on any port.
type NamedHost struct {
	Origin Origin
	// Host is a name, a *.wildcard or NodeHost.
	Host string
	// AliasOf is set if Host is a further name for that host, and so must have its guards.
	AliasOf string
}

// Owners are the objects that name a host, oldest first.
type Owners []string

// AdmitHostless reports whether an object's rules with no host may answer for the host.
// Where several name it, each has only the copies of such rules that are bound to it.
func (o Owners) AdmitHostless(object string) bool {
	return len(o) == 0 || len(o) == 1 && o[0] == object
}

// OwnersOf returns those of host itself, or else those of the wildcard that covers it.
func (s *PlannedSite) OwnersOf(host string) Owners {
	if owners := s.Hosts[host]; owners != nil {
		return owners
	}
	return s.Hosts[Wildcard(host)]
}

// Reaches reports whether a client can get to a rule: over TLS, some host that the rule
// may answer for must have a certificate.
func (s *PlannedSite) Reaches(tls bool, r Rule) bool {
	switch {
	case !tls:
		return true
	case r.Host != "":
		return s.Certified(r.Host)
	}
	for host := range s.Certificates {
		if s.OwnersOf(host).AdmitHostless(r.Origin.Object) {
			return true
		}
	}
	return false
}

// hosts fills in the Site's Hosts.
func (c *compiler) hosts(named []NamedHost) {
	for _, n := range named {
		if c.site.Hosts == nil {
			c.site.Hosts = map[string]Owners{}
		}
		host := c.canonical(n.Host)
		if !slices.Contains(c.site.Hosts[host], n.Origin.Object) {
			c.site.Hosts[host] = append(c.site.Hosts[host], n.Origin.Object)
		}
		c.namesAHost[n.Origin.Object] = true
	}
}

// settleDefaults removes and reports the loser wherever one object has a host's default
// backend and another has its path "/", since both want every request. The path wins,
// unless it is a younger object's and was written with no host.
func (c *compiler) settleDefaults(rules []ruleOffer) []ruleOffer {
	isRoot := func(r ruleOffer) bool { return r.Match == Match{Kind: Prefix, Path: "/"} }
	isDefault := func(r ruleOffer) bool { return r.Match.Kind == Default && !r.Denies() }
	defaults := firstByHost(rules, isDefault)
	rules = slices.DeleteFunc(rules, func(r ruleOffer) bool {
		rival, found := defaults[r.Host]
		loses := found && isRoot(r) && r.Implied && rival.rank < r.rank && rival.Origin.Object != r.Origin.Object
		if loses {
			c.lose(r, rival.Origin)
		}
		return loses
	})
	roots := firstByHost(rules, isRoot)
	return slices.DeleteFunc(rules, func(r ruleOffer) bool {
		rival, found := roots[r.Host]
		// A default that is not bound to a host still serves those that its object names.
		loses := found && isDefault(r) && rival.Origin.Object != r.Origin.Object && (r.Host != "" || !c.namesAHost[r.Origin.Object])
		if loses {
			c.lose(r, rival.Origin)
		}
		return loses
	})
}

func firstByHost(rules []ruleOffer, matches func(ruleOffer) bool) map[string]ruleOffer {
	first := map[string]ruleOffer{}
	for _, r := range slices.Backward(rules) {
		if matches(r) {
			first[r.Host] = r
		}
	}
	return first
}

// lose reports that winner has the requests that r asks for. It does so once, though
// r may lose on both ports and for several hosts.
func (c *compiler) lose(r ruleOffer, winner Origin) {
	toItself := r.Implied && winner.Object == r.Origin.Object
	if r.yields() || toItself || c.lost[r.Origin] {
		return
	}
	c.lost[r.Origin] = true
	c.report(NewProblem(r.Origin, RuleConflict,
		fmt.Sprintf("%s is already routed by %s", r.frontend(r.port, r.tls), winner), "remove one of the two, or change its host or path"))
}

// reportSharedNode finds the objects that name no host, and so expect the Site's own
// name, when that is another's.
func (c *compiler) reportSharedNode() {
	owners := c.site.OwnersOf(c.site.FQDN)
	if len(owners) == 0 || c.site.VIP.Addr.IsValid() {
		return
	}
	var origins []Origin
	reached := map[Origin]bool{}
	for _, l := range c.site.Listeners {
		for _, r := range l.Rules {
			if r.hasContent() && !c.namesAHost[r.Origin.Object] {
				origins = append(origins, r.Origin.Whole())
				reached[r.Origin.Whole()] = reached[r.Origin.Whole()] || c.site.Reaches(l.TLS, r.Rule)
			}
		}
	}
	for _, origin := range slices.Compact(origins) {
		p := NewProblem(origin, SharedNode,
			fmt.Sprintf("it names no host, and shares the address and the access rules of %s; it does not answer for %s",
				strings.Join(owners, ", "), c.site.FQDN),
			"give its rules a host, or give each object a node with --node-per-object")
		// Before login there is no certificate to be reached by.
		p.Warning = reached[origin] || len(c.facts.Grants.Addrs) == 0
		c.report(p)
	}
}
