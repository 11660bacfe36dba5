//go:build linux

package e2e

import (
	"flag"
	"log"
	"os"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestMain(m *testing.M) {
	// These tests mostly wait, so the number of CPUs is too low a default.
	if err := flag.Set("test.parallel", "6"); err != nil {
		log.Fatal(err)
	}
	os.Exit(m.Run())
}

// site is the usual cast: a client, a pod, and a backend behind it.
type site struct {
	*lab.Lab
	client  *lab.Client
	pod     *lab.Pod
	backend *lab.Host
}

// newSite gives the test a lab of its own and lets it run beside the others. Its
// tailnet approves every route and host, and so does that of newSiteFor.
func newSite(t *testing.T) *site {
	t.Helper()
	return newSiteWith(t, lab.Approving(tailnet.Options{}))
}

func newSiteWith(t *testing.T, opts tailnet.Options, clientArgs ...string) *site {
	t.Helper()
	return newSiteOn(t, lab.Userspace, opts, clientArgs...)
}

func newSiteFor(t *testing.T, e lab.Engine) *site {
	t.Helper()
	return newSiteOn(t, e, lab.Approving(tailnet.Options{}))
}

func newSiteOn(t *testing.T, e lab.Engine, opts tailnet.Options, clientArgs ...string) *site {
	t.Helper()
	t.Parallel()
	l := lab.New(t, opts)
	return &site{Lab: l, client: l.Client(t, clientArgs...), pod: l.PodFor(t, e), backend: l.Backend(t)}
}

// run starts the appliance and waits until the client can reach it.
func (s *site) run(t *testing.T, args ...string) *lab.Appliance {
	t.Helper()
	a := s.pod.Run(t, args...)
	s.client.Reach(t, a)
	return a
}

// dnat is run with every port led to the backend.
func (s *site) dnat(t *testing.T, args ...string) *lab.Appliance {
	t.Helper()
	return s.run(t, append(args, "--dnat", s.backend.IPv4.String())...)
}
