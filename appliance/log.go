package appliance

import (
	"hash/maphash"
	"slices"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func logProblems(log *zap.Logger, last, next []exposure.Problem) {
	for _, p := range added(last, next) {
		if !isStarting(p) {
			log.Warn(p.Message, zap.String("reason", string(p.Reason)), originField(p.Origin), zap.String("cure", p.Cure))
		}
	}
	for _, p := range added(next, last) {
		if !isStarting(p) {
			log.Info("problem cleared", zap.String("reason", string(p.Reason)), originField(p.Origin))
		}
	}
}

func (n *nodeLoop) logChanges(last, next *nodeState) {
	logProblems(n.log, last.problems, next.problems)
	if next.Plan != last.Plan && len(next.Plan.Addrs) > 0 {
		n.logPlan(last.Plan, next.Plan)
	}
	if n.cfg.Group != nil && next.leading != last.leading {
		n.log.Info("the Lease has changed hands", zap.Bool("leader", next.leading))
	}
	if next.Ready && !last.Ready {
		n.log.Info("ready", zap.String("fqdn", next.Plan.FQDN), zap.Stringers("addresses", next.Plan.Addrs))
	}
}

func originField(origin exposure.Origin) zap.Field {
	if origin == (exposure.Origin{}) {
		return zap.Skip()
	}
	return zap.Stringer("origin", origin)
}

// logPlan gives a change of endpoints one line, however many rules share them.
func (n *nodeLoop) logPlan(last, next *exposure.Plan) {
	for id, pool := range next.Pools {
		before := last.Pools[id]
		if before != nil && before != pool && len(last.Addrs) > 0 && !slices.Equal(before.Addrs, pool.Addrs) {
			n.log.Info("a backend's endpoints have changed", zap.String("backend", string(id)), zap.Int("endpoints", len(pool.Addrs)),
				zap.Int("added", len(added(before.Addrs, pool.Addrs))), zap.Int("removed", len(added(pool.Addrs, before.Addrs))))
		}
	}
	if next.SameButForPools(last) {
		return
	}
	type line struct {
		origin exposure.Origin
		text   string
	}
	seed, known := maphash.MakeSeed(), map[uint64]bool{}
	// With the new endpoints on both sides, only what has changed apart from them differs.
	last.WithPoolsOf(next).VisitDetails(func(d exposure.Detail) {
		known[maphash.Comparable(seed, line{d.Origin, d.String()})] = true
	})
	next.VisitDetails(func(d exposure.Detail) {
		if text := d.String(); !known[maphash.Comparable(seed, line{d.Origin, text})] {
			n.log.Info("exposing " + text)
		}
	})
}

// added returns the elements of after that before lacks.
func added[T comparable](before, after []T) []T {
	had := make(map[T]bool, len(before))
	for _, v := range before {
		had[v] = true
	}
	return slices.DeleteFunc(slices.Clone(after), func(v T) bool { return had[v] })
}
