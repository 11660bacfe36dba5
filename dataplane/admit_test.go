package dataplane

import (
	"context"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

var loopback = netip.MustParseAddr("127.0.0.1")

func deadPort(t *testing.T) netip.AddrPort {
	ln, addr := listen(t)
	must(t, ln.Close())
	return addr
}

func TestRefusalsAreResetAndCounted(t *testing.T) {
	w := newWire(t)
	admin := serve(t, echo)
	via := netip.MustParsePrefix("fd7a:115c:a1e0:b1a:0:1::/96")
	spec := specOf(
		forward(exposure.TCP, 0, netip.AddrPortFrom(loopback, 0)),
		forward(exposure.TCP, 81, deadPort(t)),
		forward(exposure.TCP, 82),
		forward(exposure.TCP, 83, admin),
	)
	spec.Routes = []exposure.Route{{Prefix: via}}
	plan := exposure.Compile(spec, exposure.Facts{Grants: exposure.Grants{Addrs: []netip.Addr{node4}, AllowedIPs: []netip.Prefix{via}}, AdminPort: admin.Port()})
	w.engine.Apply(plan)
	viaLoopback := netip.MustParseAddr("fd7a:115c:a1e0:b1a:0:1:7f00:1")

	for _, c := range []struct {
		src  netip.Addr
		dst  netip.AddrPort
		want refusal
	}{
		{client4, netip.AddrPortFrom(node4, 81), refusedByBackend},
		{client4, netip.AddrPortFrom(node4, 82), refusedNoBackend},
		{client4, netip.AddrPortFrom(node4, admin.Port()), refusedForbidden},
		{client6, netip.AddrPortFrom(viaLoopback, serve(t, echo).Port()), refusedForbidden},
		{client6, netip.AddrPortFrom(node6, 83), refusedNotExposed},
	} {
		before := w.refused(labelTCP, c.want)
		_, err := w.dialFrom(t.Context(), netip.AddrPortFrom(c.src, 0), c.dst)
		if err == nil || !strings.Contains(err.Error(), "refused") || w.refused(labelTCP, c.want) != before+1 {
			t.Errorf("dial %s: %v; want a reset counted as %s", c.dst, err, c.want)
		}
	}
	for _, port := range []uint16{83, serve(t, echo).Port()} {
		c := w.dial(port)
		say(t, c, c, "a backend names this one")
	}
}

func TestUngrantedRouteIsSilent(t *testing.T) {
	t.Parallel()
	w := newWire(t)
	dst := netip.MustParseAddrPort("192.0.2.7:80")
	w.engine.Apply(exposure.Compile(exposure.Spec{Node: exposure.Node{Routes: []exposure.Route{{Prefix: netip.PrefixFrom(dst.Addr(), 32)}}}}, exposure.Facts{}))
	ctx, cancel := context.WithCancel(t.Context())
	var dial sync.WaitGroup
	dial.Go(func() { _, _ = w.dialFrom(ctx, netip.AddrPortFrom(client4, 0), dst) })
	eventually(t, "the client repeats its SYN", func() bool { return w.refused(labelTCP, refusedNotApproved) >= 2 })
	cancel()
	dial.Wait()
}

func TestFailedDialTriesTheNextAddress(t *testing.T) {
	w := newWire(t)
	name := func(text string) netip.AddrPort {
		return serve(t, func(c *net.TCPConn) { _, _ = io.WriteString(c, text) })
	}
	w.expose(forward(exposure.TCP, 80, name("a"), name("b"), deadPort(t)))
	seen := map[string]int{}
	for range 64 {
		got, err := io.ReadAll(w.dial(80))
		must(t, err)
		seen[string(got)]++
	}
	if len(seen) != 2 || seen["a"]+seen["b"] != 64 {
		t.Errorf("answers: %v", seen)
	}
}

func TestFlowLimits(t *testing.T) {
	w := newWire(t, func(l *Limits) { l.Flows, l.FlowsPerPeer = 3, 2 })
	w.expose(forward(exposure.TCP, 80, serve(t, echo)))
	var open []*clientConn
	for _, step := range []struct {
		src  netip.Addr
		want refusal
	}{
		{client4, admitted}, {client6, admitted}, {client4, refusedPeerFlowLimit}, {other4, admitted}, {other4, refusedFlowLimit},
	} {
		c, err := w.tryDial(step.src, 80)
		if (err == nil) != (step.want == admitted) || err != nil && w.refused(labelTCP, step.want) != 1 {
			t.Fatalf("dial from %s: %v; want %q", step.src, err, step.want)
		}
		open = append(open, c)
	}
	must(t, open[0].Close())
	eventually(t, "the slot is free", func() bool { return w.openFlows() == 2 })
	w.dial(80)
}

// A client that sends SYNs and never finishes a handshake holds only its own
// share of the dial table, and only until the timeout.
func TestUnfinishedHandshakes(t *testing.T) {
	t.Parallel()
	w := newWire(t, func(l *Limits) { l.PendingDialsPerPeer, l.DialTimeout = 2, 2*time.Second })
	w.expose(forward(exposure.TCP, 80, serve(t, echo)))
	w.setDrop(func(p packets.IP) bool { return tupleIn(&p).dst.Addr() == client4 })
	for port := range uint16(3) {
		syn := segment{src: netip.AddrPortFrom(client4, 1000+port), dst: netip.AddrPortFrom(node4, 80), flags: header.TCPFlagSyn}
		_, err := w.engine.Device().Write([][]byte{syn.encode(), syn.encode()}, wireOffset)
		must(t, err)
	}
	if got := w.refused(labelTCP, refusedPeerDialLimit); got != 2 {
		t.Errorf("%d SYNs were refused, want both copies of the third", got)
	}
	c, err := w.tryDial(other4, 80)
	must(t, err)
	say(t, c, c, "another peer")
	eventually(t, "the handshakes time out", func() bool { return w.refused(labelTCP, refusedHandshake) == 2 && w.openFlows() == 1 })
}

func TestLimitsAreValidated(t *testing.T) {
	if _, err := New(Options{}); err == nil {
		t.Error("New accepted zero limits")
	}
}
