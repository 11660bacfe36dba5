package tailnet

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/types/key"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// offlineAfter is how long a node may be without a map stream and still be sent
// the traffic of a Service or a route. A node that only reconnects is back well before.
const offlineAfter = 2 * time.Second

// member is what the control server itself does not keep of a node.
type member struct {
	key      key.NodePublic
	hostname string
	approved []netip.Prefix
	// leaving holds the routes that it has withdrawn, and until when clients keep them.
	leaving map[netip.Prefix]time.Time

	streams  int
	lastSeen time.Time

	// hash is from the node's Hostinfo. While its report has another, it is asked.
	hash   string
	report tailcfg.C2NVIPServicesResponse
	asking bool

	// routes and vips are what the control server was last told.
	routes []netip.Prefix
	vips   tailcfg.ServiceIPMappings
	// standby holds the approved routes for which another node is primary.
	standby []netip.Prefix
}

func (m *member) online() bool { return m.streams > 0 || time.Since(m.lastSeen) < offlineAfter }

// member needs t.mu.
func (t *Tailnet) member(node key.NodePublic) *member {
	if t.members[node] == nil {
		t.members[node] = &member{key: node, leaving: map[netip.Prefix]time.Time{}}
	}
	return t.members[node]
}

// change runs edit under the lock, and tells the nodes what follows from it.
func (t *Tailnet) change(edit func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	edit()
	t.publish()
}

func (t *Tailnet) onMapRequest(req *tailcfg.MapRequest) (done func()) {
	// A streaming request repeats the Hostinfo that it started with.
	if req.Stream {
		t.change(func() { t.member(req.NodeKey).streams++ })
		return func() { t.change(func() { t.endStream(t.member(req.NodeKey)) }) }
	}
	if req.Hostinfo != nil {
		t.change(func() { t.noteHostinfo(t.member(req.NodeKey), req.Hostinfo) })
	}
	return nil
}

func (t *Tailnet) endStream(m *member) {
	m.streams--
	m.lastSeen = time.Now()
	t.publishAfter(offlineAfter)
}

// publishAfter needs t.mu.
func (t *Tailnet) publishAfter(delay time.Duration) {
	if t.ctx.Err() != nil {
		return
	}
	t.wg.Go(func() {
		if retry.Sleep(t.ctx, delay, nil) {
			t.change(func() {})
		}
	})
}

// approveOffered approves the routes that m offers, and starts the move away from the others.
func (t *Tailnet) approveOffered(m *member, offered []netip.Prefix) {
	withdrawn := slices.DeleteFunc(m.approved, func(route netip.Prefix) bool { return slices.Contains(offered, route) })
	for _, route := range withdrawn {
		m.leaving[route] = time.Now().Add(t.moveDelay)
	}
	if len(withdrawn) > 0 {
		t.publishAfter(t.moveDelay)
	}
	m.approved = slices.Clone(offered)
}

// lingering returns the withdrawn routes that clients still send to m, and forgets the rest.
func (m *member) lingering() []netip.Prefix {
	maps.DeleteFunc(m.leaving, func(route netip.Prefix, until time.Time) bool {
		return !time.Now().Before(until) || slices.Contains(m.approved, route)
	})
	return slices.SortedFunc(maps.Keys(m.leaving), netip.Prefix.Compare)
}

func (t *Tailnet) noteHostinfo(m *member, info *tailcfg.Hostinfo) {
	m.hostname, m.hash, m.lastSeen = info.Hostname, info.ServicesHash, time.Now()
	if t.autoApprove {
		t.approveOffered(m, info.RoutableIPs)
	}
	switch {
	case m.hash == "":
		m.report = tailcfg.C2NVIPServicesResponse{}
	case m.hash != m.report.ServicesHash && !m.asking && t.ctx.Err() == nil:
		m.asking = true
		t.wg.Go(func() { t.follow(m) })
	}
}

// follow asks a node for its Services until the answer agrees with its Hostinfo.
func (t *Tailnet) follow(m *member) {
	for again := true; again; again = again && retry.Sleep(t.ctx, 50*time.Millisecond, nil) {
		report, err := t.askServices(m.key)
		t.change(func() {
			if err == nil && m.hash != "" {
				m.report = report
			}
			m.asking = m.hash != m.report.ServicesHash
			again = m.asking
		})
	}
}

func (t *Tailnet) askServices(node key.NodePublic) (report tailcfg.C2NVIPServicesResponse, err error) {
	// A question that was sent down a stream as it ended is never answered.
	ctx, cancel := context.WithTimeout(t.ctx, 2*time.Second)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "/vip-services", nil)
	if err != nil {
		return report, err
	}
	// The body can be read only during the callback, which rules out NodeRoundTripper.
	var answer tailcfg.C2NVIPServicesResponse
	decoded := make(chan error, 1)
	if err := t.Control.SendC2N(node, req, func(resp *http.Response) {
		decoded <- errors.Join(json.NewDecoder(resp.Body).Decode(&answer), resp.Body.Close())
	}); err != nil {
		return report, err
	}
	select {
	case err := <-decoded:
		return answer, err
	case <-ctx.Done():
		return report, ctx.Err()
	}
}
