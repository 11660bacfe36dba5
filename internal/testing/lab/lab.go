// Package lab builds small networks for tests. A host is an anonymous network
// namespace, and hosts are joined by bridges that lead nowhere else, so a test
// neither sees nor changes the machine's own network. The built product and
// stock tailscaled run on those hosts, each in a root file system of its own.
//
//	client ──┬── wan ──┬── pod ──┬── lan ──┬── backend
//	      control, DERP         DNS        └── gateway ── internet
//
// Hosts need Linux and root; New skips the test without them. Everything ends
// with the test that made it, and processes die with the test binary.
package lab

import (
	"os"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// Patience bounds every wait for something that should happen. It is long
// because it is only spent in full by a test that fails.
const Patience = 30 * time.Second

// Approving adds to opts a policy that approves every route and every host of a
// Service, and makes control move clients soon enough for a test to wait for it.
func Approving(opts tailnet.Options) tailnet.Options {
	opts.AutoApprove, opts.MoveDelay = true, 50*time.Millisecond
	return opts
}

// Need skips the test if err says that the machine lacks what. With CI=true it
// fails instead, so that a broken runner cannot pass by skipping everything.
func Need(t testing.TB, what string, err error) {
	t.Helper()
	switch {
	case err == nil:
	case os.Getenv("CI") == "true":
		t.Fatalf("needs %s: %v", what, err)
	default:
		t.Skipf("needs %s: %v", what, err)
	}
}

// WaitFor calls check until it returns nil, and fails the test with its last
// error after Patience.
func WaitFor(t testing.TB, what string, check func() error) {
	t.Helper()
	WaitWithin(t, Patience, what, check)
}

// WaitWithin is WaitFor for what takes long even when all is well.
func WaitWithin(t testing.TB, limit time.Duration, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(limit)
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s: %v", limit, what, err)
		}
		time.Sleep(pause)
	}
}

// Must ends the test if err is not nil.
func Must(t testing.TB, what string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", what, err)
	}
}
