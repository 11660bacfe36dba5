package dnat

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailscale/wireguard-go/tun"
	"golang.org/x/sys/unix"
)

// outQueue bounds the packets that wait for the tunnel and did not come from the TUN.
const outQueue = 512

// way is where a packet from a peer goes.
type way uint8

const (
	toKernel way = 1 << iota
	toRelay
)

// device is what WireGuard sees: the TUN and the relay's device as one.
type device struct {
	kernel tun.GRODevice
	relay  tun.Device
	flows  *table

	events    chan tun.Event
	out       chan []byte
	spare     chan []byte // buffers that out has finished with
	waiting   atomic.Bool // Read may be waiting for the TUN
	closed    chan struct{}
	closeOnce sync.Once

	// These belong to the one goroutine that calls Read.
	reader      *reader
	pieces      [][]byte
	kernelsTurn bool
}

func newDevice(kernel, relay tun.Device) *device {
	raw, _ := kernel.File().SyscallConn() // fails only for no file
	d := &device{
		reader: newReader(raw),
		kernel: kernel.(tun.GRODevice), relay: relay, events: make(chan tun.Event),
		out: make(chan []byte, outQueue), spare: make(chan []byte, outQueue), closed: make(chan struct{}),
	}
	go func() {
		defer close(d.events)
		for range kernel.Events() { // its state and MTU are not the tunnel's; it closes this with itself
			continue
		}
	}()
	return d
}

// Write takes packets from peers. It may reorder bufs, but no flow's packets.
func (d *device) Write(bufs [][]byte, offset int) (int, error) {
	kernel, relay := d.flows.sort(bufs, offset)
	if len(relay) > 0 {
		_, _ = d.relay.Write(relay, offset) // it never fails
	}
	if len(kernel) == 0 {
		return len(bufs), nil
	}
	_, err := d.kernel.Write(kernel, offset)
	if errors.Is(err, unix.EINVAL) { // some kernels refuse joined packets
		d.DisableTCPGRO()
		d.DisableUDPGRO()
	}
	return len(bufs), err
}

// Read takes turns between the two sources when both are busy.
func (d *device) Read(bufs [][]byte, sizes []int, offset int) (int, error) {
	for {
		d.waiting.Store(true)
		queued := len(d.out)+len(d.pieces) > 0
		if queued && (len(d.pieces) > 0 || !d.kernelsTurn) {
			d.waiting.Store(false)
			d.kernelsTurn = true
			return d.readQueued(bufs, sizes, offset), nil
		}
		n, err := d.reader.read(bufs, sizes, offset, !queued)
		d.waiting.Store(false)
		d.kernelsTurn = false
		if errors.Is(err, os.ErrDeadlineExceeded) {
			_ = d.kernel.File().SetReadDeadline(time.Time{}) // a closed file shows in the next read
		} else if err != nil {
			return 0, errors.Join(os.ErrClosed, err)
		} else if kept := d.flows.screen(bufs, sizes[:n], offset, &d.pieces); kept > 0 {
			return kept, nil
		}
	}
}

func (d *device) readQueued(bufs [][]byte, sizes []int, offset int) (n int) {
	for ; n < len(bufs) && len(d.pieces) > 0; n++ {
		sizes[n], d.pieces = copy(bufs[n][offset:], d.pieces[0]), d.pieces[1:]
	}
	for ; n < len(bufs) && len(d.out) > 0; n++ {
		packet := <-d.out
		sizes[n] = copy(bufs[n][offset:], packet)
		select {
		case d.spare <- packet:
		default:
		}
	}
	return n
}

// toPeer queues a copy of a packet for the tunnel, and waits for room.
func (d *device) toPeer(packet []byte) {
	var buf []byte
	select {
	case buf = <-d.spare:
	default:
	}
	select {
	case d.out <- append(buf[:0], packet...):
	case <-d.closed:
	}
	if d.waiting.Swap(false) {
		_ = d.kernel.File().SetReadDeadline(time.Unix(0, 1)) // fails only once Read has
	}
}

// pump runs until the relay's device closes.
func (d *device) pump() {
	bufs, sizes := make([][]byte, d.relay.BatchSize()), make([]int, d.relay.BatchSize())
	for i := range bufs {
		bufs[i] = make([]byte, tunnelMTU)
	}
	for {
		n, err := d.relay.Read(bufs, sizes, 0)
		if err != nil {
			return
		}
		for i, size := range sizes[:n] {
			d.toPeer(bufs[i][:size])
		}
	}
}

// flush gives the tunnel a moment to send what is queued.
func (d *device) flush() {
	const step, most = 25 * time.Millisecond, 80
	for i, waiting := 0, true; waiting && i < most; i++ {
		waiting = len(d.out) > 0
		time.Sleep(step)
	}
}

// giveUp makes toPeer drop what it has no room for.
func (d *device) giveUp() { d.closeOnce.Do(func() { close(d.closed) }) }

func (d *device) Close() error {
	d.giveUp()
	return errors.Join(d.relay.Close(), d.kernel.Close())
}

func (d *device) DisableTCPGRO()           { d.kernel.DisableTCPGRO() }
func (d *device) DisableUDPGRO()           { d.kernel.DisableUDPGRO() }
func (d *device) Events() <-chan tun.Event { return d.events }
func (d *device) BatchSize() int           { return d.kernel.BatchSize() }
func (*device) File() *os.File             { return nil }
func (*device) MTU() (int, error)          { return tunnelMTU, nil }
func (*device) Name() (string, error)      { return deviceName, nil }
