//go:build linux

package e2e

import (
	"os"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// offline returns an unprivileged container whose only network is loopback.
func offline(t *testing.T) *lab.Container {
	t.Helper()
	t.Parallel()
	return lab.NewContainer(t, lab.NewHost(t, "offline"), lab.Product(t), lab.Nobody)
}

func TestDevOnceNeedsNoNetworkOrPrivilege(t *testing.T) {
	c := offline(t)
	c.Env = []string{"TMPDIR=" + lab.StateDir}
	c.Exec(t, "tsappliance", "dev", "--once").WantExit(t, 0)
	wantNothingWritten(t, c)
}

func TestBadFlagWritesNothing(t *testing.T) {
	c := offline(t)
	p := c.Exec(t, "tsappliance", "run", "--state-dir", lab.StateDir, "--route", "10.7.0.9/24")
	p.WantExit(t, 2)
	lab.Must(t, "name the value and the cure", contains(p.Stderr.String(), "10.7.0.9/24", "10.7.0.0/24"))
	wantNothingWritten(t, c)
}

func TestNoArgumentsPrintTheUsage(t *testing.T) {
	c := offline(t)
	c.Env = []string{"TMPDIR=" + lab.StateDir}
	p := c.Exec(t, "tsappliance")
	p.WantExit(t, 2)
	lab.Must(t, "print the usage", contains(p.Stderr.String(), "Usage: tsappliance <command>"))
	wantNothingWritten(t, c)
}

func wantNothingWritten(t *testing.T, c *lab.Container) {
	t.Helper()
	if left, err := os.ReadDir(c.Path(lab.StateDir)); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v, %v", left, err)
	}
}
