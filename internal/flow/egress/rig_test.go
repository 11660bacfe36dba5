package egress

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

const patience = 30 * time.Second

// The tailnet has one peer, db. These of its ports fail, each in its own way.
const deniedPort, closedPort, limitedPort = 1, 2, 3

var (
	db4, db6 = netip.MustParseAddr("100.64.0.2"), netip.MustParseAddr("fd7a:115c:a1e0::2")
	anyPort  = netip.MustParseAddrPort("127.0.0.1:0")
)

// rig is a Server, and the stand-in for its Stack and its Tailnet. The peer's TCP ports are servers on loopback.
type rig struct {
	dial.Stack
	Tailnet
	t      *testing.T
	server *Server

	mu  sync.Mutex
	tcp map[uint16]netip.AddrPort
	// udp returns the answer to a datagram, whatever its port.
	udp      func(to netip.AddrPort, datagram []byte) []byte
	sessions int
	refusals []error
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, tcp: map[uint16]netip.AddrPort{}}
	r.udp = func(to netip.AddrPort, datagram []byte) []byte { return fmt.Appendf(nil, "%s got %s", to, datagram) }
	memory, callers := limit.NewBudget(1<<30), new(limit.Quotas).Of(limit.Callers, 10, 10)
	r.server = New(Options{
		Stack: r, Tailnet: r, Guard: new(backend.ClosedSockets), Dialer: &backend.Dialer{Timeout: patience}, Memory: memory,
		Callers: callers, HeaderTimeout: patience, UDPIdleTimeout: patience, Changed: func() {}, Logger: zap.NewNop(),
	})
	t.Cleanup(func() {
		r.server.Close()
		eventually(t, "all is given back", func() bool { return memory.Used() == 0 && callers.Idle() && r.openSessions() == 0 })
	})
	return r
}

func (*rig) AddrsOf(name string) []netip.Addr {
	if name == "db" || name == "db.tail.test" {
		return []netip.Addr{db4, db6}
	}
	return nil
}

func (*rig) NameOf(addr netip.Addr) string { return map[netip.Addr]string{db4: "db.tail.test"}[addr] }

func (*rig) RouteTo(addr netip.Addr) (netip.Prefix, bool) {
	return netip.PrefixFrom(addr, addr.BitLen()), addr == db4 || addr == db6
}

func (*rig) DNS() exposure.TailnetDNS {
	return exposure.TailnetDNS{Domain: "tail.test", Routes: map[string][]netip.AddrPort{"corp.test": {netip.AddrPortFrom(db4, 53)}}}
}

func (r *rig) DialTCP(ctx context.Context, _ dial.Client, to netip.AddrPort) (dial.Call, error) {
	r.mu.Lock()
	server, listens := r.tcp[to.Port()]
	r.mu.Unlock()
	switch {
	case listens:
		return r.server.dialDirectTCP(ctx, r.server.opts.Memory, server)
	case to.Port() == deniedPort:
		return nil, dial.ErrDenied
	case to.Port() == limitedPort:
		return nil, dial.ErrLimit
	}
	return nil, syscall.ECONNREFUSED
}

func (r *rig) DialUDP(_ dial.Client, to netip.AddrPort, receiver dial.Receiver) (dial.Session, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sessions++
	return &standInSession{rig: r, to: to, receiver: receiver}, nil
}

func (r *rig) Refused(_ exposure.Protocol, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.refusals = append(r.refusals, err)
}

func (r *rig) refused() []error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.refusals
}

func (r *rig) openSessions() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.sessions
}

type standInSession struct {
	rig      *rig
	to       netip.AddrPort
	receiver dial.Receiver
	closing  sync.Once
}

func (s *standInSession) Send(datagram []byte) { s.receiver.Receive(s.rig.udp(s.to, datagram)) }

func (s *standInSession) Close() {
	s.closing.Do(func() {
		s.rig.mu.Lock()
		defer s.rig.mu.Unlock()
		s.rig.sessions--
		go s.receiver.Ended()
	})
}

// onPeer makes a port of the peer lead to server.
func (r *rig) onPeer(port uint16, server netip.AddrPort) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.tcp[port] = server
}

// apply installs a Plan with these sockets, and returns the address that the first has got.
func (r *rig) apply(sockets ...exposure.PlannedEgress) netip.AddrPort {
	r.server.Apply(&exposure.Plan{Outbound: exposure.PlannedOutbound{Sockets: sockets}})
	r.server.mu.Lock()
	defer r.server.mu.Unlock()
	switch opened := r.server.listeners[sockets[0].Socket].opened.(type) {
	case net.Listener:
		return addrOf(opened.Addr())
	case net.PacketConn:
		return addrOf(opened.LocalAddr())
	}
	r.t.Fatal("it does not listen")
	return netip.AddrPort{}
}

func socketFor(role exposure.EgressRole, protocol exposure.Protocol) exposure.PlannedEgress {
	return exposure.PlannedEgress{Egress: exposure.Egress{Role: role, Socket: exposure.Socket{Protocol: protocol, Addr: anyPort}}}
}

func forwardTo(protocol exposure.Protocol, to netip.AddrPort) exposure.PlannedEgress {
	e := socketFor(exposure.EgressForward, protocol)
	e.Target, e.To = exposure.Endpoint{Host: exposure.Host{Name: "db"}, Port: 443}, to
	return e
}

// proxies returns the address of a socket that has both.
func (r *rig) proxies() netip.AddrPort {
	return r.apply(socketFor(exposure.EgressSOCKS5, exposure.TCP), socketFor(exposure.EgressHTTP, exposure.TCP))
}

// serve runs handle for each connection to a new server, and closes the connection afterwards.
func serve(t *testing.T, handle func(*net.TCPConn)) netip.AddrPort {
	ln, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(anyPort))
	must(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	go func() {
		for conn := range backend.Accepted(ln) {
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return addrOf(ln.Addr())
}

// shout answers only after its client's FIN.
func shout(conn *net.TCPConn) {
	text, _ := io.ReadAll(conn)
	_, _ = conn.Write(bytes.ToUpper(text))
}

func connect(t *testing.T, network string, addr netip.AddrPort) net.Conn {
	t.Helper()
	conn, err := net.Dial(network, addr.String())
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(patience)))
	return conn
}

func send(t *testing.T, conn net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(conn, text)
	must(t, err)
}

// call sends text and a FIN, and returns all that comes back.
func call(t *testing.T, addr netip.AddrPort, text string) string {
	t.Helper()
	conn := connect(t, "tcp", addr)
	send(t, conn, text)
	must(t, conn.(*net.TCPConn).CloseWrite())
	answer, err := io.ReadAll(conn)
	must(t, err)
	return string(answer)
}

// exchange sends a datagram, and returns the next that comes.
func exchange(t *testing.T, conn net.Conn, text string) string {
	t.Helper()
	send(t, conn, text)
	buf := make([]byte, maxDatagram)
	n, err := conn.Read(buf)
	must(t, err)
	return string(buf[:n])
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantText(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func eventually(t *testing.T, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !ok(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
