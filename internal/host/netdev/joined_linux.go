package netdev

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailscale/wireguard-go/tun"
	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// outQueue bounds the packets that wait for the tunnel and did not come from the TUN.
const outQueue = 512

// Headroom is what a TUN needs before a packet that is written to it.
const Headroom = 16

// Way is where a packet from a peer goes: to one device, to both or to neither.
type Way uint8

// The two devices.
const (
	ToKernel Way = 1 << iota
	ToInner
)

// Divide is the work of a Sorter's Sort, given the Way of each packet.
func Divide(bufs [][]byte, offset int, wayOf func(packet []byte) Way) (kernel, inner [][]byte) {
	kernel = bufs[:0]
	for _, buf := range bufs {
		way := wayOf(buf[offset:])
		if way&ToInner != 0 {
			inner = append(inner, buf)
		}
		if way&ToKernel != 0 {
			kernel = append(kernel, buf)
		}
	}
	return kernel, inner
}

// Keep is the work of a Sorter's Screen, given whether each packet passes.
func Keep(bufs [][]byte, sizes []int, offset int, passes func(packet []byte) bool) (kept int) {
	for i, size := range sizes {
		packet := bufs[i][offset : offset+size]
		if !passes(packet) {
			continue
		}
		if kept < i {
			sizes[kept] = copy(bufs[kept][offset:], packet)
		}
		kept++
	}
	return kept
}

// Sorter says where packets go.
type Sorter interface {
	// Sort divides packets from peers. kernel may share its array with bufs.
	Sort(bufs [][]byte, offset int) (kernel, inner [][]byte)
	// Screen moves to the start those packets from the kernel that peers are to get, and returns
	// how many. It may add others to pieces.
	Screen(bufs [][]byte, sizes []int, offset int, pieces *[][]byte) int
}

// Joined is what WireGuard sees: a TUN and another device as one.
type Joined struct {
	Kernel tun.GRODevice
	Inner  tun.Device
	// Sorter is set before the device is used.
	Sorter Sorter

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

// Join returns a device that works while Pump runs.
func Join(kernel, inner tun.Device) *Joined {
	raw, _ := kernel.File().SyscallConn() // fails only for no file
	d := &Joined{
		reader: newReader(raw),
		Kernel: kernel.(tun.GRODevice), Inner: inner, events: make(chan tun.Event),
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
func (d *Joined) Write(bufs [][]byte, offset int) (int, error) {
	kernel, inner := d.Sorter.Sort(bufs, offset)
	if len(inner) > 0 {
		_, _ = d.Inner.Write(inner, offset) // it never fails
	}
	if len(kernel) == 0 {
		return len(bufs), nil
	}
	_, err := d.Kernel.Write(kernel, offset)
	if errors.Is(err, unix.EINVAL) { // some kernels refuse joined packets
		d.DisableTCPGRO()
		d.DisableUDPGRO()
	}
	return len(bufs), err
}

// Read takes turns between the two sources when both are busy.
func (d *Joined) Read(bufs [][]byte, sizes []int, offset int) (int, error) {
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
			_ = d.Kernel.File().SetReadDeadline(time.Time{}) // a closed file shows in the next read
		} else if err != nil {
			return 0, errors.Join(os.ErrClosed, err)
		} else if kept := d.Sorter.Screen(bufs, sizes[:n], offset, &d.pieces); kept > 0 {
			return kept, nil
		}
	}
}

func (d *Joined) readQueued(bufs [][]byte, sizes []int, offset int) (n int) {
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

// ToPeer queues a copy of a packet for the tunnel, and waits for room.
func (d *Joined) ToPeer(packet []byte) {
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
		_ = d.Kernel.File().SetReadDeadline(time.Unix(0, 1)) // fails only once Read has
	}
}

// Pump runs until the inner device closes.
func (d *Joined) Pump() {
	bufs, sizes := make([][]byte, d.Inner.BatchSize()), make([]int, d.Inner.BatchSize())
	for i := range bufs {
		bufs[i] = make([]byte, packets.MTU)
	}
	for {
		n, err := d.Inner.Read(bufs, sizes, 0)
		if err != nil {
			return
		}
		for i, size := range sizes[:n] {
			d.ToPeer(bufs[i][:size])
		}
	}
}

// Flush gives the tunnel a moment to send what is queued.
func (d *Joined) Flush() {
	const step, most = 25 * time.Millisecond, 80
	for i, waiting := 0, true; waiting && i < most; i++ {
		waiting = len(d.out) > 0
		time.Sleep(step)
	}
}

// GiveUp makes ToPeer drop what it has no room for.
func (d *Joined) GiveUp() { d.closeOnce.Do(func() { close(d.closed) }) }

func (d *Joined) Close() error {
	d.GiveUp()
	return errors.Join(d.Inner.Close(), d.Kernel.Close())
}

func (d *Joined) DisableTCPGRO()           { d.Kernel.DisableTCPGRO() }
func (d *Joined) DisableUDPGRO()           { d.Kernel.DisableUDPGRO() }
func (d *Joined) Events() <-chan tun.Event { return d.events }
func (d *Joined) BatchSize() int           { return d.Kernel.BatchSize() }
func (*Joined) File() *os.File             { return nil }
func (*Joined) MTU() (int, error)          { return packets.MTU, nil }
func (d *Joined) Name() (string, error)    { return d.Kernel.Name() }
