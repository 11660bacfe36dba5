package placement

import (
	"cmp"
	"maps"
	"slices"
)

// mostFormer bounds a Record's From.
const mostFormer = 4

// balance knows what each pod that takes apps has, by their cost.
type balance struct {
	table Table
	loads map[PodID]int64
	// usual is the cost of an app that has not run yet.
	usual int64
}

func newBalance(table Table, takers []PodID) *balance {
	b := &balance{table: table, loads: map[PodID]int64{}, usual: 1}
	var sum, known int64
	for id, r := range table.Apps {
		if id != Lead && r.Cost > 0 {
			sum += r.Cost
			known++
		}
	}
	if known > 0 {
		b.usual = sum / known
	}
	for _, pod := range takers {
		b.loads[pod] = 0
	}
	for id, r := range table.Apps {
		if _, takes := b.loads[r.Pod]; takes {
			b.loads[r.Pod] += b.cost(id)
		}
	}
	return b
}

func (b *balance) cost(id string) int64 {
	if id == Lead {
		return b.table.Apps[id].Cost
	}
	return cmp.Or(b.table.Apps[id].Cost, b.usual)
}

// lightest returns the pod that has least, leaving one out. It may be none.
func (b *balance) lightest(except PodID) (found PodID) {
	for _, pod := range slices.Sorted(maps.Keys(b.loads)) {
		if pod != except && (found == "" || b.loads[pod] < b.loads[found]) {
			found = pod
		}
	}
	return found
}

// move gives an app to the lightest pod but its present one. former, if it names a pod, has not agreed.
// With no pod to give it to, the Record goes, unless that would lose a pod that has yet to be told.
func (b *balance) move(id string, former Contact) {
	r := b.table.Apps[id]
	to := b.lightest(r.Pod)
	if to == "" && len(r.From) == 0 {
		delete(b.table.Apps, id)
	}
	if to == "" {
		return
	}
	if _, takes := b.loads[r.Pod]; takes {
		b.loads[r.Pod] -= b.cost(id)
	}
	b.loads[to] += b.cost(id)
	r.Pod, r.Since, r.HadJoined, r.HasJoined = to, b.table.Seq, r.HasJoined, false
	if former.Pod != "" {
		r.From = slices.Concat(r.From[max(len(r.From)-mostFormer+1, 0):], []Contact{former})
	}
	b.table.Apps[id] = r
}

// isSurplus reports whether an app should move to fill another pod. One that has nine tenths of the mean is full.
func (b *balance) isSurplus(id string) bool {
	from := b.table.Apps[id].Pod
	to := b.lightest(from)
	if id == Lead || to == "" {
		return false
	}
	var sum int64
	for _, load := range b.loads {
		sum += load
	}
	pods := int64(len(b.loads))
	isOver, isUnder := pods*b.loads[from] > sum, 10*pods*b.loads[to] < 9*sum
	return isOver && isUnder && 2*(b.loads[from]-b.loads[to]) > 3*b.cost(id)
}
