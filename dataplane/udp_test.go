package dataplane

import (
	"bytes"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// serveUDP echoes each datagram behind prefix.
func serveUDP(tb testing.TB, prefix string) (netip.AddrPort, *net.UDPConn) {
	socket, err := net.ListenUDP("udp", &net.UDPAddr{IP: loopback.AsSlice()})
	must(tb, err)
	must(tb, socket.SetWriteBuffer(1<<17))
	tb.Cleanup(func() { _ = socket.Close() })
	go func() {
		buf := make([]byte, 1<<16)
		copy(buf, prefix)
		for {
			n, from, err := socket.ReadFromUDPAddrPort(buf[len(prefix):])
			if err != nil {
				return
			}
			_, _ = socket.WriteToUDPAddrPort(buf[:len(prefix)+n], from)
		}
	}()
	return netip.MustParseAddrPort(socket.LocalAddr().String()), socket
}

func deadUDPPort(t *testing.T) netip.AddrPort {
	addr, socket := serveUDP(t, "")
	must(t, socket.Close())
	return addr
}

type datagramConn struct {
	*gonet.UDPConn
	ep tcpip.Endpoint
}

func (w *wire) dialDatagram(proto tcpip.TransportProtocolNumber, src netip.Addr, port uint16) datagramConn {
	w.tb.Helper()
	dst := node4
	if src.Is6() {
		dst = node6
	}
	queue := new(waiter.Queue)
	ep, err := w.client.NewEndpoint(proto, networkOf(src), queue)
	check(w.tb, err)
	ep.SocketOptions().SetSendBufferSize(1<<17, true)
	ep.SocketOptions().SetReceiveBufferSize(1<<17, true)
	check(w.tb, ep.Bind(full(netip.AddrPortFrom(src, 0))))
	check(w.tb, ep.Connect(full(netip.AddrPortFrom(dst, port))))
	c := datagramConn{gonet.NewUDPConn(queue, ep), ep}
	must(w.tb, c.SetDeadline(time.Now().Add(patience)))
	w.tb.Cleanup(ep.Close)
	return c
}

func (w *wire) dialUDP(src netip.Addr, port uint16) datagramConn {
	return w.dialDatagram(udp.ProtocolNumber, src, port)
}

func (c datagramConn) ask(tb testing.TB, question []byte) []byte {
	tb.Helper()
	_, err := c.Write(question)
	must(tb, err)
	buf := make([]byte, 1<<16)
	n, err := c.Read(buf)
	must(tb, err)
	return buf[:n]
}

func (c datagramConn) wantUnreachable(t *testing.T) {
	t.Helper()
	_, err := c.Write([]byte("anyone?"))
	must(t, err)
	eventually(t, "the port is reported unreachable", func() bool {
		err := c.ep.LastError()
		return err != nil && strings.Contains(err.String(), "refused")
	})
}

func TestDatagramsOfEverySize(t *testing.T) {
	w := newWire(t)
	backend, _ := serveUDP(t, "")
	w.expose(forward(exposure.UDP, 53, backend))
	for _, src := range []netip.Addr{client4, client6} {
		c := w.dialUDP(src, 53)
		for _, size := range []int{0, 1, 1232, 1233, 1252, 1253, 9001, 65507} {
			sent := randomBytes(size)
			if got := c.ask(t, sent); !bytes.Equal(got, sent) {
				t.Errorf("from %s: sent %d bytes, got %d different ones", src, size, len(got))
			}
		}
	}
}

func TestUDPRefusals(t *testing.T) {
	w := newWire(t, func(l *Limits) { l.UDPSessions, l.UDPSessionsPerPeer = 3, 2 })
	backend, _ := serveUDP(t, "")
	w.expose(forward(exposure.UDP, 53, backend), forward(exposure.UDP, 54, deadUDPPort(t)))
	for _, step := range []struct {
		src  netip.Addr
		port uint16
		want refusal
	}{
		{client4, 55, refusedNotExposed}, {client6, 54, refusedByBackend},
		{client4, 53, admitted}, {client6, 53, admitted}, {client4, 53, refusedPeerSessionLimit},
		{other4, 53, admitted}, {other4, 53, refusedSessionLimit},
	} {
		c := w.dialUDP(step.src, step.port)
		if step.want == admitted {
			c.ask(t, []byte("hello"))
		} else if c.wantUnreachable(t); w.refused(labelUDP, step.want) != 1 {
			t.Errorf("%s to port %d was not counted as %s", step.src, step.port, step.want)
		}
	}
}

func TestUDPTriesTheNextAddress(t *testing.T) {
	w := newWire(t)
	live, _ := serveUDP(t, "")
	for range 20 {
		// A new dead address each time, so that it is not known to have failed.
		w.expose(forward(exposure.UDP, 53, live, deadUDPPort(t)))
		if got := w.dialUDP(client4, 53).ask(t, []byte("once")); string(got) != "once" {
			t.Fatalf("got %q", got)
		}
	}
}

func TestUDPFollowsThePlan(t *testing.T) {
	w := newWire(t)
	a, _ := serveUDP(t, "a")
	b, _ := serveUDP(t, "b")
	c := w.dialUDP(client4, 53)
	for _, step := range []struct {
		want     string
		backends []netip.AddrPort
	}{{"a", []netip.AddrPort{a}}, {"a", []netip.AddrPort{a, b}}, {"b", []netip.AddrPort{b}}} {
		w.expose(forward(exposure.UDP, 53, step.backends...))
		if got := c.ask(t, nil); string(got) != step.want {
			t.Errorf("with %v, %q answered; want %q", step.backends, got, step.want)
		}
	}
	w.expose()
	c.wantUnreachable(t)
}

func TestOnlyIdleSessionsExpire(t *testing.T) {
	t.Parallel()
	w := newWire(t, func(l *Limits) { l.UDPIdleTimeout = time.Second })
	backend, _ := serveUDP(t, "")
	w.expose(forward(exposure.UDP, 53, backend))
	busy, idle := w.dialUDP(client4, 53), w.dialUDP(client4, 53)
	busy.ask(t, nil)
	idle.ask(t, nil)
	eventually(t, "one session is left", func() bool { busy.ask(t, nil); return w.openFlows() == 1 })
	if got := counted(w.engine.metrics.udp.total); got != 2 {
		t.Errorf("%d sessions were started, want 2: the older, busy one expired", got)
	}
}

func TestPing(t *testing.T) {
	w := newWire(t)
	for _, c := range []struct {
		src            netip.Addr
		proto          tcpip.TransportProtocolNumber
		request, reply byte
	}{
		{client4, header.ICMPv4ProtocolNumber, byte(header.ICMPv4Echo), byte(header.ICMPv4EchoReply)},
		{client6, header.ICMPv6ProtocolNumber, byte(header.ICMPv6EchoRequest), byte(header.ICMPv6EchoReply)},
	} {
		w.engine.Apply(&exposure.Plan{})
		socket := w.dialDatagram(c.proto, c.src, 0)
		message := func(size int) []byte { return append([]byte{c.request, 0, 0, 0, 0, 0, 0, 0}, randomBytes(size)...) }
		before := w.refused(labelICMP, refusedNotExposed)
		_, err := socket.Write(message(1))
		must(t, err)
		eventually(t, "the ping is refused", func() bool { return w.refused(labelICMP, refusedNotExposed) > before })

		w.expose()
		for _, size := range []int{56, 5000} {
			if got := socket.ask(t, message(size)); got[0] != c.reply || !bytes.Equal(got[8:], randomBytes(size)) {
				t.Errorf("from %s, %d bytes: got type %d with %d bytes", c.src, size, got[0], len(got)-8)
			}
		}
	}
}

func TestAnsweredQuestionsMakeRoom(t *testing.T) {
	t.Parallel()
	w := newWire(t, func(l *Limits) { l.UDPSessionsPerPeer = 2 })
	backend, _ := serveUDP(t, "")
	w.expose(forward(exposure.UDP, 53, backend))
	conversation := w.dialUDP(client4, 53)
	for range 3 {
		conversation.ask(t, nil)
	}
	w.dialUDP(client4, 53).ask(t, nil)
	eventually(t, "a third session fits", func() bool {
		_, why, _ := w.engine.sessionFor(tuple{netip.AddrPortFrom(client4, 1), netip.AddrPortFrom(node4, 53)})
		return why == admitted
	})
	conversation.ask(t, nil)
	if got := counted(w.engine.metrics.udp.total); got != 3 {
		t.Errorf("%d sessions were started, want 3: the quiet conversation was evicted", got)
	}
}

// BenchmarkDatagrams includes the client's stack and the backend.
func BenchmarkDatagrams(b *testing.B) {
	const burst = 32
	w := newWire(b)
	backend, _ := serveUDP(b, "")
	w.expose(forward(exposure.UDP, 53, backend))
	c, buf := w.dialUDP(client4, 53), make([]byte, 100)
	b.ReportAllocs()
	for b.Loop() {
		for range burst {
			_, err := c.Write(buf)
			must(b, err)
		}
		for range burst {
			_, err := c.Read(buf)
			must(b, err)
		}
	}
}
