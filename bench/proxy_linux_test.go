package bench

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"tailscale.com/client/local"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/lab"
	"github.com/tsappliance/tsappliance/internal/tailnet"
)

// contender is one of the things that are compared. Those in the kernel are root, and
// the others have no privilege.
type contender struct {
	name          string
	stock, kernel bool
	// memoryLimit is in bytes.
	memoryLimit int
	// cramped has small socket buffers, and does only the uploads.
	cramped bool
}

var (
	stockUserspace = contender{name: "stock-userspace", stock: true}
	ourUserspace   = contender{name: "userspace"}
	stockKernel    = contender{name: "stock-kernel", stock: true, kernel: true}
	ourKernel      = contender{name: "kernel", kernel: true}
	ourLimited     = contender{name: "userspace-256MiB", memoryLimit: 256 << 20}
	ourCramped     = contender{name: "userspace-small-buffers", cramped: true}
	contenders     = []contender{stockUserspace, ourUserspace, stockKernel, ourKernel, ourLimited, ourCramped}
)

// proxy is a running contender.
type proxy struct {
	*rig
	pod     *lab.Pod
	process *lab.Process
	addr    netip.Addr
	fqdn    string
	// routed is an address of the backend that only this proxy routes. Stock serve has no UDP.
	routed netip.Addr
}

func (r *rig) start(b *testing.B, c contender, number, cpu int) *proxy {
	b.Helper()
	p := &proxy{rig: r, pod: r.Pod(b), routed: netip.AddrFrom4([4]byte{10, 7, 0, byte(200 + number)})}
	p.fqdn = p.pod.Name + "." + tailnet.Domain
	r.backend.AddAddr(b, "lan", netip.PrefixFrom(p.routed, 32))
	bin, uid, env := lab.Product(b), lab.Nobody, p.pod.Env
	if c.stock {
		bin = lab.Stock(b)
	}
	if c.kernel {
		uid = 0
	}
	p.pod.Container = lab.NewContainer(b, p.pod.Host, bin, uid)
	p.pod.Env = env
	r.pebble.Serve(b, p.pod)
	if c.stock {
		p.startStock(b, c, cpu)
	} else {
		p.startOurs(b, c, cpu)
	}
	lab.WaitFor(b, c.name+" to join", func() error {
		node := r.Tailnet.Node(p.pod.Name)
		if node == nil {
			return errors.New("not yet")
		}
		p.addr = node.Addresses[0].Addr()
		return nil
	})
	r.hosts += fmt.Sprintln(p.addr, p.fqdn)
	r.client.WriteFile(b, "/etc/hosts", r.hosts)
	return p
}

func (p *proxy) backendAt(port uint16) string {
	return netip.AddrPortFrom(p.backend.IPv4, port).String()
}

func (p *proxy) startOurs(b *testing.B, c contender, cpu int) {
	args := append(p.pod.Flags, "--route", p.routed.String()+"/32", "--dnat", p.backend.IPv4.String(),
		"--http", "80=http://"+p.backendAt(rawWebPort), "--https", "443=http://"+p.backendAt(rawWebPort))
	if c.kernel {
		args = append(args, "--engine", "kernel")
	}
	if c.memoryLimit == 0 {
		p.process = p.pod.Shell(b, fmt.Sprintf("exec taskset -c %d tsappliance run %s", cpu, strings.Join(args, " ")))
		return
	}
	join := p.pod.LimitMemory(b, c.memoryLimit)
	p.process = p.pod.Shell(b, fmt.Sprintf("until [ -e /go ]; do sleep 0.01; done; exec taskset -c %d tsappliance run %s", cpu, strings.Join(args, " ")))
	join(p.process)
	p.pod.WriteFile(b, "/go", "")
}

// startStock sets it up as the operator does: serve for everything in userspace, and in
// the kernel DNAT and masquerading for all but HTTP.
func (p *proxy) startStock(b *testing.B, c contender, cpu int) {
	const socket = lab.StateDir + "/tailscaled.sock"
	device := "userspace-networking"
	if p.pod.Env = append(p.pod.Env, "TS_LOGS_DIR="+lab.StateDir, "TS_DEBUG_FIREWALL_MODE=nftables"); c.kernel {
		device = "tailscale0"
		p.pod.Sysctl(b, "ipv4/ip_forward", "1")
	}
	p.process = p.pod.Shell(b, fmt.Sprintf("exec taskset -c %d tailscaled --no-logs-no-support --tun %s --statedir %s --socket %s", cpu, device, lab.StateDir, socket))
	api := &local.Client{Socket: p.pod.Path(socket), UseSocketOnly: true}
	lab.WaitFor(b, "tailscaled to start", func() error {
		_, err := api.StatusWithoutPeers(b.Context())
		return err
	})
	sh(b, p.pod.Container, "tailscale --socket %s up --login-server %s --hostname %s --accept-dns=false --advertise-routes %s/32", socket, p.Tailnet.URL, p.pod.Name, p.routed)

	config := &ipn.ServeConfig{TCP: map[uint16]*ipn.TCPPortHandler{httpPort: {HTTP: true}, httpsPort: {HTTPS: true}}, Web: map[ipn.HostPort]*ipn.WebServerConfig{}}
	for port := range config.TCP {
		config.Web[ipn.HostPort(fmt.Sprint(p.fqdn, ":", port))] = &ipn.WebServerConfig{
			Handlers: map[string]*ipn.HTTPHandler{"/": {Proxy: "http://" + p.backendAt(rawWebPort)}},
		}
	}
	if c.kernel {
		sh(b, p.pod.Container, `nft -f - <<EOF
table ip proxy {
	chain pre { type nat hook prerouting priority dstnat; ip daddr %s dnat to %s; }
	chain post { type nat hook postrouting priority srcnat; ip daddr %[2]s masquerade; }
}
EOF`, p.Tailnet.Node(p.pod.Name).Addresses[0].Addr(), p.backend.IPv4)
	} else {
		for _, port := range []uint16{bulkPort, echoPort, rawWebPort} {
			config.TCP[port] = &ipn.TCPPortHandler{TCPForward: p.backendAt(port)}
		}
	}
	lab.Must(b, "set the serve config", api.SetServeConfig(b.Context(), config))
}

// confirm waits until the path is direct, the certificate is there, and the backend is
// told who is calling.
func (p *proxy) confirm(b *testing.B) {
	b.Helper()
	p.wantDirect(b)
	lab.WaitFor(b, "identity headers from "+p.fqdn, func() error {
		conn, err := p.client.DialContext(b.Context(), "tcp", netip.AddrPortFrom(p.addr, httpsPort).String())
		if err != nil {
			return err
		}
		defer conn.Close()
		ctx, cancel := context.WithTimeout(b.Context(), lab.Patience)
		defer cancel()
		if err := tls.Client(conn, &tls.Config{ServerName: p.fqdn, RootCAs: p.pebble.Roots}).HandshakeContext(ctx); err != nil {
			return err
		}
		if login := sh(b, p.client.Container, "curl -s http://%s/whoami", p.fqdn); !strings.Contains(login, "@") {
			return fmt.Errorf("the backend was told %q", login)
		}
		return nil
	})
}

func (p *proxy) wantDirect(b *testing.B) {
	b.Helper()
	lab.WaitFor(b, "a direct path to "+p.fqdn, func() error {
		ping := p.client.Tailscale(b, "ping", "-c", "1", "--timeout", "1s", p.addr.String())
		if ping.Wait(b) != 0 || !strings.Contains(ping.Stdout.String(), wanAddr(b, p.pod.Host).String()) {
			return errors.New(ping.Stdout.String())
		}
		return nil
	})
}

// cpuTime includes the kernel's forwarding, which runs in the proxy's system calls, but
// not that of packets from the backend, which runs in the backend's.
func (p *proxy) cpuTime(b *testing.B) time.Duration {
	b.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.process.PID()))
	lab.Must(b, "read the proxy's CPU time", err)
	const userAt = 13
	var sum time.Duration
	for _, field := range strings.Fields(string(text))[userAt : userAt+2] {
		ticks, err := strconv.Atoi(field)
		lab.Must(b, "read the proxy's CPU time", err)
		sum += time.Duration(ticks) * tick
	}
	return sum
}

// memory returns VmRSS or VmHWM, in MB.
func (p *proxy) memory(b *testing.B, field string) float64 {
	b.Helper()
	return procField(b, fmt.Sprintf("/proc/%d/status", p.process.PID()), field+":") * 1024 / 1e6
}
