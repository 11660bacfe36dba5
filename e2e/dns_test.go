//go:build linux

package e2e

import (
	"strings"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// Docker may give a stopped container's address to another, and answer for the old name with a failure.
func TestAFailureForAContainersNameMeansGone(t *testing.T) {
	l := lab.New(t, tailnet.Options{})
	backend := l.Backend(t)
	l.DNS.Set("db", backend.IPv4)
	l.DNS.Set("db.example.test", backend.IPv4)
	a := l.Pod(t).Run(t, "--tcp", "1001=db:80", "--tcp", "1002=db.example.test:80", "--resolve-interval", "100ms")
	for _, code := range []dnsmessage.RCode{dnsmessage.RCodeServerFailure, dnsmessage.RCodeRefused} {
		l.DNS.Failure.Store(uint32(code))
		gone, stale := a.WaitProblem(t, exposure.BackendUnresolved), a.WaitProblem(t, exposure.BackendStale)
		if strings.Contains(gone.Message, "example") || !strings.Contains(stale.Message, "db.example.test") {
			t.Errorf("after %v, the Problems are %+v and %+v", code, gone, stale)
		}
		l.DNS.Failure.Store(0)
		a.WaitStatus(t, "both names to be back", func(s exposure.Status) bool { return len(s.Problems) == 0 })
	}
}
