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

const nginxConfig = `
user root; worker_processes 1; daemon off; pid /state/nginx.pid; error_log stderr;
events { worker_connections 16384; }
http {
	access_log off; sendfile on; keepalive_requests 100000000; keepalive_timeout 1h;
	client_body_temp_path /state/t; proxy_temp_path /state/t; fastcgi_temp_path /state/t; uwsgi_temp_path /state/t; scgi_temp_path /state/t;
	server {
		listen 8080 backlog=4096;
		root /www;
		location = /whoami { return 200 $http_tailscale_user_login; }
	}
}`

// rig is what the proxies of one round have in common.
type rig struct {
	*lab.Lab
	client  *lab.Client
	backend *lab.Container
	wire    *wire
	// cpu is the proxies', and started counts them.
	cpu, started int
	// Only the rows that need them have these.
	pebble   *lab.Pebble
	hasNginx bool
	egress   *net.TCPListener

	hosts string // the client's /etc/hosts
}

// proxyCPU returns the last CPU, and confines this process, and so all that it starts,
// to the others.
func proxyCPU(b *testing.B) int {
	b.Helper()
	for _, tool := range []string{"iperf3", "wrk", "h2load", "nginx", "taskset", "ip", "nft"} {
		_, err := exec.LookPath(tool)
		lab.Need(b, tool+"; `make bench` installs it", err)
	}
	lab.Product(b) // built on every CPU
	lab.Stock(b)
	last := runtime.NumCPU() - 1
	if last == 0 {
		b.Fatal("the proxy needs a CPU of its own")
	}
	var others unix.CPUSet
	for cpu := range last {
		others.Set(cpu)
	}
	threads, err := os.ReadDir("/proc/self/task")
	lab.Must(b, "list threads", err)
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		_ = unix.SchedSetaffinity(id, &others) // it may have ended
	}
	// The wire must not wait for another goroutine to yield, as it would if Go followed the CPUs.
	runtime.GOMAXPROCS(last + 3)
	return last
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

func (r *rig) startNginx(b *testing.B) {
	b.Helper()
	r.hasNginx = true
	r.backend.WriteFile(b, "/nginx.conf", nginxConfig)
	writeRootUser(b, r.backend)
	r.backend.WriteFile(b, "/www/small", string(lab.Random(1<<10)))
	r.backend.WriteFile(b, "/www/large", string(lab.Random(largeSize)))
	r.backend.Shell(b, "ulimit -n $(ulimit -Hn); exec /usr/sbin/nginx -e stderr -c /nginx.conf -g 'master_process off;'")
}

// writeRootUser gives nginx a user to look up.
func writeRootUser(b *testing.B, c *lab.Container) {
	c.WriteFile(b, "/etc/passwd", "root:x:0:0::/:\n")
	c.WriteFile(b, "/etc/group", "root:x:0:\n")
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
	b.Helper()
	text, err := os.ReadFile("/proc/stat")
	lab.Must(b, "read the CPUs' times", err)
	var sum time.Duration
	for _, line := range strings.Split(string(text), "\n")[1 : 1+proxyCPU] {
		const idleAt = 4
		ticks, err := strconv.Atoi(strings.Fields(line)[idleAt])
		lab.Must(b, "read the CPUs' times", err)
		sum += time.Duration(ticks) * tick
	}
	return sum / time.Duration(proxyCPU)
}
