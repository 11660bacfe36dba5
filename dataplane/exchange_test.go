package dataplane

import (
	"bytes"
	"net/netip"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// linuxSYN offers an MSS of 1240, SACK, timestamps and a window scale of 7.
const linuxSYN = "\x02\x04\x04\xd8\x04\x02\x08\x0aAAAA\x00\x00\x00\x00\x01\x03\x03\x07"

// These lie close to the end of the sequence space, so that every test crosses it.
var ourFirst, clientFirst uint32 = 1<<32 - 3000, 1<<32 - 100

// exchange plays both the stack and the client to one sendHalf.
type exchange struct {
	tb     fataler
	device *device
	out    *sendHalf
	bufs   [][]byte
	sizes  []int
	// ack is the client's next packet, and batch holds it for Write.
	ack   header.TCP
	batch [][]byte
}

type noWatcher struct{ watcher }

func (noWatcher) broken() {}

// begin goes as far as the client's SYN.
func (x *exchange) begin(client netip.Addr, synOptions string) {
	t := tuple{netip.AddrPortFrom(client, 1234), netip.AddrPortFrom(node4, 80)}
	if client.Is6() {
		t.dst = netip.AddrPortFrom(node6, 80)
	}
	x.device, _ = recordedDevice(false)
	x.bufs, x.sizes = newBatch()
	syn := segment{src: t.src, dst: t.dst, seq: clientFirst - 1, flags: header.TCPFlagSyn, options: synOptions}
	x.out = newSendHalf(t, x.device.link, header.ParseSynOptions(tcpOf(syn).Options(), false), new(DefaultLimits()), limit.Unlimited())
	x.device.link.sendHalves.add(x.out)
}

func newExchange(tb fataler, client netip.Addr, synOptions string) *exchange {
	x := &exchange{tb: tb}
	x.begin(client, synOptions)
	t := x.out.tuple
	x.fromStack(clock(), segment{seq: ourFirst - 1, ack: clientFirst, flags: header.TCPFlagSyn, window: 24000, options: synOptions})
	x.batch = [][]byte{segment{src: t.src, dst: t.dst, seq: clientFirst, flags: header.TCPFlagAck, window: 1<<16 - 1}.encode()}
	x.ack = x.batch[0][wireOffset+t.ipHeaderLen():]
	x.acknowledge(ourFirst)
	x.out.open(noWatcher{}, new(tcpip.StatCounter))
	return x
}

func tcpOf(s segment) header.TCP {
	p := packets.Parse(s.encode()[wireOffset:])
	return p.TCP()
}

// fromStack fills in the addresses and the ACK flag.
func (x *exchange) fromStack(now time.Duration, s segment) (absorbed bool) {
	s.src, s.dst, s.flags = x.out.dst, x.out.src, s.flags|header.TCPFlagAck
	return x.out.fromStack(now, tcpOf(s))
}

func (x *exchange) acknowledge(number uint32) {
	x.ack.SetAckNumber(number)
	packets.SetTCPChecksum(x.batch[0][wireOffset:], x.ack)
	_, _ = x.device.Write(x.batch, wireOffset)
}

// read waits for the next packets, which are x.packet(0) and on.
func (x *exchange) read(room int) int {
	n, err := x.device.Read(x.bufs[:room], x.sizes, wireOffset)
	if err != nil {
		x.tb.Fatalf("Read: %v", err)
	}
	return n
}

func (x *exchange) packet(i int) []byte { return x.bufs[i][wireOffset:][:x.sizes[i]] }

// take reads and acknowledges so many bytes, and allocates nothing.
func (x *exchange) take(bytes int) {
	for bytes > 0 {
		last := header.TCP(x.packet(x.read(len(x.bufs)) - 1)[x.out.ipHeaderLen():])
		end := last.SequenceNumber() + uint32(len(last.Payload()))
		if news := int(int32(end - x.ack.AckNumber())); news > 0 {
			bytes -= news
			x.acknowledge(end)
		}
	}
}

func (x *exchange) carry(payload []byte) {
	if err := x.out.add(payload); err != nil {
		x.tb.Fatalf("add: %v", err)
	}
	x.take(len(payload))
}

// turn returns what the connection sends if it has its turn at the given time.
func (x *exchange) turn(now time.Duration) (segments []segment) {
	b := batch{bufs: x.bufs, sizes: x.sizes, offset: wireOffset}
	x.out.emit(now, &b)
	for i := range b.n {
		segments = append(segments, decodeSegment(x.tb, bytes.Clone(x.packet(i))))
	}
	return segments
}
