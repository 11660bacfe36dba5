package lab

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

const volumeSize = 1 << 20

// Volume is a small tmpfs that serves as a container's StateDir. It is mounted in a
// namespace of its own, from which the container's processes make theirs.
type Volume struct{ namespace, root *os.File }

// Volume gives the processes started from now on an empty StateDir that can run
// out of room, and the /dev/shm that a container runtime would.
func (c *Container) Volume(t testing.TB) *Volume {
	t.Helper()
	v := new(Volume)
	Need(t, "root, to mount a tmpfs", onSpareThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return err
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			return err
		}
		if err := unix.Mount("tmpfs", c.Path(StateDir), "tmpfs", 0, fmt.Sprintf("size=%d,mode=700,uid=%d", volumeSize, c.uid)); err != nil {
			return err
		}
		if v.root, err = os.Open(c.Path(StateDir)); err == nil {
			v.namespace, err = os.Open("/proc/thread-self/ns/mnt")
		}
		return err
	}))
	closeWith(t, v.root)
	closeWith(t, v.namespace)
	shm := t.TempDir()
	Must(t, "make /dev/shm", os.Chmod(shm, 0o777))
	c.bind(t, "/dev/shm", shm)
	c.volume = v
	return v
}

// enter moves the calling thread, for good, to where the volume is mounted.
func (v *Volume) enter() error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(int(v.namespace.Fd()), unix.CLONE_NEWNS)
}

// Path returns where the test finds a file of the volume.
func (v *Volume) Path(name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", v.root.Fd(), name)
}

// SetFull takes all the room that is left, or gives it back.
func (v *Volume) SetFull(t testing.TB, full bool) {
	t.Helper()
	if !full {
		Must(t, "make room", os.Remove(v.Path("filler")))
	} else if err := os.WriteFile(v.Path("filler"), make([]byte, volumeSize+1), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("fill the volume: %v", err)
	}
}

// SetReadOnly remounts the volume. It cannot become read-only while a file is open for writing.
func (v *Volume) SetReadOnly(t testing.TB, readOnly bool) {
	t.Helper()
	mode := "rw"
	if readOnly {
		mode = "ro"
	}
	config, err := unix.Fspick(int(v.root.Fd()), "", unix.FSPICK_EMPTY_PATH|unix.FSPICK_CLOEXEC)
	Need(t, "fspick", err)
	Must(t, "remount the volume "+mode, errors.Join(unix.FsconfigSetFlag(config, mode), unix.FsconfigReconfigure(config), unix.Close(config)))
}
