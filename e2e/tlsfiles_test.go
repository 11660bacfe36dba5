//go:build linux

package e2e

import (
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// putPair writes a new certificate for hosts, with its chain the wrong way round, and returns the leaf.
func (s *webSite) putPair(t *testing.T, ca *pki.Authority, name string, hosts ...string) *x509.Certificate {
	t.Helper()
	cert, err := ca.Issue(time.Now().Add(longLife), hosts...)
	lab.Must(t, "issue a certificate", err)
	s.pod.WriteFile(t, "/tls/"+name+".crt", string(ca.PEM())+string(cert.CertPEM))
	s.pod.WriteFile(t, "/tls/"+name+".key", string(cert.KeyPEM))
	return cert.TLS.Leaf
}

func pairFlags(names ...string) (flags []string) {
	for _, name := range names {
		flags = append(flags, "--tls-cert", "/tls/"+name+".crt", "--tls-key", "/tls/"+name+".key")
	}
	return flags
}

func newSiteWithoutHTTPS(t *testing.T) (*webSite, *pki.Authority) {
	s := newWebSite(t, tailnet.Options{Configure: func(c *testcontrol.Server) { c.DNSConfig = nil }})
	return s, s.useOwnAuthority(t)
}

func wantRedirect(t *testing.T, b *browser, url string) {
	t.Helper()
	want := strings.Replace(url, "http:", "https:", 1)
	if got := b.get(t, url, http.StatusPermanentRedirect).header.Get("Location"); got != want {
		t.Errorf("%s leads to %s, want %s", url, got, want)
	}
}

func TestCertificateFilesAreServedAndReloaded(t *testing.T) {
	s, ca := newSiteWithoutHTTPS(t)
	one := ownHost{url: "https://one.example.com/", leaf: s.putPair(t, ca, "one", "one.example.com")}
	many := ownHost{url: "https://any.example.org/", leaf: s.putPair(t, ca, "many", "*.example.org")}
	a := s.run(t, append(pairFlags("one", "many"), "--https", s.toApp(443), "--http-redirect")...)
	waitSettled(t, a)
	b := s.browser(t, a, http1)
	lab.Must(t, "choose by name", errors.Join(one.checkServed(t, b), many.checkServed(t, b)))
	wantRedirect(t, b, "http://one.example.com/a?b=c")

	s.pod.WriteFile(t, "/tls/one.key", "half written")
	a.WaitProblem(t, exposure.ReloadFailed)
	many.leaf = s.putPair(t, ca, "many", "*.example.org")
	lab.WaitFor(t, "the renewal beside a broken pair", func() error { return many.checkServed(t, b) })
	lab.Must(t, "keep the last good pair", one.checkServed(t, b))
	one.leaf = s.putPair(t, ca, "one", "one.example.com")
	lab.WaitFor(t, "the mended pair", func() error { return one.checkServed(t, b) })
	waitSettled(t, a)
}

func TestCertificateFilesServeManifests(t *testing.T) {
	s, ca := newSiteWithoutHTTPS(t)
	s.putPair(t, ca, "all", "*.example.com", "*."+tailnet.Domain)
	const challenge = "/.well-known/acme-challenge/token"
	s.write(t,
		ingress{name: "own", host: "own.example.com", tls: "{hosts: [own.example.com]}", paths: []string{"/"}}.yaml(),
		ingress{name: "solver", host: "own.example.com", paths: []string{challenge}}.yaml(),
		ingress{name: "node", host: "NODE", tls: nodeTLS, paths: []string{"/"}}.yaml())
	a := s.run(t, append(pairFlags("all"), "-f", manifestDir, "--http-redirect")...)
	waitSettled(t, a)
	b := s.browser(t, a, http1)
	b.get(t, "https://own.example.com/", http.StatusOK)
	b.get(t, s.secure, http.StatusOK)
	wantRedirect(t, b, "http://own.example.com/page")
	b.get(t, "http://own.example.com"+challenge, http.StatusOK)
}

func TestCertificateFilesServeASidecar(t *testing.T) {
	s, ca := newSiteWithoutHTTPS(t)
	s.putPair(t, ca, "node", s.fqdn)
	s.pod.WriteFile(t, "/serve.json", fmt.Sprintf(`{"TCP": {"443": {"HTTPS": true}},
"Web": {"${TS_CERT_DOMAIN}:443": {"Handlers": {"/": {"Proxy": "http://%s"}}}}}`, at(s.backend.IPv4, appPort)))
	a := s.Sidecar(t, s.pod, "TS_SERVE_CONFIG=/serve.json", "TSAPPLIANCE_ARGS=--http-redirect "+strings.Join(pairFlags("node"), " "))
	s.client.Reach(t, a)
	b := s.browser(t, a, http1)
	b.get(t, s.secure, http.StatusOK)
	wantRedirect(t, b, s.plain+"/page")
}
