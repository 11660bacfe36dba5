package serve

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const httpPort, httpsPort = 80, 443

// refusedNoCertificate stands in for a redirect to HTTPS that would fail. Unlike a 301, no browser remembers it.
var refusedNoCertificate = refusal{"no_certificate", http.StatusServiceUnavailable, "this is served over HTTPS, and has no certificate"}

// toHTTPS sends the client to the same path over TLS. It never names a host that the client made up.
func (s *site) toHTTPS(x *exchange, to exposure.ToHTTPS, w *recorder, r *http.Request) refusal {
	host, isShort := x.host, x.host != x.fullHost
	if isShort || host == "" || !s.servesTLS(httpsPort, host) {
		if x.route.Host != "" && x.fullHost != s.FQDN {
			return refusedNoCertificate // the object's other hosts may have other content
		}
		host = s.secureName(x, httpsPort)
	}
	if host == "" {
		return refusedNoCertificate
	}
	url := "https://" + host + x.path
	if r.URL.RawQuery != "" {
		url += "?" + r.URL.RawQuery
	}
	code := http.StatusMovedPermanently
	if to.KeepMethod {
		code = http.StatusPermanentRedirect
	}
	w.Header().Set("Location", url)
	w.WriteHeader(code)
	return admitted
}

// relocate keeps the client's host, as the Gateway API asks, unless that is a short name on its way to HTTPS.
func (s *site) relocate(x *exchange, to exposure.Relocate, w *recorder, r *http.Request) refusal {
	usualPorts := map[string]uint16{"http": httpPort, "https": httpsPort}
	scheme, host := cmp.Or(to.Scheme, x.scheme()), cmp.Or(to.Host, x.host, s.DefaultHost())
	port := cmp.Or(to.Port, usualPorts[to.Scheme], x.caller.dialled.Port())
	if to.Host == "" && scheme == "https" && !x.tls && x.host != x.fullHost {
		host = s.secureName(x, port)
	}
	if host == "" {
		return refusedNoCertificate
	}
	if port != usualPorts[scheme] {
		host += fmt.Sprint(":", port)
	}
	w.Header().Set("Location", scheme+"://"+host+x.backendTarget(r))
	w.WriteHeader(to.Code)
	return admitted
}

// secureName returns the name under which a port serves TLS for a request that came to the site itself, or "".
func (s *site) secureName(x *exchange, port uint16) string {
	l := s.listeners[port]
	if l == nil && !x.route.shared && s.Relays(exposure.TCP, port) {
		return s.FQDN // the certificate is the backend's
	}
	if l == nil || !l.TLS {
		return ""
	}
	object := x.route.Origin.Object
	fits := func(name string) bool {
		owners := s.OwnersOf(name)
		isAnothers := x.route.shared && owners != nil && !slices.Contains(owners, object)
		return name != "" && name[0] != '*' && !isAnothers && s.isVerifiable(l, name)
	}
	if fits(s.FQDN) {
		return s.FQDN
	}
	for i := range l.Rules {
		if r := &l.Rules[i]; r.Origin.Object == object && r.Match == x.route.Match && !r.Optional && fits(r.Host) {
			return r.Host
		}
	}
	// An Ingress has said which hosts are its own. A flag and a Gateway's route have not.
	if object == "" || !x.route.shared {
		if name := s.onlyName(l); fits(name) {
			return name
		}
	}
	if name := s.DefaultHost(); fits(name) {
		return name
	}
	if x.host != x.fullHost && fits(x.host) {
		return x.host
	}
	return ""
}

// onlyName returns the one host that a port is for, or else the one that its certificates are for. With several, it returns "".
func (s *site) onlyName(l *listener) string {
	var routed, certified []string
	for i := range l.hosts {
		h := &l.hosts[i]
		if len(h.Rules) == 0 {
			routed = append(routed, h.Host)
		}
		for _, cert := range h.certificates {
			certified = append(certified, cert.Leaf.DNSNames...)
		}
		if h.SiteCertificate {
			certified = slices.AppendSeq(certified, maps.Keys(s.Certificates))
		}
	}
	for i := range l.Rules {
		routed = append(routed, l.Rules[i].Host)
	}
	names := slices.DeleteFunc(routed, func(host string) bool { return host == "" })
	if len(names) == 0 {
		names = certified
	}
	names = slices.Compact(names)
	if len(names) != 1 {
		return ""
	}
	return names[0]
}

// servesTLS reports whether a client that asks a port for name gets some certificate.
func (s *site) servesTLS(port uint16, name string) bool {
	l := s.listeners[port]
	return l != nil && l.TLS && (s.passesThrough(l, name) || len(s.certificatesFor(l, name)) > 0)
}

// isVerifiable reports whether a client that asks for name gets a certificate that is for that name.
// One with no names stands for the node's, and a backend's is not known.
func (s *site) isVerifiable(l *listener, name string) bool {
	return s.passesThrough(l, s.fullName(name)) || slices.ContainsFunc(s.certificatesFor(l, s.fullName(name)), func(cert *tls.Certificate) bool {
		return cert.Leaf.VerifyHostname(name) == nil || len(cert.Leaf.DNSNames) == 0 && name == s.FQDN
	})
}

func (s *site) passesThrough(l *listener, name string) bool {
	stream, _ := s.streamFor(l, name)
	return stream != nil && !stream.TerminateTLS
}

// certificatesFor returns those among which a handshake for name chooses.
func (s *site) certificatesFor(l *listener, name string) []*tls.Certificate {
	h := l.hostForTLS(name)
	if h == nil {
		return nil
	}
	cert := s.keyPairs[s.pairFor(name)]
	if cert == nil || !h.SiteCertificate {
		return h.certificates
	}
	return append(slices.Clip(h.certificates), cert)
}
