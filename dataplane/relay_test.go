package dataplane

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

func randomBytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(b)
	return b
}

func isReset(err error) bool {
	return errors.Is(err, syscall.ECONNRESET) || err != nil && strings.Contains(err.Error(), "reset")
}

func TestBytesSurviveLoss(t *testing.T) {
	t.Parallel()
	for _, lossPerMille := range []int{0, 10} {
		t.Run(fmt.Sprint(lossPerMille), func(t *testing.T) {
			w := newWire(t)
			w.expose(forward(exposure.TCP, 80, serve(t, echo)))
			var mu sync.Mutex
			dice := rand.New(rand.NewPCG(1, 2))
			w.setDrop(func(packets.IP) bool {
				mu.Lock()
				defer mu.Unlock()
				return dice.IntN(1000) < lossPerMille
			})
			for _, src := range []netip.Addr{client4, client6} {
				c, err := w.tryDial(src, 80)
				must(t, err)
				sent := randomBytes(2<<20 + 1)
				go func() {
					_, _ = c.Write(sent)
					_ = c.CloseWrite()
				}()
				got, err := io.ReadAll(c)
				if err != nil || !bytes.Equal(got, sent) {
					t.Fatalf("from %s: %d of %d bytes came back: %v", src, len(got), len(sent), err)
				}
			}
			eventually(t, "the flows end", func() bool { return w.openFlows() == 0 })
		})
	}
}

func TestHalfClose(t *testing.T) {
	type end interface {
		io.ReadWriter
		CloseWrite() error
	}
	for _, first := range []string{"client", "server"} {
		t.Run(first, func(t *testing.T) {
			w := newWire(t)
			var a, b end
			if a, b = w.connect(); first == "server" {
				a, b = b, a
			}
			say(t, a, b, "first")
			for _, turn := range [][2]end{{a, b}, {b, a}} {
				say(t, turn[0], turn[1], "still open")
				must(t, turn[0].CloseWrite())
				if n, err := turn[1].Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
					t.Fatalf("read after a FIN: %d, %v", n, err)
				}
			}
			eventually(t, "the flow ends", func() bool { return w.openFlows() == 0 })
		})
	}
}

func TestResetFollowsTheLastWords(t *testing.T) {
	w := newWire(t)
	client, server := w.connect()
	_, err := io.WriteString(server, "FATAL: shutting down")
	must(t, err)
	reset(server)
	if got, err := io.ReadAll(client); string(got) != "FATAL: shutting down" || !isReset(err) {
		t.Errorf("the client got %q, %v", got, err)
	}

	client, server = w.connect()
	say(t, server, client, "ready") // a reset within the handshake takes its data with it
	_, err = io.WriteString(client, "cancel")
	must(t, err)
	client.ep.Abort()
	if got, err := io.ReadAll(server); string(got) != "cancel" || !isReset(err) {
		t.Errorf("the server got %q, %v", got, err)
	}
	eventually(t, "the flows end", func() bool { return w.openFlows() == 0 })
}

// A truncated stream that ends in a FIN would pass for a whole one.
func TestResetNeverBecomesFIN(t *testing.T) {
	w := newWire(t)
	flood := func(to io.Writer) {
		for chunk := make([]byte, 1000); ; {
			if _, err := to.Write(chunk); err != nil {
				return
			}
		}
	}
	var fins atomic.Int32
	w.setDrop(func(p packets.IP) bool {
		if p.IsSegment() && p.TCP().Flags().Contains(header.TCPFlagFin) {
			fins.Add(1)
		}
		return false
	})
	for range 50 {
		client, server := w.connect()
		go flood(client)
		_, err := io.CopyN(io.Discard, server, 10000)
		must(t, err)
		reset(server)
		eventually(t, "the flow ends", func() bool { return w.openFlows() == 0 })
	}
	if fins.Load() != 0 {
		t.Errorf("the client was sent %d FINs", fins.Load())
	}
}

func TestResetAfterHalfClose(t *testing.T) {
	w := newWire(t)
	client, server := w.connect()
	must(t, server.CloseWrite())
	_, err := io.ReadAll(client)
	must(t, err)
	reset(server)
	eventually(t, "the idle client is reset", func() bool { return tcp.EndpointState(client.ep.State()) == tcp.StateClose })

	client, server = w.connect()
	must(t, client.CloseWrite())
	_, err = io.ReadAll(server)
	must(t, err)
	client.ep.Abort()
	eventually(t, "the flow to the idle server ends", func() bool { return w.openFlows() == 0 })
}

func TestResetEndsAFlowThatIsBlockedBothWays(t *testing.T) {
	t.Parallel()
	for _, resets := range []string{"client", "server"} {
		t.Run(resets, func(t *testing.T) {
			t.Parallel()
			w := newWire(t)
			client, server := w.connect()
			for _, c := range []net.Conn{client, server} {
				for chunk, err := make([]byte, 1<<16), error(nil); err == nil; {
					must(t, c.SetWriteDeadline(time.Now().Add(300*time.Millisecond)))
					_, err = c.Write(chunk)
				}
			}
			if resets == "client" {
				client.ep.Abort()
			} else {
				reset(server)
			}
			eventually(t, "the flow ends", func() bool { return w.openFlows() == 0 })
		})
	}
}

func TestDeadPeerIsReapedAndPausedOneIsNot(t *testing.T) {
	t.Parallel()
	w := newWire(t, func(l *Limits) { l.PeerTimeout = MinPeerTimeout })
	idle, idleServer := w.connect()
	paused, pausedServer := w.connect()
	payload := randomBytes(16 << 20)
	go func() { _, _ = pausedServer.Write(payload) }()

	// Each reaping takes a whole timeout, so the live two outlast it twice.
	for _, unacknowledged := range []string{"", "data"} {
		dead, deadServer := w.connect()
		port := uint16(dead.LocalAddr().(*net.TCPAddr).Port)
		w.setDrop(func(p packets.IP) bool { return tupleIn(&p).src.Port() == port })
		_, err := io.WriteString(deadServer, unacknowledged)
		must(t, err)
		if _, err := io.ReadAll(deadServer); !isReset(err) {
			t.Fatalf("the dead client's server got %v", err)
		}
	}
	say(t, idle, idleServer, "alive")
	got := make([]byte, len(payload))
	if _, err := io.ReadFull(paused, got); err != nil || !bytes.Equal(got, payload) {
		t.Errorf("the paused reader lost data: %v", err)
	}
}

func TestSYNReopensTimeWait(t *testing.T) {
	w := newWire(t)
	w.expose(forward(exposure.TCP, 80, serve(t, func(*net.TCPConn) {})))
	var syns, resets atomic.Int32
	w.setDrop(func(p packets.IP) bool {
		if isSYN(p.Transport()) {
			syns.Add(1)
		} else if p.TCP().Flags().Contains(header.TCPFlagRst) {
			resets.Add(1)
		}
		return false
	})
	flow := tuple{netip.AddrPortFrom(client4, 40000), netip.AddrPortFrom(node4, 80)}
	const rounds = 20
	for range rounds {
		c, err := w.dialFrom(t.Context(), flow.src, flow.dst)
		must(t, err)
		_, err = io.ReadAll(c)
		must(t, err)
		must(t, c.Close())
		eventually(t, "only TIME-WAIT is left", func() bool {
			return w.engine.link.sendHalves.lingering.Load() == 1 && tcp.EndpointState(c.ep.State()) == tcp.StateClose
		})
	}
	if syns.Load() != rounds || resets.Load() != 0 {
		t.Errorf("%d connections took %d SYNs and %d resets", rounds, syns.Load(), resets.Load())
	}
}

// The client's reset reaches the engine together with its next SYN, as the tunnel would bring them.
func TestAResetConnectionsPortCanBeUsedAtOnce(t *testing.T) {
	w := newWire(t)
	w.expose(forward(exposure.TCP, 80, serve(t, echo)))
	var held [][]byte
	w.setDrop(func(p packets.IP) bool {
		src, _ := p.Ends()
		if src.Addr() != client4 {
			return false
		}
		isReset := p.TCP().Flags().Contains(header.TCPFlagRst)
		if !isReset && !isSYN(p.Transport()) {
			return false
		}
		held = append(held, bytes.Clone(p.Data))
		if !isReset {
			_, _ = w.engine.Device().Write(held, 0) // it takes everything
			held = nil
		}
		return true
	})
	for round := range 200 {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		c, err := w.dialFrom(ctx, netip.AddrPortFrom(client4, 40000), netip.AddrPortFrom(node4, 80))
		cancel()
		if err != nil {
			t.Fatalf("connection %d: %v", round, err)
		}
		if round%2 == 0 {
			say(t, c, c, "hello")
		}
		c.ep.Abort()
	}
	if syns := w.client.Stats().TCP.Retransmits.Value(); syns > 0 {
		t.Errorf("the client sent %d segments again", syns)
	}
}

func TestApplyEndsOnlyRemovedFlows(t *testing.T) {
	w := newWire(t)
	old := serve(t, echo)
	replacement := serve(t, func(c *net.TCPConn) { _, _ = io.WriteString(c, "new") })
	w.expose(forward(exposure.TCP, 1001, old), forward(exposure.TCP, 1002, old), forward(exposure.TCP, 1003, old))
	kept, moved, removed := w.dial(1001), w.dial(1002), w.dial(1003)
	say(t, removed, removed, "open")

	w.expose(forward(exposure.TCP, 1001, old), forward(exposure.TCP, 1002, replacement))
	if _, err := io.ReadAll(removed); !isReset(err) {
		t.Errorf("the removed flow got %v", err)
	}
	say(t, kept, kept, "kept")
	say(t, moved, moved, "still on the old backend")
	if got, err := io.ReadAll(w.dial(1002)); string(got) != "new" {
		t.Errorf("a new flow got %q, %v", got, err)
	}
}

func TestAPausedEngineFinishesItsWork(t *testing.T) {
	w := newWire(t)
	client, server := w.connect()
	if work := w.engine.Work(); len(work) != 1 || work[0].Kind != exposure.Lasting {
		t.Fatalf("an open flow counts as %v", work)
	}
	w.engine.Pause(func(addr netip.Addr) bool { return addr == node4 })
	late := make(chan error, 1)
	go func() {
		conn, err := w.tryDial(client4, 80)
		if err == nil {
			conn.ep.Abort()
		}
		late <- err
	}()
	eventually(t, "a new flow is ignored", func() bool { return w.refused(labelTCP, refusedHandover) > 0 })
	w.engine.Pause(nil)
	must(t, <-late)

	// Both ends have closed, but the client has not been given everything.
	must(t, client.CloseWrite())
	var lost atomic.Int32
	w.setDrop(func(p packets.IP) bool {
		if len(p.Data) > 100 {
			lost.Add(1)
		}
		return len(p.Data) > 100
	})
	payload := randomBytes(5000)
	_, err := io.ReadAll(server)
	must(t, err)
	_, err = server.Write(payload)
	must(t, errors.Join(err, server.Close()))
	eventually(t, "the data is retransmitted", func() bool { return lost.Load() > 5 })
	if len(w.engine.Work()) == 0 {
		t.Fatal("unacknowledged data do not count as work")
	}
	w.drop.Store(nil)
	eventually(t, "the work is done", func() bool { return len(w.engine.Work()) == 0 })
	w.engine.Close()
	if got, err := io.ReadAll(client); err != nil || !bytes.Equal(got, payload) {
		t.Errorf("the client got %d bytes, %v", len(got), err)
	}
}

func TestCloseResetsBothEnds(t *testing.T) {
	w := newWire(t)
	client, server := w.connect()
	say(t, client, server, "open")
	w.engine.Close()
	for _, c := range []io.Reader{client, server} {
		if _, err := io.ReadAll(c); !isReset(err) {
			t.Errorf("%T got %v", c, err)
		}
	}
}

// The client has been told that it all arrived, though the backend is not reading yet.
func TestQueuedUploadIsDelivered(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("only Linux shows a socket's send queue")
	}
	for _, ending := range []string{"FIN", "reset"} {
		w := newWire(t)
		client, server := w.connect()
		payload := w.fillUpload(client)
		if ending == "reset" {
			client.ep.Abort()
		} else {
			must(t, errors.Join(server.CloseWrite(), client.CloseWrite()))
		}
		brief, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		<-brief.Done()
		if len(w.engine.Work()) == 0 {
			t.Errorf("after a %s, the flow ended with data still queued", ending)
		}
		cancel()
		if got, err := io.ReadAll(server); !bytes.Equal(got, payload) || isReset(err) != (ending == "reset") {
			t.Errorf("before a %s, %d of %d bytes arrived: %v", ending, len(got), len(payload), err)
		}
	}
}
