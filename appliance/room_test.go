package appliance

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestWhichNodesFit(t *testing.T) {
	const budget = 200 << 20
	some := func(count int, c candidate) []candidate { return slices.Repeat([]candidate{c}, count) }
	waiting, joined := candidate{peers: unknownPeers}, func(peers int) candidate { return candidate{runs: true, peers: peers} }
	for name, c := range map[string]struct {
		candidates []candidate
		// from and to are the positions of those that are left out.
		from, to int
	}{
		"few start before any has joined":        {some(25, waiting), 1, 25},
		"a small tailnet has room for many":      {slices.Concat(some(32, joined(32)), some(38, waiting)), 33, 70},
		"they join a few at a time":              {slices.Concat(some(2, joined(5)), some(68, waiting)), 11, 70},
		"a large one has room for few":           {slices.Concat(some(6, joined(1000)), some(19, waiting)), 7, 25},
		"one that runs comes before an earlier":  {slices.Concat(some(1, waiting), some(7, joined(1000))), 0, 1},
		"those that run go on as peers come":     {some(7, joined(1300)), 0, 0},
		"the last stop before all are killed":    {some(7, joined(2000)), 4, 7},
		"one that was stopped stays so":          {slices.Concat(some(2, joined(5)), some(1, candidate{peers: 20000})), 2, 3},
		"the first runs whatever it costs":       {some(2, joined(50000)), 1, 2},
		"one that cannot join holds up no other": {slices.Concat(some(2, joined(unknownPeers)), some(1, waiting)), 0, 0},
	} {
		var want []string
		for i := range c.candidates {
			c.candidates[i].id = fmt.Sprint(i)
			if c.from <= i && i < c.to {
				want = append(want, fmt.Sprint(i))
			}
		}
		if got := fit(c.candidates, budget).left; !slices.Equal(got, want) {
			t.Errorf("%s: %v are left out, want %v", name, got, want)
		}
	}
}

// settle starts nodes that see each other and so many more, for as long as some fit.
func settle(nodes, others int, memoryLimit int64) fitting {
	for running := 0; ; {
		candidates := slices.Concat(
			slices.Repeat([]candidate{{id: "app", runs: true, peers: others + running - 1}}, running),
			slices.Repeat([]candidate{{id: "app", peers: unknownPeers}}, nodes-running))
		fitted := fit(candidates, limit.SizeUnder(memoryLimit))
		if fitted.settled {
			return fitted
		}
		running = nodes - len(fitted.left)
	}
}

func TestTheMemoryThatIsAskedForIsEnough(t *testing.T) {
	const nodes, memoryLimit = 70, 256 << 20
	for _, peers := range []int{1, 100, 1000, 5000} {
		more := memoryToAdd(memoryLimit, settle(nodes, peers, memoryLimit).wanted)
		leftWith := func(more int64) int { return len(settle(nodes, peers, memoryLimit+more).left) }
		if leftWith(more) > 0 || leftWith(more-2*adviceStep) == 0 {
			t.Errorf("with %d peers, %d MiB more is too little or too much", peers, more>>20)
		}
	}
}

func TestANodeThatDoesNotFitIsRefused(t *testing.T) {
	t.Parallel()
	network := startTailnet(t, tailnet.Options{})
	admin := tailnet.NewAdmin(network)
	admin.AddOfflinePeers(50) // a node then costs 4.8 MiB, and 12 MiB are there for them
	specs := make(chan exposure.Spec, 1)
	var revision uint64
	publish := func(names ...string) {
		revision++
		spec := exposure.Spec{Revision: revision}
		for _, name := range names {
			spec.Objects = append(spec.Objects, respondingObject(name))
		}
		specs <- spec
	}
	cfg := configFor(t, network)
	cfg.Sources, cfg.Placement, cfg.MemoryLimit = []Source{fromChannel(specs)}, exposure.Placement{NodePerObject: true, MaxNodes: 10}, 64<<20
	r := start(t, cfg)
	await := func(refused string, serving ...string) {
		t.Helper()
		eventually(t, fmt.Sprint("only ", serving, " serve"), func() bool {
			state := r.fleet.state.Load()
			p, _ := r.problem(exposure.NotEnoughMemory)
			isMissing := func(name string) bool {
				n := state.nodes[objectOf(name)]
				return n == nil || !n.Ready || n.revision != revision
			}
			return state.ready && len(state.nodes) == len(serving) && !slices.ContainsFunc(serving, isMissing) && p.Object == objectOf(refused)
		})
	}
	publish("a", "b", "c")
	await("c", "a", "b")
	if p, _ := r.problem(exposure.NotEnoughMemory); !strings.HasPrefix(p.Cure, "add 32 MiB") {
		t.Errorf("the Problem is %v", p)
	}
	if left := r.fleet.memory.Size(); left > 7<<20 || left < 4<<20 {
		t.Errorf("the traffic has %d bytes", left)
	}
	publish("c", "a", "b")
	await("c", "a", "b")
	publish("c", "a", "d")
	await("d", "a", "c")
	publish("c", "a")
	admin.AddOfflinePeers(250)
	await("c", "a") // a has run longer
}

func objectOf(name string) string { return "ingress/default/" + name }

func respondingObject(name string) exposure.Object {
	origin := exposure.Origin{Object: objectOf(name)}
	listener := exposure.Listener{Port: 80, Kind: exposure.KindHTTP, Rules: []exposure.Rule{{Origin: origin, Action: exposure.Respond{}}}}
	return exposure.Object{Origin: origin, Name: exposure.Name{Label: name}, Site: exposure.Site{Listeners: []exposure.Listener{listener}}}
}
