package image

import (
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/box"
)

// testSidecar gives the image only what a Compose file for tailscale/tailscale would.
func testSidecar(t *testing.T, b *box.Box, s site) {
	c := start(t, b, compatImage, []string{
		"--hostname=sidecar", "--volume=sidecar:/var/lib/tailscale", "--env=TS_STATE_DIR=/var/lib/tailscale",
		"--env=TS_EXTRA_ARGS=--login-server=" + s.tailnet.URL, "--env=TS_DEST_IP=" + s.backend.Addr().String(),
		"--env=TS_ENABLE_HEALTH_CHECK=true", "--env=TS_LOCAL_ADDR_PORT=127.0.0.1:41234",
	})
	for _, path := range []string{"/healthz", "/readyz"} {
		c.await("wget to get "+path, func() error {
			_, err := b.Output("podman", "exec", c.id, "wget", "--spider", "-q", "http://127.0.0.1:41234"+path)
			return err
		})
	}
	if status := s.reach(c); status.Hostname != "sidecar" || len(status.Problems) > 0 {
		t.Errorf("the node is %s, with the problems %v; want sidecar, with none", status.Hostname, status.Problems)
	}
	c.await("the stock image's health check to pass", func() error {
		_, err := b.Output("podman", "exec", c.id, "sh", "-c",
			`tailscale --socket=/tmp/tailscaled.sock ip -4 && case $(tailscale status --peers=false --json) in *'"Online": true'*) ;; *) exit 1 ;; esac`)
		return err
	})
	c.stop()
}
