package exposure

import (
	"fmt"
	"slices"
	"strings"
)

// DefaultTag is the operator's, for a node or a Tailscale Service that must have a tag and is given none.
const DefaultTag = "tag:k8s"

// AskedTags are the only tags under which an object may be served. Tags choose the tailnet's
// access rules, so one more is as wrong as one less.
type AskedTags struct {
	Origin Origin
	// Tags is a TagSet, and is not empty.
	Tags []string
	// Service is the proxy group's Service that the object is on. Its tags then count, and not the node's.
	Service ServiceName
	// Joins is set for a route or a canary, which is served where another object is and chooses no tags.
	Joins bool
}

// TagSet returns tags sorted, with each once.
func TagSet(tags []string) []string { return slices.Compact(slices.Sorted(slices.Values(tags))) }

// ExpectedTags returns those that the node is taken to have until the tailnet has said.
func (n Node) ExpectedTags() []string {
	if len(n.Tags) > 0 {
		return n.Tags
	}
	return n.DefaultTags
}

// ObjectAsking returns the first object that asks for exactly these tags on the node itself.
func (n Node) ObjectAsking(tags []string) (AskedTags, bool) {
	tags = TagSet(tags)
	for _, asked := range n.AskedTags {
		if asked.Service == "" && !asked.Joins && slices.Equal(asked.Tags, tags) {
			return asked, true
		}
	}
	return AskedTags{}, false
}

// underGivenTags returns the Spec without the objects that ask for other tags than the tailnet has given.
// Each leaves a Problem, and rules that deny.
func (s Spec) underGivenTags(facts Facts) Spec {
	if len(s.AskedTags) == 0 && s.TagLimit.Rights == nil {
		return s
	}
	joined := len(facts.Grants.Addrs) > 0
	given := facts.Grants.Tags
	if !joined {
		given = s.ExpectedTags()
	}
	given = TagSet(given)
	holder, _ := s.ObjectAsking(given)

	filter := tagFilter{refused: map[string]bool{}, unconfirmed: map[string]bool{}}
	problems := s.TagLimit.problems(facts.Grants.Tags)
	for _, p := range problems {
		filter.refused[p.Object] = true
	}
	for _, asked := range s.AskedTags {
		var problem *Problem
		if asked.Service == "" {
			problem = asked.onNode(given, facts.Grants.AwaitsRules, holder)
		} else if joined {
			problem = asked.onService(facts.Shared)
		}
		if problem != nil {
			filter.refused[asked.Origin.Object] = true
			problems = append(problems, *problem)
		} else if !joined {
			filter.unconfirmed[asked.Origin.Object] = true
		}
	}
	if len(filter.refused)+len(filter.unconfirmed) == 0 {
		return s
	}
	// They come first, since an object's status shows its first Problem.
	s.Problems = append(problems, s.Problems...)
	s.Node = filter.node(s.Node)
	return s
}

const orIgnoreTags = "or run with --ignore-object-tags"

// onNode returns nil if the node has the tags. holder is the first object that asks for those which it has, if any.
func (a AskedTags) onNode(given []string, awaitsRules bool, holder AskedTags) *Problem {
	switch {
	case slices.Equal(a.Tags, given) && awaitsRules:
		return new(NewProblem(a.Origin, TagsDiffer, "its node has just been given these tags, and it is not served until their access rules have come", "wait"))
	case slices.Equal(a.Tags, given):
		return nil
	case holder.Tags != nil && !a.Joins:
		return new(NewProblem(a.Origin, IdentityConflict,
			fmt.Sprintf("it asks for %s, but %s has asked for %q", spellTags(a.Tags), holder.Origin.Whole(), strings.Join(given, ",")),
			"give each object a node with --node-per-object, or a Tailscale Service with --service-per-object; or make them agree"))
	}
	return new(NewProblem(a.Origin, TagsDiffer,
		fmt.Sprintf("it asks for %s, but its node has %s, so it is not served", spellTags(a.Tags), spellTags(given)),
		"give the device exactly those tags, in the admin console or with `headscale nodes tag`; or ask for the node's, "+orIgnoreTags))
}

// onService returns nil if the Service has the tags. One that is not the group's is not hosted, whatever its tags.
func (a AskedTags) onService(shared Shared) *Problem {
	given := TagSet(shared.Tags[a.Service])
	switch {
	case shared.Owned == nil:
		return new(NewProblem(a.Origin, TagsDiffer,
			fmt.Sprintf("it asks for %s, but those of %s cannot be read, so it is not served", spellTags(a.Tags), a.Service),
			"give the group a --lease and an OAuth client with the services scope; or ask for no tags, "+orIgnoreTags))
	case !shared.Owned[a.Service] || shared.Tags == nil || slices.Equal(a.Tags, given):
		return nil
	}
	return new(NewProblem(a.Origin, TagsDiffer,
		fmt.Sprintf("it asks for %s, but %s has %s, so it is not served", spellTags(a.Tags), a.Service, spellTags(given)),
		"wait for the group's leader to change the Service's tags, and mend any ServiceNotSynced; or ask for the Service's"))
}

func spellTags(tags []string) string {
	if len(tags) == 0 {
		return "no tags"
	}
	return fmt.Sprintf("the tags %q", strings.Join(tags, ","))
}

// tagFilter takes objects out of a Node. It changes nothing that it is given.
type tagFilter struct {
	refused map[string]bool
	// unconfirmed objects wait for the login. Until then only callers in the cluster could reach them.
	unconfirmed map[string]bool
}

func (f tagFilter) node(n Node) Node {
	n.Routes = slices.DeleteFunc(slices.Clone(n.Routes), func(r Route) bool { return f.refused[r.Origin.Object] })
	n.Outbound.Egress = slices.DeleteFunc(slices.Clone(n.Outbound.Egress), func(e Egress) bool { return f.refused[e.Origin.Object] })
	n.Sites = slices.Clone(n.Sites)
	for i, site := range n.Sites {
		n.Sites[i] = f.site(site)
	}
	return n
}

func (f tagFilter) site(asked Site) Site {
	site := asked
	site.Listeners, site.Certificates, site.Guards = nil, slices.Clone(asked.Certificates), f.guards(asked)
	for i, cert := range site.Certificates {
		// A refused object needs its certificates to answer 403, but they yield to any other's.
		site.Certificates[i].Implied = cert.Implied || f.refused[cert.Origin.Object]
	}
	for _, l := range asked.Listeners {
		switch {
		case l.VirtualHost == nil:
			site.Listeners = append(site.Listeners, f.listener(l)...)
		case !f.refused[l.VirtualHost.Origin.Object]:
			l.Rules, l.Streams = f.rules(l.Rules), f.routeStreams(l)
			site.Listeners = append(site.Listeners, l)
		case asked.gatewayHasPort(l.Port):
			site.denyGateway(l)
		}
	}
	return site
}

// guards returns those that the Site has kept, and a closed one for each rule that is refused. They
// come from what was asked for, so they hold whatever is left of the rule and of its Listener.
func (f tagFilter) guards(asked Site) []Guard {
	guards := slices.Clone(asked.Guards)
	for i := range guards {
		if f.refused[guards[i].Origin.Object] {
			guards[i].Policy = nil
		}
	}
	for _, l := range asked.Listeners {
		for _, r := range l.Rules {
			if f.refused[r.Origin.Object] || f.refused[l.origin().Object] {
				closed, _ := denial(r).Guard()
				guards = append(guards, closed)
			}
		}
	}
	return guards
}

// listener returns what is left of one that is no Gateway's.
func (f tagFilter) listener(l Listener) []Listener {
	if !f.refused[l.origin().Object] {
		l.Rules = f.rules(l.Rules)
		return []Listener{l}
	}
	if l.isPassthrough() {
		var rules []Rule
		for _, s := range l.Streams {
			rules = append(rules, denial(Rule{Origin: s.Origin, Host: s.Host, Match: Match{Kind: Prefix, Path: "/"}}))
		}
		return []Listener{{Port: l.Port, Kind: KindHTTPS, Rules: rules, Optional: true}}
	}
	// A refused default backend yields, since it would close the paths of every other object.
	paths, defaults := l, l
	paths.Rules, defaults.Rules, defaults.Implied = nil, nil, true
	for _, r := range l.Rules {
		if r.Match.Kind == Default {
			defaults.Rules = append(defaults.Rules, denial(r))
		} else {
			paths.Rules = append(paths.Rules, denial(r))
		}
	}
	return slices.DeleteFunc([]Listener{paths, defaults}, func(l Listener) bool { return len(l.Rules) == 0 })
}

// denial answers 403 to the requests of r.
func denial(r Rule) Rule {
	r.Reach, r.Policy, r.Filters, r.Action = Reach{}, nil, Filters{}, Deny{}
	return r
}

// rules denies those of a refused route, and takes a refused canary out of the others.
func (f tagFilter) rules(asked []Rule) []Rule {
	isRefusedCanary := func(b Backend) bool { return b.Canary != nil && f.refused[b.Canary.Object] }
	rules := slices.Clone(asked)
	for i, r := range rules {
		if f.refused[r.Origin.Object] {
			r = denial(r)
		}
		if slices.ContainsFunc(r.Backends(), isRefusedCanary) {
			r.Action = Proxy{Backends: slices.DeleteFunc(slices.Clone(r.Backends()), isRefusedCanary)}
		}
		if f.unconfirmed[r.Origin.Object] || slices.ContainsFunc(r.Backends(), f.isUnconfirmedCanary) {
			r.Reach.Cluster = false
		}
		rules[i] = r
	}
	return rules
}

func (f tagFilter) isUnconfirmedCanary(b Backend) bool {
	return b.Canary != nil && f.unconfirmed[b.Canary.Object]
}

// routeStreams puts a Stream of the Gateway's own, which leads nowhere, in the place of a refused route's.
// That ends the route's flows, and keeps its clients from a wider route.
func (f tagFilter) routeStreams(l Listener) []Stream {
	streams := slices.Clone(l.Streams)
	for i, s := range streams {
		if f.refused[s.Origin.Object] {
			streams[i] = Stream{Origin: l.VirtualHost.Origin, Host: s.Host, TerminateTLS: s.TerminateTLS, Backends: []Backend{{}}}
		}
	}
	return streams
}

// gatewayHasPort reports whether a Gateway is the first to ask for a TCP port.
func (s Site) gatewayHasPort(port uint16) bool {
	i := slices.IndexFunc(s.Listeners, func(l Listener) bool { return l.Port == port && l.Kind != KindUDP && !l.Optional })
	return i >= 0 && s.Listeners[i].VirtualHost != nil
}

// denyGateway adds what is left of a refused Gateway's listener. Other objects may then use its
// port, so its routes' paths are denied as an Ingress's would be.
func (s *Site) denyGateway(l Listener) {
	if len(l.Rules) == 0 {
		return
	}
	left := Listener{Port: l.Port, Kind: l.Kind}
	certified := map[string]bool{"": true}
	for _, r := range l.Rules {
		r.When, r.Priority = nil, 0
		left.Rules = append(left.Rules, denial(r))
		if len(l.VirtualHost.Pairs) > 0 && !certified[r.Host] {
			certified[r.Host] = true
			s.Certificates = append(s.Certificates, Certificate{
				Origin: l.VirtualHost.Origin, Host: r.Host, Pair: l.VirtualHost.Pairs[0], Implied: true, Default: true,
			})
		}
	}
	s.Listeners = append(s.Listeners, left)
}

func tagsWhere(tags []string, keeps func(tag string) bool) (kept []string) {
	for _, tag := range tags {
		if keeps(tag) {
			kept = append(kept, tag)
		}
	}
	return kept
}
