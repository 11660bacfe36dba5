package appliance

import (
	"context"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/tsappliance/tsappliance/dataplane"
	"github.com/tsappliance/tsappliance/internal/admin"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestMain(m *testing.M) {
	upstream.Isolate()
	goleak.VerifyTestMain(m)
}

const patience = time.Minute

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !ok(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func startTailnet(t *testing.T, opts tailnet.Options) *tailnet.Tailnet {
	t.Helper()
	network, err := tailnet.Start(opts)
	must(t, err)
	t.Cleanup(func() { must(t, network.Close()) })
	return network
}

// rig is an appliance in this process.
type rig struct {
	*Appliance
	t    *testing.T
	logs *observer.ObservedLogs
	stop func() error
}

func configFor(t *testing.T, network *tailnet.Tailnet) Config {
	return Config{
		Sources: []Source{Fixed(exposure.Spec{})}, Node: node.Config{ControlURL: network.URL, StateDir: t.TempDir()},
		Limits: dataplane.DefaultLimits(), ResolveInterval: time.Second, AdminAddr: "127.0.0.1:0",
	}
}

func fromChannel(specs <-chan exposure.Spec) Source {
	return func(ctx context.Context, publish func(exposure.Spec)) error {
		for {
			select {
			case spec := <-specs:
				publish(spec)
			case <-ctx.Done():
				return nil
			}
		}
	}
}

func start(t *testing.T, cfg Config) *rig {
	t.Helper()
	core, logs := observer.New(zap.DebugLevel)
	cfg.Logger = zap.New(core)
	a, err := New(cfg)
	must(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- a.Run(ctx) }()
	r := &rig{a, t, logs, sync.OnceValue(func() error { cancel(); return <-done })}
	t.Cleanup(func() {
		if err := r.stop(); err != nil {
			t.Errorf("Run: %v", err)
		}
		if t.Failed() {
			for _, entry := range logs.Filter(func(e observer.LoggedEntry) bool { return e.Level > zap.DebugLevel }).All() {
				t.Log(entry.Message, entry.ContextMap())
			}
		}
	})
	return r
}

func (r *rig) awaitReady() netip.Addr {
	r.t.Helper()
	var now admin.Snapshot
	eventually(r.t, "the appliance is ready", func() bool { now = r.fleet.snapshot(); return now.Ready })
	return now.Nodes[0].Plan.Addrs[0]
}

func (r *rig) problem(reason exposure.Reason) (exposure.Problem, bool) {
	problems := r.fleet.snapshot().Problems
	if i := slices.IndexFunc(problems, func(p exposure.Problem) bool { return p.Reason == reason }); i >= 0 {
		return problems[i], true
	}
	return exposure.Problem{}, false
}

func (r *rig) awaitProblem(reason exposure.Reason) (p exposure.Problem) {
	r.t.Helper()
	eventually(r.t, "it reports "+string(reason), func() (ok bool) { p, ok = r.problem(reason); return ok })
	return p
}

// adminPage fetches an admin page under the given Host header, or the usual one.
func (r *rig) adminPage(path, host string) (int, string) {
	r.t.Helper()
	req, err := http.NewRequestWithContext(r.t.Context(), http.MethodGet, "http://"+r.Addr().String()+path, nil)
	must(r.t, err)
	req.Host, req.Close = host, true
	resp, err := http.DefaultTransport.RoundTrip(req)
	must(r.t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	must(r.t, err)
	return resp.StatusCode, string(body)
}
