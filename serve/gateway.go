package serve

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/match"
)

// gateway is one of a Gateway's listeners.
type gateway struct {
	*exposure.PlannedGateway
	router       *match.GatewayRouter
	certificates []*tls.Certificate
	clientCAs    *x509.CertPool // nil if any client will do
}

func (b builder) gateway(planned *exposure.PlannedGateway) gateway {
	g := gateway{PlannedGateway: planned, router: match.NewGatewayRouter(planned.Rules, b.pattern)}
	for _, pair := range planned.Pairs {
		if cert := carry(b.next.keyPairs, b.old.keyPairs, pair, b.parseKeyPair); cert != nil {
			g.certificates = append(g.certificates, cert)
		}
	}
	if planned.ClientCA != "" {
		g.clientCAs = x509.NewCertPool()
		g.clientCAs.AppendCertsFromPEM([]byte(planned.ClientCA))
	}
	return g
}

// gatewayFor returns nil if no listener is for host.
func (l *listener) gatewayFor(host string) *gateway {
	return exposure.Closest(l.gateways, host, func(g *gateway) string { return g.Host })
}

// gatewayForTLS gives a client that names no host the port's only listener.
func (l *listener) gatewayForTLS(serverName string) *gateway {
	if serverName == "" && len(l.gateways) == 1 {
		return &l.gateways[0]
	}
	return l.gatewayFor(serverName)
}

// chooseGateway also checks that the connection was made under the terms of the listener that has the host.
func (l *listener) chooseGateway(x *exchange, host string) (*gateway, refusal) {
	g := l.gatewayFor(host)
	switch {
	case g == nil:
		return nil, refusedNoRule
	case x.tls && (!g.IsHTTP || l.gatewayForTLS(x.caller.serverName) != g || g.ClientCA != "" && g.ClientCA != x.caller.clientCA):
		return nil, refusedMisdirected
	}
	return g, admitted
}

// remember keeps what conditions look at, since the request's own header is changed on its way.
func (x *exchange) remember(r *http.Request) {
	x.asked = &match.Request{Method: r.Method, Header: r.Header.Clone(), Query: r.URL.Query()}
	x.asked.Header["Host"] = []string{r.Host}
}

// certificate returns nil if the client is to be turned away.
func (g *gateway) certificate(hello *tls.ClientHelloInfo, sites *tls.Certificate) *tls.Certificate {
	if i := slices.IndexFunc(g.certificates, func(cert *tls.Certificate) bool { return hello.SupportsCertificate(cert) == nil }); i >= 0 {
		return g.certificates[i]
	}
	switch {
	case g.SiteCertificate && sites != nil:
		return sites
	case len(g.certificates) > 0:
		return g.certificates[0]
	}
	return nil
}
