package dataplane

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"pgregory.net/rapid"
)

// segment is the slow and obvious form of a TCP packet.
type segment struct {
	src, dst netip.AddrPort
	seq, ack uint32
	flags    header.TCPFlags
	window   uint16
	tos      uint8
	options  string
	payload  []byte
}

// encode uses only gVisor's encoders and checksums, and leaves WireGuard's room in front.
func (s segment) encode() []byte {
	src, dst := stackAddr(s.src.Addr()), stackAddr(s.dst.Addr())
	t := header.TCP(slices.Concat(make([]byte, header.TCPMinimumSize), []byte(s.options), s.payload))
	t.Encode(&header.TCPFields{
		SrcPort: s.src.Port(), DstPort: s.dst.Port(), SeqNum: s.seq, AckNum: s.ack,
		DataOffset: uint8(header.TCPMinimumSize + len(s.options)), Flags: s.flags, WindowSize: s.window,
	})
	t.SetChecksum(^checksum.Checksum(t, header.PseudoHeaderChecksum(header.TCPProtocolNumber, src, dst, uint16(len(t)))))
	if s.src.Addr().Is6() {
		ip := header.IPv6(make([]byte, header.IPv6MinimumSize))
		ip.Encode(&header.IPv6Fields{
			TrafficClass: s.tos, PayloadLength: uint16(len(t)), TransportProtocol: header.TCPProtocolNumber, HopLimit: 64, SrcAddr: src, DstAddr: dst,
		})
		return slices.Concat(make([]byte, wireOffset), []byte(ip), []byte(t))
	}
	ip := header.IPv4(make([]byte, header.IPv4MinimumSize))
	ip.Encode(&header.IPv4Fields{
		TOS: s.tos, TotalLength: uint16(len(ip) + len(t)), TTL: 64, Protocol: uint8(header.TCPProtocolNumber), SrcAddr: src, DstAddr: dst,
	})
	ip.SetChecksum(^ip.CalculateChecksum())
	return slices.Concat(make([]byte, wireOffset), []byte(ip), []byte(t))
}

type fataler interface {
	Fatalf(format string, args ...any)
}

func decodeSegment(t fataler, b []byte) segment {
	var ip header.Network = header.IPv6(b)
	length := header.IPv6MinimumSize + int(header.IPv6(b).PayloadLength())
	if v4 := header.IPv4(b); header.IPVersion(b) == header.IPv4Version {
		if ip, length = v4, int(v4.TotalLength()); !v4.IsChecksumValid() {
			t.Fatalf("bad IP checksum")
		}
	}
	if length != len(b) {
		t.Fatalf("the header says %d bytes, the packet has %d", length, len(b))
	}
	h := header.TCP(ip.Payload())
	tos, _ := ip.TOS()
	return segment{
		netip.AddrPortFrom(netipAddr(ip.SourceAddress()), h.SourcePort()), netip.AddrPortFrom(netipAddr(ip.DestinationAddress()), h.DestinationPort()),
		h.SequenceNumber(), h.AckNumber(), h.Flags(), h.WindowSize(), tos, string(h.Options()), h.Payload(),
	}
}

// meaning is all that a segment's headers say, but for where its data lies and PSH.
func (s segment) meaning() string {
	return fmt.Sprint(s.src, s.dst, s.ack, s.flags&^header.TCPFlagPsh, s.window, s.tos, strconv.Quote(s.options))
}

// recorder stands where the stack would.
type recorder struct {
	stack.NetworkDispatcher
	keep    bool
	packets [][]byte
}

func (r *recorder) DeliverNetworkPacket(_ tcpip.NetworkProtocolNumber, pkt *stack.PacketBuffer) {
	if r.keep {
		r.packets = append(r.packets, pkt.Data().AsRange().ToSlice())
	}
}

func recordedDevice(keep bool) (*device, *recorder) {
	l, r := newLink(), &recorder{keep: keep}
	l.Attach(r)
	return newDevice(l, isValid), r
}

// drawBatch draws runs of segments that continue each other, each run broken by
// one difference. It returns the packets, and the segments of the intact ones.
func drawBatch(t *rapid.T) (batch [][]byte, intact []segment) {
	s := segment{
		src: netip.AddrPortFrom(client4, 1), dst: netip.AddrPortFrom(node4, 2), flags: header.TCPFlagAck,
		seq: rapid.SampledFrom([]uint32{0, 1<<32 - 3000}).Draw(t, "seq"),
	}
	for range rapid.IntRange(1, 12).Draw(t, "runs") {
		corrupt := false
		switch rapid.IntRange(0, 10).Draw(t, "difference") {
		case 0:
			s.seq += uint32(rapid.IntRange(-2000, 2000).Draw(t, "jump"))
		case 1:
			s.ack++
		case 2:
			s.window++
		case 3:
			s.tos ^= 3
		case 4:
			s.flags = header.TCPFlags(rapid.Byte().Draw(t, "flags"))
		case 5:
			s.flags = header.TCPFlagAck | header.TCPFlagPsh&^s.flags
		case 6:
			s.options = rapid.SampledFrom([]string{"", "\x01\x01\x08\x0aAAAABBBB", "\x01\x01\x08\x0aAAAABBBC", "\x01\x01\x05\x0aAAAABBBB"}).Draw(t, "options")
		case 7:
			s.src = netip.AddrPortFrom(s.src.Addr(), s.src.Port()+1)
		case 8:
			pair := rapid.SampledFrom([][2]netip.Addr{{client4, node4}, {other4, node4}, {client4, other4}, {client6, node6}, {client6, client6}}).Draw(t, "hosts")
			s.src, s.dst = netip.AddrPortFrom(pair[0], s.src.Port()), netip.AddrPortFrom(pair[1], s.dst.Port())
		case 9:
			corrupt = true
		}
		size := rapid.SampledFrom([]int{0, 1, 7, 536, 1200, 1200}).Draw(t, "size")
		for range rapid.SampledFrom([]int{1, 2, 5, 60}).Draw(t, "length") {
			s.payload = bytes.Repeat([]byte{byte(len(batch)), byte(s.seq), 3}, size)[:size]
			pkt := s.encode()
			if corrupt {
				pkt[len(pkt)-1] ^= 0x10
			} else {
				intact = append(intact, s)
			}
			batch, corrupt = append(batch, pkt), false
			s.seq += uint32(size)
		}
	}
	return batch, intact
}

// joinKeepsMeaning holds that each packet given to the stack is the next input
// segment, or the next few put end to end where nothing but their data differed.
func joinKeepsMeaning(t *rapid.T) {
	batch, in := drawBatch(t)
	d, out := recordedDevice(true)
	if n, err := d.Write(batch, wireOffset); n != len(batch) || err != nil {
		t.Fatalf("Write = %d, %v", n, err)
	}
	for _, pkt := range out.packets {
		got := decodeSegment(t, pkt)
		var payload []byte
		var flags header.TCPFlags
		for parts := 0; parts == 0 || len(payload) < len(got.payload); parts++ {
			if len(in) == 0 {
				t.Fatalf("more came out than went in")
			}
			part := in[0]
			if part.meaning() != got.meaning() || part.seq != got.seq+uint32(len(payload)) {
				t.Fatalf("%s at %d became part of %s at %d", part.meaning(), part.seq, got.meaning(), got.seq)
			}
			if len(part.payload) != len(got.payload) && (part.flags&^header.TCPFlagPsh != header.TCPFlagAck || len(part.payload) == 0) {
				t.Fatalf("a segment with flags %s and %d bytes was joined", part.flags, len(part.payload))
			}
			payload, flags, in = append(payload, part.payload...), flags|part.flags, in[1:]
		}
		if !bytes.Equal(payload, got.payload) || flags != got.flags {
			t.Fatalf("the data or flags of a joined packet differ from those of its parts")
		}
	}
	if len(in) != 0 {
		t.Fatalf("%d segments were lost", len(in))
	}
}

// rapid prints the seed of a failure; -rapid.seed repeats it.
func TestJoinKeepsMeaning(t *testing.T) { rapid.Check(t, joinKeepsMeaning) }

func FuzzJoin(f *testing.F) {
	for seed := range 32 {
		f.Add(randomBytes(1000 + seed))
	}
	f.Fuzz(rapid.MakeFuzz(joinKeepsMeaning))
}

// FuzzPackets gives a whole engine two arbitrary packets.
func FuzzPackets(f *testing.F) {
	for _, src := range []netip.Addr{client4, client6} {
		run := bulkRun(src, 2)
		f.Add(run[0][wireOffset:], run[1][wireOffset:])
	}
	w := newWire(f)
	w.expose() // addresses, so that ICMP gets past the screen, but nothing to dial
	f.Fuzz(func(t *testing.T, a, b []byte) {
		if _, err := w.engine.Device().Write([][]byte{a, b}, 0); err != nil || w.openFlows() != 0 {
			t.Errorf("Write: %v, with %d flows open", err, w.openFlows())
		}
	})
}

const bulkMSS = 1200

func bulkRun(src netip.Addr, n int) [][]byte {
	s := segment{src: netip.AddrPortFrom(src, 1), dst: netip.AddrPortFrom(node4, 2), flags: header.TCPFlagAck, payload: randomBytes(bulkMSS)}
	if src.Is6() {
		s.dst = netip.AddrPortFrom(node6, 2)
	}
	batch := make([][]byte, n)
	for i := range batch {
		batch[i] = s.encode()
		s.seq += bulkMSS
	}
	return batch
}

func TestJoinFillsPackets(t *testing.T) {
	for _, src := range []netip.Addr{client4, client6} {
		d, out := recordedDevice(true)
		_, err := d.Write(bulkRun(src, 128), wireOffset)
		if err != nil || len(out.packets) != 3 {
			t.Errorf("from %s: 128 segments became %d packets, want 3: %v", src, len(out.packets), err)
		}
	}
}
