package serve

import (
	"io"
	"net/http"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

func newBudgetedRig(t *testing.T) (*rig, *limit.Budget) {
	memory := limit.NewBudget(256 << 20)
	// The rig's own cleanup comes first.
	t.Cleanup(func() { waitFor(t, "everything to be given back", func() bool { return memory.Used() == 0 }) })
	return newRig(t, func(o *Options) { o.Memory, o.Dialer.Memory = memory, memory }), memory
}

func TestRefusalsForMemory(t *testing.T) {
	t.Parallel()
	r, memory := newBudgetedRig(t)
	published := rule("", "/", startBackend(t, reporter("app")))
	published.Reach.Funnel = []string{"/"}
	r.route(published)
	want := func(c *rawConn, want int) {
		t.Helper()
		if code, _ := c.get(fqdn, "/", ""); code != want {
			t.Errorf("got %d, want %d", code, want)
		}
	}
	inside, outside := r.dial(viaTailnet), r.dial(viaFunnel)
	want(outside, http.StatusOK)
	others := memory.Open(0, 0)
	defer others.Close()

	others.Set(int(memory.Size() / 8 * 7))
	want(outside, http.StatusServiceUnavailable)
	want(inside, http.StatusOK)

	others.Set(int(memory.Size()))
	want(inside, http.StatusServiceUnavailable)
	if _, err := r.dial(viaTailnet).in.ReadByte(); err == nil {
		t.Error("a new connection was served")
	}
	if got := testutil.ToFloat64(r.metrics.refused.WithLabelValues("memory_limit")); got != 3 {
		t.Errorf("%v refusals were counted", got)
	}

	others.Set(0)
	want(r.dial(viaTailnet), http.StatusOK)
}

func TestHTTP2WindowIsChargedOnlyWhileTheBackendIsPaused(t *testing.T) {
	t.Parallel()
	const size = 1_000_000
	r, memory := newBudgetedRig(t)
	b := newRawBackend(r)
	startH2Upload(r.dial(viaTailnet), size, false)
	_, req := b.accept()
	charged := func() bool { return memory.Used() > wideUploadWindow }
	waitFor(t, "the window to be charged", charged)
	_, err := io.CopyN(io.Discard, req.Body, size)
	must(t, err)
	waitFor(t, "the charge to end", func() bool { return !charged() })
}
