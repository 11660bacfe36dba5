package image

import (
	"slices"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/box"
)

// lockedDown starts a container with nothing writable but its volume and
// /dev/shm. Unless told otherwise, podman adds a /tmp that Docker does not; when
// told, its later versions also take away the /dev/shm that Docker leaves.
var lockedDown = []string{
	"run", "--pull=never", "--cap-drop=ALL", "--security-opt=no-new-privileges",
	"--read-only", "--read-only-tmpfs=false", "--tmpfs=/dev/shm:rw,noexec,mode=1777",
}

// runOnce runs the image with no network, expects exit status 0, and returns
// its standard output.
func runOnce(t *testing.T, b *box.Box, args ...string) string {
	t.Helper()
	return b.Run(t, "podman", slices.Concat(lockedDown, []string{"--rm", "--network=none", "--timeout=120", image}, args)...)
}

// container is a locked-down container that runs in the background.
type container struct {
	t   *testing.T
	box *box.Box
	id  string
}

// start gives flags to podman and args to tsappliance. The container is removed
// at the end of the test, which shows its log if it failed.
func start(t *testing.T, b *box.Box, image string, flags []string, args ...string) container {
	t.Helper()
	id := b.Run(t, "podman", slices.Concat(lockedDown, flags, []string{"--detach", image}, args)...)
	t.Cleanup(func() {
		if t.Failed() {
			log, err := b.Command("podman", "logs", id).CombinedOutput()
			t.Logf("podman logs (error: %v):\n%s", err, log)
		}
		b.Run(t, "podman", "rm", "--force", "--time=0", id)
	})
	return container{t, b, id}
}

func (c container) state(field string) string {
	c.t.Helper()
	return c.box.Run(c.t, "podman", "inspect", "--format", "{{.State."+field+"}}", c.id)
}

// await waits until check passes, and gives up at once if the container ends.
func (c container) await(what string, check func() error) {
	c.t.Helper()
	deadline := time.Now().Add(90 * time.Second)
	for err := check(); err != nil; err = check() {
		if c.state("Running") != "true" {
			c.t.Fatalf("waiting for %s: the container exited with status %s", what, c.state("ExitCode"))
		}
		if time.Now().After(deadline) {
			c.t.Fatalf("waiting for %s: %v", what, err)
		}
		time.Sleep(200 * time.Millisecond)
	}
}

// healthCheck runs the image's HEALTHCHECK.
func (c container) healthCheck() error {
	_, err := c.box.Output("podman", "healthcheck", "run", c.id)
	return err
}

// stop sends SIGTERM, which a container's first process gets only if it
// handles it, and expects exit status 0.
func (c container) stop() {
	c.t.Helper()
	c.box.Run(c.t, "podman", "stop", "--time=60", c.id)
	if status := c.state("ExitCode"); status != "0" {
		c.t.Errorf("exit status after SIGTERM = %s, want 0", status)
	}
}
