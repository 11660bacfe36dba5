package main

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
)

func TestAStopThatHangsEndsAtItsLimit(t *testing.T) {
	const hang = time.Minute
	for limit, want := range map[time.Duration]time.Duration{sidecarStopLimit: sidecarStopLimit, 0: hang} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
			defer cancel()
			signalled, _ := ctx.Deadline()
			err := runWithin(ctx, limit, zap.NewNop(), func(ctx context.Context) error {
				<-ctx.Done()
				time.Sleep(hang)
				return nil
			})
			if took := time.Since(signalled); err != nil || took != want {
				t.Errorf("with the limit %v, it returned %v after %v; want nil after %v", limit, err, took, want)
			}
			time.Sleep(hang)
		})
	}
}

func TestASidecarsWaitsFitDockerUnlessGiven(t *testing.T) {
	f := limitFlags{HandoverDelay: time.Minute, DrainTimeout: time.Minute}
	limit := f.fitToDocker(func(flag string) bool { return flag == "handover-delay" })
	if f.HandoverDelay != time.Minute || limit != 0 {
		t.Errorf("a delay that was given became %v, with the limit %v", f.HandoverDelay, limit)
	}
	limit = f.fitToDocker(func(string) bool { return false })
	if waits := f.HandoverDelay + f.DrainTimeout; waits >= limit || limit >= 10*time.Second {
		t.Errorf("the waits take %v, and the limit is %v", waits, limit)
	}
}
