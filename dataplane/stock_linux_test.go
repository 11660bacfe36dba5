package dataplane

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// BenchmarkStockClient is BenchmarkTunnel with the client that users have: stock
// tailscaled and the kernel's TCP, in another network namespace. The proxy is
// pinned to a CPU of its own. It needs root.
func BenchmarkStockClient(b *testing.B) {
	for _, kind := range []string{"engine", "baseline"} {
		b.Run(kind, func(b *testing.B) {
			l := lab.New(b, tailnet.Options{})
			lab.Stock(b) // built before the CPUs are shared out
			pod, own := l.Pod(b), reserveCPU(b)
			order := proxyOrder{Baseline: kind == "baseline", ControlURL: l.Tailnet.URL, Dir: b.TempDir()}
			must(b, pod.Do(func() error { order.Backends = benchBackends(b); return nil }))
			proxy := startProxy(b, order, func(cmd *exec.Cmd) error {
				return pod.Do(func() error {
					var others unix.CPUSet // a child inherits the CPUs of this thread
					return errors.Join(unix.SchedGetaffinity(0, &others), unix.SchedSetaffinity(0, &own), cmd.Start(), unix.SchedSetaffinity(0, &others))
				})
			})
			awaitNode(b, l.Tailnet, "proxy")
			client := l.Client(b)
			client.Tailscale(b, "ping", "--until-direct", "-c", "30", "--timeout", "1s", node4.String()).WantExit(b, 0)
			client.Sysctl(b, "ipv4/tcp_tw_reuse", "1")
			benchProxy(b, func(port uint16) (net.Conn, error) {
				return client.DialContext(b.Context(), "tcp", netip.AddrPortFrom(node4, port).String())
			}, proxy.meter)
		})
	}
}

// reserveCPU moves this process, and so its later children, off one CPU, which it returns.
func reserveCPU(b *testing.B) (reserved unix.CPUSet) {
	var all unix.CPUSet
	must(b, unix.SchedGetaffinity(0, &all))
	if all.Count() < 2 {
		b.Skip("this needs two CPUs")
	}
	rest := all
	for cpu := 0; reserved.Count() == 0; cpu++ {
		if all.IsSet(cpu) {
			reserved.Set(cpu)
			rest.Clear(cpu)
		}
	}
	moveTo := func(cpus unix.CPUSet) {
		threads, err := os.ReadDir("/proc/self/task")
		must(b, err)
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			_ = unix.SchedSetaffinity(id, &cpus) // the thread may have ended
		}
	}
	moveTo(rest)
	b.Cleanup(func() { moveTo(all) })
	return reserved
}
