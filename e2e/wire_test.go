//go:build linux

package e2e

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// wire is an address at which a client reaches every port of a backend.
type wire struct {
	client  *lab.Client
	addr    netip.Addr
	backend *lab.Host
}

// wireCases is what must hold however the address leads to the backend.
var wireCases = []struct {
	name string
	run  func(wire, *testing.T)
}{
	{"dead TCP port is refused", func(w wire, t *testing.T) { wantRefused(t, w.client, "tcp", at(w.addr, 9)) }},
	{"dead UDP port is refused", func(w wire, t *testing.T) { wantRefused(t, w.client, "udp", at(w.addr, 9)) }},
	{"server speaks first", wire.serverSpeaksFirst},
	{"client half-closes", func(w wire, t *testing.T) { client, server := w.connect(t); halfClose(t, client, server) }},
	{"server half-closes", func(w wire, t *testing.T) { client, server := w.connect(t); halfClose(t, server, client) }},
	{"client resets", func(w wire, t *testing.T) { client, server := w.connect(t); reset(t, client, server) }},
	{"server resets", func(w wire, t *testing.T) { client, server := w.connect(t); reset(t, server, client) }},
	{"bulk both ways at once", wire.bulk},
	{"any port", wire.anyPort},
	{"small datagrams", func(w wire, t *testing.T) { w.datagrams(t, 1, 0, 1200) }},
	{"fragmented datagrams", func(w wire, t *testing.T) { w.datagrams(t, 1253, 4000, 60000) }},
	{"ping", func(w wire, t *testing.T) { lab.Must(t, "ping", w.client.Ping(w.addr, 56, lab.Patience)) }},
	{"fragmented ping", func(w wire, t *testing.T) { lab.Must(t, "ping", w.client.Ping(w.addr, 8000, lab.Patience)) }},
}

// carrier is how the kernel engine should carry a flow.
type carrier bool

const byNAT, byRelay carrier = true, false

func (s *site) checkWire(addr netip.Addr, backend *lab.Host, by carrier) func(*testing.T) {
	return func(t *testing.T) {
		w := wire{s.client, addr, backend}
		t.Run("carrier", func(t *testing.T) {
			client, server := w.connect(t)
			s.wantCarrier(t, client, server.RemoteAddr(), by)
			listener := backend.ListenUDP(t, 0)
			sender := s.client.Dial(t, "udp", at(addr, portOf(listener.LocalAddr())))
			s.wantCarrier(t, sender, sendTo(t, sender, listener), by)
		})
		for _, c := range wireCases {
			t.Run(c.name, func(t *testing.T) { c.run(w, t) })
		}
	}
}

// wantCarrier takes the client's end of a flow, and the source that the other end sees.
// The relay alone would pass every other test.
func (s *site) wantCarrier(t *testing.T, client net.Conn, seen net.Addr, by carrier) {
	t.Helper()
	source, err := s.pod.Tracked(netip.MustParseAddrPort(client.LocalAddr().String()))
	if want := by == byNAT && s.pod.Engine != lab.Userspace; (err == nil) != want || want && source.String() != seen.String() {
		t.Errorf("the kernel has the flow as %s, %v, and it arrives from %s; carried by the kernel should be %v", source, err, seen, want)
	}
}

// sendTo passes one datagram, and returns where it arrives from.
func sendTo(t *testing.T, from net.Conn, to *net.UDPConn) net.Addr {
	t.Helper()
	_, err := io.WriteString(from, "hello")
	lab.Must(t, "send", errors.Join(err, to.SetDeadline(time.Now().Add(lab.Patience))))
	_, source, err := to.ReadFrom(make([]byte, 10))
	lab.Must(t, "receive", err)
	return source
}

func testDNATToIPv4(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	a := s.run(t, "--dnat", s.backend.IPv4.String())
	t.Run("from IPv4", s.checkWire(a.Node4, s.backend, byNAT))
	t.Run("from IPv6", s.checkWire(a.Node6, s.backend, byRelay))
	a.WaitMetric(t, 0, "tsappliance_flows", "protocol=tcp")
}

func testDNATToIPv6(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	a := s.run(t, "--dnat", s.backend.IPv6.String())
	t.Run("from IPv4", s.checkWire(a.Node4, s.backend, byRelay))
	t.Run("from IPv6", s.checkWire(a.Node6, s.backend, byNAT))
	a.WaitMetric(t, 0, "tsappliance_flows", "protocol=tcp")
}

// connect returns both ends of a new connection.
func (w wire) connect(t *testing.T) (client, server *net.TCPConn) {
	t.Helper()
	ln := w.backend.ListenTCP(t, 0)
	conn := w.client.Dial(t, "tcp", at(w.addr, portOf(ln.Addr())))
	client, ok := conn.(*net.TCPConn)
	if !ok {
		t.Fatalf("dialled a %T", conn)
	}
	return client, lab.Accept(t, ln)
}

func (w wire) serverSpeaksFirst(t *testing.T) {
	client, server := w.connect(t)
	pass(t, server, client, "220 ready")
	pass(t, client, server, "HELO")
}

func halfClose(t *testing.T, first, second *net.TCPConn) {
	pass(t, first, second, "request")
	lab.Must(t, "half-close", first.CloseWrite())
	wantReadError(t, second, io.EOF)
	pass(t, second, first, "a reply after the end of the request")
	lab.Must(t, "close", second.Close())
	wantReadError(t, first, io.EOF)
}

func reset(t *testing.T, from, to *net.TCPConn) {
	pass(t, from, to, "hello")
	lab.Must(t, "reset", errors.Join(from.SetLinger(0), from.Close()))
	wantReadError(t, to, syscall.ECONNRESET)
}

func (w wire) bulk(t *testing.T) {
	client, server := w.connect(t)
	up, down := make(chan error, 1), make(chan error, 1)
	go func() { up <- transfer(client, server, 1) }()
	go func() { down <- transfer(server, client, 2) }()
	lab.Must(t, "upload", <-up)
	lab.Must(t, "download", <-down)
}

// transferSize is more than any window holds.
const transferSize = 16<<20 + 1

// transfer compares checksums.
func transfer(from, to *net.TCPConn, seed byte) error {
	sent, received := sha256.New(), sha256.New()
	written := make(chan error, 1)
	go func() {
		_, err := io.CopyN(io.MultiWriter(from, sent), rand.NewChaCha8([32]byte{seed}), transferSize)
		written <- errors.Join(err, from.CloseWrite())
	}()
	n, err := io.Copy(received, to)
	if err = errors.Join(err, <-written); err != nil {
		return fmt.Errorf("after %d bytes: %w", n, err)
	}
	if !bytes.Equal(sent.Sum(nil), received.Sum(nil)) {
		return fmt.Errorf("the %d bytes received differ from the %d sent", n, transferSize)
	}
	return nil
}

// anyPort includes ports that Tailscale or the appliance have uses for.
func (w wire) anyPort(t *testing.T) {
	for _, port := range []uint16{2, 22, 53, 80, 443, 9002, 65535} {
		name := fmt.Sprint("port ", port)
		serveName(t, w.backend, port, name)
		wantName(t, w.client, "tcp", at(w.addr, port), name)
		wantName(t, w.client, "udp", at(w.addr, port), name)
	}
}

func (w wire) datagrams(t *testing.T, sizes ...int) {
	server := w.backend.ListenUDP(t, 0)
	lab.Must(t, "set a deadline", server.SetDeadline(time.Now().Add(lab.Patience)))
	client := w.client.Dial(t, "udp", at(w.addr, portOf(server.LocalAddr())))
	buf := make([]byte, 1<<16)
	for _, size := range sizes {
		request, reply := lab.Random(size), lab.Random(size)
		_, err := client.Write(request)
		lab.Must(t, "send", err)
		n, from, err := server.ReadFromUDPAddrPort(buf)
		if err != nil || !bytes.Equal(buf[:n], request) {
			t.Fatalf("the backend got %d bytes, %v; want the %d sent", n, err, size)
		}
		_, err = server.WriteToUDPAddrPort(reply, from)
		lab.Must(t, "reply", err)
		if n, err = client.Read(buf); err != nil || !bytes.Equal(buf[:n], reply) {
			t.Fatalf("the client got %d bytes, %v; want the %d sent", n, err, size)
		}
	}
}
