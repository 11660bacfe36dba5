package image

import (
	"errors"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const (
	compatImage = "localhost/tsappliance:compat"
	baseImage   = "localhost/base:test"
)

// kernelFlags are those of docs/forwarding.md.
var kernelFlags = []string{"--user=0", "--cap-add=NET_ADMIN", "--device=/dev/net/tun"}

func testCures(t *testing.T, b *box.Box, s site) {
	for _, test := range []struct {
		flags          []string
		firewall, cure string
	}{
		{nil, "auto", "add --user 0 --cap-add NET_ADMIN"},
		{kernelFlags[:2], "auto", "add --device /dev/net/tun"},
		{kernelFlags, "iptables", "use the compat image"},
	} {
		_, err := b.Output("podman", slices.Concat(lockedDown, test.flags, []string{"--rm", "--network=none", "--timeout=60", image},
			s.run("--ephemeral", "--engine=kernel", "--firewall="+test.firewall))...)
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 1 || !strings.Contains(err.Error(), test.cure) {
			t.Errorf("with %v: error = %v, want exit status 1 and %q", test.flags, err, test.cure)
		}
	}
}

func testCompat(t *testing.T, b *box.Box, s site) {
	for _, program := range []string{"wget", "xtables-legacy-multi", "xtables-nft-multi"} {
		_, err := exec.LookPath(program)
		lab.Need(t, program, err)
	}
	script, err := filepath.Abs("testdata/base.sh")
	lab.Must(t, "find the working directory", err)
	b.Run(t, "bash", script, baseImage)
	b.Build(t, compatImage, root, "--target=compat", "--build-arg", "BASE="+baseImage, "--build-arg", "VERSION="+version)

	t.Run("presets only the mode", func(t *testing.T) {
		const format = "{{with .Config}}user {{.User}}, command {{.Entrypoint}} {{.Cmd}}, volumes {{len .Volumes}}, variables {{.Env}}{{end}}"
		const want = "user 0:0, command [" + binary + "] [], volumes 0, variables [PATH=/usr/local/bin:/sbin:/bin TSAPPLIANCE_SIDECAR=true]"
		if got := b.Run(t, "podman", "image", "inspect", "--format", format, compatImage); got != want {
			t.Errorf("the image has\n%s\nwant\n%s", got, want)
		}
	})
	t.Run("sidecar", func(t *testing.T) { testSidecar(t, b, s) })
	t.Run("the sidecar under Compose", func(t *testing.T) { testCompose(t, b, s) })
	t.Run("iptables-nft", func(t *testing.T) { testIPTables(t, b, s, "(nf_tables)") })
	t.Run("iptables-legacy", func(t *testing.T) {
		testIPTables(t, b, s, "(legacy)", "--cap-add=NET_RAW", "--tmpfs=/run", "--env=PATH=/legacy:/usr/local/bin:/bin")
	})
}

func testIPTables(t *testing.T, b *box.Box, s site, variant string, flags ...string) {
	c := start(t, b, compatImage, slices.Concat(kernelFlags, flags), s.run("--ephemeral", "--engine=kernel", "--firewall=iptables")...)
	c.await("wget to find it ready", func() error {
		_, err := b.Output("podman", "exec", c.id, "wget", "-q", "-O-", "http://127.0.0.1:9002/readyz")
		return err
	})
	if status := s.reach(c); status.Engine != "kernel" || status.Firewall != "iptables" {
		t.Errorf("status says engine %q and firewall %q, want kernel and iptables", status.Engine, status.Firewall)
	}
	// The relay would have answered too, and left this count at zero.
	out := b.Run(t, "podman", "exec", c.id, "sh", "-c", "iptables --version; iptables -t nat -S -v")
	counted := regexp.MustCompile(` -c [1-9]`)
	used := func(rule string) bool { return strings.Contains(rule, "-j DNAT") && counted.MatchString(rule) }
	if !strings.Contains(out, variant) || !slices.ContainsFunc(strings.Split(out, "\n"), used) {
		t.Errorf("iptables printed:\n%s\nwant %s, and a DNAT rule that has matched", out, variant)
	}
	c.stop()
}
