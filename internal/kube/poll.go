package kube

import (
	"context"
	"math/rand/v2"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// Poll follows one object by name until ctx ends, with no right but to get it. It asks
// about once in each interval, and sooner while it has nothing.
func (f *Feed) Poll(ctx context.Context, interval func() time.Duration) {
	for soon := 250 * time.Millisecond; ; {
		found := f.get(ctx)
		wait := interval()
		if !found {
			wait = min(soon, wait)
			soon = 2 * wait
		}
		if !retry.Sleep(ctx, wait-rand.N(wait/4), nil) {
			return
		}
	}
}

func (f *Feed) get(ctx context.Context) (found bool) {
	done, err := f.Turns.take(ctx, f.State().Settled())
	if err != nil {
		return false
	}
	value := f.create()
	err = f.client.Get(ctx, f.ref, value)
	done()
	value.SetManagedFields(nil)
	last := f.State()
	switch {
	case ctx.Err() != nil:
	case err == nil:
		same := len(last.Objects) == 1 && last.Objects[0].GetResourceVersion() == value.GetResourceVersion()
		if !same || last.Problem.Reason != "" {
			f.hold(map[string]metav1.Object{keyOf(value): value})
		}
	case apierrors.IsNotFound(err):
		if !last.Synced || len(last.Objects) > 0 || last.Problem.Reason != "" {
			f.hold(nil)
		}
	default:
		f.log.Debug("get failed", zap.Stringer("of", f.ref), zap.Error(err))
		need := Access{Ref: Ref{Kind: f.ref.Kind, Namespace: f.ref.Namespace}, Verbs: []string{"get"}}
		if problem := need.Explain(err, exposure.APIUnreachable); problem != last.Problem {
			f.update(func() { f.problem = problem })
		}
	}
	return err == nil
}

func (f *Feed) hold(objects map[string]metav1.Object) {
	f.update(func() { f.objects, f.synced, f.problem = objects, true, exposure.Problem{} })
}
