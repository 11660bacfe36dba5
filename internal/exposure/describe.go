package exposure

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Destination prints the backends, with the addresses that their names have.
func (e Exposure) Destination() string {
	text := joinEndpoints(e.Backends)
	switch {
	case e.Reply == RedirectToHTTPS:
		return "redirect to HTTPS"
	case e.Reply == Deny:
		return "403"
	case e.Reply == Text:
		text = "text"
	case e.Reply == Redirect:
		text = "redirect"
	case e.Reply == Static:
		text = "files"
	case e.Scheme != "" && text == "":
		return "503"
	}
	if len(e.Resolved) > 0 {
		text += " (" + joinEndpoints(e.Resolved) + ")"
	}
	if e.Scheme != "" && e.Scheme != HTTP {
		text += " over " + string(e.Scheme)
	}
	if len(e.Funnel) > 0 {
		text += ", Funnel " + strings.Join(e.Funnel, " ")
	}
	return text
}

// FullFrontend prints the frontend, after its VIP.
func (e Exposure) FullFrontend() string { return joinNonEmpty(" ", e.VIP.String(), e.Frontend) }

func (e Exposure) String() string {
	text := joinNonEmpty(" -> ", e.FullFrontend(), e.Destination())
	if e.State != "" {
		text += " [" + string(e.State) + "]"
	}
	return text
}

func joinEndpoints(endpoints []Endpoint) string {
	texts := make([]string, len(endpoints))
	for i, t := range endpoints {
		texts[i] = t.String()
	}
	return strings.Join(texts, ", ")
}

func (f Forward) frontend() string {
	if f.Port == 0 {
		return string(f.Protocol) + "/*"
	}
	return fmt.Sprintf("%s/%d", f.Protocol, f.Port)
}

// Exposures lists what the Plan exposes.
func (p *Plan) Exposures() []Exposure {
	out := []Exposure{}
	for _, s := range p.Sites() {
		for _, f := range s.Forwards {
			out = append(out, p.backendExposure(s, f.Origin, f.frontend(), f.Backend, f.Addrs))
		}
		for _, l := range s.Listeners {
			out = append(out, p.ruleExposures(s, l)...)
		}
	}
	for _, r := range p.Routes {
		e := Exposure{Origin: r.Origin, Frontend: "route " + r.Prefix.String(), Backends: []Endpoint{}, State: p.state(&p.Site, r.Granted, NotApproved)}
		if r.Prefix.Bits() == 0 {
			e.Frontend = "exit " + r.Prefix.String()
		}
		out = append(out, e)
	}
	return out
}

func (p *Plan) ruleExposures(s *Site, l Listener) (out []Exposure) {
	anyHost := map[Origin]bool{}
	for _, r := range l.Rules {
		anyHost[r.Origin] = anyHost[r.Origin] || r.Host == ""
	}
	for _, r := range l.Rules {
		if r.Implied && r.Host != "" && anyHost[r.Origin] {
			continue // it says nothing new
		}
		if r.Optional && !s.Certified(r.Host) && (!slices.Contains(p.WantedCertificates, s.FQDN) || !HostsOverlap(r.Host, s.FQDN)) {
			continue // nobody asked for it
		}
		if r.Optional && r.Host == "" && !s.Reaches(r.Rule) && !s.OwnersOf(s.FQDN).AdmitHostless(r.Origin.Object) {
			continue // the hosts that have a certificate are other objects'
		}
		e := p.backendExposure(s, r.Origin, r.frontend(), r.Upstream.Backend, r.Addrs)
		e.Reply, e.Funnel = r.Reply, r.Funnel
		if r.Reply == "" {
			e.Scheme = cmp.Or(r.Upstream.Scheme, HTTP)
		}
		if l.TLS && !s.Certified(r.Host) {
			e.State = p.state(s, false, NoCertificate)
		} else if r.Reply != "" && r.Reply != Stream {
			e.State = p.state(s, true, "")
		}
		out = append(out, e)
	}
	return out
}

func (p *Plan) backendExposure(s *Site, origin Origin, frontend string, backend Backend, addrs []netip.AddrPort) Exposure {
	e := Exposure{Origin: origin, VIP: s.VIP, Frontend: frontend, Backends: append([]Endpoint{}, backend...), State: p.state(s, len(addrs) > 0, NoBackend)}
	if backend.appendNames(nil) != nil {
		for _, a := range addrs {
			e.Resolved = append(e.Resolved, Endpoint{Host{Addr: a.Addr()}, a.Port()})
		}
	}
	return e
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

func (p *Plan) state(s *Site, ok bool, otherwise State) State {
	switch {
	case len(p.Addrs) == 0:
		return NoAddress
	case s.Standby:
		return Standby
	case s.IsVIP() && !s.Granted:
		return NotApproved
	case !ok:
		return otherwise
	}
	return Serving
}
