//go:build !race

// The race detector makes sync.Pool drop items, so these counts need it off.

package dataplane

import (
	"net/netip"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// The stack's own allocations would hide ours, so this stops short of it on both sides.
func TestDatagramsAllocateNothing(t *testing.T) {
	engine, err := New(Options{Limits: DefaultLimits()})
	must(t, err)
	defer engine.Close()
	backend, _ := serveUDP(t, "")
	socket, err := openUDPSocket(backend)
	must(t, err)
	defer socket.conn.Close()
	m := &mapping{socket: socket, byBackend: map[netip.AddrPort]*session{}, byHost: map[netip.Addr][]*session{}}
	s := &session{mapping: m, backend: backend}
	m.add(s, backend)
	datagram := randomBytes(100)
	allocs := testing.AllocsPerRun(1000, func() {
		must(t, engine.toBackend(s, datagram))
		buf, n, from, err := socket.read()
		must(t, err)
		got, _ := engine.filterDatagram(m, from, buf[header.UDPMinimumSize:][:n])
		copyBuffers.Put(buf)
		if got != s || n != len(datagram) {
			t.Fatalf("%d bytes from %s were not accepted as the answer", n, from)
		}
	})
	if allocs != 0 {
		t.Errorf("a datagram each way costs %v allocations", allocs)
	}
}
