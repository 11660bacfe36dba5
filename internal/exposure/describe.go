package exposure

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Destination prints the backends, with the addresses that their names have.
func (e Exposure) Destination() string { return e.destination(math.MaxInt) }

func (e Exposure) destination(mostPrinted int) string {
	text := joinEndpoints(e.Backends, mostPrinted)
	switch {
	case e.Reply == ReplyToHTTPS:
		return "redirect to HTTPS"
	case e.Reply == ReplyDeny:
		return "403"
	case e.Reply == ReplyPod:
		return "the pod"
	case e.Reply == ReplyEgress && text == "":
		return "the tailnet"
	case e.Reply == ReplyText:
		text = "text"
	case e.Reply == ReplyRedirect:
		text = "redirect"
	case e.Reply == ReplyFiles:
		text = "files"
	case e.Scheme != "" && text == "":
		return "503"
	}
	if len(e.Resolved) > 0 {
		text += " (" + joinEndpoints(e.Resolved, mostPrinted) + ")"
	}
	if e.Scheme != "" && e.Scheme != HTTP {
		text += " over " + string(e.Scheme)
	}
	if len(e.Policy) > 0 {
		text += ", behind " + strings.Join(e.Policy, " and ")
	}
	if len(e.Funnel) > 0 {
		text += ", Funnel " + strings.Join(e.Funnel, " ")
	}
	return text
}

// FullFrontend prints the frontend, after its VIP.
func (e Exposure) FullFrontend() string { return joinNonEmpty(" ", e.VIP.String(), e.Frontend) }

func (e Exposure) String() string {
	const mostPrinted = 8 // it is a line of a log
	text := joinNonEmpty(" -> ", e.FullFrontend(), e.destination(mostPrinted))
	if e.State != "" {
		text += " [" + string(e.State) + "]"
	}
	return text
}

func joinEndpoints(endpoints []Endpoint, most int) string {
	var texts []string
	for _, e := range endpoints[:min(most, len(endpoints))] {
		texts = append(texts, e.String())
	}
	if len(endpoints) > most {
		texts = append(texts, fmt.Sprintf("and %d more", len(endpoints)-most))
	}
	return strings.Join(texts, ", ")
}

func (id StreamID) frontend() string {
	if id.Port == 0 {
		return string(id.Protocol) + "/*"
	}
	return fmt.Sprintf("%s/%d", id.Protocol, id.Port)
}

func (r Rule) frontend(port uint16, tls bool) string {
	scheme, host := "http", cmp.Or(r.Host, "*")
	if tls {
		scheme = "https"
	}
	if tls && port != 443 || !tls && port != 80 {
		host += ":" + strconv.Itoa(int(port))
	}
	text := scheme + "://" + host + r.Match.Path
	kind := r.Match.Kind
	if written, isPrefix := strings.CutPrefix(r.Match.Path, NginxAnchor); kind == Pattern {
		text = scheme + "://" + host + written
		if isPrefix && regexp.QuoteMeta(written) == written {
			kind = Prefix
		}
	}
	if kind != Prefix {
		text += " (" + string(kind) + ")"
	}
	for _, c := range r.When {
		text += fmt.Sprintf(" (%s %q)", joinNonEmpty(" ", string(c.Part), c.Name), c.Value)
	}
	return text
}

// names lists the parts of a Policy that are set.
func (p *Policy) names() (names []string) {
	for _, part := range policyParts {
		if p.has(part.isSet) {
			names = append(names, part.name)
		}
	}
	return names
}

var policyParts = []struct {
	name  string
	isSet func(*Policy) bool
}{
	{"sources", func(p *Policy) bool { return p.Allow != nil || p.Deny != nil }},
	{"audience", func(p *Policy) bool { return p.Audiences != nil }},
	{"certificate", func(p *Policy) bool { return p.Certificate != nil }},
	{"password", func(p *Policy) bool { return p.Basic != nil }},
	{"forward-auth", func(p *Policy) bool { return p.Forward != nil }},
	{"rate-limit", func(p *Policy) bool { return p.Rate != nil }},
}

// describer lists exposures. Those with the same Pool share their lists of endpoints.
type describer struct {
	*Plan
	resolved map[PoolID][]Endpoint
	visit    func(Detail)
}

// Exposures lists what the Plan exposes.
func (p *Plan) Exposures() []Exposure {
	exposures := []Exposure{}
	p.VisitDetails(func(d Detail) { exposures = append(exposures, d.Exposure) })
	return exposures
}

// Details lists the same, each with the parts of the Plan that it describes.
func (p *Plan) Details() (details []Detail) {
	p.VisitDetails(func(d Detail) { details = append(details, d) })
	return details
}

// VisitDetails calls visit with each of Details, and keeps none.
func (p *Plan) VisitDetails(visit func(Detail)) {
	d := describer{Plan: p, resolved: map[PoolID][]Endpoint{}, visit: func(d Detail) {
		d.App = cmp.Or(d.App, d.Origin.App())
		visit(d)
	}}
	for _, s := range p.Sites() {
		for _, run := range s.Runs() {
			e := d.exposure(s, run.Origin, run.frontend(), run.Backends)
			e.App, e.Policy = run.App(), (&Policy{Allow: run.Allow}).names()
			if run.LastPort != run.Port {
				e.Frontend += fmt.Sprint("-", run.LastPort)
			}
			d.visit(e)
		}
		for i := range s.Listeners {
			d.addRules(s, &s.Listeners[i])
			d.addStreams(s, &s.Listeners[i])
		}
	}
	for _, r := range p.Routes {
		e := Exposure{Origin: r.Origin, Frontend: "route " + r.Prefix.String(), Backends: []Endpoint{}}
		e.State = p.state(&p.PlannedSite, r.Granted, NotApproved)
		if r.Backup {
			e.State = Standby
		}
		if r.Prefix.Bits() == 0 {
			e.Frontend = "exit " + r.Prefix.String()
		}
		d.visit(Detail{Exposure: e})
	}
	d.addOutbound()
}

func (d *describer) addRules(s *PlannedSite, l *PlannedListener) {
	anyHost := map[Origin]bool{}
	for _, r := range l.Rules {
		if r.Host == "" {
			anyHost[r.Origin] = true
		}
	}
	for i, r := range l.Rules {
		if r.Implied && r.Host != "" && anyHost[r.Origin] {
			continue // it says nothing new
		}
		if r.Optional && !s.Certified(r.Host) && (!slices.Contains(d.WantedCertificates, s.FQDN) || !HostsOverlap(r.Host, s.FQDN)) {
			continue // nobody asked for it
		}
		if r.Optional && r.Host == "" && !s.Reaches(l.TLS, r.Rule) && !s.OwnersOf(s.FQDN).AdmitHostless(r.Origin.Object) {
			continue // the hosts that have a certificate are other objects'
		}
		backends := r.Backends()
		e := d.exposure(s, r.Origin, r.frontend(l.Port, l.TLS), backends)
		e.Reply, e.Funnel, e.Policy = r.Action.Reply(), r.Reach.Funnel, r.Policy.names()
		e.listener, e.rule, e.host = l, &l.Rules[i].Rule, r.Host
		if api := r.Filters.KubeAPI; api != nil && api.Impersonate {
			e.Policy = append(e.Policy, "impersonation")
		}
		if e.Reply == "" {
			e.Scheme = HTTP
		}
		if len(backends) > 0 {
			e.Scheme = cmp.Or(backends[0].Scheme, HTTP)
		}
		if deny, denies := r.Action.(Deny); denies && !deny.OnlyThisPort {
			e.State = Refused
		} else if !l.Open || l.TLS && l.isShared() && !s.Certified(r.Host) || l.lacksSupplied(r.Host) {
			e.State = d.state(s, false, NoCertificate)
		} else if e.Reply != "" {
			e.State = d.state(s, true, "")
		}
		d.visit(e)
	}
}

func (d *describer) addStreams(s *PlannedSite, l *PlannedListener) {
	for _, stream := range slices.Concat(l.Streams, l.namedStreams()) {
		e := d.exposure(s, stream.Origin, stream.frontend(), stream.Backends)
		e.Reply, e.Funnel = ReplyStream, stream.Reach.Funnel
		e.App, e.Policy = stream.App(), (&Policy{Allow: stream.Allow}).names()
		if stream.TerminateTLS {
			e.listener, e.host = l, stream.Host
		}
		if l.TLS {
			e.Frontend = joinNonEmpty(" ", fmt.Sprintf("tls/%d", l.Port), stream.Host)
		}
		if !l.Open || l.lacksSupplied(stream.Host) {
			e.State = d.state(s, false, NoCertificate)
		}
		d.visit(e)
	}
}

func (d *describer) exposure(s *PlannedSite, origin Origin, frontend string, backends []Backend) Detail {
	e := Detail{Exposure: Exposure{Origin: origin, VIP: s.VIP, Frontend: frontend, Backends: []Endpoint{}}, site: s}
	hasAddress, answers := false, false
	for _, b := range backends {
		pool := d.Pools[b.Pool]
		e.Pools = append(e.Pools, pool)
		named := pool.Endpoints
		if pool.hasClusterIP() {
			named = []Endpoint{pool.ClusterIP}
		}
		e.Backends = concat(e.Backends, named)
		e.Resolved = concat(e.Resolved, d.resolve(pool))
		hasAddress = hasAddress || len(pool.Addrs) > 0
		answers = answers || len(pool.Addrs) > 0 && pool.Down == ""
	}
	e.State = d.state(s, false, NoBackend)
	if hasAddress {
		e.State = d.state(s, answers, Down)
	}
	return e
}

func (d *describer) resolve(pool *PlannedPool) []Endpoint {
	resolved, known := d.resolved[pool.ID]
	if !known && (pool.Named || pool.hasClusterIP()) {
		for _, addr := range pool.Addrs {
			resolved = append(resolved, EndpointAt(addr))
		}
	}
	d.resolved[pool.ID] = resolved
	return resolved
}

// concat copies only if both lists have endpoints.
func concat(a, b []Endpoint) []Endpoint {
	if len(a) == 0 && len(b) > 0 {
		return b
	}
	return append(slices.Clip(a), b...)
}

// VIPStatuses describes each VIP.
func (p *Plan) VIPStatuses() []VIPStatus {
	out := []VIPStatus{}
	for _, s := range p.Sites()[1:] {
		lack := NoBackend
		if s.lacksCertificate() {
			lack = NoCertificate
		}
		status := VIPStatus{Name: s.VIP, Addresses: append([]netip.Addr{}, s.Addrs...), State: p.state(s, s.Serves(), lack)}
		if s.VIP.Service != "" {
			status.FQDN = s.FQDN
		}
		out = append(out, status)
	}
	return out
}

func (p *Plan) state(s *PlannedSite, ok bool, otherwise State) State {
	switch {
	case len(p.Addrs) == 0:
		return NoAddress
	case s.State.Standby():
		return Standby
	case !s.State.Granted():
		return NotApproved
	case !ok:
		return otherwise
	}
	return Serving
}
