package appliance

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

// nameWait is how long a node waits for another of ours to give up the name that it wants.
const nameWait = 10 * time.Second

// keepNames stores whose each running node is, and the name that control has given it. It returns the last FQDN of each object.
func (f *fleet) keepNames(set *nodeset.Set, next *fleetState) map[string]string {
	names := map[string]string{}
	err := set.Update(func(entries map[string]nodeset.Entry) {
		for n := range f.assigned.Running {
			entry, isListed := entries[n.ID]
			if !isListed {
				continue
			}
			entry.StoredNode = n.Stored(entry.StoredNode)
			standing := f.part.view.Apps[n.ID].Standing
			if node := next.nodes[n.ID]; node != nil {
				standing = node.standing(n.ID)
			}
			if standing.HasJoined {
				joined := entry.Joined(standing.FQDN, standing.Tags)
				if entry.GivenTags != nil && (joined.FQDN != entry.FQDN || !slices.Equal(joined.GivenTags, entry.GivenTags)) {
					f.reconsider() // another app may be waiting for the name that it had
				}
				entry.StoredNode = joined
			}
			entries[n.ID] = entry
		}
		for id, entry := range entries {
			for _, object := range entry.ObjectsOf(id) {
				if names[object] == "" || next.nodes[id] != nil {
					names[object] = entry.FQDN
				}
			}
		}
	})
	if err != nil {
		next.problems = append(next.problems, listNotSaved(err))
	}
	next.problems = append(next.problems, added(next.home().problems, set.Problems())...)
	return names
}

// nameRivals finds the stored nodes that still have a name which another is to get.
type nameRivals struct {
	nodes   map[string]exposure.StoredNode
	byLabel map[string][]string
	running map[string]bool
}

func newNameRivals(set *nodeset.Set, fleet *exposure.Fleet) nameRivals {
	r := nameRivals{byLabel: map[string][]string{}, running: map[string]bool{}}
	for n := range fleet.Running {
		r.running[n.ID] = true
	}
	if set != nil {
		r.nodes = set.Stored()
	}
	for id, n := range r.nodes {
		r.byLabel[n.Label()] = append(r.byLabel[n.Label()], id)
	}
	return r
}

// awaitsName frees the name that a node is to get, and reports whether the node should wait for that.
// Control would otherwise add a suffix, and keep it.
func (f *fleet) awaitsName(ctx context.Context, n exposure.FleetNode, rivals nameRivals, set *nodeset.Set, waiting map[string]time.Time) bool {
	isTaken := false
	for _, id := range rivals.byLabel[n.Hostname] {
		if n.ID == exposure.Home || n.Hostname == "" || id == n.ID || ctx.Err() != nil {
			continue
		}
		// Two running nodes that swap their names would wait for each other.
		isTaken = isTaken || !rivals.running[id] || rivals.nodes[n.ID].FQDN == ""
		if last := f.jobs[id]; !rivals.running[id] && (last == nil || last.stopped) && f.mayDoChore(id) {
			f.jobs[id] = f.startChore(ctx, id, freesName, last, func(ctx context.Context, log *zap.Logger) error { return set.FreeName(ctx, id, log) })
		}
	}
	if !isTaken || rivals.nodes[n.ID].Label() == n.Hostname {
		return false
	}
	since, hasWaited := f.waiting[n.ID]
	if !hasWaited {
		since = time.Now()
	}
	waiting[n.ID] = since
	return time.Since(since) < nameWait
}
