package dnat

import (
	"bytes"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

// maxFragmented bounds the fragmented packets whose way is remembered.
const maxFragmented = 4096

// The relay is the inner device.
const toKernel, toRelay = netdev.ToKernel, netdev.ToInner

// routing is the kernel's answer for a new flow.
type routing struct {
	// targets is empty if the flow is the relay's.
	targets []netip.AddrPort
	// hasSpare is set if the relay would have another backend to try.
	hasSpare bool
	// forbidden is set for a route that leads to this host's own listeners.
	forbidden bool
}

type flowKey struct {
	exposure.Flow
	udp bool
}

func (k flowKey) protocol() exposure.Protocol {
	if k.udp {
		return exposure.UDP
	}
	return exposure.TCP
}

type fragmentKey struct {
	src, dst netip.Addr
	id       uint32
}

// table follows the flows that the kernel carries, from the packets that pass the
// device. Conntrack cannot refuse one, count its payload or end it with a reset.
type table struct {
	opts   *Options
	device *netdev.Joined
	route  func(func(*exposure.Plan) exposure.Verdict, exposure.Flow) routing
	epoch  time.Time
	// datagrams is set once the kernel has been given something other than TCP.
	datagrams atomic.Bool
	draining  atomic.Bool

	mu        sync.Mutex
	flows     map[flowKey]*flow
	fragments map[fragmentKey]netdev.Way
	now       time.Duration // since epoch, as of the batch in hand
	last      *flow         // the packets of a batch are mostly one flow's
	evictions limit.Evictions
	ended     bool
}

func newTable(opts *Options, d *netdev.Joined, route func(func(*exposure.Plan) exposure.Verdict, exposure.Flow) routing) *table {
	return &table{opts: opts, device: d, route: route, epoch: time.Now(), flows: map[flowKey]*flow{}, fragments: map[fragmentKey]netdev.Way{}}
}

func (t *table) sawDatagrams() bool { return t.datagrams.Load() }

func (t *table) lock() {
	t.mu.Lock()
	t.now = time.Since(t.epoch)
}

func (t *table) unlock() {
	defer t.mu.Unlock()
	contain.Run(t.last.report, nil)
}

func (t *table) find(key flowKey) *flow {
	if t.last == nil || t.last.flowKey != key {
		t.last.report()
		t.last = t.flows[key]
	}
	return t.last
}

func (t *table) remove(f *flow, failure error) {
	f.release(failure, t.now)
	if t.flows[f.flowKey] == f {
		delete(t.flows, f.flowKey)
	}
	if t.last == f {
		t.last = nil
	}
}

// Sort divides packets from peers. kernel shares its array with bufs.
func (t *table) Sort(bufs [][]byte, offset int) (kernel, relay [][]byte) {
	t.lock()
	defer t.unlock()
	var p packet
	return netdev.Divide(bufs, offset, func(raw []byte) netdev.Way { return t.wayOf(&p, raw) })
}

// forgetFlowOf follows a panic over a packet from one side. The relay resets what the client sends next.
func (t *table) forgetFlowOf(p *packet, from side) {
	if f := t.flows[p.key(from)]; f != nil {
		t.remove(f, nil)
	}
}

// wayOf parses raw into p.
func (t *table) wayOf(p *packet, raw []byte) (w netdev.Way) {
	defer contain.Connection(func() { t.forgetFlowOf(p, client) })
	if !p.parse(raw) {
		return toRelay
	}
	if !p.Fragment {
		return t.decide(p, raw)
	}
	id, _, _ := p.Place()
	key := fragmentKey{p.Src.Addr(), p.Dst.Addr(), id}
	if !p.Later {
		if len(t.fragments) >= maxFragmented {
			clear(t.fragments)
		}
		t.fragments[key] = t.decide(p, raw)
	}
	if w, known := t.fragments[key]; known {
		return w
	}
	return toKernel | toRelay // it is of no use without the first, which has yet to come
}

func (t *table) decide(p *packet, raw []byte) netdev.Way {
	key := p.key(client)
	if !p.IsTCP() && !p.IsUDP() {
		return t.decideOther(p)
	}
	f := t.find(key)
	opens := key.udp || p.TCP().Flags()&(header.TCPFlagSyn|header.TCPFlagAck|header.TCPFlagRst) == header.TCPFlagSyn
	if f != nil && opens && !key.udp {
		// A late copy of the SYN must not open the connection again once it is over.
		repeated := (f.ticket != nil || f.established) && f.firstSeq == p.TCP().SequenceNumber()
		if !repeated {
			t.remove(f, nil)
			f = nil
		} else if f.syn != nil {
			// It shows a silent backend. The relay would try the next one.
			t.remove(f, nil)
			return toRelay
		} else if f.ticket != nil {
			f.ticket.Repeated()
		}
	}
	// The answer to a TFTP request comes from another port, which conntrack would not let in.
	needsRelay := key.udp && packets.IsTFTPRequest(p.Transport()[header.UDPMinimumSize:])
	if f != nil && needsRelay {
		t.remove(f, nil)
		f = nil
	}
	if f == nil && opens {
		r := t.route(func(plan *exposure.Plan) exposure.Verdict { return plan.Lookup(key.protocol(), key.Flow) }, key.Flow)
		if r.forbidden {
			t.opts.Relay.Forbid(key.protocol(), key.Flow)
			return 0
		}
		if !needsRelay {
			f = t.open(key, r, p, raw)
		}
	}
	if f == nil {
		return toRelay
	}
	f.saw(client, p, t.now)
	return toKernel
}

// decideOther enters nothing in the table. An ICMP error follows its flow. Pings are the
// relay's, which bounds them; each would otherwise cost a conntrack entry.
func (t *table) decideOther(p *packet) netdev.Way {
	flow := p.Flow
	lookup := func(plan *exposure.Plan) exposure.Verdict { return plan.LookupOther(flow) }
	switch r := t.route(lookup, flow); {
	case r.forbidden:
		return 0
	case p.IsICMP() && !p.IsEchoRequest() && t.quoted(p, client) != nil:
		return toKernel
	case len(r.targets) == 0 || p.IsICMP():
		return toRelay
	}
	t.datagrams.Store(true)
	return toKernel
}

// quoted returns the flow that an ICMP error from one side is about, or nil.
func (t *table) quoted(p *packet, from side) *flow {
	quote := packet{IP: p.Quoted()}
	quote.Src, quote.Dst = quote.Ends()
	return t.flows[quote.key(1-from)] // a side quotes what it was sent
}

func (t *table) open(key flowKey, r routing, p *packet, raw []byte) *flow {
	if len(r.targets) == 0 || t.ended || t.opts.Relay.Carries(key.protocol(), key.Flow) {
		return nil
	}
	f := &flow{flowKey: key, target: withPortOf(r.targets[0], key.Dst), since: t.now}
	offload := func() (admitted bool) {
		f.ticket, admitted = t.opts.Relay.Offload(key.protocol(), key.Flow, func() { t.end(f) })
		return admitted
	}
	if !offload() && (!key.udp || !t.evict() || !offload()) {
		return nil
	}
	if key.udp {
		t.datagrams.Store(true)
		f.ticket.Open()
	} else {
		f.firstSeq = p.TCP().SequenceNumber()
	}
	if r.hasSpare && !key.udp {
		f.syn = bytes.Clone(raw)
	}
	t.last.report()
	t.flows[key], t.last = f, f
	return f
}

// evict makes room as the relay does, and reports whether it looked.
func (t *table) evict() bool {
	if !t.evictions.Due() {
		return false
	}
	for _, f := range t.flows {
		if f.udp && limit.IsSpent(int(f.sides[client].packets), f.sides[server].packets > 0, f.idleFor(t.now)) {
			t.remove(f, nil)
		}
	}
	return true
}

func withPortOf(target, frontend netip.AddrPort) netip.AddrPort {
	if target.Port() == 0 {
		return netip.AddrPortFrom(target.Addr(), frontend.Port())
	}
	return target
}

// Screen keeps those packets from the kernel that answer a flow, and returns how many.
// One that is too large for the tunnel is added to pieces instead.
func (t *table) Screen(bufs [][]byte, sizes []int, offset int, pieces *[][]byte) (kept int) {
	t.lock()
	defer t.unlock()
	var p packet
	return netdev.Keep(bufs, sizes, offset, func(raw []byte) bool { return t.passesWhole(&p, raw, pieces) })
}

// passesWhole parses raw into p, and is Screen for that one packet.
func (t *table) passesWhole(p *packet, raw []byte, pieces *[][]byte) bool {
	defer contain.Connection(func() { t.forgetFlowOf(p, server) })
	if !p.parse(raw) || p.Dst.Addr().IsMulticast() || !p.Later && !t.answers(p) {
		return false
	}
	if len(raw) > packets.MTU {
		*pieces = append(*pieces, p.Split()...)
	}
	return len(raw) <= packets.MTU
}

func (t *table) answers(p *packet) bool {
	if p.IsUnreachable() {
		if f := t.quoted(p, server); f != nil && f.dialling() {
			return t.failed(f, syscall.EHOSTUNREACH)
		}
	}
	if !p.IsTCP() && !p.IsUDP() {
		return true
	}
	f := t.find(p.key(server))
	if f == nil {
		return false
	} else if f.dialling() && p.TCP().Flags().Contains(header.TCPFlagRst) {
		return t.failed(f, syscall.ECONNREFUSED)
	}
	f.saw(server, p, t.now)
	return true
}

// failed ends a flow that its backend has turned down, and reports whether the client is
// to hear of it. If there are other backends, the relay tries them instead.
func (t *table) failed(f *flow, why error) (final bool) {
	if syn := f.syn; syn != nil {
		t.remove(f, nil)
		go t.device.Inner.Write([][]byte{syn}, 0) //nolint:errcheck // it never fails, but may wait for this goroutine
		return false
	}
	t.opts.OnDialFailure(f.target)
	t.remove(f, why)
	return true
}
