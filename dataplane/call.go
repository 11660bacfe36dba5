package dataplane

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
)

// egressStack opens flows from the node's own address. To the rest of the package, the peer that
// is called is a client, and the program on the host is its backend.
type egressStack struct{ *Engine }

// Egress returns the way to open flows into the tailnet. A drain waits for them, but refuses
// none: a request that is still being answered may need its database.
func (e *Engine) Egress() dial.Stack { return egressStack{e} }

func (e egressStack) Refused(proto exposure.Protocol, err error) {
	e.refuse(protocolLabel(proto), tuple{}, dialRefusal(err), err)
}

func (e egressStack) Owns(flow exposure.Flow) bool {
	return e.link.sendHalves.find(tuple{flow.Src, flow.Dst}) != nil
}

func (e egressStack) Denied(flow exposure.Flow) {
	defer contain.Connection(nil)
	if h := e.link.sendHalves.find(tuple{src: flow.Dst, dst: flow.Src}); h != nil && h.onDenied != nil {
		h.onDenied()
	}
}

// chooseSourceLocked finds the node's address for a flow to a peer, and the next port that is free.
func (e *Engine) chooseSourceLocked(to netip.AddrPort, isFree func(tuple) bool) (tuple, refusal) {
	plan := e.plan.Load()
	i := slices.IndexFunc(plan.Addrs, func(addr netip.Addr) bool { return addr.Is4() == to.Addr().Is4() })
	switch {
	case e.closed:
		return tuple{}, refusedDraining
	case i < 0:
		return tuple{}, refusedNoRoute
	case isOwn(plan, to.Addr()):
		e.startHairpinLocked()
	}
	const mostTries = 4096
	first := uint16(1024)
	if plan.Outbound.OnDevice {
		first = dial.FirstPortOnDevice
	}
	for range mostTries {
		e.lastPort = max(e.lastPort+1, first)
		t := tuple{src: to, dst: netip.AddrPortFrom(plan.Addrs[i], e.lastPort)}
		if t.src != t.dst && isFree(t) {
			return t, admitted
		}
	}
	return tuple{}, refusedNoSocket
}

func (r refusal) asError() error {
	if r == refusedNoRoute {
		return dial.ErrNoRoute
	}
	return fmt.Errorf("%w (%s)", dial.ErrLimit, r)
}

// call is a TCP connection that the node has opened.
type call struct {
	engine *Engine
	flow   *flow
	end    *clientEnd
	// unfollow keeps the caller's context from holding on to the flow.
	unfollow func() bool
}

func (e egressStack) DialTCP(ctx context.Context, client dial.Client, to netip.AddrPort) (dial.Call, error) {
	queue := new(waiter.Queue)
	ep, stackErr := e.stack.NewEndpoint(tcp.ProtocolNumber, tuple{dst: to}.network(), queue)
	if stackErr != nil {
		return nil, errors.New(stackErr.String())
	}
	dialling, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	f, why := e.placeCall(ep, client, to, func() { fail(dial.ErrDenied) })
	if why != admitted {
		ep.Close()
		e.refuse(labelTCP, tuple{src: to}, why, nil)
		return nil, why.asError()
	}
	c := &call{engine: e.Engine, flow: f, unfollow: context.AfterFunc(ctx, f.cancel)}
	err := e.connect(dialling, f, ep, queue)
	f.dial.end()
	e.metrics.pending.Dec()
	if err != nil {
		ep.Abort()
		f.abandon()
		c.finish()
		e.refuseDial(f, err)
		if f.gaveWay.Load() {
			return nil, refusedGaveWay.asError()
		}
		return nil, err
	}
	c.end = newClientEnd(f, ep, queue, &e.silence)
	e.metrics.tcp.total.Inc()
	return c, nil
}

// placeCall binds ep, and enters its flow in the tables.
func (e *Engine) placeCall(ep tcpip.Endpoint, client dial.Client, to netip.AddrPort, onDenied func()) (*flow, refusal) {
	e.mu.Lock()
	defer e.mu.Unlock()
	t, why := e.chooseSourceLocked(to, func(t tuple) bool { return e.link.sendHalves.find(t) == nil && ep.Bind(fullAddress(t.dst)) == nil })
	f := &flow{tuple: t, owner: client.Owner, dialled: true, dial: pendingDial{callerHasLeft: client.HasLeft}}
	if why == admitted {
		why = e.takeFlowLocked(f, relayedFlowCost)
	}
	if why != admitted {
		return nil, why
	}
	awake := e.limits
	awake.SleepTimeout = 0 // a server does not sleep, and its callers want to hear that it has gone
	f.receiveBuffer = f.memory().Open(leastReceiveBuffer, usualReceiveBuffer)
	f.out = newSendHalf(t, e.link, header.TCPSynOptions{MSS: header.TCPDefaultMSS}, &awake, f.memory())
	f.out.onDenied = onDenied
	e.link.sendHalves.add(f.out)
	e.enterLocked(f)
	return f, admitted
}

func fullAddress(addr netip.AddrPort) tcpip.FullAddress {
	return tcpip.FullAddress{NIC: nicID, Addr: stackAddr(addr.Addr()), Port: addr.Port()}
}

// connect sends the SYN, and waits for its answer.
func (e *Engine) connect(dialling context.Context, f *flow, ep tcpip.Endpoint, queue *waiter.Queue) (failure error) {
	defer contain.AsError(&failure)
	entry, answered := waiter.NewChannelEntry(waiter.WritableEvents | waiter.EventHUp | waiter.EventErr)
	queue.EventRegister(&entry)
	defer queue.EventUnregister(&entry)
	limited, cancel := context.WithTimeout(f.ctx, e.limits.DialTimeout)
	defer cancel()
	err := ep.Connect(fullAddress(f.src))
	if _, started := err.(*tcpip.ErrConnectStarted); started {
		select {
		case <-answered:
			err = ep.LastError()
		case <-dialling.Done():
			return context.Cause(dialling)
		case <-limited.Done():
			return limited.Err()
		}
	}
	switch err.(type) {
	case nil:
		return nil
	case *tcpip.ErrConnectionRefused, *tcpip.ErrConnectionReset:
		return os.NewSyscallError("connect", syscall.ECONNREFUSED)
	}
	return os.NewSyscallError("connect", syscall.EHOSTUNREACH)
}

func (c *call) finish() {
	c.unfollow()
	c.engine.endFlow(c.flow)
}

func (c *call) carry(by func(*protocolMetrics)) {
	m := c.engine.metrics.tcp.reversed()
	defer c.finish()
	defer contain.Connection(c.end.reset)
	m.open.Inc()
	defer m.open.Dec()
	by(m)
}

func (c *call) Relay(conn *net.TCPConn, early []byte) {
	c.carry(func(m *protocolMetrics) {
		local := backend.Adopt(conn, c.flow.memory())
		defer local.Reset() // unless the relay has closed it
		if len(early) > 0 && c.end.out.add(early) == nil {
			m.toClient.Add(float64(len(early)))
		}
		relay(c.flow, c.end, local, m)
	})
}

func (c *call) Conn() net.Conn {
	conns := make(chan net.Conn)
	go c.carry(func(m *protocolMetrics) { handOver(c.flow, c.end, m, func(conn net.Conn) { conns <- conn }) })
	return <-conns
}
