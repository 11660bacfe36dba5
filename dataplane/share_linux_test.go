package dataplane

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// twoNodes returns the nodes of two apps in one process.
func twoNodes(t *testing.T, memory *limit.Budget, tune func(*Limits)) (first, second *wire) {
	opts := Options{Limits: DefaultLimits(), Quotas: new(limit.Quotas), Memory: memory}
	tune(&opts.Limits)
	t.Cleanup(func() { wantAllGivenBack(t, first.engine) })
	opts.App = "first"
	first = startWire(t, opts)
	opts.App = "second"
	return first, startWire(t, opts)
}

// openUntilRefused opens idle connections, and returns the first.
func (w *wire) openUntilRefused(src netip.Addr, port uint16) (first *clientConn) {
	for range 1000 {
		c, err := w.tryDial(src, port)
		if err != nil {
			return first
		}
		say(w.tb, c, c, "open")
		first = cmp.Or(first, c)
	}
	w.tb.Fatal("none was refused")
	return nil
}

func TestIdleConnectionsGiveWayToOthers(t *testing.T) {
	for name, c := range map[string]struct {
		memoryLimit int64
		flows       int
	}{"memory": {32 << 20, 1000}, "flows": {1 << 30, 60}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			crowded, quiet := twoNodes(t, limit.NewBudget(c.memoryLimit), func(l *Limits) { l.Flows = c.flows })
			backend := serve(t, echo)
			crowded.expose(forward(exposure.TCP, 80, backend))
			quiet.expose(forward(exposure.TCP, 80, backend))
			oldest := crowded.openUntilRefused(client4, 80)
			var innocent []*clientConn
			for range 4 {
				for _, from := range []struct {
					node *wire
					peer netip.Addr
				}{{crowded, other4}, {quiet, other4}, {quiet, client4}} {
					conn, err := from.node.tryDial(from.peer, 80)
					must(t, err)
					innocent = append(innocent, conn)
					crowded.openUntilRefused(client4, 80)
				}
			}
			for _, conn := range append(innocent, oldest) {
				say(t, conn, conn, "still open")
			}
			if crowded.refused(labelTCP, refusedGaveWay) == 0 || quiet.refused(labelTCP, refusedGaveWay) > 0 {
				t.Error("what gave way is not counted on the crowded node alone")
			}
		})
	}
}

func TestEachNamespaceOfANodeHasAShare(t *testing.T) {
	t.Parallel()
	w := newWire(t, func(l *Limits) { l.Flows = 10 })
	backends := []netip.AddrPort{serve(t, echo)}
	w.expose(forwarded{"service/a/one", exposure.TCP, 80, backends}, forwarded{"service/a/two", exposure.TCP, 81, backends},
		forwarded{"service/b/one", exposure.TCP, 82, backends})
	w.openUntilRefused(client4, 80)
	if _, err := w.tryDial(client4, 81); err == nil {
		t.Error("another object gave the namespace another share")
	}
	c := w.dial(82)
	say(t, c, c, "served")
}

func TestAServedConnectionCountsAgainstTheAppOfItsRequests(t *testing.T) {
	t.Parallel()
	w := newWire(t, func(l *Limits) { l.Flows = 4 })
	w.engine.serveConn = func(c net.Conn) {
		c.(*servedConn).CountAgainst("a")
		go func() { _, _ = io.Copy(c, c) }()
	}
	var spec exposure.Spec
	spec.Expose(exposure.Site{Listeners: []exposure.Listener{{Port: 80, Kind: exposure.KindHTTP, Rules: []exposure.Rule{{Action: exposure.Respond{}}}}}})
	w.engine.Apply(exposure.Compile(spec, exposure.Facts{Grants: exposure.Grants{Addrs: []netip.Addr{node4}}}))
	for range 5 { // the last may be for another app
		c := w.dial(80)
		say(t, c, c, "served")
	}
}

func TestLookupsOnOneNodeGiveWayToAnother(t *testing.T) {
	t.Parallel()
	const most = 8
	resolver, game := twoNodes(t, limit.Unlimited(), func(l *Limits) { l.UDPSessionsPerPeer = most })
	backend, _ := serveUDP(t, "")
	resolver.expose(forward(exposure.UDP, 53, backend))
	game.expose(forward(exposure.UDP, 53, backend))
	for range most {
		resolver.dialUDP(client4, 53).ask(t, []byte("lookup"))
	}
	for range most / 2 {
		game.dialUDP(client4, 53).ask(t, []byte("move"))
	}
	eventually(t, "as many have ended", func() bool { return resolver.openFlows() == most/2 })

	// The rest go too, once they are spent.
	resolver.engine.mu.Lock()
	for _, s := range resolver.engine.sessions {
		s.active.Add(-int64(time.Minute))
	}
	resolver.engine.mu.Unlock()
	eventually(t, "the spent ones have ended", func() bool {
		_, err := game.dialUDP(client4, 53).Write([]byte("move"))
		must(t, err)
		return resolver.openFlows() == 0
	})
}

// silentBackend returns an address whose queue of connections is full, so that it answers no SYN.
func silentBackend(t *testing.T) netip.AddrPort {
	ln, addr := listen(t)
	raw, err := ln.SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) { must(t, syscall.Listen(int(fd), 0)) }))
	filler, err := net.Dial("tcp", addr.String())
	must(t, err)
	t.Cleanup(func() { _ = filler.Close() })
	return addr
}

// callOnce sends the SYN of a client that then gives up.
func (w *wire) callOnce(from, to uint16) {
	syn := segment{src: netip.AddrPortFrom(client4, from), dst: netip.AddrPortFrom(node4, to), flags: header.TCPFlagSyn}
	_, err := w.engine.Device().Write([][]byte{syn.encode()}, wireOffset)
	must(w.tb, err)
}

func TestASilentBackendCannotTakeEveryDial(t *testing.T) {
	t.Parallel()
	const most = 8
	w := newWire(t, func(l *Limits) { l.PendingDialsPerPeer, l.DialTimeout = most, time.Hour })
	w.expose(forward(exposure.TCP, 80, serve(t, echo)), forward(exposure.TCP, 81, silentBackend(t)))
	for port := range uint16(most) {
		w.callOnce(1000+port, 81)
	}
	c := w.dial(80)
	say(t, c, c, "served")
	if refused := w.refused(labelTCP, refusedPeerDialLimit); refused > 0 {
		t.Errorf("%d SYNs were dropped first", refused)
	}
}

func TestOnlyADialWhoseClientHasGoneIsSpent(t *testing.T) {
	t.Parallel()
	w := newWire(t, func(l *Limits) { l.PendingDials, l.DialTimeout = 2, time.Hour })
	w.expose(forward(exposure.TCP, 81, silentBackend(t)))
	isPending := func(port uint16) bool {
		return w.engine.Carries(exposure.TCP, exposure.Flow{Src: netip.AddrPortFrom(client4, port), Dst: frontend(81)})
	}
	const patient, gone, late = 1000, 1001, 1002
	w.callOnce(patient, 81)
	w.callOnce(gone, 81)
	eventually(t, "the late one has the other's place", func() bool {
		w.callOnce(patient, 81)
		w.callOnce(late, 81)
		return isPending(late) && !isPending(gone)
	})
	if !isPending(patient) || w.refused(labelTCP, refusedGaveWay) != 1 {
		t.Error("the patient one gave way too")
	}
}

func TestCallsToASilentPeerGiveWay(t *testing.T) {
	t.Parallel()
	const most = 4
	w := newWire(t, func(l *Limits) { l.PendingDialsPerPeer, l.DialTimeout = most, time.Hour })
	w.expose()
	w.setDrop(func(p packets.IP) bool { return tupleIn(&p).dst.Addr() == other4 })
	var left atomic.Bool
	var calls sync.WaitGroup
	defer calls.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	call := func(to netip.Addr) error {
		_, err := w.engine.Egress().DialTCP(ctx, dial.Client{Owner: limit.Owner{Peer: loopback}, HasLeft: left.Load}, netip.AddrPortFrom(to, 80))
		return err
	}
	for range most {
		calls.Go(func() { _ = call(other4) })
	}
	eventually(t, "all are pending", func() bool { return w.openFlows() == most })
	if err := call(client4); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a peer that answers was not reached: %v", err)
	}
	left.Store(true)
	eventually(t, "those whose callers have left give way", func() bool {
		calls.Go(func() { _ = call(other4) })
		return w.refused(labelTCP, refusedGaveWay) >= most
	})
}
