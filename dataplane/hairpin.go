package dataplane

import (
	"bytes"
	"net/netip"
	"sync/atomic"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// hairpinQueue bounds the packets that wait to come back.
const hairpinQueue = 1024

// hairpin brings back the packets that the node sends to itself, which the tunnel would drop.
type hairpin struct {
	plan    *atomic.Pointer[exposure.Plan]
	packets chan []byte
}

func isOwn(plan *exposure.Plan, addr netip.Addr) bool {
	site := plan.SiteAt(addr)
	return site != nil && site.State.Granted()
}

// startHairpinLocked does nothing the second time.
func (e *Engine) startHairpinLocked() {
	if e.device.hairpin.Load() != nil {
		return
	}
	h := &hairpin{plan: &e.plan, packets: make(chan []byte, hairpinQueue)}
	e.device.hairpin.Store(h)
	e.wg.Go(func() {
		for {
			select {
			case packet := <-h.packets:
				_, _ = e.device.Write([][]byte{packet}, 0) // it never fails
			case <-e.ctx.Done():
				return
			}
		}
	})
}

// takeFrom never waits: the stack may itself be waiting for the goroutine that fills b.
func (h *hairpin) takeFrom(b *batch) {
	plan, filled := h.plan.Load(), b.n
	b.n = 0
	for i := range filled {
		packet := b.bufs[i][b.offset:][:b.sizes[i]]
		if _, dst := packets.Addrs(packet); !isOwn(plan, dst) {
			b.keep(copy(b.next(), packet))
			continue
		}
		select {
		case h.packets <- bytes.Clone(packet):
		default:
		}
	}
}
