package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Engine is one way for a pod to forward.
type Engine string

// The engines. The last two differ in what the program iptables is.
const (
	Userspace      Engine = "userspace"
	NFTables       Engine = "nftables"
	IPTablesNFT    Engine = "iptables-nft"
	IPTablesLegacy Engine = "iptables-legacy"
)

// Engines lists them all, and KernelEngines all but Userspace.
var (
	Engines       = []Engine{Userspace, NFTables, IPTablesNFT, IPTablesLegacy}
	KernelEngines = Engines[1:]
)

// Firewall returns the engine's value of --firewall, or "" if it has none.
func (e Engine) Firewall() string {
	if e == Userspace {
		return ""
	}
	name, _, _ := strings.Cut(string(e), "-")
	return name
}

// PodFor returns a new pod that has what docs/forwarding.md says the engine needs, and
// no more. As in any container that is not privileged, /proc/sys is read-only.
func (l *Lab) PodFor(t testing.TB, e Engine) *Pod {
	t.Helper()
	if e == Userspace {
		return l.Pod(t)
	}
	p := l.newPod(t, 0)
	p.Engine, p.Capabilities, p.ReadOnlySysctls = e, []uintptr{unix.CAP_NET_ADMIN}, true
	p.Flags = append(p.Flags, "--engine", "kernel", "--firewall", e.Firewall())
	p.Sysctl(t, "ipv6/conf/all/forwarding", "1")
	if e != NFTables {
		p.InstallIPTables(t, e)
	}
	return p
}

// InstallIPTables puts the machine's variant of that name on the PATH as iptables,
// with the privilege that it needs.
func (p *Pod) InstallIPTables(t testing.TB, variant Engine) {
	t.Helper()
	program, err := exec.LookPath(string(variant))
	Need(t, string(variant), err)
	program, err = filepath.EvalSymlinks(program)
	Must(t, "find "+string(variant), err)
	p.bindSystem(t)
	Must(t, "install iptables", errors.Join(os.Mkdir(p.Path("/sbin"), 0o755),
		os.Symlink(program, p.Path("/sbin/iptables")), os.Symlink(program, p.Path("/sbin/ip6tables"))))
	p.Env = append(p.Env, "PATH=/bin:/sbin")
	if variant == IPTablesLegacy {
		p.Capabilities = append(p.Capabilities, unix.CAP_NET_RAW)
		p.bind(t, "/run", t.TempDir())
	}
}

// Command runs one of the machine's programs on the host's network, as its
// administrator would, and returns the standard output.
func (h *Host) Command(t testing.TB, program string, args ...string) string {
	t.Helper()
	_, err := exec.LookPath(program)
	Need(t, program, err)
	var stdout, stderr strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := h.Do(cmd.Run); err != nil {
		t.Fatalf("%s on %s: %v\n%s", cmd, h.Name, err, &stderr)
	}
	return stdout.String()
}

// Tracked returns the source that the host's kernel has given a flow from client.
// It fails if the kernel has not seen the flow, as when a process relays it.
func (h *Host) Tracked(client netip.AddrPort) (source netip.AddrPort, err error) {
	family := netlink.InetFamily(unix.AF_INET6)
	if client.Addr().Is4() {
		family = unix.AF_INET
	}
	err = h.Do(func() error {
		flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, family)
		for _, f := range flows {
			if f.Forward.SrcIP.Equal(client.Addr().AsSlice()) && f.Forward.SrcPort == client.Port() {
				addr, _ := netip.AddrFromSlice(f.Reverse.DstIP)
				source = netip.AddrPortFrom(addr.Unmap(), f.Reverse.DstPort)
				return nil
			}
		}
		return errors.Join(fmt.Errorf("conntrack on %s has no flow from %s", h.Name, client), err)
	})
	return source, err
}
