package box

import (
	"bufio"
	"bytes"
	_ "embed" // for init.sh
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// Addr is the box's own address, besides the loopback's. Containers reach it.
var Addr = netip.MustParseAddr("10.99.0.1")

//go:embed init.sh
var initScript string

// Box is a running sandbox.
type Box struct {
	// Dir is scratch space, with the same path inside and outside.
	Dir string
	// Env is the whole environment of commands in the box. Tests may add to it.
	Env []string

	pid     int // of the box's first process, as the machine numbers it
	cgroups cgroups
	builder bool // whether the builder image has been imported
}

// New starts a box, which ends with the test.
func New(t testing.TB) *Box {
	t.Helper()
	if runtime.GOOS != "linux" || os.Geteuid() != 0 {
		lab.Need(t, "root on Linux", fmt.Errorf("this is user %d on %s", os.Geteuid(), runtime.GOOS))
	}
	for _, program := range []string{"bash", "curl", "ip", "iptables", "mount", "nsenter", "podman", "runc", "tar", "unshare"} {
		_, err := exec.LookPath(program)
		lab.Need(t, program, err)
	}
	b := &Box{Dir: t.TempDir()}
	b.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + b.Dir}
	t.Cleanup(func() {
		if err := b.cgroups.remove(); err != nil {
			t.Errorf("remove the box's cgroups: %v", err)
		}
	})
	lab.Need(t, "the right to make cgroups", b.cgroups.create())
	b.start(t)
	b.configurePodman(t)
	return b
}

func (b *Box) start(t testing.TB) {
	t.Helper()
	// A cgroup namespace is rooted where its maker is, so it comes after the move.
	cmd := b.inCgroups("unshare", "--cgroup", "bash", "-c", initScript, "box", b.Dir, Addr.String(), b.cgroups.mounts)
	isolate(cmd)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	lifeline, err := cmd.StdinPipe()
	lab.Must(t, "start the box", err)
	stdout, err := cmd.StdoutPipe()
	lab.Must(t, "start the box", err)
	lab.Need(t, "the right to make namespaces", cmd.Start())
	if line, _ := bufio.NewReader(stdout).ReadString('\n'); line != "ready\n" {
		lifeline.Close()
		err := cmd.Wait()
		t.Fatalf("start the box: %v\n%s", err, &stderr)
	}
	b.pid = cmd.Process.Pid
	t.Cleanup(func() {
		lifeline.Close()
		// This returns only when every other process of the box is gone.
		if err := cmd.Wait(); err != nil {
			t.Errorf("stop the box: %v\n%s", err, &stderr)
		}
	})
}

// inCgroups returns a command that joins the box's cgroups and then becomes argv.
func (b *Box) inCgroups(argv ...string) *exec.Cmd {
	const script = `set -e; while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs"; shift; done; shift; exec "$@"`
	cmd := exec.Command("sh", slices.Concat([]string{"-c", script, "box"}, b.cgroups.dirs, []string{"--"}, argv)...)
	cmd.Env = slices.Clone(b.Env)
	return cmd
}

// Command returns a command that runs in the box, in its root directory. Signals
// to the command's Process do not reach the program, but the box's end does.
func (b *Box) Command(name string, args ...string) *exec.Cmd {
	enter := []string{"nsenter", "--target", strconv.Itoa(b.pid), "--cgroup", "--ipc", "--mount", "--net", "--pid", "--uts", "--", name}
	return b.inCgroups(append(enter, args...)...)
}

// Output runs a command in the box and returns its standard output, trimmed. An
// error wraps the [exec.ExitError] and quotes all that the command printed.
func (b *Box) Output(name string, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := b.Command(name, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if err != nil {
		err = fmt.Errorf("%s %s: %w\n%s%s", name, strings.Join(args, " "), err, &stdout, &stderr)
	}
	return strings.TrimSpace(stdout.String()), err
}

// Run is Output for a command that must succeed.
func (b *Box) Run(t testing.TB, name string, args ...string) string {
	t.Helper()
	out, err := b.Output(name, args...)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

// Start runs a daemon until the box ends. A test that fails shows the end of
// the daemon's output.
func (b *Box) Start(t testing.TB, name string, args ...string) {
	t.Helper()
	log, err := os.CreateTemp(b.Dir, filepath.Base(name)+"-*.log")
	lab.Must(t, "start "+name, err)
	defer log.Close()
	cmd := b.Command("setsid", append([]string{"--fork", name}, args...)...)
	cmd.Stdout, cmd.Stderr = log, log
	lab.Must(t, "start "+name, cmd.Run())
	t.Cleanup(func() {
		if text, err := os.ReadFile(log.Name()); err == nil && t.Failed() {
			t.Logf("%s printed:\n%s", name, text[max(0, len(text)-8<<10):])
		}
	})
}

// Do calls f on a thread in the box's network. The sockets that f opens stay in
// the box; those of goroutines that it starts are not in it.
func (b *Box) Do(f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // and never unlocked, so the thread ends with f
		if err := joinNetwork(b.pid); err != nil {
			done <- fmt.Errorf("enter the box's network: %w", err)
			return
		}
		done <- f()
	}()
	return <-done
}

// Path returns where a file of the box is seen from outside.
func (b *Box) Path(inside string) string { return fmt.Sprintf("/proc/%d/root%s", b.pid, inside) }
