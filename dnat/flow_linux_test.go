package dnat

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

const syn, ack, fin, rst = header.TCPFlagSyn, header.TCPFlagAck, header.TCPFlagFin, header.TCPFlagRst

// ledger is a Ticket that records what it is told.
type ledger struct {
	opened, closed int
	bytes          [2]int
	silentSince    time.Time
}

func (l *ledger) Open()                      { l.opened++ }
func (l *ledger) Close(error)                { l.closed++ }
func (l *ledger) Silent(lastHeard time.Time) { l.silentSince = lastHeard }
func (l *ledger) Repeated()                  {}
func (l *ledger) Heard()                     { l.silentSince = time.Time{} }

func (l *ledger) Count(toBackend, toClient int) {
	l.bytes[client] += toBackend
	l.bytes[server] += toClient
}

// rig is a table whose clock the test moves, and one client's connection through it.
type rig struct {
	*table
	ledger
	offloads int
}

func newRig(opts Options) *rig {
	r := new(rig)
	opts.DialTimeout, opts.PeerTimeout, opts.UDPIdleTimeout = 10*time.Second, 2*time.Minute, 2*time.Minute
	opts.OnDialFailure = func(netip.AddrPort) {}
	opts.Relay.Carries = func(exposure.Protocol, exposure.Flow) bool { return false }
	opts.Relay.Offload = func(exposure.Protocol, exposure.Flow, func()) (Ticket, bool) {
		r.offloads++
		return &r.ledger, true
	}
	r.table = newTable(&opts, nil, func(func(*exposure.Plan) exposure.Verdict, exposure.Flow) routing {
		return routing{targets: []netip.AddrPort{netip.MustParseAddrPort("10.7.0.3:80")}}
	})
	return r
}

// message is a TCP segment.
type message struct {
	from     side
	flags    header.TCPFlags
	seq, ack uint32
	size     int
}

// pass shows the table a segment, and reports whether it goes on to the other side.
func (r *rig) pass(m message) bool {
	from, to := ends[0][1-m.from], ends[0][m.from]
	raw := packets.Segment(netdev.Headroom, from, to, header.TCPFields{SeqNum: m.seq, AckNum: m.ack, Flags: m.flags})[netdev.Headroom:]
	raw = append(raw, make([]byte, m.size)...)
	header.IPv4(raw).SetTotalLength(uint16(len(raw)))
	var p packet
	p.parse(raw)
	defer func() { r.last.report() }()
	if m.from == client {
		return r.decide(&p, raw) == toKernel
	}
	return r.answers(&p)
}

// talker is as much of a TCP as it takes to send some segments and close, over a bad path.
// It numbers them: the SYN is 0, and the FIN follows the data.
type talker struct {
	side        side
	first       uint32
	segments    int
	sent, acked int
	got         map[int]bool
	expected    int
	reset       bool
}

const segmentSize = 100

// seqOf returns the sequence number at which a segment starts.
func (k *talker) seqOf(segment int) uint32 {
	data := min(max(segment-1, 0), k.segments)
	return k.first + uint32(segment+data*(segmentSize-1))
}

func (k *talker) finished() bool { return k.acked == k.segments+2 }

// flight is a message on its way, with the talkers' own numbers.
type flight struct {
	message
	segment, expects int // segment is -1 for a bare ACK
	seen             bool
}

func (k *talker) emit(segment int, peer *talker) flight {
	f := flight{message: message{from: k.side, flags: ack, seq: k.seqOf(segment), ack: peer.seqOf(k.expected)}, segment: segment, expects: k.expected}
	switch {
	case k.reset:
		f.flags, f.seq = rst|ack, k.seqOf(k.sent)
	case segment < 0:
		f.seq = k.seqOf(k.sent)
	case segment == 0 && k.side == client:
		f.flags, f.ack = syn, 0
	case segment == 0:
		f.flags |= syn
	case segment > k.segments:
		f.flags |= fin
	default:
		f.size = segmentSize
	}
	return f
}

// Packets are lost, repeated and reordered on both sides of the table.
func TestEveryConnectionEndsAndIsCountedOnce(t *testing.T) {
	for seed := range uint64(5000) {
		random := rand.New(rand.NewPCG(seed, 0))
		r := newRig(Options{})
		var talkers [2]*talker
		for _, s := range []side{client, server} {
			talkers[s] = &talker{side: s, first: random.Uint32(), segments: random.IntN(4), got: map[int]bool{}}
			if seed%4 == 0 {
				talkers[s].first = -uint32(random.IntN(300)) // it wraps round
			}
		}
		loss, aborts := 0.4*random.Float64(), seed%5 == 0
		var path []flight
		var resetSeen bool
		over := func() bool { return resetSeen || talkers[client].finished() && talkers[server].finished() }
		for step := 0; !over() || len(path) > 0; step++ {
			if step > 100000 {
				t.Fatalf("seed %d: the connection makes no progress", seed)
			}
			if k := talkers[random.IntN(2)]; !over() && random.IntN(4) == 0 {
				peer := talkers[1-k.side]
				switch {
				case k.side == server && k.expected == 0:
				case k.reset || aborts && k.acked > 0 && peer.acked > 0 && random.IntN(10) == 0:
					k.reset = true
					path = append(path, k.emit(-1, peer))
				case k.sent < k.segments+2 && (k.sent == 0 || k.acked > 0):
					path = append(path, k.emit(k.sent, peer))
					k.sent++
				case !k.finished():
					path = append(path, k.emit(k.acked, peer))
				}
			}
			if len(path) == 0 {
				continue
			}
			i := random.IntN(len(path))
			f := path[i]
			if random.IntN(10) > 0 {
				path = slices.Delete(path, i, i+1)
			}
			to, from := talkers[1-f.from], talkers[f.from]
			switch {
			case random.Float64() < loss:
			case !f.seen:
				f.seen = r.pass(f.message)
				if !f.seen {
					t.Fatalf("seed %d: %+v was not forwarded", seed, f)
				}
				resetSeen = resetSeen || f.flags.Contains(rst)
				path = append(path, f)
				if r.closed > 0 && !resetSeen && (to.expected < from.segments+2 || from.expected < to.segments+2) {
					t.Fatalf("seed %d: the flow ended before both sides had everything", seed)
				}
			case !f.flags.Contains(rst):
				to.acked = max(to.acked, f.expects)
				to.got[f.segment] = true
				for to.got[to.expected] {
					to.expected++
				}
				if f.segment >= 0 && to.sent > 0 {
					path = append(path, to.emit(-1, from))
				}
			}
		}
		if r.offloads != 1 || r.opened != 1 || r.closed != 1 {
			t.Fatalf("seed %d: admitted %d times, opened %d and closed %d", seed, r.offloads, r.opened, r.closed)
		}
		for _, k := range talkers {
			if got, want := r.bytes[k.side], k.segments*segmentSize; got > want || got < want && !resetSeen {
				t.Fatalf("seed %d: side %d sent %d bytes, and %d are counted", seed, k.side, want, got)
			}
		}
	}
}

func (r *rig) handshake() {
	r.pass(message{client, syn, 100, 0, 0})
	r.pass(message{server, syn | ack, 500, 101, 0})
	r.pass(message{client, ack, 101, 501, 0})
}

func TestLeftoversOfAnEarlierConnectionAreIgnored(t *testing.T) {
	r := newRig(Options{})
	r.pass(message{client, syn, 100, 0, 0})
	r.pass(message{server, fin | ack, 77, 9000, 0})
	r.pass(message{server, syn | ack, 500, 101, 0})
	r.pass(message{client, ack, 101, 501, 0})
	r.pass(message{client, rst, 101, 0, 0})
	if r.closed != 1 {
		t.Error("the client's reset was not believed")
	}
}
