//go:build !race

// The race detector makes sync.Pool drop items, so these counts need it off.

package dataplane

import (
	"io"
	"net"
	"net/netip"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"
)

func TestDeviceAllocatesNothing(t *testing.T) {
	engine, err := New(Options{Limits: DefaultLimits()})
	must(t, err)
	defer engine.Close()
	d, _ := recordedDevice(false)
	d.screen = engine.screen
	batch := bulkRun(client4, 128)
	pkt := gsoPacket(segment{
		src: netip.AddrPortFrom(node4, 1), dst: netip.AddrPortFrom(client4, 2), flags: header.TCPFlagAck, payload: randomBytes(60000),
	}, bulkMSS, 60000)
	bufs, sizes := newBatch()
	if allocs := testing.AllocsPerRun(100, func() {
		_, _ = d.Write(batch, wireOffset)
		d.link.out <- pkt.IncRef()
		_, _ = d.Read(bufs, sizes, wireOffset)
	}); allocs != 0 {
		t.Errorf("a batch each way costs %v allocations", allocs)
	}
}

// mirror is an endpoint that gives back what is written to it. It stands in for
// the stack, whose own allocations would hide ours.
type mirror struct {
	tcpip.Endpoint
	data    chan []byte
	buf     [2][]byte
	turn    int
	end     *clientEnd
	options tcpip.SocketOptions
	last    []byte
}

func (m *mirror) Write(p tcpip.Payloader, _ tcpip.WriteOptions) (int64, tcpip.Error) {
	m.turn ^= 1
	n, _ := p.Read(m.buf[m.turn])
	m.data <- m.buf[m.turn][:n]
	m.end.notify(waiter.ReadableEvents)
	return int64(n), nil
}

func (m *mirror) Readiness(mask waiter.EventMask) waiter.EventMask {
	if len(m.data) == 0 {
		return 0
	}
	return mask
}

func (m *mirror) Read(w io.Writer, _ tcpip.ReadOptions) (tcpip.ReadResult, tcpip.Error) {
	if m.last = <-m.data; m.last == nil {
		return tcpip.ReadResult{}, &tcpip.ErrClosedForReceive{}
	}
	n, _ := w.Write(m.last)
	return tcpip.ReadResult{Count: n}, nil
}

func (*mirror) GetSockOpt(tcpip.GettableSocketOption) tcpip.Error { return nil }
func (m *mirror) SocketOptions() *tcpip.SocketOptions             { return &m.options }
func (*mirror) ModerateRecvBuf(int)                               {}
func (*mirror) State() uint32                                     { return uint32(tcp.StateEstablished) }

func TestCopyLoopsAllocateNothing(t *testing.T) {
	ln, addr := listen(t)
	conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(addr))
	must(t, err)
	defer conn.Close()
	far, err := ln.Accept()
	must(t, err)
	server, err := newBackendEnd(conn, burstSize(node4))
	must(t, err)
	m := &mirror{data: make(chan []byte, 1), buf: [2][]byte{make([]byte, 1<<16), make([]byte, 1<<16)}}
	m.options.InitHandler(new(tcpip.DefaultSocketOptionsHandler), nil, func(tcpip.StackHandler) tcpip.SendBufferSizeOption { return tcpip.SendBufferSizeOption{} }, nil)
	m.end = newClientEnd(m, new(waiter.Queue), window{ep: m, all: new(traffic)})
	counters := newMetrics(nil).tcp
	done := make(chan error)
	go func() { done <- copyUp(m.end, server, &counters) }()
	go func() { done <- copyDown(m.end, server, &counters) }()

	packet := make([]byte, bulkMSS)
	const runs = 1000
	allocs := testing.AllocsPerRun(runs, func() {
		_, _ = far.Write(packet)
		_, _ = io.ReadFull(far, packet)
	})
	must(t, far.Close())
	must(t, <-done)
	m.data <- nil
	m.end.notify(waiter.ReadableEvents)
	must(t, <-done)
	if carried := counted(counters.toBackend); allocs != 0 || carried < runs*bulkMSS {
		t.Errorf("%d bytes were carried, at %v allocations for a packet each way", carried, allocs)
	}
}
