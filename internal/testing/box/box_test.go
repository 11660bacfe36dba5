package box

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"
	"testing"
)

func TestOnlyLinkIsLoopback(t *testing.T) {
	b := New(t)
	if routes := b.Run(t, "ip", "route"); routes != "" {
		t.Errorf("the box has routes:\n%s", routes)
	}
	if links := b.Run(t, "ip", "-brief", "link", "show", "up"); !strings.HasPrefix(links, "lo ") || strings.Contains(links, "\n") {
		t.Errorf("links that are up:\n%s\nwant only lo", links)
	}
}

func TestDoOpensSocketsInside(t *testing.T) {
	b := New(t)
	var ln net.Listener
	if err := b.Do(func() (err error) { ln, err = net.Listen("tcp", Addr.String()+":80"); return err }); err != nil {
		t.Fatal(err)
	}
	defer ln.Close()
	if sockets := b.Run(t, "ss", "-Hltn"); !strings.Contains(sockets, ln.Addr().String()) {
		t.Errorf("listeners in the box: %q, want %s", sockets, ln.Addr())
	}
}

func TestMachineWideSysctlsAreReadOnly(t *testing.T) {
	b := New(t)
	for _, tree := range []string{"/proc/sys/fs", "/proc/sys/kernel", "/proc/sys/vm"} {
		if options := b.Run(t, "findmnt", "--noheadings", "--output=OPTIONS", tree); !strings.HasPrefix(options, "ro,") {
			t.Errorf("%s is mounted %s, want ro", tree, options)
		}
	}
}

func TestFakeSysctlIsPrivate(t *testing.T) {
	const path = "/proc/sys/vm/overcommit_memory"
	b := New(t)
	b.FakeSysctl(t, "vm/overcommit_memory", "fake")
	if inside := b.Run(t, "cat", path); inside != "fake" {
		t.Errorf("the box reads %q, want fake", inside)
	}
	if outside, err := os.ReadFile(path); err != nil || strings.Contains(string(outside), "fake") {
		t.Errorf("the machine reads %q (error: %v), want its own value", outside, err)
	}
}

func TestLeavesNothingBehind(t *testing.T) {
	var traces []string
	t.Run("box", func(t *testing.T) {
		b := New(t)
		files := []string{"/run/left-by-box", "/var/lib/left-by-box"}
		b.Run(t, "touch", files...)
		// A cgroup cannot be removed while this daemon lives.
		b.Start(t, "sleep", "infinity")
		traces = append(files, b.Dir, fmt.Sprint("/proc/", b.pid))
		traces = append(traces, b.cgroups.dirs...)
	})
	for _, path := range traces {
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s outlived the box (stat: %v)", path, err)
		}
	}
}
