package bench

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// The ports of every proxy. The backend has all but the last two.
const (
	bulkPort     = 5201
	postgresPort = 5432
	echoPort     = 7007
	sourcePort   = 7019
	// rawWebPort is forwarded as TCP to the web server.
	rawWebPort          = 8080
	httpPort, httpsPort = 80, 443
)

const (
	largeSize = 1 << 20
	// tick is the unit of time in /proc.
	tick = 10 * time.Millisecond
)

// rig is what the proxies of one round have in common.
type rig struct {
	*lab.Lab
	client  *lab.Client
	backend *lab.Container
	wire    *wire
	// cpu is the proxies', and started counts them.
	cpu, started int
	// Only the rows that need them have these.
	pebble                *lab.Pebble
	hasNginx, hasAllOfWeb bool
	egress                *net.TCPListener

	hosts string // the client's /etc/hosts
}

// proxyCPU returns the last CPU, and confines this process, and so all that it starts,
// to the others until the benchmark ends.
func proxyCPU(b *testing.B) int {
	b.Helper()
	for _, tool := range []string{"iperf3", "wrk", "h2load", "nginx", "haproxy", "taskset", "ip", "nft"} {
		_, err := exec.LookPath(tool)
		lab.Need(b, tool+"; `make bench` installs it", err)
	}
	lab.Product(b) // built on every CPU
	lab.Stock(b)
	last := runtime.NumCPU() - 1
	if last == 0 {
		b.Fatal("the proxy needs a CPU of its own")
	}
	var all, others unix.CPUSet
	lab.Must(b, "read this process's CPUs", unix.SchedGetaffinity(0, &all))
	for cpu := range last {
		others.Set(cpu)
	}
	confineTo(b, others)
	b.Cleanup(func() { confineTo(b, all) })
	// The wire must not wait for another goroutine to yield, as it would if Go followed the CPUs.
	runtime.GOMAXPROCS(last + 3)
	return last
}

func confineTo(b *testing.B, cpus unix.CPUSet) {
	b.Helper()
	threads, err := os.ReadDir("/proc/self/task")
	lab.Must(b, "list threads", err)
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		_ = unix.SchedSetaffinity(id, &cpus) // it may have ended
	}
}

func newRig(b *testing.B, proxyCPU int) *rig {
	b.Helper()
	l := lab.New(b, lab.Approving(tailnet.Options{}))
	r := &rig{Lab: l, client: l.Client(b), cpu: proxyCPU}
	r.wire = newWire(b, l, r.client)
	r.backend = lab.NewContainer(b, l.Backend(b), b.TempDir(), 0)
	for _, h := range []*lab.Host{r.client.Host, r.backend.Host, l.Hub()} {
		setUpTCP(b, h)
	}
	r.backend.ServeTCP(b, netip.AddrPortFrom(r.backend.IPv4, echoPort), echo)
	r.backend.ServeTCP(b, netip.AddrPortFrom(r.backend.IPv4, sourcePort), source)
	r.client.WriteFile(b, "/etc/services", "http 80/tcp\nhttps 443/tcp\n") // wrk looks them up
	for _, c := range []*lab.Container{r.client.Container, r.backend} {
		// iperf3 fills its buffers from there, and keeps them in a file.
		c.Env = append(c.Env, "TMPDIR="+lab.StateDir)
		c.WriteFile(b, "/dev/urandom", string(lab.Random(4<<20)))
	}
	return r
}

// setUpTCP makes a namespace use BBR whatever the machine does, and carry nothing that it learned
// on one path over to the next.
func setUpTCP(b *testing.B, h *lab.Host) {
	b.Helper()
	h.Sysctl(b, "ipv4/tcp_congestion_control", "bbr")
	h.Sysctl(b, "ipv4/tcp_no_metrics_save", "1")
}

func echo(conn net.Conn) {
	for buf := make([]byte, 1); ; {
		if _, err := conn.Read(buf); err != nil {
			return
		} else if _, err := conn.Write(buf); err != nil {
			return
		}
	}
}

// sh runs a command line to its end, and returns its output.
func sh(b *testing.B, c *lab.Container, format string, args ...any) string {
	b.Helper()
	p := c.Shell(b, "PATH=$PATH:/usr/sbin\n"+fmt.Sprintf(format, args...))
	p.WantExit(b, 0)
	return p.Stdout.String()
}

func wanAddr(b *testing.B, h *lab.Host) (addr netip.Addr) {
	b.Helper()
	lab.Must(b, "find the address of "+h.Name, h.Do(func() error {
		link, err := net.InterfaceByName("wan")
		if err != nil {
			return err
		}
		addrs, err := link.Addrs()
		if err == nil {
			addr = netip.MustParsePrefix(addrs[0].String()).Addr()
		}
		return err
	}))
	return addr
}

// procField returns the first number after key in a file of /proc.
func procField(b *testing.B, path, key string) float64 {
	b.Helper()
	text, err := os.ReadFile(path)
	lab.Must(b, "read "+path, err)
	_, rest, _ := strings.Cut(string(text), key)
	var value float64
	_, err = fmt.Sscan(rest, &value)
	lab.Must(b, "find "+key+" in "+path, err)
	return value
}

// idleTime returns how long the CPUs before the proxy's have had nothing to do, on average.
func idleTime(b *testing.B, proxyCPU int) time.Duration {
	const idleAt = 4
	return meanCPUTime(b, proxyCPU, idleAt)
}

// stolenTime returns how long each CPU has been given to other guests, on average.
func stolenTime(b *testing.B) time.Duration {
	const stolenAt = 8
	return meanCPUTime(b, runtime.NumCPU(), stolenAt)
}

// meanCPUTime reads one column of /proc/stat for the first CPUs.
func meanCPUTime(b *testing.B, cpus, column int) time.Duration {
	b.Helper()
	text, err := os.ReadFile("/proc/stat")
	lab.Must(b, "read the CPUs' times", err)
	var sum time.Duration
	for _, line := range strings.Split(string(text), "\n")[1 : 1+cpus] {
		ticks, err := strconv.Atoi(strings.Fields(line)[column])
		lab.Must(b, "read the CPUs' times", err)
		sum += time.Duration(ticks) * tick
	}
	return sum / time.Duration(cpus)
}
