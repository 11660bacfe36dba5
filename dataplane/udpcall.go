package dataplane

import (
	"net/netip"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// udpCall is a UDP session that the node has opened.
type udpCall struct {
	tuple
	engine   *Engine
	client   netip.Addr
	route    *stack.Route // to the peer
	receiver dial.Receiver
	expiry   *time.Timer // guarded by Engine.mu

	active  atomic.Int64 // by the clock
	sent    atomic.Int32
	replied atomic.Bool
}

func (e egressStack) DialUDP(client netip.Addr, to netip.AddrPort, receiver dial.Receiver) (dial.Session, error) {
	c := &udpCall{engine: e.Engine, client: client, receiver: receiver}
	c.touch()
	e.mu.Lock()
	defer e.mu.Unlock()
	why := c.placeLocked(to)
	if why != admitted && e.evictLocked() {
		why = c.placeLocked(to)
	}
	if why != admitted {
		e.refuse(labelUDP, tuple{src: to}, why, nil)
		return nil, why.asError()
	}
	e.calls[c.tuple], e.hasSentDatagrams = c, true
	e.metrics.udp.total.Inc()
	e.metrics.udp.open.Inc()
	c.expiry = time.AfterFunc(e.limits.UDPIdleTimeout, contain.Func(c.expire, nil))
	return c, nil
}

// placeLocked takes all that the session needs, or nothing.
func (c *udpCall) placeLocked(to netip.AddrPort) (why refusal) {
	e := c.engine
	c.tuple, why = e.chooseSourceLocked(to, func(t tuple) bool { return e.calls[t] == nil && e.sessions[t] == nil })
	if why == admitted {
		why = e.quotas.sessions.take(c.client)
	}
	if why != admitted {
		return why
	}
	if !e.memory.Admit(sessionCost) {
		e.quotas.sessions.release(c.client)
		return refusedMemory
	}
	var routed bool
	c.route, routed = e.routeTo(c.tuple)
	if !routed {
		c.vacateLocked()
		return refusedNoRoute
	}
	return admitted
}

func (c *udpCall) vacateLocked() {
	c.engine.memory.Leave(sessionCost)
	c.engine.quotas.sessions.release(c.client)
}

func (e *Engine) findCall(t tuple) *udpCall {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.calls[t]
}

// TakeAnswer spares an answer the tunnel's filter, which remembers only the last 512 flows.
func (e egressStack) TakeAnswer(flow exposure.Flow, packet []byte) bool {
	if e.findCall(tuple{flow.Src, flow.Dst}) == nil {
		return false
	}
	_, _ = e.device.Write([][]byte{packet}, 0) // it never fails
	return true
}

func (c *udpCall) touch()                 { c.active.Store(int64(clock())) }
func (c *udpCall) idleFor() time.Duration { return clock() - time.Duration(c.active.Load()) }
func (c *udpCall) isSpent() bool {
	return limit.IsSpent(int(c.sent.Load()), c.replied.Load(), c.idleFor())
}

func (c *udpCall) Send(payload []byte) {
	defer contain.Connection(c.Close)
	c.touch()
	if !c.replied.Load() || c.sent.Load() < 3 { // enough to tell a conversation from one question
		c.sent.Add(1)
	}
	buf := takeBuffer()
	defer copyBuffers.Put(buf)
	size := header.UDPMinimumSize + copy(buf[header.UDPMinimumSize:], payload)
	if size > maxPacket-c.ipHeaderLen() {
		c.engine.refuse(labelUDP, c.tuple, refusedSendFailed, nil)
		return
	}
	c.engine.sendUDP(c.route, c.tuple, buf[:size], c.engine.metrics.udp.toBackend)
}

func (c *udpCall) receive(payload []byte) {
	defer contain.Connection(c.Close)
	c.touch()
	c.replied.Store(true)
	c.engine.metrics.udp.toClient.Add(float64(len(payload)))
	c.receiver.Receive(payload)
}

func (c *udpCall) expire() {
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	if left := c.engine.limits.UDPIdleTimeout - c.idleFor(); left > 0 && c.engine.calls[c.tuple] == c {
		c.expiry.Reset(left)
		return
	}
	c.endLocked()
}

func (c *udpCall) Close() {
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	c.endLocked()
}

func (c *udpCall) endLocked() {
	e := c.engine
	if e.calls[c.tuple] != c {
		return
	}
	delete(e.calls, c.tuple)
	c.expiry.Stop()
	c.route.Release()
	c.vacateLocked()
	e.metrics.udp.open.Dec()
	go contain.Run(c.receiver.Ended, nil) // the receiver may hold a lock of its own while it waits for ours
}
