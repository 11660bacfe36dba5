package httpclient

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

type deaf struct{}

func (deaf) Interim(int, http.Header) {}
func (deaf) Waiting()                 {}

// busyGroup can afford no connection for one request alone. Its backend answers with the connection's name.
func busyGroup(t *testing.T) *Group {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.WriteString(w, r.RemoteAddr)
	}))
	t.Cleanup(server.Close)
	client := New(&backend.Dialer{Timeout: time.Minute}, limit.Unlimited())
	client.fresh = rate.NewLimiter(0, 0)
	t.Cleanup(func() { client.Keep(nil) })
	addr := netip.MustParseAddrPort(server.Listener.Addr().String())
	return client.Group(exposure.Backend{}, &exposure.PlannedPool{Addrs: []netip.AddrPort{addr}})
}

// carrierOf sends a request, and returns the name of the connection that carried it.
func carrierOf(t *testing.T, g *Group, session *Session, body string) string {
	t.Helper()
	call := &Call{Request: &http.Request{Method: http.MethodGet}, Target: "/", Session: session, Listener: deaf{}}
	if body != "" {
		call.Request.Method, call.Request.ContentLength, call.Body = http.MethodPost, int64(len(body)), strings.NewReader(body)
	}
	defer call.Finish()
	if err := g.Do(call); err != nil {
		t.Fatal(err)
	}
	name, err := io.ReadAll(call)
	if err != nil {
		t.Fatal(err)
	}
	if body != "" {
		<-call.Sent()
	}
	return string(name)
}

func TestAConnectionThatCarriedABodyStaysWithItsSession(t *testing.T) {
	g := busyGroup(t)
	var one, other Session
	first := carrierOf(t, g, &one, "body")
	for range 3 {
		if carrierOf(t, g, &other, "") == first || carrierOf(t, g, &other, "body") == first {
			t.Fatal("another Session got the connection")
		}
		if carrierOf(t, g, &one, "body") != first {
			t.Fatal("the Session did not get its connection again")
		}
	}
	one.Close()
	other.Close()
	if e := g.members.Load().endpoints[0]; len(e.bound) > 0 || len(e.open) > len(e.idle) {
		t.Errorf("%d connections are open, %d of them idle and %d bound", len(e.open), len(e.idle), len(e.bound))
	}
}

func TestASessionKeepsOneSpareForWhenSocketsRunOut(t *testing.T) {
	g := busyGroup(t)
	g.client.fresh = rate.NewLimiter(rate.Inf, 0)
	var session, other Session
	first := carrierOf(t, g, &session, "body")
	if carrierOf(t, g, &session, "body") == first {
		t.Fatal("a request that cannot be repeated took an idle connection")
	}
	e := g.members.Load().endpoints[0]
	if len(e.open) != 1 {
		t.Fatalf("%d connections are open, want 1", len(e.open))
	}
	if e.awaitIdle(&Call{Session: &other}) != nil {
		t.Error("another Session got the spare")
	}
	spare := e.awaitIdle(&Call{Session: &session})
	if spare == nil {
		t.Fatal("the Session did not get its spare")
	}
	spare.close()
}

func TestOnlyARushOfRequestsUsesTheirCallersConnectionAgain(t *testing.T) {
	g := busyGroup(t)
	g.client.fresh = rate.NewLimiter(rate.Inf, 0)
	const ordinary = 3
	g.rush.ordinary = rate.NewLimiter(0, ordinary)
	var one, other Session
	shared := carrierOf(t, g, &other, "")
	var carriers []string
	for range ordinary + 5 {
		carriers = append(carriers, carrierOf(t, g, &one, "body"))
	}
	if distinct := slices.Compact(slices.Clone(carriers)); !slices.Equal(distinct, carriers[:ordinary]) {
		t.Errorf("the requests went over %v", carriers)
	}
	if got := carrierOf(t, g, &other, "body"); got == shared || slices.Contains(carriers, got) {
		t.Error("a caller with no connection of its own took one that others use")
	}
}

func TestAnotherCallersRushLeavesAQuietOneItsNewConnections(t *testing.T) {
	g := busyGroup(t)
	g.client.fresh = rate.NewLimiter(rate.Inf, 0)
	g.rush.ordinary = rate.NewLimiter(0, 0)
	var quiet Session
	first := carrierOf(t, g, &quiet, "body")
	quiet.postedAt.Add(-int64(rushPause))
	if carrierOf(t, g, &quiet, "body") == first {
		t.Error("it has used its idle connection")
	}
}

func TestARushBeginsPastTheOrdinaryRateAndEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRush(false)
		lastOf := func(perSecond time.Duration, length int64) (isRush bool) {
			for range 2 * perSecond {
				time.Sleep(time.Second / perSecond)
				isRush = r.add(&Call{Request: &http.Request{ContentLength: length}})
			}
			return isRush
		}
		got := []bool{lastOf(1000, 100), lastOf(1500, 100), lastOf(900, 100), lastOf(240, 100_000), lastOf(400, 100_000), lastOf(50, 1<<30), lastOf(100, 1<<20)}
		if want := []bool{false, true, false, false, true, false, true}; !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
		r = newRush(true)
		if slow, fast := lastOf(240, 100), lastOf(400, 100); slow || !fast {
			t.Errorf("with TLS, 240 a second are a rush: %v; and 400: %v", slow, fast)
		}
	})
}

func TestSessionsKeepFewConnectionsAndNotForEver(t *testing.T) {
	g := busyGroup(t)
	sessions := make([]Session, maxIdle+5)
	for i := range sessions {
		carrierOf(t, g, &sessions[i], "body")
	}
	e := g.members.Load().endpoints[0]
	if len(e.open) != maxIdle {
		t.Errorf("%d connections are open, want %d", len(e.open), maxIdle)
	}
	for c := range e.bound {
		c.idleUntil = time.Time{}
	}
	e.closeIdle(false)
	if len(e.open) > 0 {
		t.Errorf("%d connections have outlasted their time", len(e.open))
	}
	carrierOf(t, g, &sessions[0], "body")
}
