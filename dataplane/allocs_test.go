//go:build !race

// The race detector makes sync.Pool drop items, so these counts need it off.

package dataplane

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

func TestDeviceAllocatesNothing(t *testing.T) {
	engine, err := New(Options{Limits: DefaultLimits()})
	must(t, err)
	defer engine.Close()
	x := newExchange(t, client4, linuxSYN)
	x.device.screen = engine.screen
	batch, payload := bulkRun(client4, 128), randomBytes(60000)
	if allocs := testing.AllocsPerRun(100, func() {
		_, _ = x.device.Write(batch, wireOffset)
		x.carry(payload)
	}); allocs != 0 {
		t.Errorf("a batch each way costs %v allocations", allocs)
	}
}

// source is an endpoint that has whatever it is given to read. It stands in for the stack,
// whose own allocations would hide ours.
type source struct {
	tcpip.Endpoint
	data    chan []byte
	options tcpip.SocketOptions
	stats   tcp.Stats
}

func (s *source) Readiness(mask waiter.EventMask) waiter.EventMask {
	if len(s.data) == 0 {
		return 0
	}
	return mask
}

func (s *source) Read(w io.Writer, _ tcpip.ReadOptions) (tcpip.ReadResult, tcpip.Error) {
	data := <-s.data
	if data == nil {
		return tcpip.ReadResult{}, &tcpip.ErrClosedForReceive{}
	}
	n, _ := w.Write(data)
	return tcpip.ReadResult{Count: n}, nil
}

func (*source) GetSockOptInt(tcpip.SockOptInt) (int, tcpip.Error) { return 0, nil }
func (s *source) SocketOptions() *tcpip.SocketOptions             { return &s.options }
func (s *source) Stats() tcpip.EndpointStats                      { return &s.stats }
func (*source) State() uint32                                     { return uint32(tcp.StateCloseWait) }

func TestCopyLoopsAllocateNothing(t *testing.T) {
	conn, err := (&backend.Dialer{Timeout: patience}).DialTCP(context.Background(), []netip.AddrPort{serve(t, echo)})
	must(t, err)
	defer conn.Close()
	x, s := newExchange(t, client4, linuxSYN), &source{data: make(chan []byte, 1)}
	f := &flow{out: x.out, receiveBuffer: limit.Unlimited().Open(leastReceiveBuffer, usualReceiveBuffer)}
	client := newClientEnd(f, s, new(waiter.Queue), new(silentFlows))
	defer client.window.close()
	server, err := newBackendEnd(conn, client)
	must(t, err)
	counters := newMetrics(nil).tcp
	done := make(chan error)
	go func() {
		err, _ := copyUp(client, server, &counters)
		server.closeWrite()
		done <- err
	}()
	go func() { done <- copyDown(client, server, &counters) }()

	packet := make([]byte, bulkMSS)
	const runs = 1000
	allocs := testing.AllocsPerRun(runs, func() {
		s.data <- packet
		client.notify(waiter.ReadableEvents)
		x.take(len(packet))
	})
	s.data <- nil
	client.notify(waiter.ReadableEvents)
	for range 2 {
		if err := <-done; !errors.Is(err, io.EOF) {
			t.Fatal(err)
		}
	}
	if carried := counted(counters.toClient); allocs != 0 || carried < runs*bulkMSS {
		t.Errorf("%d bytes were carried, at %v allocations for a packet each way", carried, allocs)
	}
}
