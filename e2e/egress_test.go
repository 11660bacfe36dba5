//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// inside stands for a program of the pod, where a helper wants a client.
func inside(pod *lab.Pod) *lab.Client { return &lab.Client{Container: pod.Container} }

// connector returns both ends of a new connection.
type connector func(*testing.T) (caller, server *net.TCPConn)

func checkStreams(t *testing.T, connect connector) {
	t.Run("server speaks first", func(t *testing.T) { caller, server := connect(t); pass(t, server, caller, "220 ready") })
	t.Run("caller half-closes", func(t *testing.T) { caller, server := connect(t); halfClose(t, caller, server) })
	t.Run("server half-closes", func(t *testing.T) { caller, server := connect(t); halfClose(t, server, caller) })
	t.Run("caller resets", func(t *testing.T) { caller, server := connect(t); reset(t, caller, server) })
	t.Run("server resets", func(t *testing.T) { caller, server := connect(t); reset(t, server, caller) })
	t.Run("bulk both ways at once", func(t *testing.T) {
		caller, server := connect(t)
		up := make(chan error, 1)
		go func() { up <- transfer(caller, server, 1) }()
		lab.Must(t, "download", transfer(server, caller, 2))
		lab.Must(t, "upload", <-up)
	})
}

// wantReset expects a listener to take the connection and reset it.
func wantReset(t *testing.T, from *lab.Client, to netip.AddrPort) {
	t.Helper()
	if got, err := askName(t.Context(), from, "tcp", to); !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("tcp to %s: got %q, %v; want a reset", to, got, err)
	}
}

func TestEgressCarriesFlows(t *testing.T) {
	t.Parallel()
	for _, e := range []lab.Engine{lab.Userspace, lab.NFTables} {
		t.Run(string(e), func(t *testing.T) {
			s := newSiteFor(t, e)
			ln := s.client.ListenTCP(t, 7000)
			serveEcho(t, s.client.Host, 7)
			a := s.run(t, "--dnat", s.backend.IPv4.String(),
				"--egress", "4000="+s.client.Name+":7000", "--egress", "6000="+at(s.client.Node6, 7000).String(),
				"--egress-udp", "4000="+s.client.Name+"."+tailnet.Domain+":7", "--egress-udp", "6000="+at(s.client.Node6, 7).String(),
				"--egress", "4009="+s.client.Name+":9")
			for port, source := range map[uint16]netip.Addr{4000: a.Node4, 6000: a.Node6} {
				t.Run(source.String(), func(t *testing.T) {
					checkStreams(t, func(t *testing.T) (caller, server *net.TCPConn) {
						caller, server = s.pod.Dial(t, "tcp", at(loopback, port)).(*net.TCPConn), lab.Accept(t, ln)
						if got := netip.MustParseAddrPort(server.RemoteAddr().String()).Addr().Unmap(); got != source {
							t.Errorf("the peer is called by %s, want %s", got, source)
						}
						return caller, server
					})
					udp := s.pod.Dial(t, "udp", at(loopback, port))
					for _, size := range []int{1, 1200, 4000, 60000} {
						pass(t, udp, udp, string(lab.Random(size)))
					}
				})
			}
			wantReset(t, inside(s.pod), at(loopback, 4009))
			lab.Must(t, "say why", contains(a.WaitProblem(t, exposure.BackendDown).Message, "connection refused"))
			a.WaitMetric(t, 0, "tsappliance_flows", "protocol=tcp")
			wantRefused(t, &lab.Client{Container: &lab.Container{Host: s.backend}}, "tcp", at(s.pod.IPv4, 4000))
		})
	}
}

func TestEgressFollowsATargetUnderRealAccessRules(t *testing.T) {
	t.Parallel()
	h := lab.NewHeadscale(t, `{"tagOwners": {"tag:app": [], "tag:db": []}, "acls": [{"action": "accept", "src": ["tag:app"], "dst": ["tag:db:80"]}]}`)
	pod := h.Pod(t, "tag:app")
	a := pod.Run(t, "--egress", "8000=db.headscale.test:80", "--egress", "8001=db:81", "--dial-timeout", "5m")
	a.WaitProblem(t, exposure.TargetUnresolved)
	wantCounted(t, a, "tcp", "egress_no_route", func() { wantReset(t, inside(pod), at(loopback, 8000)) })

	for i, name := range []string{"first", "second"} {
		peer, id := h.Client(t, "tag:db"), fmt.Sprint(i+2)
		serveName(t, peer.Host, 80, name)
		serveName(t, peer.Host, 81, name)
		h.Run(t, "nodes", "rename", "--identifier", id, "db")
		waitName(t, inside(pod), at(loopback, 8000), name)
		wantCounted(t, a, "tcp", "egress_denied", func() { wantReset(t, inside(pod), at(loopback, 8001)) })
		lab.Must(t, "say why", contains(a.WaitProblem(t, exposure.BackendDown).Message, "access rules"))
		h.Run(t, "nodes", "rename", "--identifier", id, name)
	}
}

func TestEgressFindsAServiceMadeLater(t *testing.T) {
	s := newSite(t)
	serveName(t, s.backend, 80, "backend")
	a := s.run(t, "--egress", "8000=web:80")
	a.WaitProblem(t, exposure.TargetUnresolved)

	addr, _ := s.Tailnet.DefineService("svc:web")
	s.Pod(t).Run(t, "--tags", "tag:host", "--service", "svc:web", "--tcp", "80="+at(s.backend.IPv4, 80).String())
	s.Tailnet.Control.AddDNSRecords(tailcfg.DNSRecord{Name: "web." + tailnet.Domain + ".", Value: addr.String()})
	waitName(t, inside(s.pod), at(loopback, 8000), "backend")
}

// remoteSite returns a host that only a new appliance can reach. It says "remote" on port 80.
func (s *site) remoteSite(t *testing.T, args ...string) (remote *lab.Host, router *lab.Appliance) {
	t.Helper()
	pod := s.Pod(t)
	remote = s.Internet(t, pod)
	serveName(t, remote, 80, "remote")
	return remote, pod.Run(t, args...)
}

func TestEgressTakesOnlyTheRoutesThatItAccepts(t *testing.T) {
	s := newSite(t)
	serveName(t, s.backend, 80, "near")
	remote, _ := s.remoteSite(t, "--route", "198.51.100.0/24")
	s.pod.Flags = append(s.pod.Flags, "--egress", "8000="+at(remote.IPv4, 80).String(), "--egress", "8001="+at(s.backend.IPv4, 80).String())
	a := s.run(t)
	lab.Must(t, "name the cure", contains(a.WaitProblem(t, exposure.TargetUnresolved).Cure, "--accept-routes"))
	wantReset(t, inside(s.pod), at(loopback, 8000))
	a.Stop(t)

	s.run(t, "--accept-routes")
	waitName(t, inside(s.pod), at(loopback, 8000), "remote")
	wantReset(t, inside(s.pod), at(loopback, 8001)) // although the pod could reach it
}

func TestNoExposureLeadsToAnEgressListener(t *testing.T) {
	t.Parallel()
	for _, e := range []lab.Engine{lab.Userspace, lab.NFTables, lab.IPTablesNFT} {
		t.Run(string(e), func(t *testing.T) {
			s := newSiteFor(t, e)
			serveName(t, s.client.Host, 7, "through")
			serveName(t, s.pod.Host, 7001, "pod")
			pod := s.pod.IPv4.String()
			a := s.run(t, "--egress", ":7000="+s.client.Name+":7", "--egress-udp", ":7000="+s.client.Name+":7", "--socks5", "1055", "--http-proxy", "1055",
				"--dnat", pod, "--route", lab.LAN.String(), "--tcp", "11=127.0.0.1:1055", "--tcp", "12=[::1]:7000", "--http", "80=http://127.0.0.1:1055")
			waitName(t, inside(s.pod), at(s.pod.IPv4, 7000), "through")
			waitName(t, s.client, at(a.Node4, 7001), "pod")
			for _, to := range []netip.AddrPort{at(a.Node4, 7000), at(a.Node6, 7000), at(a.Node4, 11), at(a.Node4, 12)} {
				wantRefusedAs(t, a, "forbidden", s.client, "tcp", to)
			}
			if e == lab.Userspace {
				waitName(t, s.client, at(s.pod.IPv4, 7001), "pod")
				wantRefusedAs(t, a, "forbidden", s.client, "tcp", at(s.pod.IPv4, 7000))
			} else { // the kernel engine routes nothing to its own host
				wantCounted(t, a, "tcp", "forbidden", func() { wantDropped(t, s.client, at(s.pod.IPv4, 7000)) })
			}
			wantRefusedAs(t, a, "forbidden", s.client, "udp", at(a.Node4, 7000))
			if code, body, err := s.client.Get(t.Context(), "http://"+a.Node4.String()); code != 502 {
				t.Errorf("a request for the proxy got %d %q, %v; want 502", code, body, err)
			}
		})
	}
}

func TestEgressServiceThatCannotListenDisturbsNothing(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	serveName(t, s.pod.Host, 7000, "pod")
	a := s.serve(t,
		`{apiVersion: v1, kind: Service, metadata: {name: in, annotations: {tailscale.com/expose: "true"}}, spec: {clusterIP: 127.0.0.1, ports: [{port: 7000}]}}`,
		`{apiVersion: v1, kind: Service, metadata: {name: out, annotations: {tailscale.com/tailnet-ip: 100.64.0.1}}, spec: {ports: [{port: 7000}]}}`)
	a.WaitProblem(t, exposure.ListenFailed)
	waitName(t, s.client, at(a.Node4, 7000), "pod")
}

// closedToPeers runs the pod as a node that no access rule lets a peer call.
func closedToPeers(t *testing.T, args ...string) (h *lab.Headscale, a *lab.Appliance, peer *lab.Client) {
	t.Helper()
	t.Parallel()
	h = lab.NewHeadscale(t, `{"tagOwners": {"tag:app": [], "tag:db": []}, "acls": [{"action": "accept", "src": ["tag:app"], "dst": ["tag:db:*"]}]}`)
	peer = h.Client(t, "tag:db")
	serveName(t, peer.Host, 80, "peer")
	a = h.Pod(t, "tag:app").Run(t, append(args, "--egress", "8000="+peer.Name+":80", "--egress-udp", "8000="+peer.Name+":7")...)
	h.RepeatRules(t)
	waitName(t, inside(a.Pod), at(loopback, 8000), "peer")
	return h, a, peer
}

func TestEgressGetsTheAnswersOf2000UDPFlows(t *testing.T) {
	_, a, peer := closedToPeers(t)
	server := peer.ListenUDP(t, 7)
	callers, sources := make([]net.Conn, 2000), make([]net.Addr, 2000)
	for i := range callers {
		callers[i] = a.Dial(t, "udp", at(loopback, 8000))
		sources[i] = sendTo(t, callers[i], server)
	}
	for i, caller := range callers {
		want := fmt.Sprintf("%4d", i)
		_, err := server.WriteTo([]byte(want), sources[i])
		lab.Must(t, "answer", err)
		got := make([]byte, len(want))
		if _, err := io.ReadFull(caller, got); err != nil || string(got) != want {
			t.Fatalf("flow %d got %q, %v", i, got, err)
		}
	}
}

func TestLateUDPAnswerOpensNoFlow(t *testing.T) {
	_, a, peer := closedToPeers(t, "--dnat", "127.0.0.1", "--udp-idle-timeout", "1s")
	server := peer.ListenUDP(t, 7)
	source := sendTo(t, a.Dial(t, "udp", at(loopback, 8000)), server)
	a.WaitMetric(t, 0, "tsappliance_flows", "protocol=udp")
	wantCounted(t, a, "udp", "unsolicited", func() {
		_, err := server.WriteTo([]byte("late"), source)
		lab.Must(t, "answer", err)
	})
	if opened := a.Metric(t, "tsappliance_flows_total", "protocol=udp"); opened != 1 {
		t.Errorf("%v UDP flows were opened, want only the one that went out", opened)
	}
}

func TestEgressFlowIsResetAfterTheDrain(t *testing.T) {
	s := newSite(t)
	serveEcho(t, s.client.Host, 7)
	a := s.run(t, "--egress", "8000="+s.client.Name+":7", "--drain-timeout", "3s")
	conn := openEcho(t, inside(s.pod), "tcp", at(loopback, 8000))
	a.Signal(t, syscall.SIGTERM)
	a.WaitMetric(t, 0, "tsappliance_ready")
	pass(t, conn, conn, "while it drains")
	wantReadError(t, conn, syscall.ECONNRESET)
	a.WantExit(t, 0)
}

func TestEgressServicesInFiles(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	serveEcho(t, s.client.Host, 7)
	serveName(t, s.client.Host, 80, "peer")
	name, own := s.client.Name+"."+tailnet.Domain, netip.MustParseAddr("127.0.0.7")
	web := `{apiVersion: v1, kind: Service, metadata: {name: web, annotations: {tailscale.com/tailnet-fqdn: ` + name + `.}},
  spec: {clusterIP: 127.0.0.7, ports: [{port: 80, targetPort: 8000}]}}`
	s.write(t, web, `{apiVersion: v1, kind: Service, metadata: {name: echo, annotations: {tailscale.com/tailnet-ip: `+s.client.Node4.String()+`}},
  spec: {type: ExternalName, externalName: placeholder, ports: [{port: 7, targetPort: 8000}]}}`)
	s.run(t, "-f", manifestDir, "--egress-dns", "1053")
	waitName(t, inside(s.pod), at(own, 8000), "peer")
	conn := openEcho(t, inside(s.pod), "tcp", at(loopback, 8000))

	resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return s.pod.DialContext(ctx, network, "127.0.0.1:1053")
	}}
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	if got, err := resolver.LookupNetIP(ctx, "ip4", name+"."); len(got) != 1 || got[0].Unmap() != own {
		t.Errorf("%s is at %v, %v; want %s", name, got, err, own)
	}
	if got, err := resolver.LookupNetIP(ctx, "ip4", s.fqdn+"."); err == nil {
		t.Errorf("%s, which is no target, is at %v", s.fqdn, got)
	}

	s.write(t, web)
	wantReadError(t, conn, syscall.ECONNRESET)
	wantName(t, inside(s.pod), "tcp", at(own, 8000), "peer")
}
