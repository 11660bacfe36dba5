//go:build linux

package e2e

import (
	"errors"
	"io"
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

var vipURL = "http://" + vip4.String() + "/"

// runOnVIP serves the webApp on port 80 of vip4, and leads its other ports to the backend.
func (s *webSite) runOnVIP(t *testing.T) *lab.Appliance {
	t.Helper()
	a := s.dnat(t, "--vip", vip4.String(), "--http", s.toApp(80), "--drain-timeout", forever)
	s.waitVIPs(t, a, vip4)
	return a
}

// wantWithdrawn expects a clean exit, with the route given up beforehand.
func (s *site) wantWithdrawn(t *testing.T, a *lab.Appliance) {
	t.Helper()
	a.WantExit(t, 0)
	lab.Must(t, "withdraw before the exit", s.checkAdvertised(a))
}

// toldToClose reports whether the answer to an HTTP/1.1 request ends its connection.
func (b *browser) toldToClose(t *testing.T, url string) bool {
	t.Helper()
	resp, err := b.client.Do(b.request(t, http.MethodGet, url, nil))
	lab.Must(t, "get "+url, err)
	_, err = io.Copy(io.Discard, resp.Body)
	if err = errors.Join(err, resp.Body.Close()); err != nil || resp.StatusCode != http.StatusOK {
		t.Fatalf("got %s, %v", resp.Status, err)
	}
	return resp.Close
}

func TestHandoverFinishesRequestsAndTellsClientsToReconnect(t *testing.T) {
	s := newWebSite(t, lab.Approving(tailnet.Options{}))
	a := s.runOnVIP(t)
	one, two := s.browserAt(t, vip4, http1), s.browserAt(t, vip4, http2)
	streams := []eventStream{one.openEvents(t, s.app, vipURL), two.openEvents(t, s.app, vipURL)}
	two.get(t, vipURL, http.StatusOK)
	if one.toldToClose(t, vipURL) || two.dials.Load() != 1 {
		t.Fatal("connections are not kept even before the signal")
	}

	a.Signal(t, syscall.SIGTERM)
	a.WaitProblem(t, exposure.Draining)
	wantAdmin(t, a, "/readyz", http.StatusServiceUnavailable, string(exposure.Draining))
	lab.WaitFor(t, "Connection: close", func() error {
		if !one.toldToClose(t, vipURL) {
			return errors.New("the connection is kept")
		}
		return nil
	})
	// The first connection still carries a stream, so only a GOAWAY explains a second.
	lab.WaitFor(t, "a GOAWAY", func() error {
		if two.get(t, vipURL, http.StatusOK); two.dials.Load() == 1 {
			return errors.New("the connection is kept")
		}
		return nil
	})

	for _, stream := range streams {
		s.browserAt(t, vip4, http1).get(t, vipURL, http.StatusOK)
		s.browserAt(t, vip4, http2).get(t, vipURL, http.StatusOK)
		lab.Must(t, "keep the route", s.checkAdvertised(a, vip4))
		stream.pass(t, "during the handover")
		stream.finish(t)
	}
	s.wantWithdrawn(t, a)
}

func testHandoverWaitsForAnOpenFlow(t *testing.T, e lab.Engine) {
	s := newWebSiteOn(t, e, lab.Approving(tailnet.Options{}))
	serveName(t, s.backend, 8000, "backend")
	a := s.runOnVIP(t)
	client, server := wire{s.client, vip4, s.backend}.connect(t)

	a.Signal(t, syscall.SIGTERM)
	a.WaitProblem(t, exposure.Draining)
	lab.Must(t, "upload during the handover", transfer(client, server, 1))
	wantName(t, s.client, "tcp", at(vip4, 8000), "backend")
	wantName(t, s.client, "udp", at(vip4, 8000), "backend")
	lab.Must(t, "keep the route", s.checkAdvertised(a, vip4))

	// The backend is done well before the client has it all, and the withdrawal
	// must not cut off what is still on its way.
	lab.Must(t, "download during the handover", transfer(server, client, 2))
	s.wantWithdrawn(t, a)
}

func TestIdleConnectionsDoNotDelayAHandover(t *testing.T) {
	s := newWebSite(t, lab.Approving(tailnet.Options{}))
	a := s.runOnVIP(t)
	for _, proto := range []string{http1, http2} {
		s.browserAt(t, vip4, proto).get(t, vipURL, http.StatusOK)
	}

	// The drain has no end, and an idle connection would last longer than the test waits.
	start := time.Now()
	a.Signal(t, syscall.SIGTERM)
	s.wantWithdrawn(t, a)
	t.Log("the exit took", time.Since(start))
}
