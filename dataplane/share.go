package dataplane

import (
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// pendingDial is the time in which a flow waits for its backend, or for its client's handshake.
type pendingDial struct {
	slot limit.Hold
	// began is by the clock. So is latestSYN, which is 0 once the wait is over.
	began     time.Duration
	latestSYN atomic.Int64
	// callerHasLeft, if set, is for a flow that the node has opened.
	callerHasLeft func() bool
}

func (d *pendingDial) noteSYN() { d.latestSYN.Store(int64(max(clock(), 1))) }

func (d *pendingDial) end() {
	d.latestSYN.Store(0)
	d.slot.Release()
}

// IsSpent reports whether the flow is still being dialled for a client that has gone.
func (f *flow) IsSpent() bool {
	d := &f.dial
	latest := time.Duration(d.latestSYN.Load())
	if latest == 0 {
		return false
	}
	now := clock()
	if f.dialled {
		return now-d.began > limit.CallerGrace && d.callerHasLeft != nil && d.callerHasLeft()
	}
	return limit.HasStoppedCalling(now-d.began, now-latest)
}

// GiveWay resets the flow.
func (f *flow) GiveWay() {
	e := f.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if _, isOpen := e.flows[f]; !isOpen || f.gaveWay.Load() {
		return
	}
	f.gaveWay.Store(true)
	e.refuse(labelTCP, f.tuple, refusedGaveWay, nil)
	f.cancel()
}

// refuseDial counts a dial that has failed, unless GiveWay has.
func (e *Engine) refuseDial(f *flow, err error) {
	if !f.gaveWay.Load() {
		e.refuse(labelTCP, f.tuple, dialRefusal(err), err)
	}
}

// memory is where the flow's buffers come from.
func (f *flow) memory() *limit.Budget { return f.place.memory.Budget() }

// takeFlowLocked takes room for a flow and for its dial, or for neither.
func (e *Engine) takeFlowLocked(f *flow, cost int) refusal {
	f.engine, f.dial.began = e, clock()
	f.dial.noteSYN()
	dialler := f.owner
	dialler.Target = f.dst
	if f.dialled {
		dialler.Target = f.src
	}
	why := e.quotas.dials.take(&f.dial.slot, dialler, f)
	if why != admitted {
		return why
	}
	e.evictSilentLocked(f.owner)
	why = e.quotas.flows.takeWith(&f.place, f.owner, f, e.memory, cost)
	if why != admitted {
		f.dial.end()
	}
	return why
}

// evictSilentLocked ends the flow that has been silent for longest, if the table has no room for newcomer.
func (e *Engine) evictSilentLocked(newcomer limit.Owner) {
	var among netip.Addr
	switch e.quotas.flows.quota.Room(newcomer) {
	case limit.Taken:
		return
	case limit.ShareFull:
		among = newcomer.Peer
	case limit.Full:
	}
	if evicted := e.silence.longest(among); evicted != nil {
		evicted.cancel()
		e.releaseFlowLocked(evicted)
	}
}

func (e *Engine) releaseFlowLocked(f *flow) {
	e.silence.remove(f)
	f.place.release()
}

// CountAgainst says which app the connection's latest request was for.
func (c *servedConn) CountAgainst(app string) {
	p := &c.client.flow.place
	p.slot.MoveTo(app)
	p.memory.MoveTo(app)
}
