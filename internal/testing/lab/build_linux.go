package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// raceEnabled reports whether the product is built with the race detector.
func raceEnabled() bool { return os.Getenv("TSAPPLIANCE_TEST_RACE") == "1" }

var (
	moduleRoot = sync.OnceValues(func() (string, error) {
		out, err := exec.Command("go", "env", "GOMOD").Output()
		return filepath.Dir(strings.TrimSpace(string(out))), err
	})
	productDir = sync.OnceValues(func() (string, error) {
		if dir := os.Getenv("TSAPPLIANCE_TEST_PRODUCT"); dir != "" {
			return dir, nil
		}
		if raceEnabled() {
			return build(".", "race", "CGO_ENABLED=1", "-race", "./cmd/tsappliance")
		}
		return build(".", "product", "CGO_ENABLED=0", "./cmd/tsappliance")
	})
	stockDir = sync.OnceValues(func() (string, error) {
		return build("tools/stock", "stock", "CGO_ENABLED=0", "tailscale.com/cmd/tailscaled", "tailscale.com/cmd/tailscale", "tailscale.com/cmd/containerboot")
	})
	operatorDir = sync.OnceValues(func() (string, error) {
		return build("tools/stock", "operator", "CGO_ENABLED=0", "tailscale.com/cmd/k8s-operator")
	})
	hostedDir = sync.OnceValues(func() (string, error) {
		return build(".", "hosted", "CGO_ENABLED=0", "./e2e/hosted")
	})
	signInDir = sync.OnceValues(func() (string, error) {
		return build("tools/sso", "sso", "CGO_ENABLED=0", ".", "github.com/oauth2-proxy/oauth2-proxy/v7")
	})
	pebbleDir = sync.OnceValues(func() (string, error) {
		return build("tools/pebble", "pebble", "CGO_ENABLED=0", "github.com/letsencrypt/pebble/v2/cmd/pebble")
	})
	headscaleDir = sync.OnceValues(func() (string, error) {
		return build("tools/headscale", "headscale", "CGO_ENABLED=0", "github.com/juanfont/headscale/cmd/headscale")
	})
	headscale29Dir = sync.OnceValues(func() (string, error) {
		return build("tools/headscale29", "headscale29", "CGO_ENABLED=0", "github.com/juanfont/headscale/cmd/headscale")
	})
)

// Product returns the directory that holds tsappliance, built once per run.
func Product(t testing.TB) string {
	t.Helper()
	dir, err := productDir()
	Must(t, "build the product", err)
	return dir
}

// HostedTrial returns the directory that holds the program of `make hosted-test`, built once per run.
func HostedTrial(t testing.TB) string {
	t.Helper()
	dir, err := hostedDir()
	Must(t, "build the trial", err)
	return dir
}

// SignIn returns the directory that holds oauth2-proxy and sso, an OpenID provider, built once per run.
func SignIn(t testing.TB) string {
	t.Helper()
	dir, err := signInDir()
	Must(t, "build oauth2-proxy", err)
	return dir
}

// Operator returns the directory that holds k8s-operator, built once per run.
func Operator(t testing.TB) string {
	t.Helper()
	dir, err := operatorDir()
	Must(t, "build the Tailscale operator", err)
	return dir
}

// Stock returns the directory that holds tailscaled, tailscale and containerboot, built once per run.
func Stock(t testing.TB) string {
	t.Helper()
	dir, err := stockDir()
	Must(t, "build stock Tailscale", err)
	return dir
}

// build keeps its output between runs, which lets the go command skip linking.
func build(module, name, env string, args ...string) (_ string, err error) {
	root, err := moduleRoot()
	if err != nil {
		return "", err
	}
	if err := dependOnSources(root); err != nil {
		return "", err
	}
	out := filepath.Join(root, "bin", "lab", name)
	if err := os.MkdirAll(out, 0o755); err != nil {
		return "", err
	}
	// The tests of several packages may be building at once.
	lock, err := unix.Open(out, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, unix.Close(lock)) }()
	if err := unix.Flock(lock, unix.LOCK_EX); err != nil {
		return "", err
	}
	cmd := exec.Command("go", append([]string{"build", "-o", out + "/"}, args...)...)
	cmd.Dir, cmd.Env = filepath.Join(root, module), append(os.Environ(), env)
	if text, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%s: %w\n%s", cmd, err, text)
	}
	return out, nil
}

// dependOnSources lists every source directory. The tests do not import the
// product, and `go test` would replay a cached pass after it had changed, were
// it not that the cache also tracks the directories that a test opens.
func dependOnSources(root string) error {
	return filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() && path != root && (d.Name() == "bin" || strings.HasPrefix(d.Name(), ".")) {
			return fs.SkipDir
		}
		return err
	})
}
