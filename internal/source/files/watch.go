package files

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// settleTime is how long files must stay the same to count as written.
	settleTime = 100 * time.Millisecond
	// pollInterval covers the changes that raise no event, as on some bind mounts.
	pollInterval = 2 * time.Second
	// reviewInterval is how often unchanged files are translated again, since
	// certificates expire.
	reviewInterval = time.Hour
)

// Watch publishes a Spec now and after each change, until ctx ends. A broken
// edit leaves the last good Spec in force, with a Problem added.
func (f Source) Watch(ctx context.Context, publish func(exposure.Spec)) error {
	changed, stop := f.notifications()
	defer stop()
	var good exposure.Spec
	var inForce snapshot
	for current, first := f.read(), true; ctx.Err() == nil; current, first = f.awaitChange(ctx, current, changed), false {
		spec, ok := f.translate(current)
		if first {
			good, inForce = spec, current
		} else if faults := newFaults(good, spec, ok, inForce, current); len(faults) > 0 {
			spec = good
			spec.Problems = slices.Concat(faults, good.Problems)
		} else {
			good, inForce = spec, current
		}
		publish(spec)
	}
	return nil
}

// newFaults returns what makes an edit a broken one: a file or an object that
// cannot be read, or a file that has been emptied, as a writer that died leaves it.
func newFaults(good, next exposure.Spec, ok bool, before, after snapshot) (faults []exposure.Problem) {
	known := good.AllProblems()
	for _, p := range next.AllProblems() {
		wasBroken := func(old exposure.Problem) bool {
			return old.Reason == p.Reason && old.Object == p.Object && (p.Object != "" || old.Field == p.Field)
		}
		if !ok || p.Reason == exposure.InvalidManifest && !slices.ContainsFunc(known, wasBroken) {
			faults = append(faults, p)
		}
	}
	for _, now := range after.files {
		if len(now.Data) == 0 && slices.ContainsFunc(before.files, func(was File) bool { return was.Path == now.Path && len(was.Data) > 0 }) {
			faults = append(faults, Broken(now.Path, exposure.Mistakef("the file is empty or gone").Cure("to expose nothing from it, leave a comment in it")))
		}
	}
	for i := range faults {
		faults[i].Reason = exposure.ReloadFailed
		faults[i].Message += ", so the last good version is still served"
	}
	return faults
}

// awaitChange returns the files once they differ from last and have settled.
func (f Source) awaitChange(ctx context.Context, last snapshot, changed <-chan struct{}) snapshot {
	for review := time.Now().Add(reviewInterval); time.Now().Before(review) && retry.Sleep(ctx, pollInterval, changed); {
		for seen := f.read(); !seen.equal(last) && retry.Sleep(ctx, settleTime, nil); {
			again := f.read()
			if again.equal(seen) {
				return seen
			}
			seen = again
		}
		retry.Sleep(ctx, settleTime, nil) // a busy directory must not keep us reading
	}
	return last
}

// notifications watches directories, not files, so that it sees a file or a
// symbolic link being replaced. Where it cannot, polling is enough.
func (f Source) notifications() (changed <-chan struct{}, stop func()) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, func() {}
	}
	for _, path := range f.Paths {
		if info, err := os.Stat(path); err != nil || !info.IsDir() {
			path = filepath.Dir(path)
		}
		_ = watcher.Add(path)
	}
	wake, done := make(chan struct{}, 1), make(chan struct{})
	go func() {
		defer close(done)
		for open := true; open; retry.Wake(wake) {
			select {
			case _, open = <-watcher.Events:
			case _, open = <-watcher.Errors:
			case <-f.Reload:
			}
		}
	}()
	return wake, func() {
		_ = watcher.Close()
		<-done
	}
}
