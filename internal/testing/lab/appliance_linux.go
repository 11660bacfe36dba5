package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Pod is a container with the product, between the clients and
// the LAN. Its IPv4 and IPv6 are on the LAN, and its state outlives a process.
type Pod struct {
	*Container
	// Flags start every `tsappliance run`.
	Flags  []string
	Engine Engine
}

// Pod returns a new unprivileged pod, with nothing running in it.
func (l *Lab) Pod(t testing.TB) *Pod {
	t.Helper()
	return l.newPod(t, Nobody)
}

func (l *Lab) newPod(t testing.TB, uid int) *Pod {
	t.Helper()
	h := l.newHost(t, "pod", l.wan, l.lan)
	h.AddRoute(t, netip.PrefixFrom(Silent, 32), l.lan.hubAddr())
	return l.podOn(t, h, uid)
}

func (l *Lab) podOn(t testing.TB, h *Host, uid int) *Pod {
	t.Helper()
	// Docker and containerd allow ping sockets in the same way.
	h.Sysctl(t, "ipv4/ping_group_range", fmt.Sprint(0, Nobody))
	p := &Pod{
		Container: NewContainer(t, h, Product(t), uid),
		Engine:    Userspace,
		Flags:     []string{"--control-url", l.controlURL, "--hostname", h.Name, "--state-dir", StateDir},
	}
	// Until a Pebble serves the pod, its orders go to a closed port of its own.
	p.Env = []string{"TS_DISABLE_PORTMAPPER=1", "TS_DEBUG_ACME_DIRECTORY_URL=https://127.0.0.1:9/dir"}
	p.WriteFile(t, "/etc/resolv.conf", "nameserver "+l.DNS.addr.String()+"\n")
	return p
}

// Appliance is a running `tsappliance run`.
type Appliance struct {
	*Pod
	*Process
	// Admin is the admin port on the pod's loopback.
	Admin netip.AddrPort
	// Node4 and Node6 are its tailnet addresses, set by WaitReady.
	Node4, Node6 netip.Addr
}

// Run starts the appliance and waits until it is ready.
func (p *Pod) Run(t testing.TB, args ...string) *Appliance {
	t.Helper()
	a := p.Start(t, args...)
	a.WaitReady(t)
	return a
}

// Start starts the appliance and waits only for its admin port.
func (p *Pod) Start(t testing.TB, args ...string) *Appliance {
	t.Helper()
	a := &Appliance{Pod: p, Process: p.Exec(t, "tsappliance", slices.Concat([]string{"run"}, p.Flags, args)...)}
	a.waitFor(t, "the admin port in the log", func() error {
		for line := range strings.Lines(a.Stderr.String()) {
			var entry struct{ Msg, Addr string }
			if json.Unmarshal([]byte(line), &entry) == nil && entry.Msg == "admin listening" {
				addr, err := netip.ParseAddrPort(entry.Addr)
				a.Admin = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), addr.Port())
				return err
			}
		}
		return errors.New("not logged")
	})
	return a
}

// waitFor is WaitFor that gives up as soon as the appliance has exited.
func (a *Appliance) waitFor(t testing.TB, what string, check func() error) {
	t.Helper()
	WaitFor(t, what, func() error {
		t.Helper()
		err := check()
		if err != nil && a.Exited() {
			t.Fatalf("%s exited with %d during the wait for %s", a.Name, a.Wait(t), what)
		}
		return err
	})
}

// WaitReady waits until /readyz says yes.
func (a *Appliance) WaitReady(t testing.TB) {
	t.Helper()
	a.waitFor(t, a.Name+" to be ready", func() error {
		code, body, err := a.Get(t.Context(), "http://"+a.Admin.String()+"/readyz")
		if err == nil && code != http.StatusOK {
			err = fmt.Errorf("%d %s", code, body)
		}
		return err
	})
	if status := a.Status(t); status.Nodes == nil {
		a.Node4, a.Node6 = byFamily(t, status.Addresses)
	}
}

// WaitNodes waits until the nodes with these hostnames, and no others, are ready. It returns their IPv4 addresses.
// The home node counts once it has an address.
func (a *Appliance) WaitNodes(t testing.TB, hostnames ...string) (addrs map[string]netip.Addr) {
	t.Helper()
	a.WaitStatus(t, fmt.Sprint("the nodes ", hostnames), func(status exposure.Status) bool {
		addrs = map[string]netip.Addr{}
		if len(status.Addresses) > 0 {
			addrs[status.Hostname], _ = byFamily(t, status.Addresses)
		}
		for _, node := range status.Nodes {
			if node.Ready {
				addrs[node.Hostname], _ = byFamily(t, node.Addresses)
			}
		}
		return slices.Equal(slices.Sorted(maps.Keys(addrs)), slices.Sorted(slices.Values(hostnames)))
	})
	return addrs
}

// Stop sends SIGTERM and expects a clean exit.
func (a *Appliance) Stop(t testing.TB) {
	t.Helper()
	a.Signal(t, syscall.SIGTERM)
	a.WantExit(t, 0)
}

// GetAdmin fetches a path of the admin port over loopback.
func (a *Appliance) GetAdmin(t testing.TB, path string) (code int, body string) {
	t.Helper()
	code, body, err := a.Get(t.Context(), "http://"+a.Admin.String()+path)
	Must(t, "get "+path, err)
	return code, body
}

// Status fetches /status.
func (a *Appliance) Status(t testing.TB) exposure.Status {
	t.Helper()
	_, body := a.GetAdmin(t, "/status")
	var status exposure.Status
	Must(t, "decode the status "+body, json.Unmarshal([]byte(body), &status))
	return status
}

// WaitStatus waits for a status that satisfies ok, and returns it.
func (a *Appliance) WaitStatus(t testing.TB, what string, ok func(exposure.Status) bool) (status exposure.Status) {
	t.Helper()
	a.waitFor(t, what, func() error {
		if status = a.Status(t); !ok(status) {
			return fmt.Errorf("the status is %+v", status)
		}
		return nil
	})
	return status
}

// WaitProblem waits for a Problem with the given reason, and returns it.
func (a *Appliance) WaitProblem(t testing.TB, reason exposure.Reason) exposure.Problem {
	t.Helper()
	var i int
	status := a.WaitStatus(t, "the problem "+string(reason), func(s exposure.Status) bool {
		i = slices.IndexFunc(s.Problems, func(p exposure.Problem) bool { return p.Reason == reason })
		return i >= 0
	})
	return status.Problems[i]
}

// Metric sums the series of a metric that have all the labels, each written
// name=value. A series that does not exist yet counts as zero.
func (a *Appliance) Metric(t testing.TB, name string, labels ...string) (sum float64) {
	t.Helper()
	_, body := a.GetAdmin(t, "/metrics")
	for line := range strings.Lines(body) {
		fields := strings.FieldsFunc(strings.ReplaceAll(line, `"`, ""), func(r rune) bool { return strings.ContainsRune("{}, \n", r) })
		if len(fields) < 2 || fields[0] != name || slices.ContainsFunc(labels, func(l string) bool { return !slices.Contains(fields, l) }) {
			continue
		}
		value, err := strconv.ParseFloat(fields[len(fields)-1], 64)
		Must(t, "parse "+line, err)
		sum += value
	}
	return sum
}

// WaitMetric waits until Metric returns want.
func (a *Appliance) WaitMetric(t testing.TB, want float64, name string, labels ...string) {
	t.Helper()
	a.waitFor(t, fmt.Sprint(name, labels, " to be ", want), func() error {
		if got := a.Metric(t, name, labels...); got != want {
			return fmt.Errorf("it is %v", got)
		}
		return nil
	})
}
