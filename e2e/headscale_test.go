//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const (
	// clientTimeout bounds a probe, from its SYN to the end of the answer.
	clientTimeout = 3 * time.Second
	probeInterval = 25 * time.Millisecond
	// namePort answers with the replica's name. Guests may reach guestPort alone.
	namePort, guestPort = 7, 81
)

func newHeadscale(t *testing.T) *lab.Headscale {
	t.Helper()
	return lab.NewHeadscale(t, fmt.Sprintf(`{
		"tagOwners": {"tag:app": [], "tag:member": [], "tag:guest": []},
		"autoApprovers": {"routes": {"%[1]s/32": ["tag:app"]}},
		"acls": [
			// headscale tells a node of its own route only if the node may reach it.
			{"action": "accept", "src": ["tag:app"], "dst": ["%[1]s/32:1"]},
			{"action": "accept", "src": ["tag:member"], "dst": ["tag:app:*", "%[1]s/32:*"]},
			{"action": "accept", "src": ["tag:guest"], "dst": ["tag:app:%[2]d", "%[1]s/32:%[2]d"]}
		]
	}`, vip4, guestPort))
}

// startPair runs two replicas on vip4. The client has not yet spoken to the standby.
func startPair(t *testing.T) (client *lab.Client, primary, standby *lab.Appliance) {
	t.Helper()
	h := newHeadscale(t)
	client = h.Client(t, "tag:member")
	start := func() *lab.Appliance {
		pod, backend := h.Pod(t, "tag:app"), h.Backend(t)
		serveName(t, backend, namePort, pod.Name)
		serveWebApp(t, backend)
		pod.Flags = append(pod.Flags, "--vip", vip4.String(),
			"--tcp", fmt.Sprintf("%d=%s", namePort, at(backend.IPv4, namePort)),
			"--http", fmt.Sprintf("80=http://%s", at(backend.IPv4, appPort)))
		return pod.Run(t)
	}
	primary = start()
	waitName(t, client, at(vip4, namePort), primary.Name)
	return client, primary, start()
}

// This runs alone, since headscale's own delays leave a busy machine little to spare.
func TestHeadscaleRollingRestartFailsNoConnection(t *testing.T) {
	client, primary, standby := startPair(t)
	load := startProbes(t, client, vip4)
	load.waitServed(t)
	// As in a Deployment, only readiness separates one restart from the next.
	for range 2 {
		start := time.Now()
		primary.Stop(t)
		t.Logf("%s exited after %v", primary.Name, time.Since(start).Round(time.Millisecond))
		primary, standby = standby, primary.Run(t)
	}
	load.waitServed(t)
	wantName(t, client, "tcp", at(vip4, namePort), primary.Name)

	probes := load.stop()
	var slowest time.Duration
	for _, p := range probes {
		slowest = max(slowest, p.end.Sub(p.start))
		if p.err != nil {
			t.Errorf("%s at %s: %v", p.kind, p.start.Format(time.StampMilli), p.err)
		}
	}
	t.Logf("%d connections; longest gap %v; slowest %v", len(probes), longestGap(probes), slowest.Round(time.Millisecond))
}

func TestHeadscaleFailoverAfterAKill(t *testing.T) {
	t.Parallel()
	client, primary, standby := startPair(t)
	load := startProbes(t, client, vip4)
	load.waitServed(t)

	// These replicas share no Lease, so the standby has only control's word that the VIP is served.
	standby.WaitMetric(t, 1, "tsappliance_vips", "state=standby")
	waitSettled(t, standby)

	primary.Kill(t)
	killed := time.Now()
	// The move lies between two looks, and the earlier is the harsher one to count from.
	moved := killed
	for look := time.NewTicker(probeInterval); ; <-look.C {
		now := time.Now()
		if client.Router(t, vip4) == standby.Name {
			break
		}
		if moved = now; now.Sub(killed) > lab.Patience {
			t.Fatal("headscale does not move the route")
		}
	}
	load.waitServed(t)
	wantName(t, client, "tcp", at(vip4, namePort), standby.Name)

	probes := load.stop()
	t.Logf("longest gap %v; kill to move %v", longestGap(probes), moved.Sub(killed).Round(time.Millisecond))
	for kind := range probeKinds {
		back := probes[slices.IndexFunc(probes, func(p probe) bool { return p.served(kind, killed) })].end.Sub(moved)
		t.Logf("move to service over %s: %v", kind, back.Round(time.Millisecond))
		if back > time.Second {
			t.Errorf("%s was back %v after the route moved, want a second at most", kind, back)
		}
	}
}

func TestHeadscaleDeniedPeerReachesNothing(t *testing.T) {
	t.Parallel()
	h := newHeadscale(t)
	member, guest, pod, backend := h.Client(t, "tag:member"), h.Client(t, "tag:guest"), h.Pod(t, "tag:app"), h.Backend(t)
	serveName(t, backend, namePort, "private")
	serveName(t, backend, guestPort, "public")
	serveWebApp(t, backend)
	for name, annotation := range map[string]string{"node": "", "vip": "tailscale.com/expose-via-vip: " + vip4.String()} {
		pod.WriteFile(t, manifestDir+"/"+name+".yaml", fmt.Sprintf(`
apiVersion: v1
kind: Service
metadata: {name: %[1]s, annotations: {tailscale.com/expose: "true", %[2]s}}
spec:
  clusterIP: %[3]s
  ports: [{name: a, port: %[4]d}, {name: b, port: %[4]d, protocol: UDP}, {name: c, port: %[5]d}, {name: http, port: %[6]d}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: %[1]s, annotations: {%[2]s}}
spec: {ingressClassName: tailscale, defaultBackend: {service: {name: %[1]s, port: {name: http}}}}
`, name, annotation, backend.IPv4, namePort, guestPort, appPort))
	}
	a := pod.Run(t, "-f", manifestDir)

	for _, addr := range []netip.Addr{vip4, a.Node4, a.Node6} {
		// The guest has a tunnel and a route, so only the node's filter stops it.
		waitName(t, guest, at(addr, guestPort), "public")
		waitName(t, member, at(addr, namePort), "private")
		wantName(t, member, "udp", at(addr, namePort), "private")
		lab.Must(t, "get a page as a member", getPage(t.Context(), member, addr))

		flows := a.Metric(t, "tsappliance_flows_total")
		_, err := io.WriteString(guest.Dial(t, "udp", at(addr, namePort)), "who?")
		lab.Must(t, "send a datagram", err)
		wantDropped(t, guest, at(addr, namePort))
		wantDropped(t, guest, at(addr, 80))
		if got := a.Metric(t, "tsappliance_flows_total"); got != flows || got == 0 {
			t.Errorf("the guest's packets to %s took the count of flows from %v to %v", addr, flows, got)
		}
	}
}

// probeKinds each use a connection of their own.
var probeKinds = map[string]func(context.Context, *lab.Client, netip.Addr) error{"TCP": readName, "HTTP": getPage}

func readName(ctx context.Context, c *lab.Client, addr netip.Addr) error {
	conn, err := c.DialContext(ctx, "tcp", at(addr, namePort).String())
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })() // the read reports it
	name, err := io.ReadAll(conn)
	if err == nil && len(name) == 0 {
		err = errors.New("closed without an answer")
	}
	return errors.Join(err, conn.Close())
}

func getPage(ctx context.Context, c *lab.Client, addr netip.Addr) error {
	code, body, err := c.Get(ctx, "http://"+at(addr, 80).String())
	if err == nil && code != http.StatusOK {
		err = fmt.Errorf("%d %s", code, body)
	}
	return err
}

// probe is the outcome of one connection.
type probe struct {
	kind       string
	start, end time.Time
	err        error
}

func (p probe) served(kind string, since time.Time) bool {
	return p.kind == kind && p.err == nil && p.start.After(since)
}

// prober connects to a VIP at a steady rate, however long the answers take.
type prober struct {
	vip    netip.Addr
	cancel context.CancelFunc
	wg     sync.WaitGroup

	mu sync.Mutex
	// done is in the order of ending.
	done []probe
}

func startProbes(t *testing.T, c *lab.Client, vip netip.Addr) *prober {
	running, cancel := context.WithCancel(t.Context())
	p := &prober{vip: vip, cancel: cancel}
	t.Cleanup(p.wg.Wait)
	p.wg.Go(func() {
		for tick := time.NewTicker(probeInterval); running.Err() == nil; <-tick.C {
			for kind := range probeKinds {
				p.wg.Go(func() { p.send(t.Context(), c, kind) })
			}
		}
	})
	return p
}

func (p *prober) send(ctx context.Context, c *lab.Client, kind string) {
	ctx, cancel := context.WithTimeout(ctx, clientTimeout)
	defer cancel()
	start := time.Now()
	err := probeKinds[kind](ctx, c, p.vip)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done = append(p.done, probe{kind, start, time.Now(), err})
}

// waitServed waits for a new connection of each kind to succeed.
func (p *prober) waitServed(t *testing.T) {
	t.Helper()
	since := time.Now()
	for kind := range probeKinds {
		lab.WaitFor(t, "an answer over "+kind, func() error {
			p.mu.Lock()
			defer p.mu.Unlock()
			if !slices.ContainsFunc(p.done, func(p probe) bool { return p.served(kind, since) }) {
				return errors.New("none yet")
			}
			return nil
		})
	}
}

// stop lets the probes that are under way end, and returns them all.
func (p *prober) stop() []probe {
	p.cancel()
	p.wg.Wait()
	return p.done
}

// longestGap is the longest time between two successes.
func longestGap(probes []probe) (gap time.Duration) {
	good := slices.DeleteFunc(slices.Clone(probes), func(p probe) bool { return p.err != nil })
	for i := 1; i < len(good); i++ {
		gap = max(gap, good[i].end.Sub(good[i-1].end))
	}
	return gap.Round(time.Millisecond)
}
