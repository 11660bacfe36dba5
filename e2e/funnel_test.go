//go:build linux

package e2e

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"testing"
	"time"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// visitor is the address that the relay names. Nothing is sent to it.
const visitor = "203.0.113.9"

var errNoFunnel = errors.New("the node refuses Funnel")

// peerAPIPort is the port that the node has given control, which is where the relay learns it.
func (s *webSite) peerAPIPort(hostname string) uint16 {
	for _, service := range s.Tailnet.Node(hostname).Hostinfo.Services().All() {
		if service.Proto == tailcfg.PeerAPI4 {
			return service.Port
		}
	}
	return exposure.PeerAPIPort
}

// funnel has the client do what Tailscale's relay does for a visitor. It always
// asks for the node's name, whatever name TLS and HTTP then use.
func (s *webSite) funnel(a *lab.Appliance) dialFunc { return s.funnelTo(a.Node4, s.pod.Name) }

func (s *webSite) funnelTo(addr netip.Addr, hostname string) dialFunc {
	return func(ctx context.Context, network, _ string) (net.Conn, error) {
		peerAPI := at(addr, s.peerAPIPort(hostname)).String()
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+peerAPI+"/v0/ingress", nil)
		if err != nil {
			return nil, err
		}
		req.Header.Set("Tailscale-Ingress-Src", visitor+":4321")
		req.Header.Set("Tailscale-Ingress-Target", hostname+"."+tailnet.Domain+":443")
		conn, err := s.client.DialContext(ctx, network, peerAPI)
		if err != nil {
			return nil, err
		}
		if err := switchProtocols(conn, req); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		return conn, nil
	}
}

func switchProtocols(conn net.Conn, req *http.Request) error {
	if err := errors.Join(conn.SetDeadline(time.Now().Add(lab.Patience)), req.Write(conn)); err != nil {
		return err
	}
	// The client speaks first in TLS, so the reader takes nothing past the response.
	resp, err := http.ReadResponse(bufio.NewReader(conn), req)
	if err != nil {
		return err
	}
	switch err := resp.Body.Close(); resp.StatusCode {
	case http.StatusSwitchingProtocols:
		return err
	case http.StatusForbidden:
		return errNoFunnel
	default:
		return fmt.Errorf("the peer API answered %s", resp.Status)
	}
}

func (s *webSite) checkNoFunnel(t *testing.T, a *lab.Appliance) error {
	conn, err := s.funnel(a)(t.Context(), "tcp", "")
	if errors.Is(err, errNoFunnel) {
		return nil
	} else if err == nil {
		err = errors.Join(errors.New("the node takes Funnel connections"), conn.Close())
	}
	return err
}

func testFunnelFlag(t *testing.T, e lab.Engine) {
	s := newWebSiteOn(t, e, tailnet.Options{})
	s.usePebble(t, longLife)
	a := s.run(t, "--https", s.toApp(443), "--funnel", "--accept-app-caps", "example.com/cap/app")
	waitSettled(t, a)
	for _, proto := range []string{http1, http2} {
		b := newBrowser(t, s.funnel(a), s.roots, proto)
		b.waitGet(t, s.secure, http.StatusOK)
		spoof(b)
		lab.Must(t, proto, checkHeaders(t, b, s.secure, map[string]string{
			"Tailscale-Funnel-Request": "?1",
			"X-Forwarded-For":          visitor,
			"X-Forwarded-Host":         s.fqdn,
			"X-Forwarded-Proto":        "https",
			"X-Forwarded-Port":         "443",
			"X-Real-Ip":                visitor,
		}))
	}
	newBrowser(t, s.funnel(a), s.roots, http1).openWebSocket(t, s.secure+"/").close(t)
}

func TestFunnelReachesOnlyWhatIsPublished(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	shop := newOwnHost(t, s.useOwnAuthority(t), "shop")
	manifests := func(annotations string) []string {
		return []string{
			ingress{name: "web", annotations: annotations, tls: nodeTLS, paths: []string{"/"}}.yaml(),
			ingress{name: "private", tls: nodeTLS, paths: []string{"/hooks/private"}}.yaml(),
			shop.yaml,
		}
	}
	a := s.serve(t, manifests("")...)
	waitSettled(t, a)
	inside, outside := s.browser(t, a, http1), newBrowser(t, s.funnel(a), s.roots, http1)
	inside.get(t, s.secure+"/hooks", http.StatusOK)
	lab.Must(t, "publish nothing without the annotation", s.checkNoFunnel(t, a))

	s.write(t, manifests(`tailscale.com/funnel: "true", tsappliance.io/funnel-paths: "/hooks,/public"`)...)
	outside.waitGet(t, s.secure+"/hooks", http.StatusOK)
	a.WaitStatus(t, "Funnel in the status", isPublished)
	outside.get(t, s.secure+"/public/page", http.StatusOK)
	for _, url := range []string{s.secure + "/", s.secure + "/hooksmith", s.secure + "/hooks/private", s.secure + "/hooks/../admin", shop.url + "hooks"} {
		inside.get(t, url, http.StatusOK)
		outside.get(t, url, http.StatusNotFound)
	}
	for _, host := range []string{"shop.example.com", "other.example.com", a.Node4.String()} {
		inside.header.Set("Host", host)
		outside.header.Set("Host", host)
		inside.get(t, s.secure+"/hooks", http.StatusOK)
		outside.get(t, s.secure+"/hooks", http.StatusNotFound)
	}
	inside.header.Del("Host")
	outside.header.Del("Host")

	insideStream, outsideStream := inside.openEvents(t, s.app, s.secure+"/hooks"), outside.openEvents(t, s.app, s.secure+"/hooks")
	outside.get(t, s.secure+"/hooks", http.StatusOK) // leaves a connection open
	s.write(t, manifests("")...)
	outsideStream.wantCut(t)
	outside.get(t, s.secure+"/hooks", http.StatusNotFound)
	lab.WaitFor(t, "Funnel to close", func() error { return s.checkNoFunnel(t, a) })
	a.WaitStatus(t, "no Funnel in the status", func(st exposure.Status) bool { return !isPublished(st) })
	insideStream.pass(t, "still open")
}
