//go:build linux

package e2e

import (
	"bufio"
	"net"
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestDrainLetsRequestsFinish(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	a := s.run(t, "--http", s.toApp(80), "--drain-timeout", forever)
	streams := []eventStream{
		s.browser(t, a, http1).openEvents(t, s.app, s.plain+"/"),
		s.browser(t, a, http2).openEvents(t, s.app, s.plain+"/"),
	}
	ws := s.browser(t, a, http1).openWebSocket(t, s.plain+"/")

	a.Signal(t, syscall.SIGTERM)
	a.WaitProblem(t, exposure.Draining)
	s.browser(t, a, http1).get(t, s.plain+"/", http.StatusOK)
	for _, stream := range streams {
		stream.pass(t, "while draining")
		stream.finish(t)
	}
	ws.echo(t, "the last one open")
	ws.close(t)
	a.WantExit(t, 0)
}

func TestIdleKeepAliveConnectionsDoNotDelayTheExit(t *testing.T) {
	const plain = "http://plain.example.com/"
	s := newWebSite(t, tailnet.Options{})
	shop := newOwnHost(t, s.useOwnAuthority(t), "shop")
	s.write(t, shop.yaml, ingress{name: "plain", host: "plain.example.com", paths: []string{"/"}}.yaml())
	a := s.run(t, "-f", manifestDir, "--drain-timeout", forever)
	for _, proto := range []string{http1, http2} {
		b := s.browser(t, a, proto)
		b.get(t, plain, http.StatusOK)
		b.get(t, shop.url, http.StatusOK)
	}
	// This client, unlike those, does not close its end when the server has.
	conn := s.client.Dial(t, "tcp", at(a.Node4, 80))
	getOnce(t, conn, plain)

	// The drain has no end, and an idle connection would last longer than the test waits.
	start := time.Now()
	a.Stop(t)
	t.Log("the exit took", time.Since(start))
}

func getOnce(t *testing.T, conn net.Conn, url string) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	lab.Must(t, "make a request", err)
	lab.Must(t, "send it", req.Write(conn))
	resp, err := http.ReadResponse(bufio.NewReader(conn), req)
	lab.Must(t, "read the response", err)
	if err := resp.Body.Close(); err != nil || resp.StatusCode != http.StatusOK {
		t.Fatalf("got %s, %v", resp.Status, err)
	}
}
