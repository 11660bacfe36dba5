package dataplane

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

const readRequest = "\x00\x01file\x00octet\x00"

var secondHost, thirdHost = netip.MustParseAddr("127.0.0.2"), netip.MustParseAddr("127.0.0.3")

// udpEnd is an unconnected socket, of a client or of a backend.
type udpEnd struct {
	tb   testing.TB
	conn net.PacketConn
	addr netip.AddrPort
}

func newUDPEnd(tb testing.TB, conn net.PacketConn) udpEnd {
	tb.Cleanup(func() { _ = conn.Close() })
	must(tb, conn.SetDeadline(time.Now().Add(patience)))
	return udpEnd{tb, conn, netip.MustParseAddrPort(conn.LocalAddr().String())}
}

func backendPort(tb testing.TB, host netip.Addr) udpEnd {
	conn, err := net.ListenUDP("udp", &net.UDPAddr{IP: host.AsSlice()})
	must(tb, err)
	return newUDPEnd(tb, conn)
}

func (w *wire) clientPort(src netip.Addr) udpEnd {
	conn, err := gonet.DialUDP(w.client, new(full(netip.AddrPortFrom(src, 0))), nil, header.IPv4ProtocolNumber)
	must(w.tb, err)
	return newUDPEnd(w.tb, conn)
}

func frontend(port uint16) netip.AddrPort { return netip.AddrPortFrom(node4, port) }

func (u udpEnd) send(to netip.AddrPort, text string) {
	u.tb.Helper()
	_, err := u.conn.WriteTo([]byte(text), net.UDPAddrFromAddrPort(to))
	must(u.tb, err)
}

// want expects text as the next datagram, and returns where it came from.
func (u udpEnd) want(text string) netip.AddrPort {
	u.tb.Helper()
	buf := make([]byte, 100)
	n, from, err := u.conn.ReadFrom(buf)
	if err != nil || string(buf[:n]) != text {
		u.tb.Fatalf("%s got %q, %v; want %q", u.addr, buf[:n], err, text)
	}
	return netip.MustParseAddrPort(from.String())
}

func (u udpEnd) wantFrom(from netip.AddrPort, text string) {
	u.tb.Helper()
	if got := u.want(text); got != from {
		u.tb.Fatalf("%q came from %s, want %s", text, got, from)
	}
}

// onePort exposes one port of a backend as port 69, and has a client send request to it.
func onePort(t *testing.T, request string) (w *wire, client, own udpEnd, outside netip.AddrPort) {
	w = newWire(t)
	client, own = w.clientPort(client4), backendPort(t, secondHost)
	w.expose(forward(exposure.UDP, 69, own.addr))
	client.send(frontend(69), request)
	return w, client, own, own.want(request)
}

func (w *wire) waitUnsolicited(n int) {
	w.tb.Helper()
	eventually(w.tb, "the datagram is refused", func() bool { return w.refused(labelUDP, "unsolicited") == n })
}

func TestMappingIsIndependentOfTheBackend(t *testing.T) {
	w := newWire(t)
	backends := []udpEnd{backendPort(t, loopback), backendPort(t, loopback), backendPort(t, secondHost)}
	w.expose(forward(exposure.UDP, 1, backends[0].addr), forward(exposure.UDP, 2, backends[1].addr),
		forward(exposure.UDP, 3, backends[2].addr), forward(exposure.UDP, 9, deadUDPPort(t)))
	client := w.clientPort(client4)
	client.send(frontend(1), "first")
	outside := backends[0].want("first")
	for i, backend := range backends {
		// The error that the closed port leaves on the socket must not cost the next datagram.
		client.send(frontend(9), "anyone?")
		client.send(frontend(uint16(i+1)), "question")
		backend.wantFrom(outside, "question")
		backend.send(outside, "answer")
		client.wantFrom(frontend(uint16(i+1)), "answer")
	}
	eventually(t, "each refusal is counted", func() bool { return w.refused(labelUDP, refusedByBackend) == len(backends) })

	w.clientPort(client4).send(frontend(1), "another")
	if backends[0].want("another") == outside {
		t.Errorf("two client ports share %s", outside)
	}
}

func TestMappingOutlastsAClosedPort(t *testing.T) {
	w, client, own, outside := onePort(t, "before")
	must(t, own.conn.Close())
	client.send(frontend(69), "anyone?")
	eventually(t, "it is refused", func() bool { return w.refused(labelUDP, refusedByBackend) == 1 })
	restarted, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(own.addr))
	must(t, err)
	own = newUDPEnd(t, restarted)
	own.send(outside, "back")
	eventually(t, "the answer is passed on", func() bool { return counted(w.engine.metrics.udp.toClient) == len("back") })
}

func TestTwoFrontendsOfOneBackendAreToldApart(t *testing.T) {
	w := newWire(t)
	backend, _ := serveUDP(t, "")
	w.expose(forward(exposure.UDP, 1, backend), forward(exposure.UDP, 2, backend))
	client := w.clientPort(client4)
	for _, port := range []uint16{1, 2, 1} {
		client.send(frontend(port), "echo")
		client.wantFrom(frontend(port), "echo")
	}
}

func TestOnlyHostsThatWereSentToMayAnswer(t *testing.T) {
	w, client, own, outside := onePort(t, "question")
	backendPort(t, thirdHost).send(outside, "stranger")
	backendPort(t, secondHost).send(outside, "answer")
	client.wantFrom(frontend(69), "answer")
	w.waitUnsolicited(1)

	// A host that leaves the Plan is a stranger again, though the mapping lives on.
	kept := backendPort(t, thirdHost)
	w.expose(forward(exposure.UDP, 69, own.addr), forward(exposure.UDP, 70, kept.addr))
	client.send(frontend(70), "hello")
	kept.wantFrom(outside, "hello")
	w.expose(forward(exposure.UDP, 70, kept.addr))
	own.send(outside, "too late")
	w.waitUnsolicited(2)
}

func TestAnotherClientCannotPassForALocalBackend(t *testing.T) {
	w := newWire(t)
	w.expose(forward(exposure.UDP, 0, netip.AddrPortFrom(loopback, 0)))
	client, backend := w.clientPort(client4), backendPort(t, loopback)
	client.send(frontend(backend.addr.Port()), "question")
	outside := backend.want("question")
	w.clientPort(other4).send(frontend(outside.Port()), "not the backend")
	w.waitUnsolicited(1)
}

func TestAnswerKeepsAPortThatIsExposed(t *testing.T) {
	w := newWire(t)
	w.expose(forward(exposure.UDP, 0, netip.AddrPortFrom(secondHost, 0), netip.AddrPortFrom(thirdHost, 0)))
	for range 20 {
		client, own, other := w.clientPort(client4), backendPort(t, secondHost), backendPort(t, secondHost)
		client.send(frontend(own.addr.Port()), "question")
		outside := own.want("question")
		other.send(outside, "answer")
		client.wantFrom(frontend(other.addr.Port()), "answer")
		for _, backend := range []udpEnd{other, own} {
			client.send(frontend(backend.addr.Port()), "more")
			backend.wantFrom(outside, "more")
		}
	}
}

func TestTFTPTransfersAreFollowed(t *testing.T) {
	w, client, own, outside := onePort(t, readRequest)
	client.send(frontend(69), readRequest)
	own.want(readRequest)
	first, duplicate, second := backendPort(t, secondHost), backendPort(t, secondHost), backendPort(t, secondHost)
	first.send(outside, "\x00\x03first")
	client.wantFrom(frontend(69), "\x00\x03first")
	duplicate.send(outside, "\x00\x03duplicate")
	w.waitUnsolicited(1)
	client.send(frontend(69), "\x00\x04")
	first.wantFrom(outside, "\x00\x04")

	client.send(frontend(69), readRequest)
	own.want(readRequest)
	second.send(outside, "\x00\x03second")
	client.wantFrom(frontend(69), "\x00\x03second")
	client.send(frontend(69), "\x00\x04")
	second.want("\x00\x04")
}

func TestAnsweringPortIsFollowedUntilItCloses(t *testing.T) {
	_, client, own, outside := onePort(t, "request")
	for range 2 {
		transfer := backendPort(t, secondHost)
		for range 2 {
			transfer.send(outside, "block")
			client.wantFrom(frontend(69), "block")
			client.send(frontend(69), "more")
			transfer.want("more")
		}
		must(t, transfer.conn.Close())
		client.send(frontend(69), "request")
		own.wantFrom(outside, "request")
	}
}

func TestBackendThatAnswersItselfIsNotLeft(t *testing.T) {
	_, client, own, outside := onePort(t, "question")
	other := backendPort(t, secondHost)
	for _, from := range []udpEnd{other, own, other} {
		from.send(outside, "news")
		client.wantFrom(frontend(69), "news")
	}
	client.send(frontend(69), "again")
	own.want("again")
}

func TestBackendWithANewPortForEachAnswer(t *testing.T) {
	_, client, own, outside := onePort(t, "question")
	for i := range 3 {
		once := backendPort(t, secondHost)
		once.send(outside, "answer")
		client.wantFrom(frontend(69), "answer")
		if i == 0 { // later ones need no ICMP error, of which hosts send few
			must(t, once.conn.Close())
		}
		client.send(frontend(69), "question")
		own.want("question")
	}
}

func TestSilentFollowedPortIsDoubted(t *testing.T) {
	var f follower
	f.heardOther(5000)
	for _, step := range []struct {
		now      time.Duration
		answered bool
		toOwn    bool
	}{
		{0, true, false}, {5 * doubtAfter, false, false}, {5*doubtAfter + doubtAfter/2, false, false},
		{6 * doubtAfter, true, true}, {7 * doubtAfter, true, true},
	} {
		toOwn, toFollowed := f.route([]byte("question"), step.now)
		if toOwn != step.toOwn || !toFollowed {
			t.Errorf("at %v: to the own port %v, to the followed one %v", step.now, toOwn, toFollowed)
		}
		if step.answered {
			f.heardOther(5000)
		}
	}
}

func TestRefusedSessionsMakeRoom(t *testing.T) {
	w := newWire(t, func(l *Limits) { l.UDPSessionsPerPeer = 1 })
	backend, _ := serveUDP(t, "")
	w.expose(forward(exposure.UDP, 53, backend), forward(exposure.UDP, 54, deadUDPPort(t)))
	w.dialUDP(client4, 54).wantUnreachable(t)
	w.dialUDP(client4, 53).ask(t, nil)
}

func TestSessionsAreChargedToTheBudget(t *testing.T) {
	t.Parallel()
	w := newWire(t)
	memory := limit.NewBudget(8 << 20)
	w.engine.mu.Lock()
	w.engine.memory = memory
	w.engine.mu.Unlock()
	backend, _ := serveUDP(t, "")
	w.expose(forward(exposure.UDP, 53, backend))
	busy := w.dialUDP(client4, 53)
	busy.ask(t, randomBytes(60000))
	quiet := memory.Used()
	eventually(t, "the busy socket's buffer grows", func() bool {
		busy.ask(t, nil)
		return memory.Used() > quiet
	})
	eventually(t, "it shrinks again", func() bool { return memory.Used() == quiet })

	why := admitted
	for port := uint16(1); why == admitted && port < 1000; port++ {
		_, why, _ = w.engine.sessionFor(tuple{netip.AddrPortFrom(client4, port), frontend(53)})
	}
	if why != refusedMemory || memory.Used() > memory.Size() {
		t.Errorf("the last session was refused as %q, with %d of %d bytes used", why, memory.Used(), memory.Size())
	}
	busy.ask(t, randomBytes(60000))
	w.expose()
	if memory.Used() != 0 {
		t.Errorf("%d bytes are used with no session", memory.Used())
	}
}
