package appliance

import (
	"context"
	"net/netip"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// lastReport is a StatusWriter that only remembers.
type lastReport struct {
	atomic.Pointer[exposure.FleetReport]
}

func (*lastReport) Run(context.Context, func()) error { return nil }

func (l *lastReport) Record(report exposure.FleetReport) []exposure.Problem {
	l.Store(&report)
	return nil
}

func TestAHomeNodeThatFailsHoldsUpNoOther(t *testing.T) {
	var spec exposure.Spec
	forward := func(origin exposure.Origin) exposure.Site {
		pool := spec.Pools.Add(exposure.EndpointAt(netip.MustParseAddrPort("127.0.0.1:9")))
		return exposure.Site{Listeners: []exposure.Listener{exposure.Forward(origin, exposure.TCP, 80, pool, "")}}
	}
	db := exposure.Origin{Object: "service/shop/db"}
	spec.Objects = []exposure.Object{{Origin: db, Name: exposure.Name{Label: "db"}, Site: forward(db)}}
	spec.Expose(forward(exposure.Origin{Field: "--tcp"}))
	cfg, writer := configFor(t, startTailnet(t, tailnet.Options{})), new(lastReport)
	cfg.Placement, cfg.Sources, cfg.StatusWriter = exposure.Placement{NodePerObject: true, MaxNodes: 1}, []Source{Fixed(spec)}, writer
	must(t, os.WriteFile(filepath.Join(cfg.Node.StateDir, "tailscaled.state"), []byte(`{"_machinekey": "anVuaw=="}`), 0o600))

	r := start(t, cfg)
	r.awaitProblem(exposure.NodeFailed)
	eventually(t, "the process is ready", func() bool { return r.fleet.snapshot().Ready })
	if writer.Load().Nodes[exposure.Home].Follower {
		t.Error("the statuses are left to a leader, and there is none")
	}
}
