package image

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func testPublishedPort(t *testing.T, b *box.Box) {
	c := start(t, b, image, []string{"--publish=8080:8080"}, "dev")
	var body string
	c.await("an answer on port 8080", func() (err error) {
		body, err = curl(b, "http://127.0.0.1:8080/")
		return err
	})
	if !strings.Contains(body, "tsappliance") {
		t.Errorf("body = %q, want the sample page", body)
	}
	c.await("the health check", c.healthCheck)
	c.stop()
}

// site is a tailnet with a stock client, and a backend beside it.
type site struct {
	tailnet *box.Tailnet
	proxy   string // the client's SOCKS address
	backend netip.AddrPort
}

func startSite(t *testing.T, b *box.Box) site {
	s := site{b.StartTailnet(t), "127.0.0.1:1055", startBackend(t, b)}
	b.Join(t, "laptop", s.proxy, s.tailnet.URL, "")
	return s
}

// run returns the arguments that put the backend on the tailnet.
func (s site) run(flags ...string) []string {
	return append([]string{"run", "--control-url", s.tailnet.URL, "--dnat", s.backend.Addr().String()}, flags...)
}

// reach checks that the client gets to the backend through a ready container, and returns its status.
func (s site) reach(c container) (status exposure.Status) {
	c.t.Helper()
	out := c.box.Run(c.t, "podman", "exec", c.id, "tsappliance", "status", "-o", "json")
	if err := json.Unmarshal([]byte(out), &status); err != nil || !status.Ready || len(status.Addresses) == 0 {
		c.t.Fatalf("status printed %s (error: %v), want ready with addresses", out, err)
	}
	url := "http://" + netip.AddrPortFrom(status.Addresses[0], s.backend.Port()).String()
	var body string
	c.await("the backend's answer", func() (err error) {
		body, err = curl(c.box, "--socks5", s.proxy, url)
		return err
	})
	if body != greeting {
		c.t.Errorf("%s answered %q, want %q", url, body, greeting)
	}
	return status
}

func testRun(t *testing.T, b *box.Box, s site) {
	// serve runs a container from start to stop, and returns its tailnet addresses.
	serve := func(volume string) []netip.Addr {
		c := start(t, b, image, []string{"--volume=" + volume + ":/var/lib/tsappliance"}, s.run()...)
		c.await("the health check", c.healthCheck)
		status := s.reach(c)
		c.stop()
		return status.Addresses
	}

	first := serve("state")
	if again := serve("state"); !slices.Equal(again, first) {
		t.Errorf("a new container on the same volume has addresses %v, want %v", again, first)
	}
	// Otherwise the check above would prove nothing about the volume.
	if other := serve("other"); slices.Equal(other, first) {
		t.Errorf("a container on an empty volume also has addresses %v", other)
	}
}

func curl(b *box.Box, args ...string) (string, error) {
	return b.Output("curl", append([]string{"--silent", "--show-error", "--fail", "--max-time", "10"}, args...)...)
}

const greeting = "hello from the backend"

func startBackend(t *testing.T, b *box.Box) netip.AddrPort {
	var ln *net.TCPListener
	lab.Must(t, "start the backend", b.Do(func() (err error) {
		ln, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(box.Addr, 0)))
		return err
	}))
	server := &httptest.Server{Listener: ln, Config: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, greeting) }),
	}}
	server.Start()
	t.Cleanup(server.Close)
	return netip.MustParseAddrPort(ln.Addr().String())
}
