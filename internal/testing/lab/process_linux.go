package lab

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Process is a program running in a Container.
type Process struct {
	Stdout, Stderr Output

	cmd  *exec.Cmd
	done chan struct{}
}

// Exec starts a program from the container's /bin. The end of the test kills
// it, and shows its output if the test failed.
func (c *Container) Exec(t testing.TB, program string, args ...string) *Process {
	t.Helper()
	return c.start(t, "/bin/"+program, args...)
}

// Shell runs a command line with the machine's own shell and programs, which
// stay in the container from then on.
func (c *Container) Shell(t testing.TB, line string) *Process {
	t.Helper()
	c.bindSystem(t)
	_, err := os.Stat("/usr/bin/sh")
	Need(t, "a shell under /usr", err)
	return c.start(t, "/usr/bin/sh", "-c", "PATH=/bin:/usr/bin:/usr/local/bin\n"+line)
}

func (c *Container) start(t testing.TB, program string, args ...string) *Process {
	t.Helper()
	p := &Process{cmd: exec.Command(program, args...), done: make(chan struct{})}
	p.cmd.Dir, p.cmd.Env = "/", append([]string{"PATH=/bin"}, c.Env...)
	p.cmd.Stdout, p.cmd.Stderr = &p.Stdout, &p.Stderr
	p.cmd.SysProcAttr = &syscall.SysProcAttr{
		Chroot:     c.root,
		Credential: &syscall.Credential{Uid: uint32(c.uid), Gid: uint32(c.uid)},
		Pdeathsig:  syscall.SIGKILL,
	}
	confined, started := make(chan error, 1), make(chan error, 1)
	go p.run(c, confined, started)
	Need(t, "root, to confine a process", <-confined)
	Must(t, "start "+program, <-started)

	t.Cleanup(func() {
		p.Kill(t)
		if _, report, found := strings.Cut(p.Stderr.String(), "WARNING: DATA RACE"); found {
			t.Errorf("%s has a data race:%s", program, report)
		}
		if t.Failed() {
			t.Logf("%s: %s\n%s%s", c.Name, p.cmd, p.Stdout.tail(), p.Stderr.tail())
		}
	})
	return p
}

// run keeps its thread until the process ends, because Pdeathsig follows the
// thread that forked. The thread is then discarded.
func (p *Process) run(c *Container, confined, started chan<- error) {
	defer close(p.done)
	runtime.LockOSThread()
	err := c.confine()
	if confined <- err; err != nil {
		return
	}
	err = p.cmd.Start()
	if started <- err; err != nil {
		return
	}
	_ = p.cmd.Wait() // Wait reads the outcome from ProcessState
}

// PID returns the process's ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// LimitFiles sets the soft limit on the process's descriptors, and returns the old one.
func (p *Process) LimitFiles(t testing.TB, limit uint64) (old uint64) {
	t.Helper()
	// Only its own user may do that without CAP_SYS_RESOURCE. The raw calls change one thread.
	id := uintptr(p.cmd.SysProcAttr.Credential.Uid)
	Must(t, "limit the descriptors", onSpareThread(func() error {
		for _, call := range []uintptr{unix.SYS_SETRESGID, unix.SYS_SETRESUID} {
			if _, _, errno := unix.RawSyscall(call, id, 0, 0); errno != 0 {
				return errno
			}
		}
		var files unix.Rlimit
		if err := unix.Prlimit(p.PID(), unix.RLIMIT_NOFILE, nil, &files); err != nil {
			return err
		}
		old, files.Cur = files.Cur, limit
		return unix.Prlimit(p.PID(), unix.RLIMIT_NOFILE, &files, nil)
	}))
	return old
}

// Signal sends sig, unless the process has ended.
func (p *Process) Signal(t testing.TB, sig os.Signal) {
	t.Helper()
	if err := p.cmd.Process.Signal(sig); !errors.Is(err, os.ErrProcessDone) {
		Must(t, "signal "+p.cmd.Path, err)
	}
}

// Kill ends the process without warning, and waits until it is gone.
func (p *Process) Kill(t testing.TB) {
	t.Helper()
	p.Signal(t, syscall.SIGKILL)
	<-p.done
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait returns the exit code, which is -1 after a fatal signal.
func (p *Process) Wait(t testing.TB) int {
	t.Helper()
	select {
	case <-p.done:
	case <-time.After(Patience):
		t.Fatalf("%s is still running after %v", p.cmd, Patience)
	}
	return p.cmd.ProcessState.ExitCode()
}

// WantExit waits for the process and ends the test on any other exit code.
func (p *Process) WantExit(t testing.TB, want int) {
	t.Helper()
	if got := p.Wait(t); got != want {
		t.Fatalf("%s exited with %d, want %d", p.cmd, got, want)
	}
}

// Output is a stream that may be read while it is being written.
type Output struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (o *Output) Write(b []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.Write(b)
}

func (o *Output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.String()
}

func (o *Output) tail() string {
	lines := strings.SplitAfter(o.String(), "\n")
	return strings.Join(lines[max(0, len(lines)-30):], "")
}
