package serve

import (
	"io"
	"net/http"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

func panics() float64 { return testutil.ToFloat64(contain.Panics.WithLabelValues("connection")) }

// trap panics while it is set.
type trap struct{ atomic.Bool }

func (t *trap) step() {
	if t.Load() {
		panic("a trap")
	}
}

// It is not parallel, since all Servers count their panics together.
func TestAPanicEndsOnlyItsConnection(t *testing.T) {
	var inDial, inRead trap
	memory := limit.NewBudget(1 << 30)
	r := newRig(t, func(o *Options) {
		o.Memory, o.Dialer.Memory = memory, memory
		o.Dialer.Forbids = func(exposure.Protocol, netip.AddrPort) bool {
			inDial.step()
			return false
		}
	})
	r.Apply(everyKind(t)(""))
	for place, trap := range map[string]*trap{"dial": &inDial, "read": &inRead} {
		for _, k := range kinds {
			before := panics()
			trap.Store(true)
			if r.answers(k, inRead.step) {
				t.Errorf("%+v was answered despite a panic in its %s", k, place)
			}
			waitFor(t, "the panic to be counted", func() bool { return panics() > before })
			trap.Store(false)
			if !r.answers(k, inRead.step) {
				t.Errorf("%+v got no answer after a panic in a %s", k, place)
			}
			waitFor(t, "all to be given back", func() bool {
				return memory.Used() == 0 && r.inFlight.room.Idle() && r.mirrored.Load() == 0 && r.funnelConns.Idle() && r.clusterConns.Idle()
			})
		}
	}
}

func TestAPanicInARecheckEndsOnlyItsRequest(t *testing.T) {
	t.Parallel()
	var inIdentify trap
	r := newRig(t, func(o *Options) {
		o.Identify = func(_, _ netip.Addr, _ []string) (exposure.Identity, bool) {
			inIdentify.step()
			return exposure.Identity{}, true
		}
	})
	release := make(chan struct{})
	only := rule("", "/", startBackend(t, func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		select {
		case <-release:
		case <-r.Context().Done():
		}
	}))
	only.Reach.Cluster = true
	r.route(only)
	begin := func(by via) io.Reader {
		c := r.dial(by)
		c.send("GET / HTTP/1.1\r\nHost: web\r\n\r\n")
		return c.answer().body
	}
	peer, neighbour := begin(viaTailnet), begin(viaCluster) // nobody asks who the second is
	inIdentify.Store(true)
	if _, err := io.ReadAll(peer); err == nil {
		t.Error("the answer that was broken off looks whole")
	}
	close(release)
	_, err := io.ReadAll(neighbour)
	must(t, err)
}
