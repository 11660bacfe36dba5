package dataplane

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"pgregory.net/rapid"

	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// However a stream is written and the device is read, the packets are what gVisor's own encoder makes of it.
func TestSegmentsMatchModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		client := rapid.SampledFrom([]netip.Addr{client4, client6}).Draw(t, "client")
		syn := rapid.SampledFrom([]string{linuxSYN, "", "\x02\x04\x00\x64", "\x02\x04\x23\x00\x01\x01\x04\x02"}).Draw(t, "syn")
		x := newExchange(t, client, syn)
		stream := randomBytes(rapid.IntRange(0, 30000).Draw(t, "size"))
		for piece := range slices.Chunk(stream, rapid.IntRange(1, 20000).Draw(t, "piece")) {
			if err := x.out.add(piece); err != nil {
				t.Fatal(err)
			}
		}
		x.out.closeWrite()
		mss := int(header.ParseSynOptions([]byte(syn), false).MSS)
		for at, ended := 0, false; !ended; {
			for i := range x.read(rapid.IntRange(1, len(x.bufs)).Draw(t, "room")) {
				got := decodeSegment(t, x.packet(i))
				start := int(got.seq - ourFirst)
				if start > at || start+len(got.payload) > len(stream) || len(got.payload)+len(got.options) > mss || x.sizes[i] > mtu {
					t.Fatalf("after %d bytes came %d at %d, in a packet of %d", at, len(got.payload), start, x.sizes[i])
				}
				want := got
				want.src, want.dst, want.ack, want.payload = x.out.dst, x.out.src, clientFirst, stream[start:][:len(got.payload)]
				// IPv4's flags differ, so compare from the addresses onwards.
				if !bytes.Equal(x.packet(i)[12:], want.encode()[wireOffset+12:]) {
					t.Fatalf("the segment at %d differs from the model's", start)
				}
				at = max(at, start+len(got.payload))
				ended = ended || got.flags.Contains(header.TCPFlagFin)
			}
			if ended && at != len(stream) {
				t.Fatalf("the FIN came after %d of %d bytes", at, len(stream))
			}
			x.acknowledge(ourFirst + uint32(at))
		}
	})
}

func TestSegmentsFillThePacket(t *testing.T) {
	for _, client := range []netip.Addr{client4, client6} {
		x := newExchange(t, client, linuxSYN)
		must(t, x.out.add(randomBytes(5000)))
		if x.read(len(x.bufs)); x.sizes[0] != mtu {
			t.Errorf("to %s, a full segment makes a packet of %d", client, x.sizes[0])
		}
	}
}

func TestOnlyTheAckOfASmallRequestWaits(t *testing.T) {
	const gap = "\x01\x01\x05\x0aAAAABBBB"
	for name, c := range map[string]struct {
		answered      bool
		acks          []segment
		atOnce, later int
	}{
		"a small request":      {true, []segment{{ack: 100}}, 0, 1},
		"two of them":          {true, []segment{{ack: 100}, {ack: 200}}, 0, 1},
		"an upload":            {true, []segment{{ack: 2 * mtu}}, 1, 0},
		"nothing was answered": {false, []segment{{ack: 100}}, 1, 0},
		"duplicates":           {true, []segment{{}, {}, {}}, 3, 0},
		"a gap and its repair": {true, []segment{{ack: 100, options: gap}, {ack: 200}}, 2, 0},
		"a flood of them":      {true, make([]segment, 1000), mostReports, 0},
	} {
		x := newExchange(t, client4, linuxSYN)
		if c.answered {
			x.carry([]byte("answer"))
		}
		now := clock()
		for _, s := range c.acks {
			s.seq, s.ack = ourFirst, clientFirst+s.ack
			if !x.fromStack(now, s) {
				t.Fatalf("%s: the stack's own acknowledgement would have left", name)
			}
		}
		atOnce, later := x.turn(now), x.turn(now+ackDelay)
		if len(atOnce) != c.atOnce || len(later) != c.later {
			t.Fatalf("%s: %d left at once and %d later", name, len(atOnce), len(later))
		}
		all := slices.Concat(atOnce, later)
		if last := all[len(all)-1]; last.ack != clientFirst+c.acks[len(c.acks)-1].ack || last.seq != x.ack.AckNumber() {
			t.Errorf("%s: the last was %+v", name, last)
		}
	}
}

func TestAnAnswerCarriesTheAck(t *testing.T) {
	x := newExchange(t, client4, linuxSYN)
	x.carry([]byte("answer"))
	x.fromStack(clock(), segment{seq: ourFirst, ack: clientFirst + 10})
	must(t, x.out.add([]byte("another")))
	now := clock()
	if sent := slices.Concat(x.turn(now), x.turn(now+ackDelay)); len(sent) != 1 || sent[0].ack != clientFirst+10 {
		t.Errorf("sent %+v", sent)
	}
}

// A client obeys only a reset that lies in its window, and what is queued may reach far beyond.
func TestResetFollowsWhatWasSent(t *testing.T) {
	x := newExchange(t, client4, linuxSYN)
	must(t, x.out.add(randomBytes(1<<20)))
	sent := x.turn(clock())
	last := sent[len(sent)-1]
	x.out.end(resetting)
	got := x.turn(clock())
	if len(got) != 1 || !got[0].flags.Contains(header.TCPFlagRst) || got[0].seq != last.seq+uint32(len(last.payload)) {
		t.Errorf("after the segment at %d came %+v", last.seq, got)
	}
}

func TestANarrowPathGetsSmallerSegments(t *testing.T) {
	const narrow = 1000
	w := newWire(t)
	client, server := w.connect()
	w.setDrop(func(p packets.IP) bool {
		if len(p.Data) <= narrow {
			return false
		}
		message := header.ICMPv4(slices.Concat(make([]byte, header.ICMPv4MinimumSize), p.Data[:28]))
		message.SetType(header.ICMPv4DstUnreachable)
		message.SetCode(header.ICMPv4FragmentationNeeded)
		message.SetMTU(narrow)
		packet := slices.Concat(make([]byte, header.IPv4MinimumSize), []byte(message))
		header.IPv4(packet).Encode(&header.IPv4Fields{
			TTL: 64, Protocol: uint8(header.ICMPv4ProtocolNumber), SrcAddr: stackAddr(other4), DstAddr: stackAddr(node4),
		})
		packets.SetLength(packet)
		_, _ = w.engine.Device().Write([][]byte{packet}, 0)
		return true
	})
	say(t, server, client, string(randomBytes(20000)))
}

// A client ignores every segment whose timestamp is before one that it has seen.
func TestTimestampsNeverGoBack(t *testing.T) {
	x := &exchange{tb: t}
	x.begin(client4, linuxSYN)
	var seen []uint32
	now := clock()
	for _, stamp := range []string{"\x00\x00\x10\x00", "\x00\x00\x14\x00", "\x00\x00\x10\x00"} {
		synAck := tcpOf(segment{
			src: x.out.dst, dst: x.out.src, seq: ourFirst - 1, ack: clientFirst, flags: header.TCPFlagSyn | header.TCPFlagAck,
			options: strings.Replace(linuxSYN, "AAAA", stamp, 1),
		})
		x.out.fromStack(now, synAck)
		seen = append(seen, header.ParseSynOptions(synAck.Options(), true).TSVal)
		now += time.Second
	}
	if seen = append(seen, x.out.stamps.at(now)); !slices.IsSorted(seen) {
		t.Errorf("the timestamps were %v", seen)
	}
}

func TestAcksStayInAWindowThatHasShrunk(t *testing.T) {
	x := newExchange(t, client4, linuxSYN)
	must(t, x.out.add(randomBytes(5000)))
	now := clock()
	x.turn(now)
	x.ack.SetWindowSize(0)
	x.acknowledge(ourFirst)
	x.fromStack(now, segment{seq: ourFirst, ack: clientFirst + 2*mtu})
	if got := x.turn(now); len(got) != 1 || got[0].seq != ourFirst {
		t.Errorf("sent %+v", got)
	}
}
