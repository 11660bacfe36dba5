package dnat

import (
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

// sleeper is an idle connection, of which each side may answer its probes or not.
type sleeper struct {
	*rig
	answers        [2]bool
	serverNext     uint32
	probes, resets [2]int
}

func newSleeper(sleepTimeout time.Duration) *sleeper {
	s := &sleeper{rig: newRig(Options{SleepTimeout: sleepTimeout}), answers: [2]bool{server: true}, serverNext: 501}
	s.handshake()
	return s
}

func (s *sleeper) sweepAll(probing bool) {
	for _, f := range s.flows {
		for _, out := range s.sweep(f, probing) {
			if header.TCP(header.IPv4(out.data[netdev.Headroom:]).Payload()).Flags().Contains(rst) {
				s.resets[out.to]++
				continue
			}
			s.probes[out.to]++
			if s.answers[out.to] {
				s.pass([]message{client: {client, ack, 101, s.serverNext, 0}, server: {server, ack, s.serverNext, 101, 0}}[out.to])
			}
		}
	}
}

// wait moves the clock on for d, or until the connection ends.
func (s *sleeper) wait(d time.Duration) {
	for end := s.now + d; s.now < end && s.closed == 0; {
		s.now += s.opts.PeerTimeout / 10
		s.sweepAll(true)
	}
}

func (s *sleeper) wantResetAt(t *testing.T, want time.Duration) {
	t.Helper()
	s.wait(24 * time.Hour)
	if s.now < want-s.opts.PeerTimeout/10 || s.now > want+s.opts.PeerTimeout/10 || s.resets[client] == 0 || s.resets[server] == 0 {
		t.Errorf("it ended after %v with the resets %v; want both sides reset after %v", s.now, s.resets, want)
	}
}

func TestWhenASilentSideIsReset(t *testing.T) {
	const peerTimeout, sleepTimeout = 2 * time.Minute, 2 * time.Hour
	push := func(s *sleeper) {
		s.pass(message{server, ack, s.serverNext, 101, 10})
		s.serverNext += 10
	}
	for _, c := range []struct {
		name         string
		sleepTimeout time.Duration
		setUp        func(*sleeper)
		want         time.Duration
	}{
		{"no sleep timeout", 0, func(*sleeper) {}, peerTimeout},
		{"a shorter one", time.Minute, func(*sleeper) {}, peerTimeout},
		{"idle client", sleepTimeout, func(*sleeper) {}, sleepTimeout},
		{"backend", sleepTimeout, func(s *sleeper) { s.answers = [2]bool{client: true} }, peerTimeout},
		{"backend of a sleeping client", sleepTimeout, func(s *sleeper) {
			s.wait(time.Hour)
			s.answers[server] = false
		}, time.Hour + peerTimeout},
		{"unacknowledged data", sleepTimeout, push, 15 * time.Minute},
		{"unacknowledged data and a short sleep", 5 * time.Minute, push, 5 * time.Minute},
		{"data sent during the sleep", sleepTimeout, func(s *sleeper) {
			s.wait(time.Hour)
			push(s)
		}, time.Hour + 15*time.Minute},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newSleeper(c.sleepTimeout)
			c.setUp(s)
			s.wantResetAt(t, c.want)
		})
	}
}

func TestSleepingClientIsReportedAndWakes(t *testing.T) {
	s := newSleeper(2 * time.Hour)
	s.wait(108 * time.Second)
	if !s.silentSince.IsZero() {
		t.Fatalf("it is reported silent after %v", s.now)
	}
	s.wait(12 * time.Second)
	if !s.silentSince.Equal(s.epoch) {
		t.Fatalf("it is reported silent since %v, want %v", s.silentSince, s.epoch)
	}
	s.probes[client] = 0
	s.wait(time.Hour)
	if s.probes[client] != 60 {
		t.Errorf("it was probed %d times in an hour", s.probes[client])
	}
	s.pass(message{client, ack, 101, 501, 0})
	if !s.silentSince.IsZero() {
		t.Error("it is not reported as heard")
	}
	s.wantResetAt(t, s.now+2*time.Hour)
}

func TestHeldUpProcessAsksBeforeItResets(t *testing.T) {
	s := newSleeper(2 * time.Hour)
	s.wait(time.Hour)
	s.now += 3 * time.Hour
	s.answers[client] = true
	s.wait(time.Hour)
	if s.closed != 0 {
		t.Error("a client that answers was reset")
	}
}

func TestDrainEndsSleepersAndProbesTheRest(t *testing.T) {
	awake, asleep := newSleeper(2*time.Hour), newSleeper(2*time.Hour)
	asleep.wait(time.Hour)
	for _, s := range []*sleeper{awake, asleep} {
		s.draining.Store(true)
		for range 2 * maxProbes {
			s.now += time.Second
			s.sweepAll(false)
		}
	}
	if asleep.closed != 1 || awake.closed != 0 || awake.probes[client] == 0 {
		t.Errorf("the sleeper was closed %d times; the other %d times, after %d probes", asleep.closed, awake.closed, awake.probes[client])
	}
}
