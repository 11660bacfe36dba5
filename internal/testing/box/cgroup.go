package box

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// cgroups are a box's control groups, one in each hierarchy. Each is a child of
// the test's own, so the limits on the test hold for the box too.
type cgroups struct {
	dirs   []string
	mounts string // the hierarchies' lines in /proc/mounts
}

func (c *cgroups) create() error {
	mounts, err := os.ReadFile("/proc/mounts")
	if err != nil {
		return err
	}
	memberships, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	for line := range strings.Lines(string(mounts)) {
		fields := strings.Fields(line)
		point, kind, options := fields[1], fields[2], strings.Split(fields[3], ",")
		if !strings.HasPrefix(kind, "cgroup") || !strings.HasPrefix(point, "/sys/fs/cgroup") {
			continue
		}
		parent := filepath.Join(point, ownCgroup(string(memberships), kind, options))
		dir, err := os.MkdirTemp(parent, "tsappliance-box-")
		if err != nil {
			return err
		}
		c.dirs = append(c.dirs, dir)
		c.mounts += line
		if slices.Contains(options, "cpuset") {
			if err := inheritCpuset(parent, dir); err != nil {
				return err
			}
		}
	}
	if len(c.dirs) == 0 {
		return errors.New("no cgroup hierarchy is mounted")
	}
	c.mounts = strings.TrimSpace(c.mounts)
	return nil
}

// ownCgroup finds a hierarchy's path among lines of the form ID:CONTROLLERS:PATH.
func ownCgroup(memberships, kind string, options []string) string {
	for line := range strings.Lines(memberships) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		controller, _, _ := strings.Cut(fields[1], ",")
		if (kind == "cgroup2" && controller == "") || slices.Contains(options, controller) {
			return fields[2]
		}
	}
	return "/"
}

// inheritCpuset fills a new version 1 cpuset, which admits no process while empty.
func inheritCpuset(parent, dir string) error {
	for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(parent, name))
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(dir, name), value, 0o644); err != nil {
			return err
		}
	}
	return nil
}

func (c *cgroups) remove() error {
	deadline := time.Now().Add(30 * time.Second)
	var errs []error
	for _, dir := range c.dirs {
		err := removeCgroup(dir)
		// A cgroup stays busy for a moment after its last process has ended.
		for errors.Is(err, syscall.EBUSY) && time.Now().Before(deadline) {
			time.Sleep(20 * time.Millisecond)
			err = removeCgroup(dir)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// removeCgroup removes directories only: a cgroup's files cannot be unlinked.
func removeCgroup(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if entry.IsDir() {
			if err := removeCgroup(filepath.Join(dir, entry.Name())); err != nil {
				return err
			}
		}
	}
	if err := syscall.Rmdir(dir); err != nil {
		return fmt.Errorf("remove %s: %w", dir, err)
	}
	return nil
}
