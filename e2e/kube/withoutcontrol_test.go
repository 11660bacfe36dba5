//go:build linux

package kube

import (
	"errors"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// The node with a directory is the yardstick: tsnet keeps its map there by itself.
func TestANodeServesAfterARestartWhileControlIsAway(t *testing.T) {
	for _, place := range []string{"a Secret", "a directory"} {
		t.Run(place, func(t *testing.T) {
			s := newDatabaseSite(t)
			tailnet.NewAdmin(s.Tailnet).SetMapCache(true)
			pod := s.newPodWithDir(t)
			next := pod
			if place == "a Secret" {
				pod, next = s.newPod(t), s.newPod(t)
			}
			first := s.reach(t, pod.Start(t, "--hostname", "db"))
			s.call(first.Node4, 5432).want(t, "db")
			if place == "a Secret" {
				lab.WaitFor(t, "the map in the Secret", func() error {
					if s.state(t)["tsappliance-netmap"] == "" {
						return errors.New("it is not there")
					}
					return nil
				})
			}

			s.Tailnet.ControlGate.SetShut(true)
			first.Stop(t)
			next.Run(t, "--hostname", "db")
			s.call(first.Node4, 5432).want(t, "db")
		})
	}
}
