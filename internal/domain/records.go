package domain

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/domain/dnszone"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// maxNames keeps the stored names well within a Secret.
	maxNames = 2000
	// maxConflicts bounds the Problems of one writer.
	maxConflicts = 50
	// recordsInterval is how often a writer works with no news, and recordsRest its pause after each time.
	recordsInterval = time.Minute
	recordsRest     = 250 * time.Millisecond
	recordsTimeout  = 10 * time.Minute
)

// recordPlace is a file or a zone that holds records.
type recordPlace interface {
	// apply gives each name just these addresses, and none removes it. It touches only what has the
	// mark of owner, and returns the names that are another's.
	apply(ctx context.Context, owner string, names map[string][]netip.Addr) (taken []string, err error)
}

// recordWriter keeps the records in one place.
type recordWriter struct {
	flag     string
	place    recordPlace
	wake     chan struct{}
	problems atomic.Pointer[[]exposure.Problem]
}

func (k *Keeper) addWriter(flag string, place recordPlace) {
	w := &recordWriter{flag: flag, place: place, wake: make(chan struct{}, 1)}
	w.problems.Store(new([]exposure.Problem))
	k.writers = append(k.writers, w)
}

// recordChanges is what one writer is to do.
type recordChanges struct {
	// addrs is as for a recordPlace.
	addrs map[string][]netip.Addr
	// objects has that of each name which may have records until the changes are made.
	objects map[string]string
	// unlisted counts the names that are over the limit.
	unlisted int
}

// changesFor takes the object of each name that may have records already. Such an object keeps its name.
func changesFor(goal Goal, listed map[string]string) recordChanges {
	c := recordChanges{addrs: map[string][]netip.Addr{}, objects: map[string]string{}}
	maps.Copy(c.objects, listed)
	for _, name := range slices.Sorted(maps.Keys(goal.Hosts)) {
		hosts := goal.Hosts[name]
		holder, isListed := listed[name]
		i := slices.IndexFunc(hosts, func(h Host) bool { return isListed && h.Object == holder })
		switch host := hosts[max(i, 0)]; {
		case len(host.Addrs) == 0:
		case !isListed && len(c.objects) >= maxNames:
			c.unlisted++
		default:
			c.addrs[name], c.objects[name] = host.Addrs, host.Object
		}
	}
	for name, object := range listed {
		if goal.IsCertain && goal.Hosts[name] == nil && !goal.Kept[object] {
			c.addrs[name] = nil
		}
	}
	return c
}

func (k *Keeper) keepRecords(ctx context.Context, w *recordWriter) {
	defer w.problems.Store(new([]exposure.Problem))
	backoff := retry.Backoff{Min: 2 * time.Second, Max: 5 * time.Minute}
	for ctx.Err() == nil {
		problems, err := k.writeRecords(ctx, w)
		if err != nil && ctx.Err() == nil {
			problems = append(problems, k.explain(exposure.Origin{Field: w.flag}, exposure.RecordNotWritten, err,
				"follow the message in `tsappliance status`; it is tried again by itself"))
		}
		w.problems.Store(&problems)
		k.changed()
		if err != nil {
			backoff.Wait(ctx)
			continue
		}
		backoff.Reset()
		retry.Sleep(ctx, recordsRest, nil)
		retry.Sleep(ctx, recordsInterval, w.wake)
	}
}

// writeRecords lists a name before it writes its records, so that a later process knows what to remove.
func (k *Keeper) writeRecords(ctx context.Context, w *recordWriter) (problems []exposure.Problem, err error) {
	ctx, cancel := context.WithTimeout(ctx, recordsTimeout)
	defer cancel()
	changes := changesFor(*k.goal.Load(), k.state.latest().Records[w.flag])
	if err := k.list(w.flag, changes.objects); err != nil {
		return nil, fmt.Errorf("store the names: %w", err)
	}
	var taken []string
	err = contain.Node(func() (err error) {
		taken, err = w.place.apply(ctx, k.state.latest().Owner, changes.addrs)
		return err
	})
	if err != nil {
		return nil, err
	}
	for _, name := range taken[:min(len(taken), maxConflicts)] {
		problems = append(problems, exposure.NewProblem(exposure.Origin{Object: changes.objects[name], Field: w.flag}, exposure.RecordConflict,
			name+" has records that this appliance did not make, so they are left alone",
			"delete them, with any mark of another appliance, or serve another host").AsWarning())
	}
	if changes.unlisted > 0 {
		problems = append(problems, exposure.NewProblem(exposure.Origin{Field: w.flag}, exposure.RecordNotWritten,
			fmt.Sprintf("%d names get no record, since %d have one", changes.unlisted, maxNames), "give some objects to another appliance"))
	}
	remaining := maps.Clone(changes.objects)
	for name, addrs := range changes.addrs {
		if addrs == nil {
			delete(remaining, name)
		}
	}
	return problems, k.list(w.flag, remaining)
}

// list stores the names of one writer, and the owner's name if there is none.
func (k *Keeper) list(flag string, objects map[string]string) error {
	if s := k.state.latest(); s.Owner != "" && maps.Equal(s.Records[flag], objects) && !k.state.isBehind.Load() {
		return nil
	}
	return k.state.update(func(s *state) {
		records := map[string]map[string]string{}
		maps.Copy(records, s.Records)
		records[flag] = objects
		s.Records = records
	})
}

func addressRecord(name string, addr netip.Addr) dnszone.Record {
	if addr.Is4() {
		return dnszone.Record{Name: name, Type: dnszone.A, Value: addr.String()}
	}
	return dnszone.Record{Name: name, Type: dnszone.AAAA, Value: addr.String()}
}
