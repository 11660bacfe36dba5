//go:build linux

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// TestReleaseRunsElsewhere is not parallel: its build may take every CPU.
func TestReleaseRunsElsewhere(t *testing.T) {
	if testing.Short() {
		t.Skip("it compiles everything afresh")
	}
	const name = "tsappliance_v0.0.0-test_linux_" + runtime.GOARCH
	host, dist := lab.NewHost(t, "elsewhere"), t.TempDir()
	for _, args := range [][]string{
		{"make", "-C", "..", "release", "VERSION=v0.0.0-test", "DIST=" + dist, "PLATFORMS=linux/" + runtime.GOARCH},
		{"sh", "-ec", `cd "$0"; sha256sum -c tsappliance_v0.0.0-test_checksums.txt; tar -xf ` + name + ".tar.gz", dist},
	} {
		if out, err := exec.CommandContext(t.Context(), args[0], args[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%v: %v\n%s", args, err, out)
		}
	}
	for _, file := range []string{
		"LICENSE", "licenses/tailscale.com/LICENSE", "docs/reference.md", "deploy/chart/Chart.yaml", "deploy/systemd/tsappliance.service",
	} {
		_, err := os.Stat(filepath.Join(dist, name, file))
		lab.Must(t, "find "+file, err)
	}
	c := lab.NewContainer(t, host, filepath.Join(dist, name), lab.Nobody)
	c.Env = []string{"TMPDIR=" + lab.StateDir}
	c.Exec(t, "tsappliance", "dev", "--once").WantExit(t, 0)
	version := c.Exec(t, "tsappliance", "version")
	version.WantExit(t, 0)
	lab.Must(t, "name the version", contains(version.Stdout.String(), "tsappliance v0.0.0-test "))
}
