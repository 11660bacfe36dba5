package serve

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"syscall"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// routeTwoTeams has team a hold each request open once it has begun its answer, and team b answer at once.
func (r *rig) routeTwoTeams() {
	holding := rule("", "/a", startBackend(r.t, func(w http.ResponseWriter, req *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-req.Context().Done()
	}))
	answering := rule("", "/b", startBackend(r.t, reporter("b")))
	holding.Origin.Object, answering.Origin.Object = "ingress/a/web", "ingress/b/web"
	answering.Reach.Funnel = []string{"/"}
	r.route(holding, answering)
}

// holdRequests opens requests for team a until one is refused or gives way.
func (r *rig) holdRequests() (held []*rawConn) {
	for before := r.gaveWay(); r.gaveWay() == before; {
		c := r.dial(viaTailnet)
		_, _ = io.WriteString(c, "GET /a HTTP/1.1\r\nHost: "+fqdn+"\r\n\r\n") // a refusal shows in the read
		resp, err := http.ReadResponse(c.in, nil)                             //nolint:bodyclose // the connection is closed with the test
		if err != nil || resp.StatusCode != http.StatusOK {
			break
		}
		held = append(held, c)
	}
	return held
}

func (r *rig) gaveWay() float64 {
	return testutil.ToFloat64(r.metrics.refused.WithLabelValues("gave_way"))
}

func TestOneNamespacesRequestsGiveWayToAnothers(t *testing.T) {
	for name, tune := range map[string]func(*Options){
		"requests": func(o *Options) { o.MaxRequests = 10 },
		"memory": func(o *Options) {
			o.Memory = limit.NewBudget(16 << 20)
			o.Dialer.Memory = o.Memory
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, tune)
			r.routeTwoTeams()
			kept := r.dial(viaTailnet)
			want := func(c *rawConn) {
				t.Helper()
				if code, _ := c.get(fqdn, "/b", ""); code != http.StatusOK {
					t.Fatalf("team b got %d", code)
				}
			}
			want(kept)
			for range 3 {
				r.holdRequests()
				want(kept)
				want(r.dial(viaTailnet))
				want(r.dial(viaFunnel))
			}
			waitFor(t, "team a to give way", func() bool { return r.gaveWay() > 0 })
		})
	}
}

func TestARequestThatGivesWayIsResetAndLeavesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *Options) { o.MaxRequests = 2 })
	r.routeTwoTeams()
	held := r.holdRequests()
	r.dial(viaTailnet).get(fqdn, "/b", "")
	if _, err := io.ReadAll(held[1].in); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("its client got %v", err)
	}
	waitFor(t, "only the older request to be left", func() bool { return len(r.inFlight.list()) == 1 && r.closing.Load() == 0 })
}

func TestOneVisitorCannotTakeAllOfFunnel(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.funnelConns = limit.NewQuota(4, 4)
	r.routeTwoTeams()
	for range 4 {
		near, far := net.Pipe()
		t.Cleanup(func() { _ = near.Close() })
		r.ServeFunnel(pipeAt{far, r.ln.Addr()}, netip.MustParseAddrPort("198.51.100.1:1234"), addrPort(r.ln.Addr()).Port())
	}
	if code, _ := r.dial(viaFunnel).get(fqdn, "/b", ""); code != http.StatusOK {
		t.Errorf("another visitor got %d", code)
	}
}
