package nodeset

import (
	"cmp"
	"fmt"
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
	files, hostnames := make(map[string]string, len(fleet.Nodes)), map[string]string{}
	for _, n := range fleet.Nodes {
		files[n.ID] = n.File
		for _, object := range n.Objects {
			hostnames[object] = cmp.Or(n.Hostname, n.ID)
		}
	}
	inventory := fleet.Shared.Inventory
	fates = map[string]Fate{}
	err = s.Update(func(entries map[string]Entry) {
		certain := map[string]bool{}
		for id, entry := range entries {
			if _, found := files[id]; found {
				continue
			}
			held := whyHeld(entry.ObjectsOf(id), inventory, hostnames)
			fates[id] = Fate{Kept: cmp.Or(held, inventory.Doubt, entry.cutFile(inventory))}
			if held == "" {
				certain[id] = fates[id].Kept == ""
			}
		}
		s.ledger.Review(now, certain)
		saved := s.ledger.Saved()
		for id, entry := range entries {
			entry.MissingFor = saved[id]
			if counts, missing := certain[id]; !missing {
				entry.GoneSince = time.Time{}
			} else if counts && entry.GoneSince.IsZero() {
				entry.GoneSince = now.UTC().Round(time.Millisecond)
			}
			if file, found := files[id]; found && inventory.Doubt == "" {
				entry.File = file
				if inventory.Unended[file] {
					entry.File = ""
				}
			}
			entries[id] = entry
		}
	})
	for id, fate := range fates {
		fates[id] = Fate{Kept: fate.Kept, Left: s.ledger.Left(id), Due: s.ledger.Due(id)}
	}
	if s.ledger.Counting() {
		return fates, absence.Interval(s.cfg.ForgetAfter), err
	}
	return fates, time.Hour, err
}

// whyHeld says so if one of a node's objects is still there. hostnames has the node of each object that has one.
func whyHeld(objects []string, inventory exposure.Inventory, hostnames map[string]string) string {
	for _, object := range objects {
		if hostname := hostnames[object]; hostname != "" {
			return fmt.Sprintf("%s is now part of %s; to let go of this node, run `tsappliance forget`", object, hostname)
		} else if why := inventory.Held[object]; why != "" {
			return why
		}
	}
	return ""
}

// cutFile says so if the file that had the object has lost the end of its last line too.
func (e Entry) cutFile(inventory exposure.Inventory) string {
	if !inventory.Unended[e.File] {
		return ""
	}
	return e.File + " now ends within a line, so it may be cut short; if it is whole, end it with a newline"
}
