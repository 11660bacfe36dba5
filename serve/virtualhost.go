package serve

import (
	"crypto/tls"
	"crypto/x509"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/match"
)

// virtualHost is a part of a port, with its own TLS settings, rules and streams.
type virtualHost struct {
	*exposure.PlannedHost
	router       *match.Router
	certificates []*tls.Certificate
	clientCAs    *x509.CertPool // nil if any client will do
}

func (b builder) virtualHost(site *site, planned *exposure.PlannedHost) virtualHost {
	var owners map[string]exposure.Owners
	if planned.Shared {
		owners = site.Hosts
	}
	h := virtualHost{PlannedHost: planned, router: match.NewRouter(planned.Rules, owners, b.pattern)}
	for _, pair := range planned.Pairs {
		if cert := b.keyPair(pair); cert != nil {
			h.certificates = append(h.certificates, cert)
		}
	}
	if planned.ClientCA != "" {
		h.clientCAs = x509.NewCertPool()
		h.clientCAs.AppendCertsFromPEM([]byte(planned.ClientCA))
	}
	return h
}

// hostFor returns the virtual host for a name, or nil.
func (l *listener) hostFor(name string) *virtualHost {
	return exposure.Closest(l.hosts, name, func(h *virtualHost) string { return h.Host })
}

// hostForTLS does so for a TLS client. One that names no host gets the port's only one.
func (l *listener) hostForTLS(serverName string) *virtualHost {
	if serverName == "" && len(l.hosts) == 1 {
		return &l.hosts[0]
	}
	return l.hostFor(serverName)
}

// madeConnection reports whether a caller's TLS connection was made under the terms of h.
func (l *listener) madeConnection(h *virtualHost, from *caller) bool {
	return h.IsHTTP && l.hostForTLS(from.serverName) == h && (h.ClientCA == "" || h.ClientCA == from.clientCA)
}

// streamFor returns the Stream that takes a TLS client. With none, the connection is HTTPS, or nobody's.
func (s *site) streamFor(l *listener, serverName string) (_ *exposure.PlannedStream, isHTTP bool) {
	h := l.hostForTLS(serverName)
	if h == nil {
		return nil, false
	}
	return s.StreamFor(h.PlannedHost, serverName), h.IsHTTP
}

// certificate chooses among its own and the site's. It returns nil if the client is to be turned away.
func (h *virtualHost) certificate(hello *tls.ClientHelloInfo, sites *tls.Certificate) *tls.Certificate {
	for _, cert := range h.certificates {
		if hello.SupportsCertificate(cert) == nil {
			return cert
		}
	}
	switch {
	case h.SiteCertificate && sites != nil:
		return sites
	case len(h.certificates) > 0:
		return h.certificates[0]
	}
	return nil
}
