package group

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	leaseDuration = 15 * time.Second
	// leaseTrust is how long a leader goes on without a renewal.
	leaseTrust = 10 * time.Second
	leaseRound = 2 * time.Second
)

// lease elects a leader. It fences nothing: it only saves work that is harmless to
// repeat. client-go's elector would link every typed client.
type lease struct {
	client *kube.Client
	ref    kube.Ref
	holder string
	log    *zap.Logger
	wake   chan struct{}

	mu        sync.Mutex
	candidate bool
	renewed   time.Time
	problem   exposure.Problem

	// These belong to run. A Lease expires by our own clock, which needs no other to agree.
	version string
	seenAt  time.Time
	held    bool
}

// stand says whether this replica is fit to lead.
func (l *lease) stand(candidate bool) exposure.Problem {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.candidate != candidate {
		l.candidate = candidate
		retry.Wake(l.wake)
	}
	return l.problem
}

func (l *lease) state() (candidate, leading bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.candidate, l.candidate && time.Since(l.renewed) < leaseTrust
}

func (l *lease) run(ctx context.Context, changed func()) {
	for led := false; retry.Sleep(ctx, leaseRound, l.wake); {
		candidate, _ := l.state()
		if !candidate && !l.held {
			continue
		}
		began := time.Now()
		err := l.round(ctx, candidate)
		var problem exposure.Problem
		if err != nil && !apierrors.IsConflict(err) && ctx.Err() == nil {
			l.log.Debug("write the Lease", zap.Error(err))
			problem = kube.Access{Ref: l.ref, Verbs: []string{"get", "create", "patch"}}.Explain(err, exposure.GroupNotSynced)
		}
		l.mu.Lock()
		news := l.problem != problem
		l.problem = problem
		if !l.held {
			l.renewed = time.Time{}
		} else if err == nil {
			l.renewed = began
		}
		l.mu.Unlock()
		if _, leading := l.state(); leading != led || news {
			led = leading
			changed()
		}
	}
	if l.held {
		_ = l.round(context.WithoutCancel(ctx), false) // otherwise it expires
	}
}

// round takes, renews or releases the Lease.
func (l *lease) round(ctx context.Context, candidate bool) error {
	ctx, cancel := context.WithTimeout(ctx, 2*leaseRound)
	defer cancel()
	var have coordinationv1.Lease
	if err := l.client.GetOrCreate(ctx, l.ref, &have); err != nil {
		return err
	}
	if have.ResourceVersion != l.version {
		l.version, l.seenAt = have.ResourceVersion, time.Now()
	}
	holder, now := ptr.Deref(have.Spec.HolderIdentity, ""), metav1.NowMicro()
	spec := coordinationv1.LeaseSpec{HolderIdentity: &l.holder, RenewTime: &now, LeaseDurationSeconds: new(int32(leaseDuration.Seconds()))}
	l.held = holder == l.holder
	switch {
	case l.held && !candidate:
		spec.HolderIdentity = new("")
	case l.held:
	case !candidate || holder != "" && time.Since(l.seenAt) < leaseDuration:
		return nil
	default:
		spec.AcquireTime, spec.LeaseTransitions = &now, new(ptr.Deref(have.Spec.LeaseTransitions, -1)+1)
	}
	err := l.client.Merge(ctx, l.ref, &coordinationv1.Lease{ObjectMeta: l.client.MetadataFor(&have), Spec: spec})
	if err == nil {
		l.held = candidate
	}
	return err
}
