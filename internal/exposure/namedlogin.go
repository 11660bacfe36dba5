package exposure

import (
	"cmp"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// A policy may name its authentication service by a host that the appliance itself serves. The pod often cannot
// reach that, so the question goes to the host's backend. But anyone may write an Ingress for a host that
// is somewhere else. So another namespace's rule counts only if the name really leads to its Site.

// SiteID names a Site within a Fleet.
type SiteID struct {
	Node string
	VIP  VIP
}

// SiteAddress is how the tailnet knows a Site.
type SiteAddress struct {
	FQDN  string
	Addrs []netip.Addr
}

// NamedLogin is a rule of any node that may be the one for a LoginPath with a Host.
type NamedLogin struct {
	At   LoginPath
	Site SiteID
	Login
	// IsTrusted is set if the policy's own namespace has written the rule for that very host.
	IsTrusted bool
	// ForSiteName is set if the rule is for its Site's name, whatever that turns out to be.
	ForSiteName bool
}

// findNamedLogins fills in the Logins of each node.
func (f *Fleet) findNamedLogins() {
	var byHost map[string][]siteRule
	guards := loginGuards{}
	for i := range f.Nodes {
		n := &f.Nodes[i]
		for at, isOnOwnHost := range n.namedLoginPaths() {
			if byHost == nil {
				byHost = f.rulesByHost()
			}
			n.Logins = append(n.Logins, namedLoginsAt(at, isOnOwnHost, byHost, guards)...)
		}
		slices.SortStableFunc(n.Logins, func(a, b NamedLogin) int { return a.At.compare(b.At) })
	}
}

// namedLoginPaths says of each whether a policy that names it is for that same host.
func (n Node) namedLoginPaths() (paths map[LoginPath]bool) {
	note := func(host string, policy *Policy) {
		for p := range policy.Chain {
			if at := p.LoginPath(); strings.Contains(at.Host, ".") {
				if paths == nil {
					paths = map[LoginPath]bool{}
				}
				paths[at] = paths[at] || Covers(shortened(host), shortened(at.Host))
			}
		}
	}
	for _, site := range n.Sites {
		for _, g := range site.Guards {
			note(g.Host, g.Policy)
		}
		for _, l := range site.Listeners {
			for i := range l.Rules {
				note(l.Rules[i].Host, l.Rules[i].Policy)
			}
		}
	}
	return paths
}

type siteRule struct {
	portRule
	id   SiteID
	site *Site
}

// rulesByHost keeps those that are for a Site's own name under the first label of that.
func (f *Fleet) rulesByHost() map[string][]siteRule {
	byHost := map[string][]siteRule{}
	for n := range f.Running {
		for s := range n.Sites {
			site := &n.Sites[s]
			for _, l := range site.Listeners {
				for i := range l.Rules {
					host := shortened(l.Rules[i].Host)
					if host == "" || host == NodeHost {
						host = cmp.Or(site.VIP.Service.Label(), n.Hostname)
					}
					byHost[host] = append(byHost[host], siteRule{portRule{&l.Rules[i], l.Port, l.isTLS()}, SiteID{n.ID, site.VIP}, site})
				}
			}
		}
	}
	return byHost
}

// namedLoginsAt returns the best rule of each Site, in order of precedence. On the app's own host, a rule for every path is the app's.
func namedLoginsAt(at LoginPath, isOnOwnHost bool, byHost map[string][]siteRule, guards loginGuards) (logins []NamedLogin) {
	label, _, _ := strings.Cut(at.Host, ".")
	isUsual := func(port uint16) bool { return port == 80 || port == 443 }
	candidates := slices.DeleteFunc(slices.Concat(byHost[at.Host], byHost[label]), func(r siteRule) bool {
		return r.port != at.Port && (!isUsual(r.port) || !isUsual(at.Port)) || !r.takesLogin(at, isOnOwnHost)
	})
	_, isSiteName := TailnetLabel(at.Host)
	isTrusted := func(r siteRule) bool { return r.Host == at.Host && r.Origin.Namespace() == at.Namespace }
	slices.SortStableFunc(candidates, func(a, b siteRule) int {
		return cmp.Or(compareBools(a.Host == "", b.Host == ""), a.compare(b.portRule))
	})
	type place struct {
		site        SiteID
		forSiteName bool
	}
	best := map[place]siteRule{}
	isOutranked := false // a rule of the policy's own namespace has lost, so none that is wider may be trusted
	for _, r := range candidates {
		key := place{r.id, isSiteName || r.Host != at.Host}
		if winner, hasLost := best[key]; hasLost {
			isOutranked = isOutranked || isTrusted(r) && !isTrusted(winner)
			continue
		}
		best[key] = r
		logins = append(logins, NamedLogin{
			At: at, Site: r.id, Login: r.login(at, guards.over(r, at.Host), at.Host),
			ForSiteName: r.Host != at.Host, IsTrusted: isTrusted(r) && !isOutranked,
		})
	}
	return logins
}

// loginGuards keeps the results of guardsOver, which reads a whole Site.
type loginGuards map[loginHost]*GuardIndex

type loginHost struct {
	site           SiteID
	written, named string
}

func (known loginGuards) over(r siteRule, host string) *GuardIndex {
	key := loginHost{r.id, r.Host, host}
	if _, isKnown := known[key]; !isKnown {
		known[key] = r.guardsOver(host)
	}
	return known[key]
}

// guardsOver returns the guards that the rule's Site will have on a host, if the host leads to that rule.
func (r siteRule) guardsOver(host string) *GuardIndex {
	canonical := func(written string) string {
		if shortened(written) == shortened(host) || written != "" && written == r.Host || written == NodeHost && r.Host != host {
			return host
		}
		return written
	}
	planned := &PlannedSite{Hosts: map[string]Owners{}, Guards: slices.Clone(r.site.Guards)}
	for _, named := range r.site.Hosts {
		name := canonical(named.Host)
		planned.Hosts[name] = append(planned.Hosts[name], named.Origin.Object)
	}
	hasPatterns := false
	for _, l := range r.site.Listeners {
		planned.Guards = append(planned.Guards, l.Guards()...)
		hasPatterns = hasPatterns || slices.ContainsFunc(l.Rules, func(rule Rule) bool {
			return strings.HasPrefix(rule.Match.Path, NginxAnchor) && canonical(rule.Host) == host
		})
	}
	for i := range planned.Guards {
		g := &planned.Guards[i]
		g.Host = canonical(g.Host)
		g.OpenEnded = g.OpenEnded || hasPatterns && g.Host == host && !g.ManyLabels
	}
	planned.Guards = append(planned.Guards, aliasGuards(planned, r.site.Hosts, canonical)...)
	planned.Guards = slices.DeleteFunc(planned.Guards, func(g Guard) bool { return !g.coversHost(host) })
	return NewGuardIndex(planned, regexp.MustCompile) // every source checks its patterns first
}

// namedLogins chooses, for each LoginPath, the first rule that its host is known to lead to.
func (c *compiler) namedLogins(all []NamedLogin) {
	for _, login := range all {
		site := c.facts.Sites[login.Site]
		isSites := func(addr netip.Addr) bool { return addr == login.Site.VIP.Addr || slices.Contains(site.Addrs, addr) }
		leadsThere := !login.ForSiteName && slices.ContainsFunc(c.facts.DNS[login.At.Host].Addrs, isSites)
		if _, isChosen := c.loginBackends[login.At]; !isChosen && (login.IsTrusted || site.FQDN == login.At.Host || leadsThere) {
			c.loginBackends[login.At] = login.Login
		}
	}
}

// sideBackends returns those of a rule's mirrors and its policy, less any that a rule of the appliance stands in for.
func (c *compiler) sideBackends(r Rule) []Backend {
	backends := r.mirrorBackends()
	for p := range r.Policy.Chain {
		if _, isOurs := c.loginBackends[p.LoginPath()]; !isOurs && p.LoginPath().Host != "" {
			backends = append(backends, p.Forward.Backend)
		}
	}
	return backends
}
