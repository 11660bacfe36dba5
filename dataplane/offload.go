package dataplane

import (
	"context"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// Ticket is the place in the tables of a flow that something else carries. Its
// methods are for one goroutine at a time.
type Ticket struct {
	engine  *Engine
	flow    flow
	proto   exposure.Protocol
	metrics *protocolMetrics
	stop    func() bool
	open    bool
}

// Offload admits a flow that the kernel will carry, as if the engine did: it counts
// against the limits and in the metrics, and a drain waits for it. The engine calls end,
// on a goroutine of its own, when it would reset a TCP flow, or when a UDP session must give way.
//
// It counts no refusal. For that, and for the client's answer, give the device the packet.
func (e *Engine) Offload(proto exposure.Protocol, key exposure.Flow, end func()) (*Ticket, bool) {
	t := &Ticket{engine: e, proto: proto, flow: flow{tuple: tuple{key.Src, key.Dst}}}
	f := &t.flow
	peer := e.peerOf(key.Src.Addr())
	e.mu.Lock()
	defer e.mu.Unlock()
	verdict, backends, why := e.admit(proto, f.tuple)
	f.owner, f.app = limit.Owner{App: e.appOf(verdict), Peer: peer}, verdict.Stream.App()
	if why != admitted {
		return nil, false
	} else if proto == exposure.UDP {
		t.metrics = &e.metrics.udp
		giveWay := func() {
			e.refuse(labelUDP, f.tuple, refusedGaveWay, nil)
			end()
		}
		return t, e.quotas.sessions.take(&f.place.slot, f.owner, limit.Ender(giveWay)) == admitted
	} else if e.takeFlowLocked(f, offloadedFlowCost) != admitted {
		return nil, false
	}
	f.backends = backends
	t.metrics, f.admission = &e.metrics.tcp, verdict.Admission()
	e.enterLocked(f)
	t.stop = context.AfterFunc(f.ctx, contain.Func(end, nil))
	return t, true
}

// Open says that the flow is established.
func (t *Ticket) Open() {
	t.endDial()
	t.open = true
	for _, addr := range t.flow.backends { // which of them took it is not known
		t.engine.dialer.Health().Answered(addr)
	}
	t.metrics.total.Inc()
	t.metrics.open.Inc()
	t.engine.tally.Open(&t.flow.tally, t.flow.app, t.proto, t.flow.flow())
}

func (t *Ticket) endDial() {
	if e := t.engine; t.proto == exposure.TCP && !t.open {
		t.flow.dial.end()
		e.metrics.pending.Dec()
	}
}

// Repeated says that the client has sent its SYN again.
func (t *Ticket) Repeated() {
	if !t.open {
		t.flow.dial.noteSYN()
	}
}

// Count adds payload bytes.
func (t *Ticket) Count(toBackend, toClient int) {
	t.flow.tally.Carried(max(toBackend, 0), max(toClient, 0))
	if toBackend > 0 {
		t.metrics.toBackend.Add(float64(toBackend))
	}
	if toClient > 0 {
		t.metrics.toClient.Add(float64(toClient))
	}
}

// Silent says that the client has answered nothing since lastHeard, for Limits.PeerTimeout or more.
func (t *Ticket) Silent(lastHeard time.Time) {
	if t.proto == exposure.TCP {
		t.engine.silence.add(&t.flow, lastHeard)
	}
}

// Heard undoes Silent.
func (t *Ticket) Heard() { t.engine.silence.remove(&t.flow) }

// Close must be called once. failure, if not nil, is why the backend was never reached.
func (t *Ticket) Close(failure error) {
	e := t.engine
	t.endDial()
	if t.open {
		t.metrics.open.Dec()
		t.flow.tally.Close()
	}
	if failure != nil {
		if len(t.flow.backends) == 1 { // with more, the relay tries each
			e.dialer.Health().Failed(t.flow.backends[0], failure)
		}
		e.refuse(protocolLabel(t.proto), t.flow.tuple, dialRefusal(failure), failure)
	}
	if t.proto == exposure.TCP {
		t.stop()
		e.endFlow(&t.flow)
		return
	}
	t.flow.place.release()
}

// Carries reports whether the engine has a flow open itself.
func (e *Engine) Carries(proto exposure.Protocol, key exposure.Flow) bool {
	t := tuple{key.Src, key.Dst}
	e.mu.Lock()
	defer e.mu.Unlock()
	if proto == exposure.UDP {
		// The rest of what a client sends from one port stays here too, to keep one outside port.
		return len(e.mappings.byClient[t.src]) > 0
	}
	return e.pending[t] != nil || e.endpointIn(tcp.StateEstablished, t) != nil
}

// Forbid counts a packet that the kernel engine has dropped for its destination.
func (e *Engine) Forbid(proto exposure.Protocol, key exposure.Flow) {
	e.refuse(protocolLabel(proto), tuple{key.Src, key.Dst}, refusedForbidden, nil)
}

// NoSocket counts a connection that was closed elsewhere for want of descriptors.
func (e *Engine) NoSocket(err error) { e.refuse(labelTCP, tuple{}, refusedNoSocket, err) }
