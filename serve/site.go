package serve

import (
	"cmp"
	"crypto/tls"
	"regexp"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// table is a Plan made ready for requests. It is never changed.
type table struct {
	plan  *exposure.Plan
	pools map[exposure.PoolID]*exposure.PlannedPool
	sites map[*exposure.PlannedSite]*site
	// These carry over from one table to the next, as far as it still needs them.
	keyPairs    map[exposure.KeyPair]*tls.Certificate
	groups      map[*httpclient.Group]bool
	counters    map[string]*resourceMetrics
	patterns    map[string]*regexp.Regexp
	stages      map[stageKey]stage
	authorities map[authorityKey]*authority
	// meters is by object.
	meters map[string]*meters
}

type site struct {
	*exposure.PlannedSite
	listeners map[uint16]*listener
	// keyPairs is the table's.
	keyPairs map[exposure.KeyPair]*tls.Certificate
	// guardIndex is nil if there are no guards.
	guardIndex           *exposure.GuardIndex
	guards               map[*exposure.Guard]guard
	guardsHaveConditions bool
}

// nowhere is the site of an address that the Plan does not have.
var nowhere = &site{PlannedSite: new(exposure.PlannedSite)}

// siteOf goes by the address that was dialled, and never by what a request says.
func (t *table) siteOf(c *caller) *site {
	if c.via != viaTailnet {
		return t.sites[&t.plan.PlannedSite]
	}
	return cmp.Or(t.sites[t.plan.SiteAt(c.dialled.Addr())], nowhere)
}

type listener struct {
	*exposure.PlannedListener
	hosts  []virtualHost
	routes map[*exposure.PlannedRule]*route
	ids    map[exposure.RuleID]struct{}
	// hasConditions is set if some rule or guard looks at more than the host and the path.
	hasConditions bool
	// hasNames is set if a TLS client's name decides whether its connection is HTTPS.
	hasNames bool
}

// carry returns the value under key in next, taking it from old or making it.
func carry[K comparable, V comparable](next, old map[K]V, key K, create func(K) V) V {
	value, ok := next[key]
	if !ok {
		value, ok = old[key]
		if !ok {
			value = create(key)
		}
		next[key] = value
	}
	return value
}

func (s *Server) build(plan *exposure.Plan, old *table) *table {
	next := &table{
		plan: plan, pools: plan.Pools, sites: map[*exposure.PlannedSite]*site{}, keyPairs: map[exposure.KeyPair]*tls.Certificate{},
		groups: map[*httpclient.Group]bool{}, counters: map[string]*resourceMetrics{}, patterns: map[string]*regexp.Regexp{},
		stages: map[stageKey]stage{}, authorities: map[authorityKey]*authority{}, meters: map[string]*meters{},
	}
	for _, planned := range plan.Sites() {
		next.sites[planned] = builder{s, next, old}.site(planned)
	}
	return next
}

func (b builder) site(planned *exposure.PlannedSite) *site {
	built := &site{PlannedSite: planned, listeners: map[uint16]*listener{}, keyPairs: b.next.keyPairs}
	b.guards(built)
	for _, pair := range planned.Certificates {
		b.keyPair(pair)
	}
	for i := range planned.Listeners {
		if l := &planned.Listeners[i]; l.Open {
			built.listeners[l.Port] = b.listener(built, l)
		}
	}
	return built
}

func (b builder) listener(site *site, planned *exposure.PlannedListener) *listener {
	l := &listener{
		PlannedListener: planned, hasConditions: site.guardsHaveConditions,
		routes: make(map[*exposure.PlannedRule]*route, len(planned.Rules)),
		ids:    make(map[exposure.RuleID]struct{}, len(planned.Rules)),
	}
	for i := range planned.Hosts {
		h := &planned.Hosts[i]
		l.hosts = append(l.hosts, b.virtualHost(site, h))
		l.hasNames = l.hasNames || !h.IsHTTP || len(h.Streams) > 0
		for j := range h.Rules {
			r := b.route(site, h, &h.Rules[j])
			l.routes[r.PlannedRule], l.ids[r.ID()] = r, struct{}{}
			l.hasConditions = l.hasConditions || len(r.When) > 0
		}
	}
	return l
}

// keyPair returns nil for one that cannot be used.
func (b builder) keyPair(pair exposure.KeyPair) *tls.Certificate {
	return carry(b.next.keyPairs, b.old.keyPairs, pair, b.parseKeyPair)
}

// retire releases what next has not taken over.
func (t *table) retire(next *table) {
	for label, counters := range t.counters {
		if next.counters[label] == nil {
			counters.forget()
		}
	}
}

func (s *Server) parseKeyPair(pair exposure.KeyPair) *tls.Certificate {
	cert, err := tls.X509KeyPair([]byte(pair.Cert), []byte(pair.Key))
	if err != nil { // every source checks its pairs first
		s.log.Error("a certificate in the Plan cannot be used", zap.Error(err))
		return nil
	}
	return &cert
}

// fullName spells the site's short names as its FQDN.
func (s *site) fullName(host string) string {
	if slices.Contains(s.Aliases, host) {
		return s.FQDN
	}
	return host
}

// certificate returns the certificate for a server name. A client that names no
// host gets the site's own, or its only one. One that names an unknown host gets none.
func (t *table) certificate(c *caller, serverName string) *tls.Certificate {
	s := t.siteOf(c)
	host := s.fullName(strings.ToLower(serverName))
	if host == "" {
		host = s.DefaultHost()
	}
	pair := s.pairFor(host)
	if pair == (exposure.KeyPair{}) && serverName == "" {
		pair = onlyPair(s.Certificates)
	}
	return t.keyPairs[pair]
}

// pairFor returns the site's certificate for a host, or the zero KeyPair.
func (s *site) pairFor(host string) exposure.KeyPair {
	if pair, ok := s.Certificates[host]; ok {
		return pair
	}
	return s.Certificates[exposure.Wildcard(host)]
}

// onlyPair returns the zero KeyPair if there are several.
func onlyPair(byHost map[string]exposure.KeyPair) (only exposure.KeyPair) {
	for _, pair := range byHost {
		if only != (exposure.KeyPair{}) && pair != only {
			return exposure.KeyPair{}
		}
		only = pair
	}
	return only
}
