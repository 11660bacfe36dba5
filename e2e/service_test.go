//go:build linux

package e2e

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"testing"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func testHostsAServiceThatExists(t *testing.T, e lab.Engine) {
	const name = "svc:db"
	s := newSiteFor(t, e)
	serveName(t, s.backend, 5432, "db")
	s.backend.ServeTCP(t, everywhere(8080), func(conn net.Conn) {
		if req, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
			say("HTTP/1.0 200 OK\r\n\r\n" + req.Header.Get("X-Forwarded-For"))(conn)
		}
	})
	db := at(s.backend.IPv4, 5432).String()
	args := []string{"--service", name, "--handover-delay", "0", "--tcp", "5432=" + db, "--udp", "5432=" + db, "--http", "80=http://" + at(s.backend.IPv4, 8080).String()}
	a := s.pod.Start(t, args...)
	lab.Must(t, "name the Service", contains(a.WaitProblem(t, exposure.ServiceNotApproved).String(), name))
	a.WaitMetric(t, 1, "tsappliance_vips", "state=not-approved")

	vip4, vip6 := s.Tailnet.DefineService(name)
	wantServed := func() {
		t.Helper()
		a.WaitReady(t)
		for vip, caller := range map[netip.Addr]netip.Addr{vip4: s.client.Node4, vip6: s.client.Node6} {
			waitName(t, s.client, at(vip, 5432), "db")
			wantName(t, s.client, "udp", at(vip, 5432), "db")
			wantRefused(t, s.client, "tcp", at(vip, 5433))
			// A hop through loopback would lose the caller's address.
			if code, body, err := s.client.Get(t.Context(), "http://"+at(vip, 80).String()); err != nil || code != http.StatusOK || body != caller.String() {
				t.Errorf("HTTP to %s: %d %q, %v; want the address %s", vip, code, body, err, caller)
			}
		}
	}
	wantServed()
	for _, node := range []netip.Addr{a.Node4, a.Node6} {
		wantRefused(t, s.client, "tcp", at(node, 5432))
		wantRefused(t, s.client, "udp", at(node, 5432))
		wantRefused(t, s.client, "tcp", at(node, 80))
	}
	a.WaitStatus(t, "the Service to be shown", func(st exposure.Status) bool {
		return len(st.Problems) == 0 && len(st.VIPs) == 1 && st.VIPs[0].Name.String() == name && st.VIPs[0].FQDN == "db."+tailnet.Domain &&
			st.VIPs[0].State == exposure.Serving && slices.Equal(st.VIPs[0].Addresses, []netip.Addr{vip4, vip6})
	})

	a.Stop(t)
	s.waitAdverts(t)
	a = s.pod.Start(t, args...)
	s.waitAdverts(t, name)
	wantServed()

	// A Service that is made again has other addresses.
	s.Tailnet.DeleteService(name)
	a.WaitProblem(t, exposure.ServiceNotApproved)
	vip4, vip6 = s.Tailnet.DefineService(name)
	wantServed()
}

func (s *site) waitAdverts(t *testing.T, want ...tailcfg.ServiceName) {
	t.Helper()
	lab.WaitFor(t, fmt.Sprint("the adverts ", want), func() error {
		if got := s.Tailnet.Adverts(s.pod.Name); !slices.Equal(got, want) {
			return fmt.Errorf("they are %v", got)
		}
		return nil
	})
}
