package exposure

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Guard holds a policy to a host and a path, on every HTTP port of a Site. A request for
// that place meets it whichever rule it is routed to, unless that rule is a deliberate hole.
type Guard struct {
	Origin Origin
	// The next five are those of the rule that left it.
	Host       string
	ManyLabels bool
	Match      Match
	OpenEnded  bool
	When       []Condition
	// Policy is nil for a place that is closed to everyone.
	Policy *Policy
	// OnlyOwnNamespace is set if its host is another namespace's. It then binds only the rules of its own.
	OnlyOwnNamespace bool
	// SparesOtherHosts leaves alone another namespace's rules for a narrower host, which is that namespace's.
	SparesOtherHosts bool
	// aliasIn is set on a copy for an alias of the guarded host. The copy binds only that namespace, whose alias it is.
	aliasIn string
}

// Restricts reports whether the Guard keeps anyone out.
func (g *Guard) Restricts() bool { return g.Policy == nil || g.Policy.Restricts() }

// isForAnothersAlias reports whether the Guard is a copy that has no say over a namespace.
func (g *Guard) isForAnothersAlias(namespace string) bool {
	return g.aliasIn != "" && g.aliasIn != namespace
}

// spares reports whether the Guard has no say over another namespace's rule or stream for a host.
func (g *Guard) spares(host string) bool {
	return g.OnlyOwnNamespace || g.SparesOtherHosts && host != g.Host
}

func (g *Guard) sparesStream(s *PlannedStream) bool {
	namespace := s.Origin.Namespace()
	return g.spares(s.Host) && g.Origin.Namespace() != namespace || g.isForAnothersAlias(namespace)
}

// Guard returns the one that the Rule leaves, if it has a policy or is refused.
func (r Rule) Guard() (Guard, bool) {
	g := Guard{Origin: r.Origin, Host: r.Host, ManyLabels: r.ManyLabels, Match: r.Match, OpenEnded: r.OpenEnded, When: r.When}
	g.SparesOtherHosts = r.SparesOtherHosts
	if deny, denies := r.Action.(Deny); denies {
		return g, !deny.OnlyThisPort
	}
	if r.Unenforced {
		return g, true
	}
	g.Policy = r.Policy
	return g, r.Policy != nil
}

// Guards returns those that the Listener's rules leave.
func (l Listener) Guards() (guards []Guard) {
	for i := range l.Rules {
		if g, leavesOne := l.Rules[i].Guard(); leavesOne {
			guards = append(guards, g)
		}
	}
	return guards
}

// coversHost reports whether every name that host stands for is the Guard's.
func (g *Guard) coversHost(host string) bool {
	if g.ManyLabels || g.Host == "" {
		return Covers(g.Host, host)
	}
	return g.Host == host || g.Host == Wildcard(host)
}

// guardID is equal for the guards that one rule leaves from several ports.
type guardID struct {
	origin     Origin
	host, when string
	match      Match
	policy     *Policy
}

// guards fills in the Site's Guards. They come from what is asked for, so a rule
// that loses a conflict, or whose port stays closed, still leaves one.
func (c *compiler) guards(site Site) {
	all := slices.Clone(site.Guards)
	for _, l := range site.Listeners {
		all = append(all, l.Guards()...)
	}
	if len(all) == 0 {
		return
	}
	withPatterns := c.hostsWithNginxPatterns(site)
	seen := make(map[guardID]bool, len(all))
	for _, g := range all {
		g.Host = c.canonical(g.Host)
		g.OpenEnded = g.OpenEnded || withPatterns[g.Host] && !g.ManyLabels
		id := guardID{origin: g.Origin, host: g.Host, match: g.Match, policy: g.Policy}
		if g.When != nil {
			id.when = fmt.Sprint(g.When)
		}
		if !seen[id] {
			seen[id] = true
			c.site.Guards = append(c.site.Guards, g)
		}
	}
	c.site.Guards = append(c.site.Guards, aliasGuards(c.site, site.Hosts, c.canonical)...)
}

// aliasGuards repeats, for each alias, those guards of its host that it does not have already.
func aliasGuards(site *PlannedSite, hosts []NamedHost, canonical func(string) string) (copies []Guard) {
	type alias struct{ namespace, name, host string }
	var index *GuardIndex
	seen := map[alias]bool{}
	for _, named := range hosts {
		if named.AliasOf == "" {
			continue
		}
		a := alias{named.Origin.Namespace(), canonical(named.Host), canonical(named.AliasOf)}
		if seen[a] {
			continue
		}
		seen[a] = true
		if index == nil {
			index = NewGuardIndex(site, regexp.MustCompile) // every source checks its patterns first
		}
		for g := range index.ofHost(a.host) {
			isSpared := g.namespace != a.namespace && g.spares(a.host)
			isRepeated := g.namespace == a.namespace && g.Host == a.host && slices.Contains(site.Hosts[a.name], g.Origin.Object)
			if isSpared || isRepeated || g.coversHost(a.name) {
				continue
			}
			copied := *g.Guard
			copied.Host, copied.aliasIn = a.name, a.namespace
			copies = append(copies, copied)
		}
	}
	return copies
}

// hostsWithNginxPatterns returns the hosts on which nginx reads every path as a pattern.
func (c *compiler) hostsWithNginxPatterns(site Site) map[string]bool {
	hosts := map[string]bool{}
	for _, l := range site.Listeners {
		for i := range l.Rules {
			if r := &l.Rules[i]; r.Match.Kind == Pattern && strings.HasPrefix(r.Match.Path, NginxAnchor) {
				hosts[c.canonical(r.Host)] = true
			}
		}
	}
	return hosts
}

// applyGuards settles what the Site's Guards mean for its other parts, once those have their ports.
func (c *compiler) applyGuards() {
	if len(c.site.Guards) == 0 {
		return
	}
	index := NewGuardIndex(c.site, regexp.MustCompile) // every source checks its patterns first
	for i := range c.site.Listeners {
		l := &c.site.Listeners[i]
		for j := range l.Rules {
			c.reportGuarded(index, l, &l.Rules[j].Rule)
		}
		c.closeGuardedStreams(index, l)
	}
	c.logins(index)
}

// reportGuarded tells the author of a rule that lies wholly inside another's Guard. If that
// closes the place to everyone, the rule denies.
func (c *compiler) reportGuarded(index *GuardIndex, l *PlannedListener, r *Rule) {
	if !r.hasContent() || r.Host == "" && c.namesAHost[r.Origin.Object] { // the second lies outside on its object's own hosts
		return
	}
	routed := NewRouted(r)
	for _, g := range index.AppendMet(nil, routed, r.Host, routed.beginning) {
		coversAll := g.When == nil && (g.Match.Kind == Prefix || g.Match.Kind == Default || r.Match.Kind == Exact)
		if !coversAll || r.Policy.has(func(own *Policy) bool { return own.asksTheSame(g.Policy) }) {
			continue
		}
		place, other := r.frontend(l.Port, l.TLS), g.Origin.Object
		if g.Policy == nil {
			c.report(NewProblem(r.Origin, Guarded, fmt.Sprintf("%s answers 403, since %s asks for that place and is refused", place, other),
				"mend or remove the refused object, or use another host or path"))
			r.Action = Deny{OnlyThisPort: true}
			return
		}
		c.report(NewProblem(r.Origin, Guarded, fmt.Sprintf("%s serves only those whom the policy of %s admits", place, other),
			"to exempt a path, give it a rule with the policy's own host and namespace").AsWarning())
	}
}

// closeGuardedStreams keeps TLS whose requests cannot be seen away from the hosts that have a Guard.
func (c *compiler) closeGuardedStreams(index *GuardIndex, l *PlannedListener) {
	for i := range l.Hosts {
		h := &l.Hosts[i]
		var kept []PlannedStream
		for _, s := range h.Streams {
			if !c.sharesAGuardsHost(index, l, s) {
				kept = append(kept, s)
			} else if !h.Shared { // no rule is there to take its clients, and a wider stream must not
				s.Backends = c.noBackend(s.Origin)
				kept = append(kept, s)
			}
		}
		h.Streams = kept
		c.closeGuardedHosts(h)
	}
}

// sharesAGuardsHost reports such a stream. A Guard with no host counts only on a port
// that has rules, where the stream would take requests from them.
func (c *compiler) sharesAGuardsHost(index *GuardIndex, l *PlannedListener, s PlannedStream) bool {
	asRule := NewRouted(&Rule{Origin: s.Origin, Host: s.Host, Match: Match{Kind: Prefix, Path: "/"}})
	for g := range index.ofHost(s.Host) {
		isSameHost := g.Host == s.Host && g.Host != "" && g.Origin.Object != s.Origin.Object
		counts := g.Host != "" || len(l.Rules) > 0
		if isSameHost && !g.sparesStream(&s) || counts && index.binds(g, asRule, s.Host) {
			c.report(NewProblem(s.Origin, Guarded,
				fmt.Sprintf("%s restricts requests for its host, and these would pass unseen, so it is not served", g.Origin.Object),
				"give each its own host"))
			return true
		}
	}
	return false
}

// closeGuardedHosts adds a stream that leads nowhere for each guarded host that a wildcard's stream would take.
func (c *compiler) closeGuardedHosts(h *PlannedHost) {
	for i := 0; i < len(c.site.Guards) && len(h.Streams) > 0; i++ {
		g := &c.site.Guards[i]
		taker := Closest(h.Streams, g.Host, func(s *PlannedStream) string { return s.Host })
		isNamed := h.Shared && c.site.Hosts[g.Host] != nil
		if taker == nil || taker.Host == g.Host || taker.Origin.Object == g.Origin.Object || isNamed || g.sparesStream(taker) {
			continue
		}
		closed := *taker
		closed.Host, closed.Backends = g.Host, c.noBackend(taker.Origin)
		message := fmt.Sprintf("it does not serve %s, since %s restricts requests for that host", g.Host, g.Origin.Object)
		c.report(NewProblem(taker.Origin, Guarded, message, "give each its own hosts").AsWarning())
		h.Streams = append(h.Streams, closed)
	}
}

func (c *compiler) noBackend(origin Origin) []Backend {
	none := []Backend{{}}
	c.usePools(origin, none)
	return none
}
