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
	Method          string
	// Stem is set if the path has variables, for which Path has a sample. It is the text before the first.
	Stem string
	// IsUnclear is set if a backend may read the path as another.
	IsUnclear bool
}

func (p LoginPath) compare(other LoginPath) int {
	return cmp.Or(cmp.Compare(p.Namespace, other.Namespace), cmp.Compare(p.Host, other.Host), cmp.Compare(p.Port, other.Port),
		cmp.Compare(p.Path, other.Path), cmp.Compare(p.Method, other.Method), cmp.Compare(p.Stem, other.Stem),
		compareBools(p.IsUnclear, other.IsUnclear))
}

// Login is a rule that was written for a LoginPath. Its Backend has no Pool if it cannot be asked.
type Login struct {
	Host    string
	Backend Backend
	// The rest are the rule's, and give the path that its backend is asked for. Target is that of its Edits.
	Match  Match
	Mount  Mount
	Target string
}

// LoginPath is the zero value for a policy that asks no service.
func (p *Policy) LoginPath() LoginPath {
	if p.Forward == nil {
		return LoginPath{}
	}
	return p.Forward.At
}

// logins fills in the Site's Logins, and reports each policy that has none.
func (c *compiler) logins(index *GuardIndex) {
	for _, g := range c.site.Guards {
		for p := range g.Policy.Chain {
			if p.Forward != nil {
				c.login(index, g, p.Forward)
			}
		}
	}
}

func (c *compiler) login(index *GuardIndex, g Guard, auth *ForwardAuth) {
	at := auth.At
	named, isOurs := c.loginBackends[at]
	if at.Host != "" && !isOurs {
		c.usePools(g.Origin, []Backend{auth.Backend})
		return
	}
	if c.site.Logins == nil {
		c.site.Logins = map[LoginPath][]Login{}
	}
	if _, known := c.site.Logins[at]; isOurs {
		c.site.Logins[at] = []Login{named}
		c.usePools(g.Origin, []Backend{named.Backend})
	} else if !known {
		c.site.Logins[at] = c.loginsAt(index, at)
	}
	switch {
	case canAsk(c.site.Logins[at], g.Host):
	case isOurs:
		c.report(NewProblem(g.Origin.Whole(), InvalidPolicy,
			fmt.Sprintf("nobody is served, because the rule for %s%s cannot be asked: it has no backend, has an auth-url of its own, "+
				"depends on the request, or is another namespace's and restricted", at.Host, at.Path),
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

// servesPort is false of a rule that only sends its callers to the TLS port, or keeps them off the plain one.
func (r portRule) servesPort() bool {
	deny, _ := r.Action.(Deny)
	return r.Action.Reply() != ReplyToHTTPS && (r.tls || !r.LeadsToHTTPS() && !deny.OnlyThisPort)
}

// takesLogin reports whether the rule may get the question. With mustSpell, it has to spell out a segment or more
// of the path: a rule for every path is then the app's, which may answer 200 to anything.
func (r portRule) takesLogin(at LoginPath, mustSpell bool) bool {
	isOtherMethod := func(c Condition) bool { return c.Part == InMethod && c.Value != at.Method }
	if !r.servesPort() || slices.ContainsFunc(r.When, isOtherMethod) {
		return false
	}
	prefix := strings.TrimSuffix(oneCase(r.Match.beginning()), "/")
	return r.liesBeyondStem(at) || (!mustSpell || prefix != "" && UnderPrefix(oneCase(at.Path), prefix)) && r.Match.takes(at.Path)
}

// liesBeyondStem reports whether the values of variables decide if the rule gets the question.
func (r portRule) liesBeyondStem(at LoginPath) bool {
	beginning := oneCase(r.Match.beginning())
	takesAll := r.Match.Kind != Exact && beginning == oneCase(at.Stem) && strings.HasSuffix(beginning, "/")
	return at.Stem != "" && strings.HasPrefix(beginning, oneCase(at.Stem)) && !takesAll
}

// rank is lower for a kind of path that the router tries earlier. nginx's patterns go by length, among the prefixes.
func (m Match) rank() int {
	return slices.Index([]bool{
		m.Kind == Exact, m.First, m.Kind == Pattern && !strings.HasPrefix(m.Path, NginxAnchor), m.Kind != Default, true,
	}, true)
}

// compare follows the router's precedence within a host, and then puts those over TLS first.
func (r portRule) compare(other portRule) int {
	length := func(rule *Rule) int {
		if rule.EndsInSlash {
			return len(rule.Match.Path) + 1
		}
		return len(strings.TrimPrefix(rule.Match.Path, NginxAnchor))
	}
	return cmp.Or(r.Match.rank()-other.Match.rank(), length(other.Rule)-length(r.Rule), cmp.Compare(other.Priority, r.Priority),
		compareBools(other.tls, r.tls))
}

// login has no Backend if the rule cannot be asked on a host. No wider rule may be asked in its place.
func (r portRule) login(at LoginPath, index *GuardIndex, host string) Login {
	dependsOnRequest := r.liesBeyondStem(at) || slices.ContainsFunc(r.When, func(c Condition) bool { return c.Part != InMethod })
	hasLogin := r.Policy.has(func(p *Policy) bool { return p.Forward != nil })
	if len(r.Backends()) == 0 || r.Unenforced || r.Filters.KubeAPI != nil || dependsOnRequest || hasLogin || r.keepsOut(at, index, host) {
		return Login{}
	}
	login := Login{Backend: r.Backends()[0], Match: r.Match, Mount: r.Filters.Mount}
	if r.Filters.Edits != nil {
		login.Target = r.Filters.Edits.Target
	}
	return login
}

// keepsOut reports whether the place is closed, or is restricted and another namespace's. The question passes no
// policy, so it must not reach a backend that its author could not name.
func (r portRule) keepsOut(at LoginPath, index *GuardIndex, host string) bool {
	onHost := *r.Rule
	onHost.Host = host
	met := index.AppendMet(nil, NewRouted(&onHost), host, at.Path)
	if r.Origin.Namespace() == at.Namespace {
		return slices.ContainsFunc(met, func(g *Guard) bool { return g.Policy == nil })
	}
	if at.IsUnclear || at.Stem != "" {
		for g := range index.ofHost(host) {
			met = append(met, g.Guard)
		}
	}
	return r.Policy.Restricts() || slices.ContainsFunc(met, (*Guard).Restricts)
}

// loginsAt returns the rules of any port that take a path on a request's own host. Another namespace's cannot be asked.
func (c *compiler) loginsAt(index *GuardIndex, at LoginPath) (logins []Login) {
	var candidates []portRule
	for _, l := range c.site.Listeners {
		for i := range l.Rules {
			if r := (portRule{&l.Rules[i].Rule, l.Port, l.TLS}); r.takesLogin(at, true) {
				candidates = append(candidates, r)
			}
		}
	}
	slices.SortStableFunc(candidates, portRule.compare)
	for _, r := range candidates {
		var login Login
		if r.Origin.Namespace() == at.Namespace {
			login = r.login(at, index, r.Host)
		}
		login.Host = r.Host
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
	case Default:
		return true
	default:
		return UnderPrefix(path, m.Path)
	}
}
