package serve

import (
	"cmp"
	"regexp"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
	"github.com/tsappliance/tsappliance/internal/web/match"
)

// check is a policy that a request must pass: its rule's own, or a guard's.
type check struct {
	*exposure.Policy
	// namespace is that of the policy's author.
	namespace string
	// authServices are those that Forward may ask, in order of precedence.
	authServices []authService
	// authority and subject are for its Certificate, and meters for its Rate.
	authority *authority
	subject   *regexp.Regexp
	meters    *meters
}

// authService answers for the requests to a host. It has no group if it cannot be asked.
type authService struct {
	host     string
	group    *httpclient.Group
	rewriter rewriter
}

// guard has no checks if it closes its place to everyone.
type guard struct {
	checks []*check
	when   match.Conditions
}

// checks returns one for each policy of a chain, the widest first.
func (b builder) checks(site *exposure.PlannedSite, origin exposure.Origin, policy *exposure.Policy) (checks []*check) {
	for p := range policy.Chain {
		c := &check{Policy: p, namespace: cmp.Or(p.Namespace, origin.Namespace())}
		if p.Forward != nil {
			c.authServices = b.authServices(site, p.Forward)
		}
		if p.Certificate != nil {
			b.askForCertificate(c)
		}
		if p.Rate != nil {
			c.meters = carry(b.next.meters, b.old.meters, p.Rate.Object, func(string) *meters { return new(meters) })
		}
		checks = append(checks, c)
	}
	slices.Reverse(checks)
	return checks
}

func (b builder) authServices(site *exposure.PlannedSite, auth *exposure.ForwardAuth) (services []authService) {
	logins, isOurs := site.Logins[auth.At]
	if !isOurs {
		logins = []exposure.Login{{Backend: auth.Backend}}
	}
	for _, login := range logins {
		service := authService{host: login.Host, rewriter: rewriter{target: login.Target, mount: login.Mount}}
		if login.Match.Kind == exposure.Pattern {
			service.rewriter.pattern = b.pattern(login.Match.Path)
		}
		if login.Backend.Pool != "" {
			service.group = b.group(login.Backend)
		}
		services = append(services, service)
	}
	return services
}

func (b builder) guards(site *site) {
	site.guardIndex = exposure.NewGuardIndex(site.PlannedSite, b.pattern)
	site.guards = make(map[*exposure.Guard]guard, len(site.Guards))
	for i := range site.Guards {
		g := &site.Guards[i]
		site.guards[g] = guard{b.checks(site.PlannedSite, g.Origin, g.Policy), match.NewConditions(g.When, b.pattern)}
		site.guardsHaveConditions = site.guardsHaveConditions || g.When != nil
	}
}

// checksFor returns all that a request must pass on its way to rt, whose path may mean any of paths.
// It reports whether the place is open to anyone at all.
func (s *site) checksFor(rt *route, host string, paths []string, asked *match.Request) (checks []*check, isOpen bool) {
	var met []*exposure.Guard
	for _, path := range paths {
		met = s.guardIndex.AppendMet(met, rt.routed, host, path)
	}
	checks = rt.checks
	for _, planned := range met {
		g := s.guards[planned]
		switch {
		case asked != nil && !g.when.MayHold(asked): // a request that came before the guard's conditions may meet them
		case g.checks == nil:
			return nil, false
		default:
			checks = withChecks(checks, g.checks)
		}
	}
	return checks, true
}

// withChecks adds those of more that checks lacks, and does not change it.
func withChecks(checks, more []*check) []*check {
	for _, next := range more {
		if !slices.ContainsFunc(checks, func(c *check) bool { return c.Policy == next.Policy }) {
			checks = append(slices.Clip(checks), next)
		}
	}
	return checks
}
