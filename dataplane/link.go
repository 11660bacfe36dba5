package dataplane

import (
	"sync"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

const (
	mtu = packets.MTU
	// maxPacket is the largest IP packet that joining makes.
	maxPacket = 1<<16 - 1
	// linkQueue bounds the packets that wait for the tunnel.
	linkQueue = 512
)

// link is the stack's side of the device: its one network interface.
type link struct {
	out        chan *stack.PacketBuffer
	closed     chan struct{}
	closeOnce  sync.Once
	dispatcher atomic.Pointer[stack.NetworkDispatcher]
	sendHalves *sendHalves
	findPath   pathFinder
	// sent is set once anything has been queued.
	sent atomic.Bool
}

func newLink() *link {
	return &link{out: make(chan *stack.PacketBuffer, linkQueue), closed: make(chan struct{}), sendHalves: newSendHalves()}
}

func newPacket(data []byte, headroom int) *stack.PacketBuffer {
	return stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(data), ReserveHeaderBytes: headroom})
}

// deliver hands one IP packet to the stack and releases it.
func (l *link) deliver(network tcpip.NetworkProtocolNumber, pkt *stack.PacketBuffer) {
	if d := l.dispatcher.Load(); d != nil {
		(*d).DeliverNetworkPacket(network, pkt)
	}
	pkt.DecRef()
}

// WritePackets waits while the queue is full. What an open connection sends never enters it.
func (l *link) WritePackets(pkts stack.PacketBufferList) (int, tcpip.Error) {
	l.sent.Store(true)
	for i, pkt := range pkts.AsSlice() {
		if l.sendHalves.absorb(pkt) {
			continue
		}
		select {
		case l.out <- pkt.IncRef():
			continue
		default:
		}
		select {
		case l.out <- pkt:
		case <-l.closed:
			pkt.DecRef()
			return i, &tcpip.ErrClosedForSend{}
		}
	}
	return pkts.Len(), nil
}

// full is when a reset or an ICMP message is left unsent. Waiting would hold up the
// peer's other packets, and the buffers that the tunnel needs to empty the queue.
func (l *link) full() bool { return len(l.out) == cap(l.out) }

// flush waits until the tunnel has taken every queued packet. WireGuard does
// not say when it has sent them, so the last ones get a moment more.
func (l *link) flush() {
	for waiting := l.sent.Load(); waiting; {
		waiting = len(l.out) > 0 || l.sendHalves.schedule.isDue()
		select {
		case <-time.After(25 * time.Millisecond):
		case <-l.closed:
			return
		}
	}
}

func (l *link) Close() { l.closeOnce.Do(func() { close(l.closed) }) }

func (l *link) Attach(d stack.NetworkDispatcher) {
	if d == nil {
		l.dispatcher.Store(nil)
		return
	}
	l.dispatcher.Store(&d)
}

func (l *link) IsAttached() bool { return l.dispatcher.Load() != nil }

// Capabilities spares the stack the checksums, which a joined packet lacks.
// The device and onUDP verify them instead.
func (*link) Capabilities() stack.LinkEndpointCapabilities { return stack.CapabilityRXChecksumOffload }

func (*link) MTU() uint32                             { return mtu }
func (*link) SetMTU(uint32)                           {}
func (*link) MaxHeaderLength() uint16                 { return 0 }
func (*link) LinkAddress() tcpip.LinkAddress          { return "" }
func (*link) SetLinkAddress(tcpip.LinkAddress)        {}
func (*link) ARPHardwareType() header.ARPHardwareType { return header.ARPHardwareNone }
func (*link) AddHeader(*stack.PacketBuffer)           {}
func (*link) ParseHeader(*stack.PacketBuffer) bool    { return true }
func (*link) SetOnCloseAction(func())                 {}
func (*link) Wait()                                   {}
