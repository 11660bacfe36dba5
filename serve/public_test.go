package serve

import (
	"net"
	"net/http"
	"net/netip"
	"testing"
)

// pipeAt is a connection that needs no descriptor.
type pipeAt struct {
	net.Conn
	local net.Addr
}

func (c pipeAt) LocalAddr() net.Addr { return c.local }

func TestTheInternetCannotStarveTheCluster(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	open := rule("", "/", startBackend(t, reporter("app")))
	open.Reach.Funnel, open.Reach.Cluster = []string{"/"}, true
	r.route(open)
	for range maxPublicConns + 1 {
		near, far := net.Pipe()
		t.Cleanup(func() { _ = near.Close() })
		r.ServeFunnel(pipeAt{far, r.ln.Addr()}, netip.MustParseAddrPort("203.0.113.7:1234"), addrPort(r.ln.Addr()).Port())
	}
	if got := r.funnelConns.Used(); got < maxPublicConns {
		t.Fatalf("only %d visitors are connected", got)
	}
	if code, _ := r.dial(viaCluster).get(fqdn, "/", ""); code != http.StatusOK {
		t.Errorf("a caller in the cluster got %d", code)
	}
}

func TestFunnelLeavesRoomForOtherRequests(t *testing.T) {
	t.Parallel()
	const limit = 10
	f := newInFlight(Options{MaxRequests: limit, MaxRequestsPerClient: 1000}, newMetrics(nil).inFlight)
	var taken []*exchange
	for range limit {
		if x := (&exchange{caller: &caller{via: viaFunnel}}); f.add(x) {
			taken = append(taken, x)
		}
	}
	inside := &exchange{caller: &caller{via: viaCluster, addr: netip.MustParseAddrPort("10.0.0.1:1")}}
	if len(taken) != limit/2 || !f.add(inside) {
		t.Fatalf("Funnel has %d of %d, or the cluster was refused", len(taken), limit)
	}
	f.remove(taken[0])
	if !f.add(taken[0]) {
		t.Error("its place was not given back")
	}
}
