package box

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const builderImage = "localhost/box-builder:local"

// containersConf asks for nothing from systemd, which the box lacks, and for no
// higher limits than the test has, which would take CAP_SYS_RESOURCE.
const containersConf = `[containers]
default_ulimits = ["nofile=%[1]s:%[1]s", "nproc=%[2]s:%[2]s"]
dns_servers = ["127.0.0.1"]
log_driver = "k8s-file"
pids_limit = 0

[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"

[network]
network_config_dir = "/run/box/networks"
`

func (b *Box) configurePodman(t testing.TB) {
	t.Helper()
	hardLimit := func(flag string) string {
		return strings.Replace(b.Run(t, "bash", "-c", "ulimit -H "+flag), "unlimited", "-1", 1)
	}
	path := filepath.Join(b.Dir, "containers.conf")
	if err := os.WriteFile(path, fmt.Appendf(nil, containersConf, hardLimit("-n"), hardLimit("-u")), 0o644); err != nil {
		t.Fatal(err)
	}
	b.Env = append(b.Env, "CONTAINERS_CONF="+path)
}

// goEnv holds the Go installation's directories. The builder sees them at the
// same paths, because paths are part of the build cache's keys.
type goEnv struct{ GOROOT, GOMODCACHE, GOCACHE string }

// Build builds the Dockerfile of the Go module in dir, passing flags on to
// podman build. The argument BUILDER names an image that holds the machine's Go
// installation and nothing else, not even a shell, and shares its caches.
func (b *Box) Build(t testing.TB, tag, dir string, flags ...string) {
	t.Helper()
	dir, err := filepath.Abs(dir)
	if err != nil {
		t.Fatal(err)
	}
	runGo(t, dir, "mod", "download") // the box cannot
	var env goEnv
	if err := json.Unmarshal(runGo(t, dir, "env", "-json"), &env); err != nil {
		t.Fatalf("read go env: %v", err)
	}
	if !b.builder {
		b.importBuilder(t, env)
		b.builder = true
	}
	b.Run(t, "podman", slices.Concat([]string{
		"build", "--pull=never", "--network=none", "--tag", tag,
		"--format=docker", // OCI has no HEALTHCHECK
		"--layers=false",  // a box is new each time, so no layer would be reused
		"--build-arg", "BUILDER=" + builderImage,
		"--build-arg", "BUILDPLATFORM=linux/" + runtime.GOARCH, // podman 4.3 does not set it
		"--volume", env.GOMODCACHE + ":" + env.GOMODCACHE + ":ro",
		"--volume", env.GOCACHE + ":" + env.GOCACHE,
	}, flags, []string{dir})...)
}

func (b *Box) importBuilder(t testing.TB, env goEnv) {
	t.Helper()
	// Distributions fill GOROOT with links, hence -h.
	const script = `set -o pipefail; cd "$HOME"; mkdir -p builder/tmp
		tar -ch --exclude=testdata --exclude='*_test.go' -C builder tmp -C / "${1#/}"/{VERSION,bin,go.env,lib,pkg,src} |
			podman import --quiet "${@:2}"`
	args := []string{"-c", script, "box", env.GOROOT}
	for _, setting := range []string{
		"PATH=" + filepath.Join(env.GOROOT, "bin"), "GOMODCACHE=" + env.GOMODCACHE, "GOCACHE=" + env.GOCACHE,
		"GOPROXY=off", "GOTOOLCHAIN=local",
	} {
		args = append(args, "--change", "ENV "+setting)
	}
	b.Run(t, "bash", append(args, "-", builderImage)...)
}

// ImportProgram makes an image that holds only the static program at path, and runs it as user.
func (b *Box) ImportProgram(t testing.TB, path, image, user string) {
	t.Helper()
	const script = `tar -c --mode=755 -C "$1" "$2" | podman import --quiet --change "ENTRYPOINT [\"/$2\"]" --change "USER $3" - "$4"`
	b.Run(t, "bash", "-o", "pipefail", "-c", script, "import", filepath.Dir(path), filepath.Base(path), user, image)
}

// EngineSocket is where ServeDockerAPI listens. In a box, /var/run/docker.sock is the same.
const EngineSocket = "/run/docker.sock"

// ServeDockerAPI has podman do so until the box ends.
func (b *Box) ServeDockerAPI(t testing.TB) {
	t.Helper()
	b.Start(t, "podman", "system", "service", "--time=0", "unix://"+EngineSocket)
	lab.WaitFor(t, "podman's socket", func() error {
		_, err := b.Output("podman", "--url", "unix://"+EngineSocket, "version")
		return err
	})
}

// runGo runs the go command outside the box.
func runGo(t testing.TB, dir string, args ...string) []byte {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.Command("go", args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", strings.Join(args, " "), err, &stderr)
	}
	return out
}
