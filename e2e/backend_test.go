//go:build linux

package e2e

import (
	"bufio"
	"io"
	"testing"

	"github.com/pires/go-proxyproto"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func testNamedPortWinsOverDNAT(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	named := s.Backend(t)
	serveName(t, s.backend, 80, "dnat")
	serveName(t, s.backend, 53, "dnat")
	serveName(t, named, 8080, "named")
	a := s.dnat(t, "--tcp", "80="+at(named.IPv4, 8080).String(), "--udp", "53="+at(named.IPv6, 8080).String())

	wantName(t, s.client, "tcp", at(a.Node4, 80), "named")
	wantName(t, s.client, "udp", at(a.Node4, 53), "named")
	wantName(t, s.client, "udp", at(a.Node4, 80), "dnat")
	wantName(t, s.client, "tcp", at(a.Node4, 53), "dnat")
}

func testRefusalsAreCountedByReason(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	for _, port := range []uint16{80, 81} {
		serveName(t, s.backend, port, "backend")
		serveName(t, s.pod.Host, port, "pod")
	}
	a := s.run(t, "--dial-timeout", "1s",
		"--tcp", "80="+at(s.backend.IPv4, 80).String(),
		"--tcp", "82="+at(s.backend.IPv4, 9).String(),
		"--tcp", "83="+at(lab.Silent, 80).String(),
		"--tcp", "84=missing.test:80")

	wantName(t, s.client, "tcp", at(a.Node4, 80), "backend")
	wantRefusedAs(t, a, "not_exposed", s.client, "udp", at(a.Node4, 80))
	wantRefusedAs(t, a, "not_exposed", s.client, "udp", at(a.Node6, 81))
	wantRefusedAs(t, a, "not_exposed", s.client, "tcp", at(a.Node6, 81))
	wantRefusedAs(t, a, "not_exposed", s.client, "tcp", at(a.Node4, a.Admin.Port()))
	wantRefusedAs(t, a, "backend_refused", s.client, "tcp", at(a.Node4, 82))
	wantRefusedAs(t, a, "backend_unreachable", s.client, "tcp", at(a.Node4, 83))
	wantRefusedAs(t, a, "no_backend", s.client, "tcp", at(a.Node4, 84))
	a.WaitMetric(t, 0, "tsappliance_pending_dials")
}

func testDNSBackend(t *testing.T, e lab.Engine) {
	const name = "db.test"
	s := newSiteFor(t, e)
	one, two, other, closed, three := s.Backend(t), s.Backend(t), s.Backend(t), s.backend, s.Backend(t)
	for _, h := range []*lab.Host{one, two, other, three} {
		serveName(t, h, 80, h.Name)
		serveEcho(t, h, 7)
	}
	a := s.pod.Start(t, "--dnat", name, "--resolve-interval", "1s", "--dial-timeout", "3s")
	a.WaitProblem(t, exposure.BackendUnresolved)
	s.DNS.Set(name, one.IPv4, two.IPv4, other.IPv6)
	a.WaitReady(t)
	s.client.Reach(t, a)
	to := at(a.Node4, 80)

	t.Run("every address of one family is used", func(t *testing.T) {
		for _, network := range []string{"tcp", "udp"} {
			seen := map[string]int{}
			for range 60 {
				got, err := askName(t.Context(), s.client, network, to)
				lab.Must(t, "ask over "+network, err)
				seen[got]++
			}
			if seen[one.Name] == 0 || seen[two.Name] == 0 || seen[other.Name] > 0 {
				t.Errorf("%s flows went to %v", network, seen)
			}
		}
	})

	t.Run("new flows follow a change and open ones stay", func(t *testing.T) {
		open := openEcho(t, s.client, "tcp", at(a.Node4, 7))
		s.DNS.Set(name, three.IPv4)
		waitName(t, s.client, to, three.Name)
		for range 4 {
			wantName(t, s.client, "tcp", to, three.Name)
		}
		pass(t, open, open, "unharmed")
	})

	t.Run("dead addresses are skipped", func(t *testing.T) {
		s.DNS.Set(name, lab.Silent, closed.IPv4, three.IPv4)
		a.WaitStatus(t, "three addresses", func(st exposure.Status) bool { return len(st.Exposures[0].Resolved) == 3 })
		// Enough flows for each address to come first.
		for range 4 {
			wantName(t, s.client, "tcp", to, three.Name)
		}
	})
}

func testProxyProtocol(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	serveEcho(t, s.backend, 7)
	for flag, version := range map[string]byte{"v1": 1, "v2": 2} {
		t.Run(flag, func(t *testing.T) {
			a := s.PodFor(t, e).Run(t, "--dnat", s.backend.IPv4.String(), "--proxy-protocol", flag)
			s.client.Reach(t, a)
			checkProxyHeader(t, wire{s.client, a.Node4, s.backend}, version)
			checkProxyHeader(t, wire{s.client, a.Node6, s.backend}, version)
			openEcho(t, s.client, "udp", at(a.Node4, 7)) // datagrams get no header
		})
	}
}

func checkProxyHeader(t *testing.T, w wire, version byte) {
	t.Helper()
	client, server := w.connect(t)
	// The client has not spoken: a backend that speaks first needs the header too.
	stream := bufio.NewReader(server)
	header, err := proxyproto.Read(stream)
	lab.Must(t, "read the header", err)
	if header.Version != version ||
		header.SourceAddr.String() != client.LocalAddr().String() ||
		header.DestinationAddr.String() != client.RemoteAddr().String() {
		t.Errorf("the header is %+v, want version %d from %s to %s", header, version, client.LocalAddr(), client.RemoteAddr())
	}
	_, err = io.WriteString(client, "payload")
	lab.Must(t, "write", err)
	lab.Must(t, "half-close", client.CloseWrite())
	if rest, err := io.ReadAll(stream); err != nil || string(rest) != "payload" {
		t.Errorf("after the header: %q, %v; want the payload alone", rest, err)
	}
}
