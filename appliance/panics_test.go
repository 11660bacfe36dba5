package appliance

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// nodeMatching has one rule with a pattern. A source would refuse one that makes the node's loop panic.
func nodeMatching(name, pattern string, pool exposure.PoolID) exposure.ObjectNode {
	n := exposure.ObjectNode{Object: "ingress/a/" + name, Node: exposure.Node{Hostname: name}}
	n.Sites = []exposure.Site{{Listeners: []exposure.Listener{{Kind: exposure.KindHTTP, Port: 80, Rules: []exposure.Rule{{
		Origin: exposure.Origin{Object: n.Object}, Match: exposure.Match{Kind: exposure.Pattern, Path: pattern},
		Action: exposure.ProxyTo(exposure.Backend{Pool: pool}),
	}}}}}}
	return n
}

func TestAPanicEndsOnlyItsNode(t *testing.T) {
	t.Parallel()
	cfg, specs := configFor(t, startTailnet(t, tailnet.Options{})), make(chan exposure.Spec)
	cfg.PerObject = &nodeset.Config{ForgetAfter: day}
	cfg.Source = func(ctx context.Context, publish func(exposure.Spec)) error {
		for {
			select {
			case spec := <-specs:
				publish(spec)
			case <-ctx.Done():
				return nil
			}
		}
	}
	r := start(t, cfg)
	backend, err := exposure.ParseEndpoint("127.0.0.1:9")
	must(t, err)
	publish := func(pattern string) {
		var spec exposure.Spec
		pool := spec.Pools.Add(backend)
		spec.Nodes = []exposure.ObjectNode{nodeMatching("sound", "/", pool), nodeMatching("frail", pattern, pool)}
		specs <- spec
	}
	await := func(name, what string, is func(*view) bool) (v *view) {
		t.Helper()
		eventually(t, name+" "+what, func() bool {
			v = r.nodes.readiness().nodes["ingress/a/"+name]
			return v != nil && is(v)
		})
		return v
	}
	ready := func(v *view) bool { return v.ready }

	publish("/")
	sound, frail := await("sound", "is ready", ready), await("frail", "is ready", ready)
	publish("(")
	await("frail", "has failed", func(v *view) bool {
		return slices.ContainsFunc(v.problems, func(p exposure.Problem) bool { return p.Reason == exposure.NodeFailed })
	})
	if _, body := r.adminPage("/metrics", ""); !strings.Contains(body, `tsappliance_panics_total{scope="node"} `) ||
		strings.Contains(body, `tsappliance_panics_total{scope="node"} 0`) {
		t.Error("the panic was not counted")
	}
	publish("/")
	if again := await("frail", "is ready again", ready); !slices.Equal(again.plan.Addrs, frail.plan.Addrs) {
		t.Errorf("it came back as %v, not %v", again.plan.Addrs, frail.plan.Addrs)
	}
	if await("sound", "is still ready", ready).from != sound.from {
		t.Error("the other node was started again too")
	}
}
