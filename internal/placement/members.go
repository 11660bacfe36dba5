package placement

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

const (
	// RenewEvery is how often a pod writes its Lease.
	RenewEvery = 2 * time.Second
	// freshFor is how long a renewal vouches for its pod. The pod is given apps, and is sure of its own, for that long.
	freshFor = 2*RenewEvery + time.Second
	// LostAfter is how long a Lease must stand still, while another pod's own goes on, for that pod to take its apps.
	LostAfter = 8 * time.Second
	// settleTime is how long the pods must stay the same before apps move to even them out. A rollout then moves each app once.
	settleTime = 15 * time.Second
)

// sighting is another pod, and when this one saw its Lease change. No clock but our own is ever read.
type sighting struct {
	Member
	at time.Time
	// isProven is unset for a Lease that was there at our start, until it changes.
	isProven bool
	// read is the Version that was last read afresh, if the watch has not shown it.
	read *string
}

// roster is what a pod knows of the others.
type roster struct {
	sightings map[PodID]sighting // nil until they have been listed
	// changedAt is when a pod last came, went or changed its Mood.
	changedAt time.Time
}

// observe keeps a pod that has no Lease for as long as the Table names it.
func (r *roster) observe(now time.Time, self PodID, members []Member, table Table) {
	next := map[PodID]sighting{}
	for _, m := range members {
		seen := r.sightings[m.Pod]
		if seen.Version != m.Version {
			seen = sighting{Member: m, at: now, isProven: r.sightings != nil}
		}
		next[m.Pod] = seen
	}
	for _, record := range table.Apps {
		if _, hasLease := next[record.Pod]; hasLease {
			continue
		}
		seen, isKnown := r.sightings[record.Pod]
		if !isKnown {
			seen.Pod, seen.at = record.Pod, now
		}
		seen.Version, seen.isProven = "", false
		next[record.Pod] = seen
	}
	delete(next, self)
	if !maps.EqualFunc(next, r.sightings, func(a, b sighting) bool { return a.Mood == b.Mood }) {
		r.changedAt = now
	}
	r.sightings = next
}

// takers returns the other pods that may be given apps.
func (r *roster) takers(now time.Time) (pods []PodID) {
	for id, seen := range r.sightings {
		if seen.Mood == Taking && seen.isProven && now.Sub(seen.at) < freshFor {
			pods = append(pods, id)
		}
	}
	return pods
}

// isComplete is false while a pod that says it takes apps has yet to show that it lives.
func (r *roster) isComplete(now time.Time) bool {
	for _, seen := range r.sightings {
		if seen.Mood == Taking && !seen.isProven && now.Sub(seen.at) < RenewEvery+time.Second {
			return false
		}
	}
	return r.sightings != nil
}

// isSettled is false while a pod leaves or seems lost, and for a while after any change.
func (r *roster) isSettled(now time.Time) bool {
	for _, seen := range r.sightings {
		if seen.Mood == Leaving || now.Sub(seen.at) >= freshFor {
			return false
		}
	}
	return now.Sub(r.changedAt) >= settleTime
}

// overdue returns the pods that have been silent for too long, of which all since inTouch.
func (r *roster) overdue(now, inTouch time.Time) (members []Member) {
	for _, id := range slices.Sorted(maps.Keys(r.sightings)) {
		if seen := r.sightings[id]; now.Sub(seen.at) >= LostAfter && now.Sub(inTouch) >= LostAfter {
			seen.Version = *cmp.Or(seen.read, &seen.Version)
			members = append(members, seen.Member)
		}
	}
	return members
}

// refute takes a Lease that has been read afresh, and is not as the watch shows it, for a sign of life.
func (r *roster) refute(now time.Time, id PodID, version string) {
	if seen, isKnown := r.sightings[id]; isKnown {
		seen.at, seen.isProven, seen.read = now, false, &version
		r.sightings[id] = seen
	}
}
