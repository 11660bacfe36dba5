//go:build linux

package e2e

import (
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestCertificateIsOrderedAheadAndKept(t *testing.T) {
	release := make(chan struct{})
	holdChallenge := func(c *testcontrol.Server) {
		publish := c.OnSetDNS
		c.OnSetDNS = func(req *tailcfg.SetDNSRequest) error {
			select {
			case <-release:
			case <-t.Context().Done():
			}
			return publish(req)
		}
	}
	s := newWebSite(t, tailnet.Options{Configure: holdChallenge})
	pebble := s.usePebble(t, longLife)
	args := []string{"--https", s.toApp(443), "--http", s.toApp(80)}
	a := s.run(t, args...)

	lab.WaitFor(t, "an order before any request", func() error { return checkOrders(pebble, 1) })
	a.WaitProblem(t, exposure.CertificatePending)
	wantRefused(t, s.client, "tcp", at(a.Node4, 443))
	s.browser(t, a, http1).get(t, s.plain, http.StatusOK)

	close(release)
	waitSettled(t, a)
	first := s.browser(t, a, http1).leaf(t, s.secure)

	a.Stop(t)
	a = s.run(t, args...)
	waitSettled(t, a)
	if !s.browser(t, a, http1).leaf(t, s.secure).Equal(first) {
		t.Error("the certificate changed with the restart")
	}
	a.Stop(t)
	lab.Must(t, "order nothing more", checkOrders(pebble, 1))
}

func TestCertificateIsRenewedWithoutAGap(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	pebble := s.usePebble(t, 24*time.Second)
	a := s.run(t, "--https", s.toApp(443))
	waitSettled(t, a)
	b := s.browser(t, a, http1)
	first := b.leaf(t, s.secure)
	ws := b.openWebSocket(t, s.secure+"/")

	// Each handshake on the way is verified, so an expired certificate ends the test.
	var second *x509.Certificate
	lab.WaitFor(t, "a new certificate", func() error {
		if second = b.leaf(t, s.secure); second.Equal(first) {
			return errors.New("still the first")
		}
		return nil
	})
	due := first.NotBefore.Add(first.NotAfter.Sub(first.NotBefore) * 2 / 3).Truncate(time.Second)
	if second.NotBefore.Before(due) {
		t.Errorf("renewed at %v, before two thirds of the lifetime at %v", second.NotBefore, due)
	}
	lab.Must(t, "order once more", checkOrders(pebble, 2))
	ws.echo(t, "still open")
}

func checkOrders(pebble *lab.Pebble, want int) error {
	if got := pebble.Orders(); got != want {
		return fmt.Errorf("%d orders were placed, want %d", got, want)
	}
	return nil
}

// ownHost is a host in the user's own domain, served under a new certificate.
type ownHost struct {
	url, yaml string
	leaf      *x509.Certificate
}

func (s *webSite) useOwnAuthority(t *testing.T) *pki.Authority {
	t.Helper()
	ca, err := pki.NewAuthority("the user's own")
	lab.Must(t, "make an authority", err)
	s.roots.AppendCertsFromPEM(ca.PEM())
	return ca
}

func newOwnHost(t *testing.T, ca *pki.Authority, name string) ownHost {
	t.Helper()
	host := name + ".example.com"
	cert, err := ca.Issue(time.Now().Add(longLife), host)
	lab.Must(t, "issue a certificate", err)
	in := ingress{name: name, host: host, tls: fmt.Sprintf("{hosts: [%s], secretName: %s}", host, name), paths: []string{"/"}}
	return ownHost{url: "https://" + host + "/", leaf: cert.TLS.Leaf, yaml: in.yaml() + fmt.Sprintf(`---
apiVersion: v1
kind: Secret
metadata: {name: %s}
type: kubernetes.io/tls
data: {tls.crt: %s, tls.key: %s}
`, name, base64.StdEncoding.EncodeToString(cert.CertPEM), base64.StdEncoding.EncodeToString(cert.KeyPEM))}
}

func (h ownHost) checkServed(t *testing.T, b *browser) error {
	t.Helper()
	if got := b.leaf(t, h.url); !got.Equal(h.leaf) {
		return fmt.Errorf("%s has the certificate %v, want %v", h.url, got.SerialNumber, h.leaf.SerialNumber)
	}
	return nil
}

func TestOwnCertificatesAreChosenBySNIAndRotate(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	ca := s.useOwnAuthority(t)
	shop, blog := newOwnHost(t, ca, "shop"), newOwnHost(t, ca, "blog")
	node := ingress{name: "node", host: "NODE", tls: nodeTLS, paths: []string{"/"}}.yaml()
	a := s.serve(t, node, shop.yaml, blog.yaml)
	waitSettled(t, a)
	b := s.browser(t, a, http1)
	lab.Must(t, "choose by SNI", errors.Join(shop.checkServed(t, b), blog.checkServed(t, b)))
	b.get(t, s.secure, http.StatusOK)
	ws := b.openWebSocket(t, shop.url)

	shop = newOwnHost(t, ca, "shop")
	s.write(t, node, shop.yaml, blog.yaml)
	lab.WaitFor(t, "the new certificate", func() error { return shop.checkServed(t, b) })
	lab.Must(t, "keep the other", blog.checkServed(t, b))
	ws.echo(t, "still open")
}

func TestTailnetWithoutHTTPS(t *testing.T) {
	s := newWebSite(t, tailnet.Options{Configure: func(c *testcontrol.Server) { c.DNSConfig = nil }})
	docs := []string{
		ingress{name: "secure", host: "NODE", tls: nodeTLS, paths: []string{"/"}}.yaml(),
		ingress{name: "plain", host: "plain.example.com", paths: []string{"/"}}.yaml(),
	}
	a := s.serve(t, docs...)
	lab.Must(t, "name the Ingress and the cure", contains(a.WaitProblem(t, exposure.HTTPSNotEnabled).String(), "/secure", "enable HTTPS"))
	b := s.browser(t, a, http1)
	b.get(t, "http://plain.example.com/", http.StatusOK)
	b.get(t, s.plain, http.StatusNotFound)
	b.get(t, "http://"+s.pod.Name, http.StatusNotFound)
	wantRefused(t, s.client, "tcp", at(a.Node4, 443))

	shop := newOwnHost(t, s.useOwnAuthority(t), "shop")
	s.write(t, append(docs, shop.yaml)...)
	b.waitGet(t, shop.url, http.StatusOK)
}

func TestRedirectToHTTPS(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	a := s.serve(t, ingress{name: "web", annotations: `tailscale.com/http-redirect: "true"`, tls: nodeTLS, paths: []string{"/"}}.yaml())
	waitSettled(t, a)
	b := s.browser(t, a, http1)
	const target = "/a%20b?c=d"
	for _, host := range []string{s.fqdn, s.pod.Name, a.Node4.String()} {
		if to := b.get(t, "http://"+host+target, http.StatusMovedPermanently).header.Get("Location"); to != s.secure+target {
			t.Errorf("%s redirects to %s, want %s", host, to, s.secure+target)
		}
	}
	if got := b.seen(t, s.secure+target); got.Target != target {
		t.Errorf("the backend saw %s, want %s", got.Target, target)
	}
}

func TestRefusedIngressAnswers403OverTLS(t *testing.T) {
	const guard = "nginx.ingress.kubernetes.io/auth-url: sso"
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	shop := newOwnHost(t, s.useOwnAuthority(t), "shop")
	refused := []string{
		ingress{name: "node", annotations: guard, tls: nodeTLS, paths: []string{"/"}}.yaml(),
		strings.Replace(shop.yaml, "annotations: {}", "annotations: {"+guard+"}", 1),
	}
	a := s.serve(t, append(refused, ingress{name: "rest", paths: []string{"/"}}.yaml())...)
	b := s.browser(t, a, http1)
	want403 := func() {
		t.Helper()
		b.client.CloseIdleConnections()
		for _, url := range []string{s.secure, s.plain, shop.url} {
			b.waitGet(t, url, http.StatusForbidden)
		}
	}
	want403()

	s.write(t, refused...)
	a.WaitProblem(t, exposure.NothingServed)
	want403()
}

func TestRuleWithNoHostLeavesAnothersNameAlone(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	a := s.serve(t, ingress{name: "admin", paths: []string{"/"}}.yaml(), ingress{name: "wiki", tls: nodeTLS, paths: []string{"/wiki"}}.yaml())
	lab.Must(t, "name both", contains(a.WaitProblem(t, exposure.SharedNode).String(), "/admin", "/wiki"))
	b := s.browser(t, a, http1)
	b.waitGet(t, s.secure+"/wiki", http.StatusOK)
	b.get(t, s.secure+"/", http.StatusNotFound)
	b.get(t, s.plain+"/", http.StatusNotFound)
	b.get(t, "http://"+a.Node4.String()+"/", http.StatusOK)
}
