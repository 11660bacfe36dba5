//go:build linux

package kube

import (
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const moduleRoot = "../.."

// daemon is a program on a lab host. Unlike a lab.Process it sees the machine's
// files, since it may need shared libraries, and it can outlive a test.
type daemon struct {
	cmd    *exec.Cmd
	output lab.Output
	done   chan struct{}
}

func startDaemon(t *testing.T, h *lab.Host, dir, path string, args ...string) *daemon {
	t.Helper()
	d := &daemon{cmd: exec.Command(path, args...), done: make(chan struct{})}
	d.cmd.Dir, d.cmd.Env = dir, []string{}
	d.cmd.Stdout, d.cmd.Stderr = &d.output, &d.output
	d.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	go func() {
		defer close(d.done)
		// Pdeathsig follows the thread that forked, so that thread must stay.
		runtime.LockOSThread()
		err := h.Do(d.cmd.Start)
		if started <- err; err == nil {
			_ = d.cmd.Wait() // it ends only by failing or by being killed
		}
	}()
	lab.Must(t, "start "+path, <-started)
	return d
}

// wantRunning ends the test if the daemon has exited.
func (d *daemon) wantRunning(t *testing.T) {
	t.Helper()
	select {
	case <-d.done:
		lines := strings.SplitAfter(d.output.String(), "\n")
		t.Fatalf("%s has exited:\n%s", d.cmd.Path, strings.Join(lines[max(0, len(lines)-20):], ""))
	default:
	}
}

// kill waits until the daemon is gone. It may be nil, or gone already.
func (d *daemon) kill() {
	if d != nil {
		_ = d.cmd.Process.Kill()
		<-d.done
	}
}
