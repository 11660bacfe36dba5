package exposure

import (
	"cmp"
	"net/netip"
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
	At      LoginPath
	Site    SiteID
	Backend Backend
	// IsTrusted is set if the policy's own namespace has written the rule for that very host.
	IsTrusted bool
	// ForSiteName is set if the rule is for its Site's name, whatever that turns out to be.
	ForSiteName bool
}

// findNamedLogins fills in the Logins of each node.
func (f *Fleet) findNamedLogins() {
	var byHost map[string][]siteRule
	for i := range f.Nodes {
		n := &f.Nodes[i]
		for at, isOnOwnHost := range n.namedLoginPaths() {
			if byHost == nil {
				byHost = f.rulesByHost()
			}
			n.Logins = append(n.Logins, namedLoginsAt(at, isOnOwnHost, byHost)...)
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
	site SiteID
}

// rulesByHost keeps those that are for a Site's own name under the first label of that.
func (f *Fleet) rulesByHost() map[string][]siteRule {
	byHost := map[string][]siteRule{}
	for n := range f.Running {
		for _, site := range n.Sites {
			for _, l := range site.Listeners {
				for i := range l.Rules {
					host := shortened(l.Rules[i].Host)
					if host == "" || host == NodeHost {
						host = cmp.Or(site.VIP.Service.Label(), n.Hostname)
					}
					byHost[host] = append(byHost[host], siteRule{portRule{&l.Rules[i], l.Port, l.isTLS()}, SiteID{n.ID, site.VIP}})
				}
			}
		}
	}
	return byHost
}

// namedLoginsAt returns them in order of precedence. On the app's own host, a rule for every path is the app's.
func namedLoginsAt(at LoginPath, isOnOwnHost bool, byHost map[string][]siteRule) (logins []NamedLogin) {
	label, _, _ := strings.Cut(at.Host, ".")
	isUsual := func(port uint16) bool { return port == 80 || port == 443 }
	candidates := slices.DeleteFunc(slices.Concat(byHost[at.Host], byHost[label]), func(r siteRule) bool {
		return r.port != at.Port && (!isUsual(r.port) || !isUsual(at.Port)) || !r.takesLogin(at.Path, isOnOwnHost)
	})
	slices.SortStableFunc(candidates, func(a, b siteRule) int { return a.compare(b.portRule) })
	for _, r := range candidates {
		isForHost := r.Host == at.Host
		logins = append(logins, NamedLogin{
			At: at, Site: r.site, Backend: r.loginBackend(), ForSiteName: !isForHost, IsTrusted: isForHost && r.Origin.Namespace() == at.Namespace,
		})
	}
	return logins
}

// namedLogins chooses, for each LoginPath, the first rule that its host is known to lead to.
func (c *compiler) namedLogins(all []NamedLogin) {
	for _, login := range all {
		site := c.facts.Sites[login.Site]
		isSites := func(addr netip.Addr) bool { return addr == login.Site.VIP.Addr || slices.Contains(site.Addrs, addr) }
		leadsThere := !login.ForSiteName && slices.ContainsFunc(c.facts.DNS[login.At.Host].Addrs, isSites)
		if _, isChosen := c.loginBackends[login.At]; !isChosen && (login.IsTrusted || site.FQDN == login.At.Host || leadsThere) {
			c.loginBackends[login.At] = login.Backend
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
