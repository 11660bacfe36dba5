package bench

import (
	"errors"
	"testing"

	"github.com/tsappliance/tsappliance/bench/link"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// divert sends the client's traffic with the given hosts over the wire, until undo.
func (r *rig) divert(b *testing.B, hosts ...*lab.Host) (undo func()) {
	b.Helper()
	route := func(verb string) {
		for _, h := range hosts {
			r.client.Command(b, "ip", "route", verb, wanAddr(b, h).String(), "via", r.wire.addr.String())
			h.Command(b, "ip", "route", verb, r.wire.client.String(), "via", r.wire.addr.String())
		}
	}
	route("add")
	return func() { route("del") }
}

// onPath puts path between the client and the proxies, until undo. The way to the relay is longer
// still: a node that doubts its direct path uses both, and would otherwise find a short cut.
func (r *rig) onPath(b *testing.B, path link.Path, proxies ...*proxy) (undo func()) {
	b.Helper()
	hosts := []*lab.Host{r.Hub()}
	for _, p := range proxies {
		hosts = append(hosts, p.pod.Host)
	}
	r.wire.setDirect(link.Path{})
	r.wire.setRelay(link.Path{})
	undo = r.divert(b, hosts...)
	for _, p := range proxies {
		p.wantNothingRelayed(b)
	}
	r.wire.setDirect(path)
	path.RoundTrip += 40 * ms
	r.wire.setRelay(path)
	return undo
}

// wantNothingRelayed waits until the proxy too trusts the direct path. A ping shows only that the
// client does.
func (p *proxy) wantNothingRelayed(b *testing.B) {
	b.Helper()
	lab.WaitFor(b, p.name+" to leave the relay", func() error {
		before := p.wire.traffic().relayed
		err := p.exchangeByte(b.Context())
		if err == nil && p.wire.traffic().relayed != before {
			return errors.New("it still sends through the relay")
		}
		return err
	})
}
