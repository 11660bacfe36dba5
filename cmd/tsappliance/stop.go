package main

import (
	"context"
	"time"

	"go.uber.org/zap"
)

// Docker kills a container 10 seconds after SIGTERM, so a sidecar has shorter defaults. They
// leave time to reset the flows, save the state and log an ephemeral node out.
const (
	sidecarHandoverDelay = 2 * time.Second
	sidecarDrainTimeout  = 5 * time.Second
	sidecarStopLimit     = 9 * time.Second
)

// fitToDocker shortens the waits that were not given. It returns the bound on the whole
// stop, which is zero if the user has chosen a wait.
func (f *limitFlags) fitToDocker(given func(flag string) bool) (stopLimit time.Duration) {
	if !given("handover-delay") {
		f.HandoverDelay = sidecarHandoverDelay
	}
	if !given("drain-timeout") {
		f.DrainTimeout = sidecarDrainTimeout
	}
	if given("handover-delay") || given("drain-timeout") {
		return 0
	}
	return sidecarStopLimit
}

// runWithin calls run, and waits for it no longer than limit after ctx ends. Zero is no limit.
// The process must exit then, since run may still be at work.
func runWithin(ctx context.Context, limit time.Duration, log *zap.Logger, run func(context.Context) error) error {
	if limit == 0 {
		return run(ctx)
	}
	done := make(chan error, 1)
	go func() { done <- run(ctx) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return err
	case <-time.After(limit):
		log.Warn("exiting before Docker would kill the container; control or the API server may not have answered",
			zap.Duration("after", limit))
		return nil
	}
}
