package dataplane

import (
	"net/netip"
	"sync/atomic"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// udpCall is a UDP session that the node has opened.
type udpCall struct {
	udpFlow
	receiver dial.Receiver
	sent     atomic.Int32
	replied  atomic.Bool
}

func (e egressStack) DialUDP(client dial.Client, to netip.AddrPort, receiver dial.Receiver) (dial.Session, error) {
	c := &udpCall{udpFlow: udpFlow{engine: e.Engine, owner: client.Owner}, receiver: receiver}
	e.mu.Lock()
	defer e.mu.Unlock()
	why := c.placeLocked(to)
	if why == refusedNoSocket && e.evictLocked() {
		why = c.placeLocked(to)
	}
	if why != admitted {
		e.refuse(labelUDP, tuple{src: to}, why, nil)
		return nil, why.asError()
	}
	e.calls[c.tuple], e.hasSentDatagrams = c, true
	c.openLocked(c)
	return c, nil
}

// placeLocked takes all that the session needs, or nothing.
func (c *udpCall) placeLocked(to netip.AddrPort) (why refusal) {
	e := c.engine
	c.tuple, why = e.chooseSourceLocked(to, func(t tuple) bool { return e.calls[t] == nil && e.sessions[t] == nil })
	if why != admitted {
		return why
	}
	return c.takeLocked(c)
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

func (c *udpCall) GiveWay() { c.giveWay(c, c.IsSpent()) }

func (c *udpCall) IsSpent() bool {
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

func (c *udpCall) Close() {
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	c.endLocked()
}

func (c *udpCall) endLocked() {
	if !c.isOpenLocked() {
		return
	}
	delete(c.engine.calls, c.tuple)
	c.closeLocked()
	go contain.Run(c.receiver.Ended, nil) // the receiver may hold a lock of its own while it waits for ours
}
