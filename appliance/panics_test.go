package appliance

import (
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// objectMatching has one rule with a pattern. A source would refuse one that makes the node's loop panic.
func objectMatching(name, pattern string, pool exposure.PoolID) exposure.Object {
	o := exposure.Object{Origin: exposure.Origin{Object: "ingress/a/" + name}, Name: exposure.Name{Label: name}}
	o.Site.Listeners = []exposure.Listener{{Kind: exposure.KindHTTP, Port: 80, Rules: []exposure.Rule{{
		Origin: o.Origin, Match: exposure.Match{Kind: exposure.Pattern, Path: pattern}, Action: exposure.ProxyTo(exposure.Backend{Pool: pool}),
	}}}}
	return o
}

func TestAPanicEndsOnlyItsNode(t *testing.T) {
	t.Parallel()
	cfg, specs := configFor(t, startTailnet(t, tailnet.Options{})), make(chan exposure.Spec)
	cfg.Placement, cfg.ForgetAfter = exposure.Placement{NodePerObject: true, MaxNodes: 2}, day
	cfg.Sources = []Source{fromChannel(specs)}
	r := start(t, cfg)
	backend, err := exposure.ParseEndpoint("127.0.0.1:9")
	must(t, err)
	publish := func(pattern string) {
		var spec exposure.Spec
		pool := spec.Pools.Add(backend)
		spec.Objects = []exposure.Object{objectMatching("sound", "/", pool), objectMatching("frail", pattern, pool)}
		specs <- spec
	}
	await := func(name, what string, is func(*nodeState) bool) (v *nodeState) {
		t.Helper()
		eventually(t, name+" "+what, func() bool {
			v = r.fleet.state.Load().nodes["ingress/a/"+name]
			return v != nil && is(v)
		})
		return v
	}
	ready := func(v *nodeState) bool { return v.Ready }

	publish("/")
	sound, frail := await("sound", "is ready", ready), await("frail", "is ready", ready)
	publish("(")
	await("frail", "has failed", func(v *nodeState) bool {
		return slices.ContainsFunc(v.problems, func(p exposure.Problem) bool { return p.Reason == exposure.NodeFailed })
	})
	if _, body := r.adminPage("/metrics", ""); !strings.Contains(body, `tsappliance_panics_total{scope="node"} `) ||
		strings.Contains(body, `tsappliance_panics_total{scope="node"} 0`) {
		t.Error("the panic was not counted")
	}
	publish("/")
	if again := await("frail", "is ready again", ready); !slices.Equal(again.Plan.Addrs, frail.Plan.Addrs) {
		t.Errorf("it came back as %v, not %v", again.Plan.Addrs, frail.Plan.Addrs)
	}
	if await("sound", "is still ready", ready).Live != sound.Live {
		t.Error("the other node was started again too")
	}
}
