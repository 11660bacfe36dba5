package dataplane

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

func sleepy(l *Limits) { l.PeerTimeout, l.SleepTimeout = MinPeerTimeout, time.Hour }

// putToSleep cuts the clients off, and waits until their flows count as silent.
func (w *wire) putToSleep(clients ...*clientConn) {
	var ports []uint16
	for _, c := range clients {
		w.sendHalf(c) // the handshake must be over
		ports = append(ports, uint16(c.LocalAddr().(*net.TCPAddr).Port))
	}
	w.setDrop(func(p packets.IP) bool {
		return slices.Contains(ports, tupleIn(&p).src.Port()) || slices.Contains(ports, tupleIn(&p).dst.Port())
	})
	eventually(w.tb, "they are silent", func() bool { return w.engine.silence.count() == len(clients) })
}

func TestASleepingClientKeepsItsFlow(t *testing.T) {
	t.Parallel()
	w := newWire(t, sleepy)
	client, server := w.connect()
	say(t, client, server, "before")
	w.putToSleep(client)
	_, err := io.WriteString(server, "news")
	must(t, err)
	w.drop.Store(nil)
	say(t, io.Discard, client, "news")
	say(t, client, server, "after")
	if w.engine.silence.count() != 0 {
		t.Error("it still counts as silent")
	}
}

func TestADrainDoesNotWaitForASleepingClient(t *testing.T) {
	t.Parallel()
	w := newWire(t, sleepy)
	client, _ := w.connect()
	w.putToSleep(client)
	eventually(t, "there is no work", func() bool { return len(w.engine.Work()) == 0 })
	if w.openFlows() != 1 {
		t.Error("the flow had ended anyway")
	}
}

func TestAFullTableEvictsTheLongestSilent(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]func(*Limits){
		"overall":  func(l *Limits) { l.Flows = 3 },
		"for each": func(l *Limits) { l.FlowsPerPeer = 3 },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWire(t, sleepy, limit)
			awake, awakeServer := w.connect()
			second, secondServer := w.connect()
			first, firstServer := w.connect()
			if _, err := w.tryDial(client4, 80); err == nil {
				t.Fatal("a flow that is only idle gave way")
			}
			w.putToSleep(first)
			w.putToSleep(first, second)
			newcomer, newServer := w.connect()
			say(t, newcomer, newServer, "in")
			if _, err := io.ReadAll(firstServer); !isReset(err) {
				t.Errorf("the backend of the longest silent got %v", err)
			}
			w.drop.Store(nil)
			say(t, second, secondServer, "kept")
			say(t, awake, awakeServer, "kept")
		})
	}
}

func TestAPeerAtItsLimitEvictsNobodyElse(t *testing.T) {
	t.Parallel()
	w := newWire(t, sleepy, func(l *Limits) { l.FlowsPerPeer = 1 })
	client, _ := w.connect()
	w.putToSleep(client)
	_, err := w.tryDial(other4, 80)
	must(t, err)
	if _, err := w.tryDial(other4, 80); err == nil || w.engine.silence.count() != 1 {
		t.Errorf("the second flow got %v, and %d are silent", err, w.engine.silence.count())
	}
}

type quietWatcher struct{ noWatcher }

func (quietWatcher) silent(time.Duration) {}

func TestHowLongSilenceLasts(t *testing.T) {
	for name, c := range map[string]struct {
		sleepTimeout time.Duration
		owed         string
		want         time.Duration
	}{
		"without a sleep timeout": {0, "", 2 * time.Minute},
		"idle":                    {2 * time.Hour, "", 2 * time.Hour},
		"with data to take":       {2 * time.Hour, "data", owedTimeout},
	} {
		x := newExchange(t, netip.MustParseAddr("100.64.0.9"), linuxSYN)
		x.out.watcher, x.out.liveness.limits.SleepTimeout = quietWatcher{}, c.sleepTimeout
		must(t, x.out.add([]byte(c.owed)))
		began := clock()
		now, packets, wasReset := began, 0, false
		for ; !wasReset && now < began+3*time.Hour; now += time.Second {
			for _, s := range x.turn(now) {
				packets++
				wasReset = s.flags.Contains(header.TCPFlagRst)
			}
		}
		if took := now - began; took < c.want || took > c.want+time.Minute+5*time.Second || packets > 150 {
			t.Errorf("%s: it ended after %v and %d packets, want %v", name, took, packets, c.want)
		}
	}
}

// The HTTP server has a drain of its own, which ends only when its connections do.
func TestADrainEndsTheRequestOfASleepingClient(t *testing.T) {
	t.Parallel()
	w := newWire(t, sleepy)
	failed := make(chan error, 1)
	w.engine.serveConn = func(c net.Conn) {
		go func() {
			_, err := io.ReadAll(c)
			failed <- errors.Join(err, c.Close())
		}()
	}
	var spec exposure.Spec
	spec.Expose(exposure.Site{Listeners: []exposure.Listener{{Port: 80, Kind: exposure.KindHTTP, Rules: []exposure.Rule{{Action: exposure.Respond{}}}}}})
	w.engine.Apply(exposure.Compile(spec,
		exposure.Facts{Grants: exposure.Grants{Addrs: []netip.Addr{node4, node6}}}))
	w.putToSleep(w.dial(80))
	eventually(t, "there is no work", func() bool { return len(w.engine.Work()) == 0 })
	w.engine.EndSilentWebFlows()
	eventually(t, "the read ends", func() bool { return len(failed) > 0 })
	if <-failed == nil {
		t.Error("it ended as if the client had closed")
	}
}
