package exposure

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// LoginPath is where, on a request's own host, a policy expects its authentication service.
type LoginPath struct{ Namespace, Path string }

// Login is a rule that was written for a LoginPath. Its Backend has no Pool if it cannot be asked.
type Login struct {
	Host    string
	Backend Backend
}

// LoginPath returns where the service of a policy from origin is, if that is on the request's own host.
func (p *Policy) LoginPath(origin Origin) (LoginPath, bool) {
	if p == nil || p.Forward == nil || p.Forward.Host != "" {
		return LoginPath{}, false
	}
	path, _, _ := strings.Cut(p.Forward.Target, "?")
	return LoginPath{origin.Namespace(), DecodePath(path)}, true
}

// logins fills in the Site's Logins, and reports each policy that has none.
func (c *compiler) logins() {
	for _, g := range c.site.Guards {
		at, isOnOwnHost := g.Policy.LoginPath(g.Origin)
		if !isOnOwnHost {
			continue
		}
		if c.site.Logins == nil {
			c.site.Logins = map[LoginPath][]Login{}
		}
		if _, known := c.site.Logins[at]; !known {
			c.site.Logins[at] = c.loginsAt(at)
		}
		if !canAsk(c.site.Logins[at], g.Host) {
			c.report(NewProblem(g.Origin.Whole(), InvalidPolicy,
				fmt.Sprintf("nobody is served, because no rule of this namespace leads %s on the same host to an authentication service", at.Path),
				"add an Ingress with no auth-url for that path or its first segment, or name the service's own host in auth-url"))
		}
	}
}

// canAsk reports whether some request for a rule's host has a login to ask.
func canAsk(logins []Login, host string) bool {
	if login := Closest(logins, host, func(l *Login) string { return l.Host }); login != nil && login.Backend.Pool != "" {
		return true
	}
	return slices.ContainsFunc(logins, func(l Login) bool { return l.Backend.Pool != "" && l.Host != host && Covers(host, l.Host) })
}

// loginsAt returns the rules of any port that take the path, and spell out a segment or more of it: the longest
// first, and then those over TLS. A rule for every path is the app's, which may answer 200 to anything.
func (c *compiler) loginsAt(at LoginPath) (logins []Login) {
	type candidate struct {
		Routed
		tls bool
	}
	var candidates []candidate
	path := oneCase(at.Path)
	for _, l := range c.site.Listeners {
		for i := range l.Rules {
			r := &l.Rules[i].Rule
			if r.When != nil || r.Origin.Namespace() != at.Namespace || r.leadsToHTTPS() {
				continue
			}
			routed := NewRouted(r)
			prefix := strings.TrimSuffix(oneCase(routed.beginning), "/")
			if prefix != "" && UnderPrefix(path, prefix) && r.Match.takes(at.Path) {
				candidates = append(candidates, candidate{routed, l.TLS})
			}
		}
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int {
		return cmp.Or(len(b.beginning)-len(a.beginning), compareBools(b.tls, a.tls))
	})
	for _, candidate := range candidates {
		r := candidate.rule
		login := Login{Host: r.Host}
		if backends := r.Backends(); len(backends) > 0 && (r.Policy == nil || r.Policy.Forward == nil) {
			login.Backend = backends[0]
		}
		logins = append(logins, login)
	}
	return logins
}

// takes reports whether the Match is for a decoded path. It is slow for a pattern.
func (m Match) takes(path string) bool {
	switch m.Kind {
	case Exact:
		return path == m.Path
	case Pattern:
		return regexp.MustCompile(m.Path).MatchString(path) // every source checks its patterns first
	default:
		return UnderPrefix(path, m.Path)
	}
}
