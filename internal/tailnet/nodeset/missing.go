package nodeset

import (
	"cmp"
	"time"

	"github.com/tsappliance/tsappliance/internal/absence"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Fate is what becomes of a stored node that the Fleet lacks.
type Fate struct {
	// Kept, unless it is empty, says why the node's time does not run.
	Kept string
	// Left is how much longer the object must be missing.
	Left time.Duration
	// Due is set if the node is to be forgotten now.
	Due bool
}

// Review compares the list with a Fleet, and returns the Fate of each node that the Fleet lacks. It
// must be called again within next, and by one goroutine only. The results hold in spite of an error.
func (s *Set) Review(now time.Time, fleet *exposure.Fleet) (fates map[string]Fate, next time.Duration, err error) {
	inFleet := make(map[string]string, len(fleet.Nodes))
	for _, n := range fleet.Nodes {
		inFleet[n.Object] = n.File
	}
	inventory := fleet.Shared.Inventory
	fates = map[string]Fate{}
	err = s.Update(func(entries map[string]Entry) {
		certain := map[string]bool{}
		for object, entry := range entries {
			if _, found := inFleet[object]; found {
				continue
			}
			held := inventory.Held[object]
			fates[object] = Fate{Kept: cmp.Or(held, inventory.Doubt, entry.cutFile(inventory))}
			if held == "" {
				certain[object] = fates[object].Kept == ""
			}
		}
		s.ledger.Review(now, certain)
		saved := s.ledger.Saved()
		for object, entry := range entries {
			entry.MissingFor = saved[object]
			if counts, missing := certain[object]; !missing {
				entry.GoneSince = time.Time{}
			} else if counts && entry.GoneSince.IsZero() {
				entry.GoneSince = now.UTC().Round(time.Millisecond)
			}
			if file, found := inFleet[object]; found && inventory.Doubt == "" {
				entry.File = file
				if inventory.Unended[file] {
					entry.File = ""
				}
			}
			entries[object] = entry
		}
	})
	for object, fate := range fates {
		fates[object] = Fate{Kept: fate.Kept, Left: s.ledger.Left(object), Due: s.ledger.Due(object)}
	}
	if s.ledger.Counting() {
		return fates, absence.Interval(s.cfg.ForgetAfter), err
	}
	return fates, time.Hour, err
}

// cutFile says so if the file that had the object has lost the end of its last line too.
func (e Entry) cutFile(inventory exposure.Inventory) string {
	if !inventory.Unended[e.File] {
		return ""
	}
	return e.File + " now ends within a line, so it may be cut short; if it is whole, end it with a newline"
}
