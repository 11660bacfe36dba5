package exposure

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// canonical spells every name of the Site as its FQDN.
func (c *compiler) canonical(host string) string {
	label, isTailnet := TailnetLabel(host)
	if host == NodeHost || isTailnet && slices.Contains(c.site.Aliases, label) {
		return c.site.FQDN
	}
	return host
}

// offer is what a Listener adds to each of its rules and streams while conflicts are settled.
type offer struct {
	port uint16
	tls  bool
	// rank is the Listener's place in its Site. The lower wins.
	rank int
}

type ruleOffer struct {
	PlannedRule
	offer
}

type streamOffer struct {
	PlannedStream
	offer
}

// yields reports whether the rule gives way in silence.
func (r ruleOffer) yields() bool { return r.Optional || r.Denies() }

// portOffers are those for one port that serve would answer on.
type portOffers struct {
	rules   []ruleOffer
	streams []streamOffer
}

// fill plans what is served at a Site, whose names are known.
func (c *compiler) fill(planned *PlannedSite, site Site) {
	c.site = planned
	// A VIP with only refused objects is left alone, so that it draws no traffic.
	if planned.IsVIP() && !slices.ContainsFunc(site.Listeners, Listener.Serves) {
		return
	}
	c.hosts(site.Hosts)
	c.guards(site)
	certified := c.certificates(site)
	hosted, others := c.dividePorts(site.Listeners)
	served, relayed := c.offers(slices.DeleteFunc(slices.Clone(others), Listener.isPassthrough))
	for _, port := range slices.Sorted(maps.Keys(served)) {
		offers := served[port]
		slices.SortStableFunc(offers.rules, func(a, b ruleOffer) int { return compareBools(a.Implied, b.Implied) })
		owner, found := offers.owner(certified)
		if found && c.takePort(owner, offers, &relayed) {
			c.listener(owner, c.settleDefaults(offers.rules), offers.streams)
		}
	}
	c.reportSharedNode()
	c.virtualHosts(hosted)
	c.reportUnreached(site)
	c.relayed(relayed)
	c.passthrough(slices.DeleteFunc(slices.Clone(others), func(l Listener) bool { return !l.isPassthrough() }))
	c.applyGuards()
	slices.SortFunc(planned.Listeners, func(a, b PlannedListener) int { return cmp.Compare(a.Port, b.Port) })
	planned.hasVirtualHost = slices.ContainsFunc(site.Listeners, func(l Listener) bool { return l.VirtualHost != nil })
	planned.serves = planned.serves || planned.hasVirtualHost && !planned.lacksCertificate()
}

// offers divides a Site's rules and streams between serve and the engines.
func (c *compiler) offers(listeners []Listener) (served map[uint16]portOffers, relayed []streamOffer) {
	served = map[uint16]portOffers{}
	for rank, l := range listeners {
		from, offers := offer{l.Port, l.isTLS(), rank}, served[l.Port]
		for _, r := range l.Rules {
			r.Host = c.canonical(r.Host)
			if !slices.ContainsFunc(l.Except, func(host string) bool { return c.canonical(host) == r.Host }) {
				offers.rules = append(offers.rules, ruleOffer{PlannedRule{r, l.Implied, l.Optional}, from})
			}
		}
		for _, s := range l.Streams {
			stream := streamOffer{PlannedStream{s, StreamID{s.Origin.Object, TCP, l.Port}}, from}
			if l.Kind == KindUDP {
				stream.Protocol = UDP
			}
			if l.Kind == KindTLS || s.Publishable {
				offers.streams = append(offers.streams, stream)
			} else {
				relayed = append(relayed, stream)
			}
		}
		served[l.Port] = offers
	}
	return served, relayed
}

// portOwner is the offer that decides what a port speaks.
type portOwner struct {
	offer
	origin Origin
	yields bool
}

// owner finds none if all that is offered yields and has no certificate. If the port opens
// anyway such a rule stays, or its host would fall through to a wider one.
func (p portOffers) owner(certified certifiedHosts) (portOwner, bool) {
	i := slices.IndexFunc(p.rules, func(r ruleOffer) bool { return !r.yields() })
	if len(p.streams) > 0 && (i < 0 || p.streams[0].rank < p.rules[i].rank) {
		return portOwner{p.streams[0].offer, p.streams[0].Origin, false}, true
	}
	if i < 0 {
		i = slices.IndexFunc(p.rules, func(r ruleOffer) bool { return !r.tls || certified.cover(r.Host) })
	}
	if i < 0 {
		return portOwner{}, false
	}
	return portOwner{p.rules[i].offer, p.rules[i].Origin, p.rules[i].yields()}, true
}

func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

// takePort settles whether serve answers on a port, or an engine relays it.
func (c *compiler) takePort(owner portOwner, offers portOffers, relayed *[]streamOffer) bool {
	if c.isReserved(owner.port) {
		c.report(reservedPort(owner.origin, owner.port))
		return false
	}
	for _, rival := range *relayed {
		samePort := rival.port == owner.port
		wins := samePort && rival.rank < owner.rank || owner.yields && (samePort || rival.port == 0)
		if rival.Protocol != TCP || !wins {
			continue
		}
		for _, r := range offers.rules {
			if !r.Implied && !r.yields() {
				c.report(takenPort(r.Origin, rival.frontend(), rival.Origin))
			}
		}
		for _, s := range offers.streams {
			c.report(takenPort(s.Origin, rival.frontend(), rival.Origin))
		}
		return false
	}
	*relayed = slices.DeleteFunc(*relayed, func(s streamOffer) bool {
		lost := s.Protocol == TCP && s.port == owner.port
		if lost {
			c.report(takenPort(s.Origin, s.frontend(), owner.origin))
		}
		return lost
	})
	return true
}

func (c *compiler) listener(owner portOwner, rules []ruleOffer, streams []streamOffer) {
	l := PlannedListener{Port: owner.port, TLS: owner.tls, Open: !owner.tls || len(c.site.Certificates) > 0}
	frontend := fmt.Sprintf("tcp/%d", l.Port)
	answers := false
	winners := make(map[RuleID]Origin, len(rules))
	for _, r := range rules {
		requests := r.ID()
		requests.Object = ""
		switch winner, taken := winners[requests]; {
		case r.tls != l.TLS:
			c.report(takenPort(r.Origin, frontend, owner.origin))
		case taken:
			c.lose(r, winner)
		default:
			winners[requests] = r.Origin
			r.Action = withNodeName(r.Action, c.plan.FQDN)
			r.Reach.Funnel = c.publishedPaths(r)
			r.Reach.Cluster = r.Reach.Cluster && !c.site.IsVIP()
			l.Funnel = l.Funnel || len(r.Reach.Funnel) > 0
			l.InCluster = l.InCluster || r.Reach.Cluster
			l.Rules = append(l.Rules, r.PlannedRule)
			c.usePools(r.Origin, c.sideBackends(r.Rule))
			hasAddress := c.usePools(r.Origin, r.Backends())
			answers = answers || hasAddress || r.hasContent() && r.Action.Reply() != ""
		}
	}
	for _, s := range streams {
		if s.tls != l.TLS || len(l.Rules)+len(l.Streams) > 0 {
			c.report(takenPort(s.Origin, frontend, owner.origin))
			continue
		}
		if !c.mayPublish(s.Origin, s.Reach, l.Port) {
			s.Reach.Funnel = nil
		}
		l.Funnel = l.Funnel || len(s.Reach.Funnel) > 0
		l.Streams = append(l.Streams, s.PlannedStream)
		answers = c.usePools(s.Origin, s.Backends) || answers
	}
	l.Hosts = []PlannedHost{SharedHost(l.Rules)}
	c.site.serves = c.site.serves || answers && l.Open
	c.site.Listeners = append(c.site.Listeners, l)
}

// relayed gives each port that is left to the first Stream that asks for it.
func (c *compiler) relayed(streams []streamOffer) {
	slices.SortStableFunc(streams, func(a, b streamOffer) int { return compareStreams(a.StreamID, b.StreamID) })
	for _, s := range streams {
		switch winner := c.site.stream(s.Protocol, s.Port); {
		case s.Protocol == TCP && c.isReserved(s.Port):
			c.report(reservedPort(s.Origin, s.Port))
		case winner != nil:
			c.report(takenPort(s.Origin, s.frontend(), winner.Origin))
		default:
			c.site.Streams = append(c.site.Streams, s.PlannedStream)
			c.site.serves = c.usePools(s.Origin, s.Backends) && !s.IsIncidental || c.site.serves
		}
	}
}

func (c *compiler) isReserved(tcpPort uint16) bool {
	return !c.site.IsVIP() && (tcpPort == PeerAPIPort || slices.Contains(c.facts.Grants.PeerAPIPorts, tcpPort))
}

func reservedPort(origin Origin, port uint16) Problem {
	message := fmt.Sprintf("Tailscale keeps TCP port %d of the node's address for its peer API", port)
	return NewProblem(origin, PortReserved, message, "use another port")
}

func takenPort(origin Origin, frontend string, owner Origin) Problem {
	return NewProblem(origin, PortConflict, fmt.Sprintf("%s is already taken by %s", frontend, owner), "give each port one backend")
}
