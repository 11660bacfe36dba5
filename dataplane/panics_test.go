package dataplane

import (
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

func panics() int { return counted(contain.Panics.WithLabelValues("connection")) }

// trap panics once after it has been set. As a Counter, it lies in the path of a flow's bytes.
type trap struct {
	prometheus.Counter
	set atomic.Bool
}

func (t *trap) Add(n float64) {
	if n > 0 && t.set.Swap(false) {
		panic("a trap")
	}
}

// The wire checks at the end of each test that the quotas and the budget have been given back.
func TestAPanicEndsOnlyItsFlow(t *testing.T) {
	w := newWire(t)
	var inDial, inUpload, inDownload, inAnswer trap
	w.engine.metrics.tcp.toBackend, w.engine.metrics.tcp.toClient, w.engine.metrics.udp.toClient = &inUpload, &inDownload, &inAnswer
	w.engine.dialer.Forbids = func(exposure.Protocol, netip.AddrPort) bool {
		inDial.Add(1)
		return false
	}
	udpEcho, _ := serveUDP(t, "")
	w.expose(forward(exposure.TCP, 80, serve(t, echo)), forward(exposure.UDP, 53, udpEcho))
	bystander, before := w.dial(80), panics()

	inDial.set.Store(true)
	if _, err := w.tryDial(client4, 80); err == nil {
		t.Error("a flow opened despite a panic in its dial")
	}
	for _, trap := range []*trap{&inUpload, &inDownload} {
		c := w.dial(80)
		trap.set.Store(true)
		_, err := io.WriteString(c, "hello")
		must(t, err)
		if _, err := io.ReadAll(c); err == nil {
			t.Error("a flow that was broken off ended with a FIN")
		}
	}
	inAnswer.set.Store(true)
	datagrams := w.dialUDP(client4, 53)
	say(t, datagrams, datagrams, "first")
	eventually(t, "the session has ended", func() bool { return panics() == before+4 && counted(w.engine.metrics.udp.open) == 0 })
	say(t, datagrams, datagrams, "second")

	say(t, bystander, bystander, "still here")
	eventually(t, "only the bystander and the second session are open", func() bool { return w.openFlows() == 2 })
}

func TestAPanicOverAPacketLeavesTheEngineWorking(t *testing.T) {
	w := newWire(t)
	udpEcho, _ := serveUDP(t, "")
	forwards := []forwarded{forward(exposure.TCP, 80, serve(t, echo)), forward(exposure.UDP, 53, udpEcho)}
	broken, before := compile(forwards...), panics()
	broken.Pools = nil
	w.engine.Apply(broken)
	datagrams := w.dialUDP(client4, 53)
	_, err := io.WriteString(datagrams, "lost")
	must(t, err)
	eventually(t, "the panic is counted", func() bool { return panics() == before+1 })
	w.expose(forwards...)
	say(t, datagrams, datagrams, "hello")
	c := w.dial(80)
	say(t, c, c, "hello")
}

func TestAPanicInTheHTTPServerResetsTheFlow(t *testing.T) {
	w := newWire(t)
	w.engine.serveConn = func(net.Conn) { panic("a trap") }
	w.engine.Apply(&exposure.Plan{PlannedSite: exposure.PlannedSite{
		Addrs: []netip.Addr{node4}, Listeners: []exposure.PlannedListener{{Port: 80, Open: true}},
	}})
	before := panics()
	c, err := w.tryDial(client4, 80)
	if err == nil {
		_, err = io.ReadAll(c)
	}
	if err == nil {
		t.Error("the flow ended with a FIN")
	}
	eventually(t, "the flow has ended", func() bool { return panics() == before+1 && w.openFlows() == 0 })
}

func TestBackendsMayChangeUnderNewFlows(t *testing.T) {
	w := newWire(t)
	var plans [2]*exposure.Plan
	for i := range plans {
		udpEcho, _ := serveUDP(t, "")
		plans[i] = compile(forward(exposure.TCP, 80, serve(t, echo)), forward(exposure.UDP, 53, udpEcho))
	}
	w.engine.Apply(plans[0])
	before := panics()
	var done atomic.Bool
	var editing sync.WaitGroup
	defer editing.Wait()
	defer done.Store(true)
	editing.Go(func() {
		for i := 0; !done.Load(); i++ {
			w.engine.Apply(plans[i%2])
		}
	})
	for range 50 {
		_, err := io.WriteString(w.dialUDP(client4, 53), "its answer may be lost with its session")
		must(t, err)
		c := w.dial(80)
		say(t, c, c, "hello")
	}
	if panics() != before {
		t.Error("something has panicked")
	}
}

func TestAnObjectsFlowNeverReachesTheAdminPort(t *testing.T) {
	w := newWire(t)
	admin := serve(t, echo)
	spec := specOf(forward(exposure.TCP, 0, netip.AddrPortFrom(loopback, 0)))
	for id, pool := range spec.Pools {
		pool.Author = exposure.ByFile
		spec.Pools[id] = pool
	}
	// The client chooses the port, and this one stands for a Service that leads to the admin port.
	w.engine.Apply(exposure.Compile(spec, exposure.Facts{
		Grants: exposure.Grants{Addrs: []netip.Addr{node4}}, AdminPort: deadPort(t).Port(), AdminAddrs: []netip.AddrPort{admin},
	}))
	if _, err := w.tryDial(client4, admin.Port()); err == nil || w.refused(labelTCP, refusedForbidden) != 1 {
		t.Errorf("got %v; want a reset counted as %s", err, refusedForbidden)
	}
	c := w.dial(serve(t, echo).Port())
	say(t, c, c, "any other port")
}
