package dataplane

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/tally"
)

// These are what a flow takes apart from its buffers: goroutines, the stack's endpoint and the
// kernel's socket, or only an entry in the tables.
const relayedFlowCost, offloadedFlowCost = 16 << 10, 3 << 10

// flow is one TCP connection. serveTCP owns it, and then carry.
type flow struct {
	tuple
	engine    *Engine
	owner     limit.Owner
	began     time.Time
	firstSeq  uint32
	admission exposure.Admission
	pool      *exposure.PlannedPool // nil for a routed flow
	backends  []netip.AddrPort
	// app is the Stream's, as it is monitored.
	app    string
	tally  tally.Flow
	proxy  exposure.ProxyProtocol
	ctx    context.Context
	cancel context.CancelFunc // resets the flow
	place  place
	dial   pendingDial
	// gaveWay is set once its room has gone to another.
	gaveWay atomic.Bool
	// dialled is set if the node has opened it. The tuple's source is then the peer that was called.
	dialled bool

	// An offloaded flow has neither of these.
	out           *sendHalf
	receiveBuffer limit.Allowance
}

func isSYN(t header.TCP) bool {
	return t.Flags()&(header.TCPFlagSyn|header.TCPFlagAck|header.TCPFlagRst|header.TCPFlagFin) == header.TCPFlagSyn
}

// onStrayTCP gets each segment that belongs to no connection. If it returns
// false, the stack answers with a reset.
func (e *Engine) onStrayTCP(id stack.TransportEndpointID, pkt *stack.PacketBuffer) bool {
	t := tupleOf(id)
	if !isSYN(pkt.TransportHeader().Slice()) {
		held := e.plan.Load().Lookup(exposure.TCP, t.flow()).Action == exposure.Hold
		if held {
			e.refuse(labelTCP, t, refusedNotApproved, nil)
		}
		return held || e.link.full()
	}
	why := e.onSYN(t, pkt)
	if why == admitted {
		return true
	}
	e.refuse(labelTCP, t, why, nil)
	return why.silent() || e.link.full()
}

func (e *Engine) onSYN(t tuple, pkt *stack.PacketBuffer) refusal {
	peer := e.peerOf(t.src.Addr())
	e.mu.Lock()
	defer e.mu.Unlock()
	if f := e.pending[t]; f != nil {
		f.dial.noteSYN()
		return admitted // a retransmission
	}
	verdict, backends, why := e.admit(exposure.TCP, t)
	if why != admitted {
		return why
	}
	syn := header.TCP(pkt.TransportHeader().Slice())
	f := &flow{
		tuple: t, owner: limit.Owner{App: e.appOf(verdict), Peer: peer},
		admission: verdict.Admission(), pool: verdict.Pool, app: verdict.Stream.App(), backends: backends, firstSeq: syn.SequenceNumber(),
	}
	if why := e.takeFlowLocked(f, relayedFlowCost); why != admitted {
		return why
	}
	f.receiveBuffer = f.memory().Open(leastReceiveBuffer, usualReceiveBuffer)
	defer func() {
		if e.pending[t] != f {
			f.receiveBuffer.Close()
			f.dial.end()
			e.releaseFlowLocked(f)
		}
	}()
	if !e.forwarderFor(f.receiveBuffer.Size()).HandlePacket(t.id(), pkt) {
		return refusedMalformed
	}
	f.out = newSendHalf(t, e.link, header.ParseSynOptions(syn.Options(), false), &e.limits, f.memory())
	e.link.sendHalves.add(f.out)
	if verdict.Stream != nil {
		f.proxy = verdict.Stream.ProxyProtocol
	}
	e.pending[t] = f
	e.enterLocked(f)
	return admitted
}

func (e *Engine) enterLocked(f *flow) {
	f.ctx, f.cancel = context.WithCancel(e.ctx)
	f.began = time.Now()
	e.flows[f] = struct{}{}
	e.metrics.pending.Inc()
	e.wg.Add(1)
}

// serveTCP runs in a goroutine of the forwarder's, once for each admitted SYN.
func (e *Engine) serveTCP(req *tcp.ForwarderRequest) {
	e.mu.Lock()
	f := e.pending[tupleOf(req.ID())]
	e.mu.Unlock()
	if f == nil { // onSYN has panicked
		req.Complete(false)
		return
	}

	var conn *backend.Conn
	giveUp := func() {
		defer e.endFlow(f)
		if conn != nil {
			conn.Reset()
		}
		f.abandon()
		e.endHandshake(f, req)
		if !f.gaveWay.Load() { // or else a client that is still there tries again, as when the table is full
			e.refuseSYN(f)
		}
	}
	defer contain.Connection(giveUp)
	if f.admission.Action != exposure.Serve {
		var err error
		if conn, err = e.dial(f); err != nil {
			e.refuseDial(f, err)
			contain.Run(giveUp, nil)
			return
		}
	}
	// Dialling has grown this goroutine's stack, which would be half of what an idle flow costs.
	go e.carry(f, e.accept(f, req), conn)
}

// carry takes a nil client for a handshake that failed, and a nil conn for HTTP.
func (e *Engine) carry(f *flow, client *clientEnd, conn *backend.Conn) {
	defer e.endFlow(f)
	defer contain.Connection(func() { f.out.end(resetting) })
	if conn != nil {
		defer conn.Reset() // unless the relay has closed it
	}
	if client == nil {
		return
	}
	e.metrics.tcp.total.Inc()
	e.metrics.tcp.open.Inc()
	defer e.metrics.tcp.open.Dec()
	if conn == nil {
		handOver(f, client, &e.metrics.tcp, e.serveConn)
	} else {
		e.tally.Open(&f.tally, f.app, exposure.TCP, f.flow())
		defer f.tally.Close()
		relay(f, client, conn, &e.metrics.tcp)
	}
}

func (e *Engine) dial(f *flow) (*backend.Conn, error) {
	conn, err := e.dialer.DialTCPWithin(f.ctx, f.memory(), e.dialer.Order(f.pool, f.backends, f.src.Addr()))
	if err != nil {
		return nil, err
	}
	if err := conn.Introduce(f.proxy, f.flow()); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// accept answers the SYN and waits for the client to finish the handshake.
func (e *Engine) accept(f *flow, req *tcp.ForwarderRequest) *clientEnd {
	// CreateEndpoint has no deadline, and waits two minutes for a client that
	// has gone. Only closing its endpoint ends it, and that may not exist yet.
	ctx, cancel := context.WithTimeout(f.ctx, e.limits.DialTimeout)
	defer cancel()
	returned := make(chan struct{})
	stop := context.AfterFunc(ctx, contain.Func(func() { e.abortHandshake(f.tuple, returned) }, nil))
	queue := new(waiter.Queue)
	ep, err := req.CreateEndpoint(queue)
	stop()
	close(returned)
	e.endHandshake(f, req)
	if err != nil {
		f.abandon()
		e.refuse(labelTCP, f.tuple, refusedHandshake, errors.New(err.String()))
		return nil
	}
	return newClientEnd(f, ep, queue, &e.silence)
}

// abandon releases what a flow that never opened had taken. A client that has finished its handshake gets a reset.
func (f *flow) abandon() {
	f.out.end(resetting)
	f.receiveBuffer.Close()
}

func (e *Engine) abortHandshake(t tuple, returned <-chan struct{}) {
	for {
		if ep := e.endpointIn(tcp.StateSynRecv, t); ep != nil {
			ep.Abort()
		}
		select {
		case <-returned:
			return
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// endHandshake frees the tuple in the forwarder's table and ours at once, so
// that a SYN which passes ours is never taken for a duplicate in the other. It does nothing the second time.
func (e *Engine) endHandshake(f *flow, req *tcp.ForwarderRequest) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.pending[f.tuple] != f {
		return
	}
	req.Complete(false) // its reset could wait for the tunnel, whose reader may need the lock
	delete(e.pending, f.tuple)
	f.dial.end()
	e.metrics.pending.Dec()
}

// refuseSYN tells the client that nothing is listening.
func (e *Engine) refuseSYN(f *flow) {
	route, ok := e.routeTo(f.tuple)
	if !ok {
		return
	}
	defer route.Release()
	reset := make(header.TCP, header.TCPMinimumSize)
	reset.Encode(&header.TCPFields{
		SrcPort: f.dst.Port(), DstPort: f.src.Port(), AckNum: f.firstSeq + 1,
		DataOffset: header.TCPMinimumSize, Flags: header.TCPFlagRst | header.TCPFlagAck,
	})
	reset.SetChecksum(^routeSum(route, header.TCPProtocolNumber, reset))
	send(route, header.TCPProtocolNumber, reset)
}

func (e *Engine) endFlow(f *flow) {
	defer e.wg.Done()
	f.cancel()
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.flows, f)
	e.releaseFlowLocked(f)
}

func (e *Engine) endpointIn(state tcp.EndpointState, t tuple) *tcp.Endpoint {
	ep, ok := e.stack.FindTransportEndpoint(t.network(), tcp.ProtocolNumber, t.id(), nicID).(*tcp.Endpoint)
	if !ok || ep.EndpointState() != state {
		return nil
	}
	return ep
}
