package kubewatch

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// gatewayClasses is the feed of them all.
var gatewayClasses = kube.Ref{Kind: kube.KindGatewayClass}

// followGatewayAPI adds the kinds that Gateways bring with them.
func (w *Watcher) followGatewayAPI(namespaces []string) {
	for _, info := range kube.Kinds() {
		role := manifest.Candidate
		if info.Kind.Info().IsForeignPolicy {
			role = manifest.Dependency
		} else if !info.OfGatewayAPI || info.Kind == kube.KindGateway || info.ClusterScoped {
			continue
		}
		for _, namespace := range namespaces {
			w.roots[kube.Ref{Kind: info.Kind, Namespace: namespace}] = role
		}
	}
	w.roots[gatewayClasses] = manifest.Candidate
}

// doesWithout reports whether a feed of the Gateway API is one that a cluster may lack, and what to say of that.
func doesWithout(ref kube.Ref, state kube.FeedState) (exposure.Problem, bool) {
	p := state.Problem
	switch {
	case !ref.Kind.Info().OfGatewayAPI:
		return p, false
	case p.Reason == exposure.ResourceNotFound:
		p.Cure = "install the standard CRDs of Gateway API v1.6"
		if ref.Kind != kube.KindGateway {
			p.Message, p.Warning = "the cluster lacks some of the Gateway API's resources at the version v1", true
		}
		return p, true
	case ref == gatewayClasses && p.Reason == exposure.MissingPermission:
		p.Message, p.Warning = p.Message+", so the Gateways whose class is in --class are served", true
		return p, true
	}
	return p, false
}

// standInForPolicies returns the state by which to translate a feed of foreign policies. If that has failed, the routes that
// its policies could restrict are refused, and nothing else waits for it.
func standInForPolicies(ref kube.Ref, state kube.FeedState, options *manifest.GatewayOptions) kube.FeedState {
	if state.Problem.Reason == exposure.ResourceNotFound {
		return kube.FeedState{Objects: state.Objects, Synced: true}
	}
	if !state.Synced {
		cure := cmp.Or(state.Problem.Cure, "wait")
		options.Unread = append(options.Unread, manifest.UnreadPolicies{Kind: ref.Kind, Namespace: ref.Namespace, Cure: cure})
		state.Synced = state.Problem.Reason != ""
	}
	return state
}

// writeGatewayStatus writes once for each version of an object. If that is stale, the watch is about to show another.
func (w *writer) writeGatewayStatus(ctx context.Context, p *pass, o *manifest.Object, standing manifest.Standing) *lastWrite {
	status, last := o.GatewayStatus(&standing), w.written[o.Value.GetUID()]
	if status == nil {
		return nil
	} else if last != nil && last.version == o.Value.GetResourceVersion() {
		return last
	}
	if err := patchGatewayStatus(ctx, w.client, o, status); err != nil && !apierrors.IsConflict(err) {
		w.log.Debug("write status", zap.Stringer("of", o.Ref), zap.Error(err))
		p.fail(statusAccess(o).Explain(err, exposure.StatusNotWritten))
		return nil
	}
	return &lastWrite{version: o.Value.GetResourceVersion()}
}

// patchGatewayStatus names the object's version, since the lists that it replaces have others' entries too.
func patchGatewayStatus(ctx context.Context, client *kube.Client, o *manifest.Object, status *manifest.GatewayStatus) error {
	body, err := json.Marshal(struct {
		Metadata metav1.ObjectMeta       `json:"metadata"`
		Status   *manifest.GatewayStatus `json:"status"`
	}{metav1.ObjectMeta{ResourceVersion: o.Value.GetResourceVersion()}, status})
	if err == nil {
		err = client.Patch(ctx, o.Ref, types.MergePatchType, body, "status")
	}
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// clearGatewayStatus translates all the kinds together, since a route is ours only by its Gateway.
func (w *Watcher) clearGatewayStatus(ctx context.Context, selected map[string]bool) error {
	var objects []*manifest.Object
	var errs []error
	options := w.options
	for _, root := range slices.SortedFunc(maps.Keys(w.roots), compareRefs) {
		if !root.Kind.Info().OfGatewayAPI {
			continue
		}
		values, _, err := kube.NewFeed(w.client, root, manifest.Constructor(root.Kind), w.log, nil).List(ctx)
		if root == gatewayClasses && kube.LacksPermission(err) {
			options.Gateways.ClassesUnread = true
		} else if err != nil && !apierrors.IsNotFound(err) {
			errs = append(errs, w.notCleared(kube.Access{Ref: root, Verbs: []string{"list"}}, err))
		}
		for _, value := range values {
			o := &manifest.Object{Ref: kube.RefOf(root.Kind, value), Role: w.roots[root], Value: value}
			o.Unselected = w.unselected(o, selected)
			objects = append(objects, o)
		}
	}
	manifest.Translate(objects, options)
	for _, o := range objects {
		if status := o.GatewayStatus(nil); status != nil {
			if err := patchGatewayStatus(ctx, w.client, o, status); err != nil {
				errs = append(errs, w.notCleared(statusAccess(o), err))
			}
		}
	}
	return errors.Join(errs...)
}
