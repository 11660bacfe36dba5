//go:build linux

package e2e

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// These tests meet the ways of hosted control: an admin approves, and clients are moved late.

const hostedService = "svc:web"

// approveHost waits until the admin can approve a as a host.
func (s *site) approveHost(t *testing.T, a *lab.Appliance) {
	t.Helper()
	lab.WaitFor(t, "a host to approve", func() error { return s.Tailnet.ApproveHost(hostedService, a.Name) })
}

// startHost runs an approved host that answers the probes, and names itself on namePort.
func (s *site) startHost(t *testing.T, pod *lab.Pod, args ...string) *lab.Appliance {
	t.Helper()
	backend := s.Backend(t)
	serveName(t, backend, namePort, pod.Name)
	serveWebApp(t, backend)
	a := pod.Start(t, append(args, "--service", hostedService, "--tags", "tag:app",
		"--tcp", fmt.Sprintf("%d=%s", namePort, at(backend.IPv4, namePort)),
		"--udp", fmt.Sprintf("%d=%s", namePort, at(backend.IPv4, namePort)),
		"--http", fmt.Sprintf("80=http://%s", at(backend.IPv4, appPort)))...)
	s.approveHost(t, a)
	a.WaitReady(t)
	return a
}

// awaitMove returns the two looks between which the client began to send vip to the named peer.
func awaitMove(t *testing.T, c *lab.Client, vip netip.Addr, peer string) (before, after time.Time) {
	t.Helper()
	lab.WaitFor(t, "the move to "+peer, func() error {
		look := time.Now()
		if router := c.Router(t, vip); router != peer {
			before = look
			return fmt.Errorf("the router is %q", router)
		}
		return nil
	})
	return before, time.Now()
}

// This uses the real figures: control's 15 s, and the default of --handover-delay.
func TestServiceIsServedUntilControlMovesItsClients(t *testing.T) {
	s := newSiteWith(t, tailnet.Options{MoveDelay: time.Millisecond})
	vip, _ := s.Tailnet.DefineService(hostedService)
	// The move may strand a connection, for which the drain would wait.
	old := s.startHost(t, s.pod, "--drain-timeout", "1s")
	waitName(t, s.client, at(vip, namePort), old.Name)
	next := s.startHost(t, s.Pod(t))
	s.Tailnet.SetMoveDelay(tailnet.HostedMoveDelay)
	load := startProbes(t, s.client, vip)
	load.waitServed(t)

	signalled := time.Now()
	old.Signal(t, syscall.SIGTERM)
	s.waitAdverts(t)
	wantAdmin(t, old, "/readyz", http.StatusServiceUnavailable, string(exposure.Draining))
	wantName(t, s.client, "tcp", at(vip, namePort), old.Name)
	wantName(t, s.client, "udp", at(vip, namePort), old.Name)
	before, after := awaitMove(t, s.client, vip, next.Name)
	if took := after.Sub(signalled); took < tailnet.HostedMoveDelay {
		t.Errorf("control moved the client after only %v", took)
	}
	old.WantExit(t, 0)
	if took := time.Since(signalled); took < 20*time.Second {
		t.Errorf("the old host left after %v", took)
	}
	load.waitServed(t)
	wantName(t, s.client, "tcp", at(vip, namePort), next.Name)

	probes, cut := load.stop(), 0
	for _, p := range probes {
		// No host can save a connection whose packets the client begins to send elsewhere. The
		// client's routes follow its status a moment later.
		spansTheMove := p.start.After(before.Add(-time.Second/2)) && p.start.Before(after.Add(probeInterval)) && p.end.After(before)
		if p.err != nil && spansTheMove {
			cut++
		} else if p.err != nil {
			t.Errorf("%s, %v after the signal: %v", p.kind, p.start.Sub(signalled), p.err)
		}
	}
	t.Logf("%d connections, of which the move itself cut %d; longest gap %v", len(probes), cut, longestGap(probes))
}

func testSecondSignalSkipsTheHandover(t *testing.T, e lab.Engine) {
	s := newSiteOn(t, e, tailnet.Options{MoveDelay: time.Millisecond})
	vip, _ := s.Tailnet.DefineService(hostedService)
	a := s.startHost(t, s.pod, "--handover-delay", forever, "--drain-timeout", "0")
	waitName(t, s.client, at(vip, namePort), a.Name)
	s.Tailnet.SetMoveDelay(time.Hour)

	a.Signal(t, syscall.SIGTERM)
	s.waitAdverts(t)
	wantName(t, s.client, "tcp", at(vip, namePort), a.Name)
	wantName(t, s.client, "udp", at(vip, namePort), a.Name)
	lab.Must(t, "get a page during the handover", getPage(t.Context(), s.client, vip))
	a.Stop(t)
}

// Nobody is sent to a host that is not approved, and a plain VIP is closed once it is withdrawn.
func TestNoHandoverDelayWhereItCannotHelp(t *testing.T) {
	s := newSite(t)
	a := s.pod.Start(t, "--service", hostedService, "--dnat", s.backend.IPv4.String(), "--handover-delay", forever)
	a.WaitProblem(t, exposure.ServiceNotApproved)
	a.Stop(t)

	a = s.dnat(t, "--vip", vip4.String(), "--handover-delay", forever)
	s.waitVIPs(t, a, vip4)
	a.Stop(t)
}

func TestPlainVIPOutlastsTheHandoverOfAService(t *testing.T) {
	s := newSite(t)
	serveName(t, s.backend, namePort, "backend")
	s.backend.ServeTCP(t, everywhere(streamPort), describeStream)
	service, _ := s.Tailnet.DefineService(hostedService)
	for name, annotation := range map[string]string{
		"web": "tailscale.com/proxy-group: edge", "plain": "tailscale.com/expose-via-vip: " + vip4.String(),
	} {
		s.pod.WriteFile(t, manifestDir+"/"+name+".yaml", fmt.Sprintf(`
apiVersion: v1
kind: Service
metadata: {name: %[1]s, annotations: {tailscale.com/expose: "true", tailscale.com/hostname: %[1]s, %[2]s}}
spec: {clusterIP: %[3]s, ports: [{name: a, port: %[4]d}, {name: b, port: %[5]d}]}
`, name, annotation, s.backend.IPv4, namePort, streamPort))
	}
	a := s.run(t, "-f", manifestDir, "--proxy-group", "edge", "--handover-delay", "3s", "--drain-timeout", forever)
	s.waitVIPs(t, a, vip4, service)
	s.client.Dial(t, "tcp", at(service, streamPort))

	a.Signal(t, syscall.SIGTERM)
	s.waitAdverts(t)
	lab.Must(t, "keep the route", s.checkAdvertised(a, vip4))
	wantName(t, s.client, "tcp", at(vip4, namePort), "backend")
	// The Service's open connection holds up the drain, but not the other VIP's withdrawal.
	s.waitAdvertised(t, a)
	a.Stop(t)
}

func TestAdminCanApproveAHostThatHasOnlyHTTPS(t *testing.T) {
	s := newWebSite(t, tailnet.Options{MoveDelay: time.Millisecond})
	s.usePebble(t, longLife)
	vip, _ := s.Tailnet.DefineService(hostedService)
	a := s.pod.Start(t, "--service", hostedService, "--tags", "tag:app", "--https", s.toApp(443))
	a.WaitProblem(t, exposure.ServiceNotApproved)
	s.approveHost(t, a)
	a.WaitReady(t)
	s.waitVIPs(t, a, vip)
	s.browserAt(t, vip, http1).waitGet(t, "https://web."+tailnet.Domain+"/", http.StatusOK)
}

func TestStandbyReportsOnlyTheVIPThatNobodyServes(t *testing.T) {
	s := newSiteWith(t, tailnet.Options{})
	primary := s.dnat(t, "--vip", vip4.String())
	s.Tailnet.Approve(s.Tailnet.Node(primary.Name), hostRoutes(vip4)...)
	s.waitVIPs(t, primary, vip4)

	standby := s.Pod(t).Start(t, "--dnat", s.backend.IPv4.String(), "--vip", vip4.String(), "--vip", otherVIP.String())
	wantUnready(t, standby, exposure.VIPNotApproved)
	standby.WaitMetric(t, 2, "tsappliance_vips", "state=not-approved")

	s.Tailnet.Approve(s.Tailnet.Node(standby.Name), hostRoutes(vip4)...)
	standby.WaitMetric(t, 1, "tsappliance_vips", "state=standby")
	standby.WaitReady(t)
	problems := standby.Status(t).Problems
	if len(problems) != 1 || problems[0].Reason != exposure.VIPNotApproved || !strings.Contains(problems[0].Message, otherVIP.String()) {
		t.Errorf("the problems are %v, want one about %s", problems, otherVIP)
	}

	s.Tailnet.Approve(s.Tailnet.Node(primary.Name))
	standby.WaitMetric(t, 1, "tsappliance_vips", "state=serving")
	primary.WaitMetric(t, 1, "tsappliance_vips", "state=not-approved")
}

// wantUnready waits until a has started, and only the Problem with reason can keep it from being ready.
func wantUnready(t *testing.T, a *lab.Appliance, reason exposure.Reason) {
	t.Helper()
	a.WaitStatus(t, "only "+string(reason), func(status exposure.Status) bool {
		return len(status.Problems) > 0 && !slices.ContainsFunc(status.Problems, func(p exposure.Problem) bool { return p.Reason != reason })
	})
	wantAdmin(t, a, "/readyz", http.StatusServiceUnavailable)
}

func TestASecondRouterIsAStandbyOnlyOnceApproved(t *testing.T) {
	s := newSiteWith(t, tailnet.Options{})
	serveName(t, s.backend, namePort, "backend")
	waitState := func(a *lab.Appliance, want exposure.State) {
		t.Helper()
		a.WaitStatus(t, "the route to be "+string(want), func(status exposure.Status) bool {
			return len(status.Problems) == 0 && len(status.Exposures) == 1 && status.Exposures[0].State == want
		})
	}
	first := s.run(t, "--route", lab.LAN.String())
	s.Tailnet.Approve(s.Tailnet.Node(first.Name), lab.LAN)
	waitState(first, exposure.Serving)

	second := s.Pod(t).Start(t, "--route", lab.LAN.String())
	wantUnready(t, second, exposure.RouteNotApproved)
	s.Tailnet.Approve(s.Tailnet.Node(second.Name), lab.LAN)
	waitState(second, exposure.Standby)
	second.WaitReady(t)

	first.Kill(t)
	waitState(second, exposure.Serving)
	waitName(t, s.client, at(s.backend.IPv4, namePort), "backend")
}

// A replica that waited for control to repeat its relay would take five seconds longer.
func TestReplicaIsReadyThoughItsRelayIsNotRepeated(t *testing.T) {
	s := newSite(t)
	a := s.pod.Start(t, "--dnat", s.backend.IPv4.String(), "--vip", vip4.String())
	a.WaitStatus(t, "an address", func(status exposure.Status) bool { return len(status.Addresses) > 0 })
	joined := time.Now()
	a.WaitReady(t)
	if took := time.Since(joined); took > 4*time.Second {
		t.Errorf("ready %v after it joined", took)
	}
}
