package exposure

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// LoginPath is where a policy expects its authentication service.
type LoginPath struct {
	// Namespace is that of the policy's author. Host is empty for a request's own.
	Namespace, Host string
	Port            uint16
	Path            string
}

func (p LoginPath) compare(other LoginPath) int {
	return cmp.Or(cmp.Compare(p.Namespace, other.Namespace), cmp.Compare(p.Host, other.Host), cmp.Compare(p.Port, other.Port), cmp.Compare(p.Path, other.Path))
}

// Login is a rule that was written for a LoginPath. Its Backend has no Pool if it cannot be asked.
type Login struct {
	Host    string
	Backend Backend
}

// LoginPath is the zero value for a policy that asks no service.
func (p *Policy) LoginPath() LoginPath {
	if p.Forward == nil {
		return LoginPath{}
	}
	return p.Forward.At
}

// logins fills in the Site's Logins, and reports each policy that has none.
func (c *compiler) logins() {
	for _, g := range c.site.Guards {
		for p := range g.Policy.Chain {
			if p.Forward != nil {
				c.login(g, p.Forward)
			}
		}
	}
}

func (c *compiler) login(g Guard, auth *ForwardAuth) {
	at := auth.At
	backend, isOurs := c.loginBackends[at]
	if at.Host != "" && !isOurs {
		c.usePools(g.Origin, []Backend{auth.Backend})
		return
	}
	if c.site.Logins == nil {
		c.site.Logins = map[LoginPath][]Login{}
	}
	if _, known := c.site.Logins[at]; isOurs {
		c.site.Logins[at] = []Login{{Backend: backend}}
		c.usePools(g.Origin, []Backend{backend})
	} else if !known {
		c.site.Logins[at] = c.loginsAt(at)
	}
	switch {
	case canAsk(c.site.Logins[at], g.Host):
	case isOurs:
		c.report(NewProblem(g.Origin.Whole(), InvalidPolicy,
			fmt.Sprintf("nobody is served, because the rule for %s%s has no backend, or an auth-url of its own", at.Host, at.Path),
			"mend that rule, or name the authentication service's Service in auth-url"))
	default:
		c.report(NewProblem(g.Origin.Whole(), InvalidPolicy,
			fmt.Sprintf("nobody is served, because no rule of this namespace leads %s on the same host to an authentication service", at.Path),
			"add an Ingress with no auth-url for that path or its first segment, or name the service's own host in auth-url"))
	}
}

// canAsk reports whether some request for a rule's host has a login to ask.
func canAsk(logins []Login, host string) bool {
	if login := Closest(logins, host, func(l *Login) string { return l.Host }); login != nil && login.Backend.Pool != "" {
		return true
	}
	return slices.ContainsFunc(logins, func(l Login) bool { return l.Backend.Pool != "" && l.Host != host && Covers(host, l.Host) })
}

// portRule is a rule on one of its ports.
type portRule struct {
	*Rule
	port uint16
	tls  bool
}

// takesLogin reports whether the rule is for a path. With mustSpell, it has to spell out a segment or more
// of that: a rule for every path is then the app's, which may answer 200 to anything.
func (r portRule) takesLogin(path string, mustSpell bool) bool {
	deny, _ := r.Action.(Deny)
	if r.When != nil || r.LeadsToHTTPS() || deny.OnlyThisPort {
		return false
	}
	prefix := strings.TrimSuffix(oneCase(r.Match.beginning()), "/")
	return (!mustSpell || prefix != "" && UnderPrefix(oneCase(path), prefix)) && r.Match.takes(path)
}

// compare puts the longest first, and then those over TLS.
func (r portRule) compare(other portRule) int {
	return cmp.Or(len(other.Match.beginning())-len(r.Match.beginning()), compareBools(r.Match.Kind == Default, other.Match.Kind == Default),
		compareBools(other.tls, r.tls))
}

// loginBackend has no Pool if the rule cannot be asked.
func (r portRule) loginBackend() Backend {
	for p := range r.Policy.Chain {
		if p.Forward != nil {
			return Backend{}
		}
	}
	if backends := r.Backends(); len(backends) > 0 {
		return backends[0]
	}
	return Backend{}
}

// loginsAt returns the rules of any port that take a path on a request's own host.
func (c *compiler) loginsAt(at LoginPath) (logins []Login) {
	var candidates []portRule
	for _, l := range c.site.Listeners {
		for i := range l.Rules {
			if r := (portRule{&l.Rules[i].Rule, l.Port, l.TLS}); r.Origin.Namespace() == at.Namespace && r.takesLogin(at.Path, true) {
				candidates = append(candidates, r)
			}
		}
	}
	slices.SortStableFunc(candidates, portRule.compare)
	for _, r := range candidates {
		logins = append(logins, Login{r.Host, r.loginBackend()})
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
	case Default:
		return true
	default:
		return UnderPrefix(path, m.Path)
	}
}
