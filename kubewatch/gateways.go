package kubewatch

import (
	"cmp"
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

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
	case ref.Kind == kube.KindListenerSet && p.Reason == exposure.MissingPermission:
		p.Message, p.Warning = p.Message+", so none is served", true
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

// writeGatewayService keeps the Service that bears the labels and annotations of a Gateway's infrastructure.
func (w *writer) writeGatewayService(ctx context.Context, p *pass, s *manifest.Subject, standing manifest.Standing) {
	var err error
	switch save, remove := s.ServiceChange(standing); {
	case save != nil:
		err = w.client.Save(ctx, kube.RefOf(kube.KindService, save), save)
	case remove != nil:
		err = w.client.Delete(ctx, *remove)
	}
	if err != nil && !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) && !apierrors.IsNotFound(err) {
		need := kube.Access{Ref: kube.Ref{Kind: kube.KindService, Namespace: s.Namespace}, Verbs: []string{"create", "update", "delete"}}
		p.fail(need.Explain(err, exposure.StatusNotWritten))
	}
}
