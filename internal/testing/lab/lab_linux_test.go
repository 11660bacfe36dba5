package lab

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// Tests of the product prove nothing if a client can get around it.
func TestClientsReachEachOtherButNoBackend(t *testing.T) {
	l := New(t, tailnet.Options{})
	backend, a, b := l.Backend(t), l.Client(t), l.RelayedClient(t)
	WaitFor(t, "a ping through the tunnel", func() error { return b.Ping(a.Node6, 56, time.Second) })
	Must(t, "ping within the LAN", l.Backend(t).Ping(backend.IPv6, 56, Patience))
	if err := a.Ping(backend.IPv4, 56, Patience); !errors.Is(err, syscall.ENETUNREACH) {
		t.Errorf("ping from a client to a backend: %v, want no route", err)
	}
}

func TestContainerHasNoPrivilege(t *testing.T) {
	c := NewContainer(t, NewHost(t, "plain"), Stock(t), Nobody)
	p := c.Exec(t, "tailscaled", "--no-logs-no-support", "--tun=userspace-networking", "--statedir", StateDir, "--socket", clientSocket)
	proc := fmt.Sprintf("/proc/%d/", p.PID())

	status, err := os.ReadFile(proc + "status")
	Must(t, "read the status", err)
	for _, want := range []string{"Uid:\t65532\t65532", "CapPrm:\t0000000000000000", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1"} {
		if !strings.Contains(string(status), want) {
			t.Errorf("no %q in\n%s", want, status)
		}
	}
	if _, err := os.Stat(proc + "root/dev/net/tun"); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("look for /dev/net/tun: %v, want none", err)
	}
	if err := os.WriteFile(proc+"root/file", nil, 0o600); !errors.Is(err, syscall.EROFS) {
		t.Errorf("write to the root: %v, want a read-only file system", err)
	}
	Must(t, "write to the state directory", os.WriteFile(proc+"root"+StateDir+"/file", nil, 0o600))
}
