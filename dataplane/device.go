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
	resender  *resender

	// These belong to the one goroutine that calls Read.
	splitter splitter
	acks     *acks
}

func newDevice(l *link, screen func(ipPacket) bool) *device {
	return &device{link: l, screen: screen, events: make(chan tun.Event), closed: make(chan struct{}), acks: newAcks(), resender: newResender(l)}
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
func (d *device) Read(bufs [][]byte, sizes []int, offset int) (n int, err error) {
	for n < len(bufs) {
		out := bufs[n][offset:]
		switch {
		// Cut in two, a burst would reach the client's kernel as two packets.
		case d.splitter.loaded() && n > 0 && d.splitter.wouldOverflow(len(bufs)-n):
			return n, nil
		case d.splitter.loaded():
			ipLen := d.splitter.segmentAt()
			sizes[n] = d.splitter.next(out)
			if d.splitter.loaded() || ipLen == 0 || !d.acks.hold(out[:sizes[n]], ipLen) {
				n++
			}
		case d.acks.due:
			if sizes[n] = d.acks.release(out); sizes[n] > 0 {
				n++
			}
		case n > 0 && len(d.link.out) == 0:
			return n, nil
		default:
			select {
			case pkt := <-d.link.out:
				if d.splitter.load(pkt); d.splitter.segmentAt() > 0 {
					d.resender.sent(pkt)
				}
			case <-d.acks.timer.C:
				d.acks.due = true
			case <-d.closed:
				return 0, os.ErrClosed
			}
		}
	}
	return n, nil
}

func (d *device) Close() error {
	d.closeOnce.Do(func() {
		close(d.events)
		close(d.closed)
	})
	d.link.Close()
	d.resender.close()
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
