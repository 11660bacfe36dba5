package kubewatch

import (
	"context"
	"encoding/json"
	"net/netip"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"tailscale.com/net/tsaddr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// contestedAfter is how many writes of one status show that someone else writes it too.
const contestedAfter = 3

// lastWrite keeps the same status from being written again at once: the watch may
// not show it yet, or another controller may be overwriting it.
type lastWrite struct {
	status *manifest.Status
	// version is that of the object before the write.
	version string
	backoff retry.Backoff
	again   time.Time
	writes  int
}

// isFinal reports whether a node's Report is fit for a status. Control being out of reach
// says nothing against an address assigned earlier.
func isFinal(report exposure.Report) bool {
	return !report.Has(exposure.Starting) && (len(report.Plan.Addrs) > 0 || !report.Has(exposure.ControlUnreachable))
}

// writeStatuses compares each object's status with what its node's Report makes of it, and patches those that differ.
func (w *writer) writeStatuses(ctx context.Context, p *pass, subjects []*manifest.Subject, report exposure.FleetReport) {
	home, outcomes := report.Nodes[exposure.Home], report.Outcomes()
	written := map[types.UID]*lastWrite{}
	for _, s := range subjects {
		uid, outcome := s.Value.GetUID(), outcomes[s.StandsAs()]
		node := report.Nodes[outcome.Node]
		if !report.SpeaksFor(s.StandsAs()) {
			continue
		}
		if node.Revision != home.Revision || p.tooNew[outcome.Node] || !isFinal(node) {
			written[uid] = w.written[uid]
			continue
		}
		observed := s.Observed()
		var desired *manifest.Status // nil takes our fields off an object that has stopped being ours
		if s.Exposed || s.IsShared() {
			standing := w.standing(s, node.Plan, outcome, report.Addresses[s.StandsAs()])
			desired = s.Desired(standing)
			w.writeGatewayService(ctx, p, s, standing)
			// An object of another class may have a public address, which must stay.
			if heldByAnother(observed, standing) && !slices.Contains(w.classes, manifest.ClassOf(s.Value)) {
				observed.LoadBalancer, desired.LoadBalancer = nil, nil
			}
		} else if !namesNode(observed, node.Plan.FQDN) && !namesNode(observed, report.StoredNames[s.String()]) && !w.hasWritten(s) {
			continue
		}
		last := w.written[uid]
		if last == nil || !last.status.Equal(desired) || time.Since(last.again) > 10*time.Minute {
			last = &lastWrite{status: desired, backoff: retry.Backoff{Min: 2 * time.Second, Max: 5 * time.Minute}}
		}
		written[uid] = last
		if !observed.Equal(desired) {
			w.writeStatus(ctx, p, s, last)
		}
		if last.writes >= contestedAfter && desired != nil {
			p.problems = append(p.problems, exposure.NewProblem(exposure.Origin{Object: s.String(), Field: "status"}, exposure.StatusNotWritten,
				"something else keeps changing it", "let only one appliance or controller select this object").AsWarning())
		}
	}
	w.written = written
}

func (w *writer) standing(s *manifest.Subject, plan *exposure.Plan, outcome exposure.Outcome, assigned []exposure.VIP) manifest.Standing {
	standing := s.Standing(plan, outcome, assigned)
	isGroups := w.client.Manager() != kube.FieldManager
	if len(outcome.VIPs) == 0 && !outcome.Accepted && isGroups || standing.Name == "" {
		standing.Name = w.client.Manager() // the same whichever replica leads
	}
	return standing
}

// hasWritten reports whether the object's address is ours, where that names no node.
// Only a group has a field manager of its own; without one, memory must do.
func (w *writer) hasWritten(s *manifest.Subject) bool {
	last := w.written[s.Value.GetUID()]
	return len(s.Value.GetManagedFields()) > 0 && (w.client.Manager() != kube.FieldManager || last != nil && last.status.Equal(s.Observed()))
}

func (w *writer) writeStatus(ctx context.Context, p *pass, s *manifest.Subject, last *lastWrite) {
	if s.IsShared() && last.version == s.Value.GetResourceVersion() {
		return // the patch names this version, so another could only fail or change nothing
	}
	if time.Now().After(last.again) {
		err := patchStatus(ctx, w.client, s, last.status)
		if _, isConnector := s.Value.(*manifest.Connector); err == nil && isConnector && last.writes > 0 && last.status != nil {
			err = dropLeftovers(ctx, w.client, s, last.status)
		}
		if apierrors.IsConflict(err) {
			return // the watch is about to show another version
		} else if err != nil {
			w.log.Debug("write status", zap.Stringer("of", s.Ref), zap.Error(err))
			p.fail(statusAccess(s).Explain(err, exposure.StatusNotWritten))
			return
		}
		last.writes++
		last.version, last.again = s.Value.GetResourceVersion(), time.Now().Add(last.backoff.Next())
	}
	p.due = min(p.due, time.Until(last.again))
}

// patchStatus counts an object that has gone, or been replaced, as done. It fails with a conflict
// if a status that others write too has changed since it was read.
func patchStatus(ctx context.Context, client *kube.Client, s *manifest.Subject, status *manifest.Status) error {
	if !s.IsShared() {
		err := kube.Apply(ctx, client, s.Ref, s.Value.GetUID(), status, "status")
		if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
			return nil
		}
		return err
	}
	body, err := json.Marshal(struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Status   *manifest.Status  `json:"status"`
	}{metav1.ObjectMeta{ResourceVersion: s.Value.GetResourceVersion()}, status})
	if err == nil {
		err = client.Patch(ctx, s.Ref, types.MergePatchType, body, "status")
	}
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func statusAccess(s *manifest.Subject) kube.Access {
	return kube.Access{Ref: s.Ref, Subresource: "status", Verbs: []string{"patch"}}
}

// dropLeftovers removes the fields of a Connector's status that s leaves out. An
// apply cannot, if an earlier writer such as the operator owns them.
func dropLeftovers(ctx context.Context, client *kube.Client, o *manifest.Subject, s *manifest.Status) error {
	nulls := map[string]*string{}
	for field, unset := range map[string]bool{
		"dnat": s.DNAT == "", "subnetRoutes": s.SubnetRoutes == "", "hostname": s.Hostname == "", "tailnetIPs": s.TailnetIPs == nil,
	} {
		if unset {
			nulls[field] = nil
		}
	}
	body, err := json.Marshal(map[string]map[string]*string{"status": nulls})
	if err != nil {
		return err
	}
	return client.Patch(ctx, o.Ref, types.MergePatchType, body, "status")
}

// namesNode reports whether a status was written for the node fqdn, perhaps by an earlier
// process. A Service that can hold no address has the name only in its condition.
func namesNode(s *manifest.Status, fqdn string) bool {
	if fqdn == "" {
		return false
	}
	return s.HasEntry(func(hostname string, _ netip.Addr) bool { return hostname == fqdn }) ||
		len(s.Conditions) > 0 && strings.HasPrefix(s.Conditions[0].Message, fqdn+": ")
}

// heldByAnother reports whether a status has an address that is not a tailnet's.
func heldByAnother(s *manifest.Status, standing manifest.Standing) bool {
	return s.HasEntry(func(hostname string, addr netip.Addr) bool {
		isVIP := slices.ContainsFunc(standing.VIPs, func(vip exposure.VIPOutcome) bool { return slices.Contains(vip.Addrs, addr) })
		ownName := hostname != "" && hostname == standing.Hostname || strings.HasSuffix(hostname, ".ts.net")
		return !isVIP && !ownName && !slices.Contains(standing.Addrs, addr) && !tsaddr.IsTailscaleIP(addr)
	})
}
