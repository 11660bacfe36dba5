package dataplane

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailscale/wireguard-go/conn"
	"github.com/tailscale/wireguard-go/tun"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/flow/sender"
)

// device is WireGuard's side of the link.
type device struct {
	link *link
	// screen sees the first packet of each run, and says whether it may go on.
	screen    func(packets.IP) bool
	events    chan tun.Event
	closed    chan struct{}
	closeOnce sync.Once
	// hairpin is nil until the node has called itself.
	hairpin atomic.Pointer[hairpin]

	// These belong to the one goroutine that calls Read.
	timer   *time.Timer
	timerAt time.Duration
}

func newDevice(l *link, screen func(packets.IP) bool) *device {
	d := &device{link: l, screen: screen, events: make(chan tun.Event), closed: make(chan struct{})}
	d.timer, d.timerAt = time.NewTimer(sender.Never), sender.Never
	return d
}

// Write takes packets from peers. It is called from one goroutine for each peer.
func (d *device) Write(bufs [][]byte, offset int) (int, error) {
	for rest := bufs; len(rest) > 0; {
		joined := d.writeRun(rest[0][offset:], rest[1:], offset)
		rest = rest[1+joined:]
	}
	return len(bufs), nil
}

// writeRun takes one packet, and returns how many of those that follow it has joined to that.
func (d *device) writeRun(packet []byte, rest [][]byte, offset int) (joined int) {
	var h *sendHalf
	defer contain.Connection(func() {
		if h != nil {
			h.end(resetting)
		}
	})
	first := packets.Parse(packet)
	if !first.Intact() {
		first = packets.IP{}
	}
	if !d.screen(first) {
		return 0
	}
	if first.IsSegment() {
		h = d.link.sendHalves.find(tupleIn(&first))
	}
	way := asItIs
	if h != nil {
		way = h.receive(clock(), first.Transport())
	}
	if way == consumed {
		return 0
	}
	view, joined := join(first, rest, offset)
	if way == translated {
		h.deliver(view, first.HeaderLen)
	} else {
		d.link.deliver(first.Network(), packetOf(view))
	}
	return joined
}

func packetOf(view *buffer.View) *stack.PacketBuffer {
	return stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithView(view)})
}

// batch is the buffers of one call to Read.
type batch struct {
	bufs      [][]byte
	sizes     []int
	offset, n int
}

func (b *batch) room() int { return len(b.bufs) - b.n }

// next returns the first free buffer, and keep says how much of it has been filled.
func (b *batch) next() []byte { return b.bufs[b.n][b.offset:] }

func (b *batch) keep(size int) {
	b.sizes[b.n] = size
	b.n++
}

func (b *batch) add(pkt *stack.PacketBuffer) {
	b.keep(flatten(b.next(), pkt))
	pkt.DecRef()
}

// Read waits for one packet, then takes as many as fit.
func (d *device) Read(bufs [][]byte, sizes []int, offset int) (int, error) {
	b := batch{bufs: bufs, sizes: sizes, offset: offset}
	for {
		d.fill(&b)
		filled := b.n > 0
		if h := d.hairpin.Load(); h != nil {
			h.takeFrom(&b)
		}
		if b.n > 0 {
			return b.n, nil
		} else if filled {
			continue
		}
		if at := d.link.sendHalves.schedule.sleep(); at < d.timerAt {
			d.timer.Reset(at - clock())
			d.timerAt = at
		}
		select {
		case pkt := <-d.link.out:
			b.add(pkt)
		case <-d.link.sendHalves.schedule.wake:
		case <-d.timer.C:
			d.timerAt = sender.Never
		case <-d.closed:
			return 0, os.ErrClosed
		}
	}
}

// fill keeps half of the batch for the connections, so that a flood of datagrams cannot starve them.
func (d *device) fill(b *batch) {
	d.takeQueued(b, len(b.bufs)/2)
	// Cut in two, a burst would reach the client's kernel as two packets.
	for b.n == 0 || b.room() >= sender.MaxBurst {
		now := clock()
		h := d.link.sendHalves.schedule.take(now)
		if h == nil {
			break
		}
		h.emit(now, b)
	}
	d.takeQueued(b, b.room())
}

func (d *device) takeQueued(b *batch, most int) {
	for range min(most, b.room(), len(d.link.out)) {
		b.add(<-d.link.out)
	}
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
