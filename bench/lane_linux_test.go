package bench

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/bench/link"
)

// A packet of the TUN starts with a virtio header, and may be a batch of datagrams.
const (
	virtioLen, gsoTypeAt, gsoSizeAt = 10, 1, 4
	payloadAt                       = virtioLen + header.IPv4MinimumSize + header.UDPMinimumSize
)

const never = time.Duration(1<<63 - 1)

// held is one datagram on its way, with the headers of the batch that it came in.
type held struct {
	packet []byte
	batch  int
	due    time.Duration
	next   *held
}

type heldList struct{ first, last *held }

func (l *heldList) push(h *held) {
	h.next = nil
	if l.first == nil {
		l.first = h
	} else {
		l.last.next = h
	}
	l.last = h
}

func (l *heldList) pop() *held {
	h := l.first
	l.first = h.next
	return h
}

func (l *heldList) due() time.Duration {
	if l.first == nil {
		return never
	}
	return l.first.due
}

// lane holds the packets of one direction of a path. It cuts batches into datagrams, so that each
// has its own fate, and joins those of a batch again that are due together.
type lane struct {
	link         *link.Link
	onTime, late heldList
	// spare keeps the collector, which would take the client's core, out of a run.
	spare   heldList
	batches int
	out     []byte
}

func newLane(path link.Path) *lane { return &lane{link: link.New(path, rand.Uint64())} }

func isBatch(packet []byte) bool { return packet[gsoTypeAt] == unix.VIRTIO_NET_HDR_GSO_UDP_L4 }

func datagramSize(batch []byte) int { return int(binary.NativeEndian.Uint16(batch[gsoSizeAt:])) }

// accept copies what it keeps of packet.
func (l *lane) accept(now time.Duration, packet []byte) {
	l.batches++
	if !isBatch(packet) {
		l.hold(now, packet, nil)
		return
	}
	for payload := range slices.Chunk(packet[payloadAt:], datagramSize(packet)) {
		l.hold(now, packet[:payloadAt], payload)
	}
}

func (l *lane) hold(now time.Duration, head, tail []byte) {
	due, fate := l.link.Send(now, len(head)+len(tail)-virtioLen)
	if fate == link.Dropped || fate == link.Lost {
		return
	}
	if l.spare.first == nil {
		l.spare.push(new(held))
	}
	h := l.spare.pop()
	h.packet = append(append(h.packet[:0], head...), tail...)
	h.batch, h.due = l.batches, due
	if fate == link.Late {
		l.late.push(h)
	} else {
		l.onTime.push(h)
	}
}

// earliest returns the list whose first datagram is the next to arrive.
func (l *lane) earliest() *heldList {
	if l.late.due() < l.onTime.due() {
		return &l.late
	}
	return &l.onTime
}

// release returns the next packet that is due by now, or nil. It is valid until the next call.
func (l *lane) release(now time.Duration) []byte {
	list := l.earliest()
	if list.due() > now {
		return nil
	}
	h := list.pop()
	l.out = append(l.out[:0], h.packet...)
	l.spare.push(h)
	if !isBatch(l.out) {
		return l.out
	}
	// Within one list only the last datagram of a batch can be short, as a batch requires.
	for list == l.earliest() && list.due() <= now && list.first.batch == h.batch {
		next := list.pop()
		l.out = append(l.out, next.packet[payloadAt:]...)
		l.spare.push(next)
	}
	fixHeaders(l.out)
	return l.out
}

// fixHeaders makes the headers of a batch agree with the datagrams that it now has.
func fixHeaders(batch []byte) {
	if len(batch)-payloadAt <= datagramSize(batch) {
		batch[gsoTypeAt] = unix.VIRTIO_NET_HDR_GSO_NONE
	}
	ip := header.IPv4(batch[virtioLen:])
	ip.SetTotalLength(uint16(len(ip)))
	ip.SetChecksum(0)
	ip.SetChecksum(^ip.CalculateChecksum())
	udp := header.UDP(ip.Payload())
	udp.SetLength(uint16(len(udp)))
	udp.SetChecksum(header.PseudoHeaderChecksum(
		header.UDPProtocolNumber, ip.SourceAddress(), ip.DestinationAddress(), udp.Length()))
}

// testPayload makes an IP packet that takes 1 ms at 1 Mb/s.
const testPayload = 125 - header.IPv4MinimumSize - header.UDPMinimumSize

// numberedBatch returns count datagrams, each filled with its own number.
func numberedBatch(count int) []byte {
	packet := make([]byte, payloadAt)
	packet[gsoTypeAt] = unix.VIRTIO_NET_HDR_GSO_UDP_L4
	binary.NativeEndian.PutUint16(packet[gsoSizeAt:], testPayload)
	header.IPv4(packet[virtioLen:]).Encode(&header.IPv4Fields{})
	for i := range count {
		packet = append(packet, bytes.Repeat([]byte{byte(i)}, testPayload)...)
	}
	return packet
}

// released returns the numbers of the datagrams in each packet that is due by now.
func released(t *testing.T, l *lane, now time.Duration) (packets [][]byte) {
	t.Helper()
	for packet := l.release(now); packet != nil; packet = l.release(now) {
		var numbers []byte
		for payload := range slices.Chunk(packet[payloadAt:], testPayload) {
			numbers = append(numbers, payload[0])
		}
		ip := header.IPv4(packet[virtioLen:])
		if int(ip.TotalLength()) != len(ip) || !ip.IsChecksumValid() || isBatch(packet) != (len(numbers) > 1) {
			t.Fatalf("the headers of datagrams %v are wrong: %x", numbers, packet[:payloadAt])
		}
		packets = append(packets, numbers)
	}
	return packets
}

func TestLaneCutsABatchAtTheQueueAndByTime(t *testing.T) {
	l := newLane(link.Path{Rate: 1, Queue: 5 * ms})
	l.accept(0, numberedBatch(10))
	l.accept(5*ms, numberedBatch(2))
	for _, step := range []struct {
		now  time.Duration
		want [][]byte
	}{{ms - 1, nil}, {ms, [][]byte{{0}}}, {4 * ms, [][]byte{{1, 2, 3}}}, {time.Second, [][]byte{{4, 5}, {0, 1}}}} {
		if got := released(t, l, step.now); !slices.EqualFunc(got, step.want, bytes.Equal) {
			t.Errorf("by %v came %v, want %v", step.now, got, step.want)
		}
	}
}

func TestLaneLosesAndReordersDatagramsOneByOne(t *testing.T) {
	const count = 250
	l := newLane(link.Path{Loss: 0.2, Reordered: 0.2, Lateness: ms})
	l.accept(0, numberedBatch(count))
	onTime := slices.Concat(released(t, l, 0)...)
	late := slices.Concat(released(t, l, ms)...)
	lost := l.link.Counts().Lost
	distinct := slices.Compact(slices.Sorted(slices.Values(slices.Concat(onTime, late))))
	if len(onTime) == 0 || len(late) == 0 || lost == 0 || len(distinct) != count-lost || !slices.IsSorted(onTime) {
		t.Errorf("%d were lost, %v came on time, and %v late", lost, onTime, late)
	}
}
