package page

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

type problemView struct {
	exposure.Problem
	Health health
}

// ID lets the script tell a Problem that stays from one that takes its place.
func (v problemView) ID() string {
	return fmt.Sprintf("problem/%.8x", sha256.Sum256([]byte(v.String())))
}

// problemViews puts the worst first. Among equals, one that is about no single object comes first,
// since it may be the cause of the others.
func problemViews(problems []exposure.Problem) (views []problemView) {
	for _, p := range exposure.JoinRepeated(problems) {
		views = append(views, problemView{p, healthOf(p)})
	}
	slices.SortStableFunc(views, func(a, b problemView) int {
		return cmp.Or(cmp.Compare(a.Health, b.Health), cmp.Compare(min(len(a.Object), 1), min(len(b.Object), 1)))
	})
	return views
}

func healthOf(p exposure.Problem) health {
	if p.Warning || p.Reason == exposure.Starting || p.Reason == exposure.Draining || p.Reason == exposure.NodeMoving {
		return doubtful
	}
	return bad
}
