package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/admin/page"
	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// askTimeout bounds the time in which the nodes are asked for one answer.
const askTimeout = 2 * time.Second

// Status reports what the process is doing, and what the other pods are.
func (s *Server) Status(ctx context.Context) exposure.Status {
	now := s.now()
	status := s.ownStatus(ctx, now)
	if len(now.Pods) > 0 {
		addOtherPods(ctx, &status, now)
		status.Apps = joinApps(status.Apps, now.PodOf)
	}
	return status
}

func (s *Server) ownStatus(ctx context.Context, now Snapshot) exposure.Status {
	status := exposure.Status{
		Version: s.opts.Version, Ready: now.Ready, Engine: now.Engine, Leader: now.Leader,
		Addresses: []netip.Addr{}, VIPs: []exposure.VIPStatus{}, Exposures: []exposure.Exposure{}, Peers: []exposure.Peer{},
		Problems: append([]exposure.Problem{}, now.Problems...), Apps: s.apps(now),
	}
	if now.NodePerObject {
		status.Nodes = []exposure.NodeStatus{}
	}
	for _, n := range now.Nodes {
		status.VIPs = append(status.VIPs, n.Plan.VIPStatuses()...)
		status.Exposures = append(status.Exposures, n.Plan.Exposures()...)
		own := s.nodeStatus(ctx, n, now.podName())
		if n.Object != exposure.Home {
			status.Nodes = append(status.Nodes, own)
			continue
		}
		status.Hostname, status.FQDN, status.Addresses, status.Peers = own.Hostname, own.FQDN, own.Addresses, own.Peers
		status.Firewall = n.Firewall
	}
	status.Nodes = append(status.Nodes, now.Gone...)
	return status
}

func (s *Server) nodeStatus(ctx context.Context, n Node, pod string) exposure.NodeStatus {
	status := exposure.NodeStatus{
		Object: n.Object, Objects: n.Objects, Hostname: n.Plan.Hostname, Pod: pod,
		Addresses: append([]netip.Addr{}, n.Plan.Addrs...), Ready: n.Ready, Peers: []exposure.Peer{},
	}
	if len(n.Plan.Addrs) > 0 {
		status.FQDN = n.Plan.FQDN
	}
	if n.Live == nil {
		return status
	}
	var err error
	status.Peers, err = n.Live.Peers(ctx)
	if err != nil {
		s.opts.Logger.Debug("list peers", zap.String("node", n.Object), zap.Error(err))
	}
	return status
}

func (s *Server) status(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), askTimeout)
	defer cancel()
	w.Header().Set("Content-Type", "application/json")
	writeStatus(console.JSON{To: w}, s.Status(ctx))
}

// writeStatus encodes one exposure at a time. Many may share a long list of endpoints, and the
// whole text would then take far more memory than the Plan. Writes fail only if the caller has gone.
func writeStatus(w io.Writer, status exposure.Status) {
	const key = `"exposures":[`
	exposures := status.Exposures
	status.Exposures = []exposure.Exposure{}
	text, _ := json.Marshal(status)
	before, after, _ := bytes.Cut(text, []byte(key))
	fmt.Fprintf(w, "%s%s", before, key)
	encoder := json.NewEncoder(w)
	for i, e := range exposures {
		if i > 0 {
			fmt.Fprint(w, ",")
		}
		_ = encoder.Encode(e)
	}
	fmt.Fprintf(w, "%s\n", after)
}

func (s *Server) showPage(w http.ResponseWriter, r *http.Request) {
	s.drawPage(w, r, func(p exposure.Problem) exposure.Problem { return p })
}

// drawPage shows each Problem as fit returns it.
func (s *Server) drawPage(w http.ResponseWriter, r *http.Request, fit func(exposure.Problem) exposure.Problem) {
	ctx, cancel := context.WithTimeout(r.Context(), askTimeout)
	defer cancel()
	now := s.now()
	shown := s.ownPage(ctx, now)
	if len(now.Pods) > 0 {
		drawOtherPods(ctx, &shown, now)
	}
	shown.Problems = slices.Clone(shown.Problems)
	for i, p := range shown.Problems {
		shown.Problems[i] = fit(p)
	}
	if err := page.Serve(w, shown); err != nil {
		s.opts.Logger.Debug("show the page", zap.Error(err))
	}
}

func (s *Server) ownPage(ctx context.Context, now Snapshot) page.Snapshot {
	shown := page.Snapshot{Version: s.opts.Version, Ready: now.Ready, Taken: time.Now(), Problems: now.Problems, EndpointNews: now.EndpointNews, Apps: s.apps(now)}
	for _, n := range now.Nodes {
		node := page.Node{
			NodeStatus: s.nodeStatus(ctx, n, now.podName()), VIPs: n.Plan.VIPStatuses(), Exposures: n.Plan.Details(),
			Certificates: n.Expiries.leaves, KeyExpiry: n.Expiries.key,
		}
		if n.Live != nil {
			node.Traffic = n.Live.Traffic()
		}
		shown.Nodes = append(shown.Nodes, node)
	}
	for _, gone := range now.Gone {
		shown.Nodes = append(shown.Nodes, page.Node{NodeStatus: gone})
	}
	return shown
}
