package appliance

import (
	"context"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/admin/page"
)

func (a *Appliance) showPage(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), 2*time.Second)
	defer cancel()
	v := a.nodes.readiness()
	snapshot := page.Snapshot{Version: a.cfg.Version, Ready: v.ready, Taken: time.Now(), Problems: v.allProblems(), Down: *a.down.Load()}
	for object, node := range v.eachNode {
		snapshot.Nodes = append(snapshot.Nodes, node.pageNode(ctx, object))
	}
	for _, gone := range v.goneNodes(ctx) {
		snapshot.Nodes = append(snapshot.Nodes, page.Node{NodeStatus: gone})
	}
	if err := page.Serve(w, snapshot); err != nil {
		a.log.Debug("show the page", zap.Error(err))
	}
}

func (v *view) pageNode(ctx context.Context, object string) page.Node {
	shown := page.Node{
		NodeStatus: v.nodeStatus(ctx, object), VIPs: v.plan.VIPStatuses(), Exposures: v.plan.Details(),
		Certificates: v.expiries.leaves, KeyExpiry: v.expiries.key,
	}
	if v.from != nil {
		shown.Traffic = v.from.traffic.Load().samples
	}
	return shown
}
