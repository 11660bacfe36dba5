package dataplane

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/tsappliance/tsappliance/internal/backend"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// flow is one TCP connection. serveTCP owns it, and then carry.
type flow struct {
	tuple
	peer     netip.Addr
	firstSeq uint32
	action   exposure.Action
	backends []netip.AddrPort
	proxy    exposure.ProxyProtocol
	ctx      context.Context
	cancel   context.CancelFunc // resets the flow
	// lastHeard is set while the client counts as silent, in Unix nanoseconds.
	lastHeard atomic.Int64
}

func isSYN(t header.TCP) bool {
	return t.Flags()&(header.TCPFlagSyn|header.TCPFlagAck|header.TCPFlagRst|header.TCPFlagFin) == header.TCPFlagSyn
}

// onStrayTCP gets each segment that belongs to no connection. If it returns
// false, the stack answers with a reset.
func (e *Engine) onStrayTCP(id stack.TransportEndpointID, pkt *stack.PacketBuffer) bool {
	t := tupleOf(id)
	if !isSYN(pkt.TransportHeader().Slice()) {
		held := e.plan.Load().Lookup(exposure.TCP, t.dst).Action == exposure.Hold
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
	if e.pending[t] != nil {
		return admitted // a retransmission
	}
	verdict, backends, why := e.admit(exposure.TCP, t.dst)
	if why != admitted {
		return why
	}
	if why := e.takeFlowLocked(peer); why != admitted {
		return why
	}
	if !e.forwarder.HandlePacket(t.id(), pkt) {
		e.quotas.dials.release(peer)
		e.quotas.flows.release(peer)
		return refusedMalformed
	}
	f := &flow{tuple: t, peer: peer, action: verdict.Action, backends: backends, firstSeq: header.TCP(pkt.TransportHeader().Slice()).SequenceNumber()}
	if verdict.Forward != nil {
		f.proxy = verdict.Forward.ProxyProtocol
	}
	e.pending[t] = f
	e.enterLocked(f)
	return admitted
}

// takeFlowLocked takes room for a flow and for its dial, or for neither.
func (e *Engine) takeFlowLocked(peer netip.Addr) refusal {
	why := e.quotas.flows.take(peer)
	if why == admitted {
		if why = e.quotas.dials.take(peer); why != admitted {
			e.quotas.flows.release(peer)
		}
	}
	return why
}

func (e *Engine) enterLocked(f *flow) {
	f.ctx, f.cancel = context.WithCancel(e.ctx)
	e.flows[f] = struct{}{}
	e.metrics.pending.Inc()
	e.wg.Add(1)
}

// serveTCP runs in a goroutine of the forwarder's, once for each admitted SYN.
func (e *Engine) serveTCP(req *tcp.ForwarderRequest) {
	e.mu.Lock()
	f := e.pending[tupleOf(req.ID())]
	e.mu.Unlock()

	var conn *backend.Conn
	if f.action != exposure.Serve {
		var err error
		if conn, err = e.dial(f); err != nil {
			e.refuse(labelTCP, f.tuple, dialRefusal(err), err)
			e.endHandshake(f, req)
			e.refuseSYN(f)
			e.endFlow(f)
			return
		}
	}
	// Dialling has grown this goroutine's stack, which would be half of what an idle flow costs.
	go e.carry(f, e.accept(f, req), conn)
}

// carry takes a nil client for a handshake that failed, and a nil conn for HTTP.
func (e *Engine) carry(f *flow, client *clientEnd, conn *backend.Conn) {
	defer e.endFlow(f)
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
		e.handOver(f, client)
	} else {
		relay(f, client, conn, &e.metrics.tcp)
	}
}

func (e *Engine) dial(f *flow) (*backend.Conn, error) {
	conn, err := e.dialer.DialTCP(f.ctx, f.backends)
	if err != nil {
		return nil, err
	}
	if err := conn.Introduce(f.proxy, exposure.Flow{Src: f.src, Dst: f.dst}); err != nil {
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
	stop := context.AfterFunc(ctx, func() { e.abortHandshake(f.tuple, returned) })
	queue := new(waiter.Queue)
	began := time.Now()
	ep, err := req.CreateEndpoint(queue)
	rtt := time.Since(began)
	stop()
	close(returned)
	e.endHandshake(f, req)
	if err != nil {
		e.refuse(labelTCP, f.tuple, refusedHandshake, errors.New(err.String()))
		return nil
	}
	keepAlive := backend.KeepAlive(e.limits.PeerTimeout)
	// These fail only for values that Limits.validate rules out.
	_ = ep.SetSockOpt(new(tcpip.KeepaliveIdleOption(keepAlive.Idle)))
	_ = ep.SetSockOpt(new(tcpip.KeepaliveIntervalOption(keepAlive.Interval)))
	_ = ep.SetSockOptInt(tcpip.KeepaliveCountOption, keepAlive.Count)
	ep.SocketOptions().SetKeepAlive(true)
	return newClientEnd(ep, queue, window{ep: ep, all: &e.traffic, rtt: rtt})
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
// that a SYN which passes ours is never taken for a duplicate in the other.
func (e *Engine) endHandshake(f *flow, req *tcp.ForwarderRequest) {
	e.mu.Lock()
	defer e.mu.Unlock()
	req.Complete(false) // its reset could wait for the tunnel, whose reader may need the lock
	delete(e.pending, f.tuple)
	e.quotas.dials.release(f.peer)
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
	f.cancel()
	e.mu.Lock()
	delete(e.flows, f)
	e.quotas.flows.release(f.peer)
	e.mu.Unlock()
	e.wg.Done()
}

func (e *Engine) endpointIn(state tcp.EndpointState, t tuple) *tcp.Endpoint {
	ep, ok := e.stack.FindTransportEndpoint(t.network(), tcp.ProtocolNumber, t.id(), nicID).(*tcp.Endpoint)
	if !ok || ep.EndpointState() != state {
		return nil
	}
	return ep
}

// reclaimTimeWait lets a SYN reopen a tuple that is in TIME-WAIT. gVisor does
// that only for listening endpoints, and a forwarder has none, so a client whose
// ports wrap would stall.
func (e *Engine) reclaimTimeWait(t tuple) {
	ep := e.endpointIn(tcp.StateTimeWait, t)
	if ep == nil {
		return
	}
	if unread, err := ep.GetSockOptInt(tcpip.ReceiveQueueSizeOption); err != nil || unread > 0 {
		return // a slow backend has yet to take the old connection's data
	}
	// Abort sends a reset, which would reach the client's new connection.
	e.reclaimMu.Lock()
	defer e.reclaimMu.Unlock()
	e.link.muted.Store(&t)
	ep.Abort()
	e.link.muted.Store(nil)
}
