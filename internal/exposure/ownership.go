package exposure

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// ShareAnnotation is where an object's author names the namespaces of Object.SharesWith.
const ShareAnnotation = "tsappliance.io/share-with"

// sharedSite is an address of the home node, where namespaces are kept apart by their hosts and ports.
type sharedSite struct {
	*ledger
	at VIP
	// ownNames are those that stand for the address itself.
	ownNames []string
}

// host gives all spellings of one host the same Asset.
func (s sharedSite) host(host string) Asset {
	coversOwnName := strings.HasPrefix(host, "*.") && (strings.HasSuffix(host, ".ts.net") ||
		slices.ContainsFunc(s.ownNames, func(name string) bool { return Wildcard(name) == host }))
	if host != "" && (coversOwnName || slices.Contains(s.ownNames, shortened(host))) {
		host = NodeHost
	}
	return Asset{Kind: assetHost, At: s.at, Name: shortened(host)}
}

func (s sharedSite) port(l Listener) Asset {
	port := Asset{Kind: assetPort, At: s.at, Name: fmt.Sprint(TCP, "/", l.Port)}
	if l.Kind == KindUDP {
		port.Name = fmt.Sprint(UDP, "/", l.Port)
	} else if l.VirtualHost == nil && (len(l.Rules) > 0 || l.isPassthrough()) {
		port.Kind = assetWebPort
	}
	return port
}

// wants returns the object's Assets at the address. Those that it can do without are false.
func (s sharedSite) wants(site Site) map[Asset]bool {
	wants := map[Asset]bool{}
	want := func(asset Asset, needed bool) { wants[asset] = wants[asset] || needed }
	if slices.ContainsFunc(site.Listeners, Listener.hasOwnHost) { // a Gateway says for itself who may have which host
		want(Asset{Kind: assetHost, At: s.at, Name: everyHost}, true)
		site = Site{Listeners: site.Listeners}
	}
	for _, l := range site.Listeners {
		// Every port comes after single ones, as it does in a Plan.
		want(s.port(l), !l.Optional && l.Serves() && l.Port != 0)
		if l.VirtualHost != nil {
			continue
		}
		for _, r := range l.Rules {
			want(s.host(r.Host), r.Host != "" || !site.binds(r))
			if r.Host == "" {
				want(s.host(NodeHost), false)
			}
		}
		if l.isPassthrough() {
			want(s.host(l.Streams[0].Host), true)
		}
	}
	for _, g := range site.Guards {
		if g.Host != "" && g.Host[0] != '*' {
			want(s.host(g.Host), true)
		}
	}
	for _, named := range site.Hosts {
		if named.Host[0] != '*' { // many namespaces have copies of one wildcard certificate
			want(s.host(named.Host), false)
		}
	}
	return wants
}

// binds reports whether a rule with no host is also served under the hosts that its object names.
func (s Site) binds(r Rule) bool {
	return len(s.Hosts) > 0 && (r.Match.Kind == Default || slices.ContainsFunc(s.Certificates, func(c Certificate) bool { return c.Host != NodeHost }))
}

// divide leaves each object of the home node, and each route of a Gateway, only the hosts and ports that its namespace has.
func (a *assignment) divide(objects []*placed, homeNames []string) {
	type stake struct {
		sharedSite
		object *placed
		wants  map[Asset]bool
	}
	var stakes []stake
	bids := a.routeBids()
	owners := map[VIP]map[string][]string{} // the hosts of each
	for _, o := range objects {
		if o.Address.Service != nil || o.Address.Unusable {
			continue
		}
		for _, at := range orOwnAddress(o.vips) {
			s := sharedSite{a.ledger, at, homeNames}
			if at.Service != "" {
				s.ownNames = []string{at.Service.Label()}
			}
			stake := stake{s, o, s.wants(o.Site)}
			for _, asset := range sortedAssets(stake.wants) {
				b := o.bid(asset)
				b.isWeak = !stake.wants[asset]
				bids = append(bids, b)
			}
			stakes = append(stakes, stake)
			if owners[at] == nil {
				owners[at] = map[string][]string{}
			}
			owners[at][o.owner()] = append(owners[at][o.owner()], o.Site.namedHosts()...)
		}
	}
	a.ledger.settle(bids, assetHost, assetPort, assetWebPort)
	a.divideGateways()
	for _, s := range stakes {
		hasLost := s.reportLosses(s.object, s.wants)
		if s.object.owner() != "" && (hasLost || len(owners[s.at]) > 1) {
			s.object.Site = s.partOf(s.object.Object, owners[s.at][s.object.owner()])
		}
	}
}

// reserveHosts names the hosts that are held and have no rule for now, so that no other namespace's rule for any host answers for them.
func (a *assignment) reserveHosts(home *Node) {
	for _, b := range a.ledger.order {
		if b.Kind != assetHost || b.Gateway != "" || b.Name == "" || b.Name == everyHost {
			continue
		}
		held := a.ledger.won[b.Asset][a.ledger.indexOf(b.Holding)]
		forAny, isAsked := a.ledger.holderOf(Asset{Kind: assetHost, At: b.At})
		if isAsked && forAny.owner() != b.owner() && (held.isKept || held.isWeak && b.Name == NodeHost) {
			home.Expose(Site{Hosts: []NamedHost{{Origin: Origin{Object: b.Object}, Host: b.Name}}}, b.At)
		}
	}
}

func (o Object) owner() string { return o.bid(Asset{}).owner() }

func orOwnAddress(vips []VIP) []VIP {
	if len(vips) == 0 {
		return []VIP{{}}
	}
	return vips
}

func sortedAssets(set map[Asset]bool) []Asset {
	return slices.SortedFunc(maps.Keys(set), func(a, b Asset) int { return strings.Compare(string(a.Kind)+a.Name, string(b.Kind)+b.Name) })
}

// reportLosses gives the object a Problem for each of the first few Assets that it needs and has lost.
func (s sharedSite) reportLosses(o *placed, wants map[Asset]bool) (hasLost bool) {
	const most = 5
	var problems []Problem
	for _, asset := range sortedAssets(wants) {
		rival, lost := s.lostTo(o.Object, asset)
		hasLost = hasLost || lost
		isEveryPort := asset.Kind == assetPort && strings.HasSuffix(asset.Name, "/0")
		if lost && (wants[asset] || isEveryPort) && len(problems) < most {
			problems = append(problems, lossOf(o.Origin, asset, rival))
		}
	}
	o.Problems = slices.Concat(problems, o.Problems)
	return hasLost
}

func lossOf(origin Origin, asset Asset, rival Holding) Problem {
	if asset.Kind != assetHost && asset.Kind != assetDomain {
		return NewProblem(origin, PortConflict, fmt.Sprintf("%s is already taken by %s", strings.Replace(rival.Name, "/0", "/*", 1), rival.holder()),
			"use another port, or another address")
	}
	message := fmt.Sprintf("%s belongs to %s, so it is not served there", spellHost(rival.Name), rival.holder())
	if rival.Name != asset.Name {
		message = fmt.Sprintf("%s is not served, since %s belongs to %s", spellHost(asset.Name), spellHost(rival.Name), rival.holder())
	}
	return NewProblem(origin, HostConflict, message, "use another host, or have the holder name this namespace in "+ShareAnnotation)
}

func spellHost(name string) string {
	switch name {
	case "":
		return "the rule for any host"
	case NodeHost:
		return "the node's own name"
	case everyHost:
		return "every host of the address"
	}
	return "the host " + name
}

// partOf returns what is left of the object's Site. ownersHosts are those that the objects of its namespace name.
func (s sharedSite) partOf(o Object, ownersHosts []string) (part Site) {
	hasAll := s.has(o, Asset{Kind: assetHost, At: s.at, Name: everyHost})
	hasHost := func(host string) bool {
		_, lost := s.lostTo(o, s.host(host))
		return !lost && (hasAll && o.Address.Exclusive || s.has(o, s.host(host)))
	}
	// What it protects stays protected from its own namespace's other rules, and no further.
	keepGuards := func(guards []Guard) {
		for _, g := range guards {
			g.OnlyOwnNamespace = g.OnlyOwnNamespace || !hasHost(g.Host)
			part.Guards = append(part.Guards, g)
		}
	}
	keepGuards(o.Site.Guards)
	for _, l := range o.Site.Listeners {
		if !s.has(o, s.port(l)) || l.hasOwnHost() && !hasAll || l.isPassthrough() && !hasHost(l.Streams[0].Host) {
			keepGuards(l.Guards())
			continue
		}
		var lost Listener
		rules := l.Rules
		l.Rules = nil
		for _, r := range rules {
			if hasHost(r.Host) {
				l.Rules = append(l.Rules, r)
			} else {
				lost.Rules = append(lost.Rules, r)
			}
		}
		keepGuards(lost.Guards())
		if len(l.Rules) > 0 || len(rules) == 0 {
			part.Listeners = append(part.Listeners, l)
		}
	}
	part.Hosts = slices.DeleteFunc(slices.Clone(o.Site.Hosts), func(named NamedHost) bool { return !hasHost(named.Host) })
	for _, cert := range o.Site.Certificates {
		if hasHost(cert.Host) || cert.Host == NodeHost && cert.Pair == (KeyPair{}) {
			part.Certificates = append(part.Certificates, cert)
		} else if wildcard := cert.Host; wildcard[0] == '*' {
			for _, cert.Host = range ownersHosts {
				if Wildcard(cert.Host) == wildcard && hasHost(cert.Host) {
					part.Certificates = append(part.Certificates, cert)
				}
			}
		}
	}
	return part
}

// ownGuards returns all the Site's guards, for the rules of its own namespace only.
func (s Site) ownGuards() []Guard {
	guards := slices.Clone(s.Guards)
	for _, l := range s.Listeners {
		guards = append(guards, l.Guards()...)
	}
	for i := range guards {
		guards[i].OnlyOwnNamespace = true
	}
	return guards
}
