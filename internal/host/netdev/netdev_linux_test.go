package netdev

import (
	"bytes"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func TestDivideKeepsEachDevicesOrder(t *testing.T) {
	ways := map[byte]Way{'k': ToKernel, 'i': ToInner, 'b': ToKernel | ToInner}
	bufs := bytes.Fields([]byte("_i1 _k2 _n3 _b4 _i5 _k6"))
	kernel, inner := Divide(bufs, 1, func(packet []byte) Way { return ways[packet[0]] })
	if k, i := string(bytes.Join(kernel, nil)), string(bytes.Join(inner, nil)); k != "_k2_b4_k6" || i != "_i1_b4_i5" {
		t.Errorf("the kernel gets %s, and the inner device %s", k, i)
	}
}

// WireGuard owns each buffer by its place in the batch, so it is the bytes that must move.
func TestKeepMovesBytesIntoTheFirstBuffers(t *testing.T) {
	first, second := []byte("_no.."), []byte("_yes.")
	sizes := []int{2, 3}
	kept := Keep([][]byte{first, second}, sizes, 1, func(packet []byte) bool { return string(packet) == "yes" })
	if kept != 1 || string(first[1:][:sizes[0]]) != "yes" {
		t.Errorf("it keeps %d, and the first has %d bytes of %s", kept, sizes[0], first)
	}
}

func TestForwardingTurnsOffOnlyWhatItTurnedOn(t *testing.T) {
	h := lab.NewHost(t, "host")
	h.Command(t, "sh", "-ec", "ip link add off type veth peer name on; ip tuntap add tun9 mode tun")
	h.Sysctl(t, "ipv4/conf/on/forwarding", "1")
	want := func(switches string) {
		t.Helper()
		got := h.Command(t, "sh", "-ec", "cd /proc/sys/net; cat ipv4/conf/off/forwarding ipv4/conf/on/forwarding ipv6/conf/all/forwarding")
		if strings.Join(strings.Fields(got), " ") != switches {
			t.Errorf("the switches are %q, want %s", got, switches)
		}
	}
	h.Sysctl(t, "ipv6/conf/all/forwarding", "0")
	var f Forwarding
	lab.Must(t, "turn on IPv4", h.Do(func() error {
		tun, err := netlink.LinkByName("tun9")
		if err != nil {
			return err
		}
		return f.TurnOnIPv4(tun)
	}))
	lab.Must(t, "turn on IPv6", h.Do(func() error { return f.TurnOn("ipv6/conf/all/forwarding") }))
	want("1 1 1")
	lab.Must(t, "restore", h.Do(f.Restore))
	want("0 1 0")
}
