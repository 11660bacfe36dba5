package dataplane

import (
	"bytes"
	"maps"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

const (
	maxHeld = 1024
	// heldFor is about when the client would have sent its SYN again anyway.
	heldFor = 2 * time.Second
)

// heldSYNs are the connection attempts that came just before their address was granted.
// Answering them then spares a client that heard of a failover first its next retry.
type heldSYNs struct {
	mu   sync.Mutex
	syns map[tuple]heldSYN
}

type heldSYN struct {
	packet []byte
	at     time.Time
}

func (s heldSYN) expired() bool { return time.Since(s.at) > heldFor }

func (h *heldSYNs) keep(p packets.IP) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.syns == nil || len(h.syns) >= maxHeld {
		h.syns = map[tuple]heldSYN{}
	}
	h.syns[tupleIn(&p)] = heldSYN{bytes.Clone(p.Data[:min(len(p.Data), mtu)]), time.Now()}
}

// release delivers those that plan admits.
func (h *heldSYNs) release(plan *exposure.Plan, l *link) {
	due, syns := h.take(plan)
	for i, t := range due {
		contain.Run(func() { l.deliver(t.network(), newPacket(syns[i], 0)) }, nil)
	}
}

func (h *heldSYNs) take(plan *exposure.Plan) (due []tuple, syns [][]byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.syns, func(t tuple, s heldSYN) bool {
		admitted := plan.Lookup(exposure.TCP, t.flow()).Admitted()
		if admitted && !s.expired() {
			due, syns = append(due, t), append(syns, s.packet)
		}
		return admitted || s.expired()
	})
	return due, syns
}
