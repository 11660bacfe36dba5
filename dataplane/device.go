package dataplane

import (
	"os"
	"runtime"
	"sync"

	"github.com/tailscale/wireguard-go/conn"
	"github.com/tailscale/wireguard-go/tun"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

// device is WireGuard's side of the link.
type device struct {
	link *link
	// screen sees the first packet of each run, and says whether the stack gets it.
	screen    func(ipPacket) bool
	events    chan tun.Event
	closed    chan struct{}
	closeOnce sync.Once
	splitter  splitter // used by the one goroutine that calls Read
}

func newDevice(l *link, screen func(ipPacket) bool) *device {
	return &device{link: l, screen: screen, events: make(chan tun.Event), closed: make(chan struct{})}
}

// Write takes packets from peers. It is called from one goroutine for each peer.
func (d *device) Write(bufs [][]byte, offset int) (int, error) {
	for rest := bufs; len(rest) > 0; {
		first := parseIP(rest[0][offset:])
		if !d.screen(first) {
			rest = rest[1:]
			continue
		}
		view, n := join(first, rest[1:], offset)
		rest = rest[1+n:]
		d.link.deliver(first.network(), stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithView(view)}))
	}
	return len(bufs), nil
}

// Read waits for one packet from the stack, then takes as many as fit.
func (d *device) Read(bufs [][]byte, sizes []int, offset int) (int, error) {
	if !d.splitter.loaded() {
		select {
		case pkt := <-d.link.out:
			d.splitter.load(pkt)
		case <-d.closed:
			return 0, os.ErrClosed
		}
	}
	for n := range bufs {
		if !d.splitter.loaded() {
			select {
			case pkt := <-d.link.out:
				d.splitter.load(pkt)
			default:
				return n, nil
			}
		}
		sizes[n] = d.splitter.next(bufs[n][offset:])
	}
	return len(bufs), nil
}

func (d *device) Close() error {
	d.closeOnce.Do(func() {
		close(d.events)
		close(d.closed)
	})
	d.link.Close()
	return nil
}

func (d *device) Events() <-chan tun.Event { return d.events }
func (*device) File() *os.File             { return nil }
func (*device) MTU() (int, error)          { return mtu, nil }
func (*device) Name() (string, error)      { return "tsappliance", nil }

// BatchSize is 1 where WireGuard's sockets cannot batch: its buffers follow theirs.
func (*device) BatchSize() int {
	if runtime.GOOS != "linux" {
		return 1
	}
	return conn.IdealBatchSize
}
