package serve

import (
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
	"github.com/tsappliance/tsappliance/internal/web/match"
)

// check is a policy that a request must pass: its rule's own, or a guard's.
type check struct {
	*exposure.Policy
	namespace string
	// authServices are those that Forward may ask, in order of precedence.
	authServices []authService
}

// authService answers for the requests to a host. It has no group if it cannot be asked.
type authService struct {
	host  string
	group *httpclient.Group
}

// guard has no check if it closes its place to everyone.
type guard struct {
	check *check
	when  match.Conditions
}

// check returns nil for no policy.
func (b builder) check(site *exposure.PlannedSite, origin exposure.Origin, policy *exposure.Policy) *check {
	if policy == nil {
		return nil
	}
	c := &check{Policy: policy, namespace: origin.Namespace()}
	if at, isOnOwnHost := policy.LoginPath(origin); isOnOwnHost {
		c.authServices = b.authServices(site, at)
	} else if policy.Forward != nil {
		c.authServices = []authService{{group: b.group(policy.Forward.Backend)}}
	}
	return c
}

func (b builder) authServices(site *exposure.PlannedSite, at exposure.LoginPath) (services []authService) {
	for _, login := range site.Logins[at] {
		service := authService{host: login.Host}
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
		site.guards[g] = guard{b.check(site.PlannedSite, g.Origin, g.Policy), match.NewConditions(g.When, b.pattern)}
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
		case g.check == nil:
			return nil, false
		case !slices.ContainsFunc(checks, func(c *check) bool { return c.Policy == g.check.Policy }):
			checks = append(slices.Clip(checks), g.check)
		}
	}
	return checks, true
}
