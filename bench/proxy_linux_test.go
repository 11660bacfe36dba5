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

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// proxy is a running contender.
type proxy struct {
	*rig
	contender
	pod     *lab.Pod
	process *lab.Process
	// serving is nil unless it has a web server.
	serving *lab.Process
	addr    netip.Addr
	fqdn    string
	// routed is an address of the backend that only this proxy routes. Stock serve has no UDP.
	routed netip.Addr
}

// startAll returns when every one of them is ready.
func (r *rig) startAll(b *testing.B, contenders []contender) (proxies []*proxy) {
	b.Helper()
	for _, c := range contenders {
		proxies = append(proxies, r.start(b, c))
	}
	for _, p := range proxies {
		p.confirm(b)
		if p.cramped {
			p.shrinkSockets(b)
		}
	}
	return proxies
}

func (r *rig) start(b *testing.B, c contender) *proxy {
	b.Helper()
	r.started++
	p := &proxy{rig: r, contender: c, pod: r.Pod(b), routed: netip.AddrFrom4([4]byte{10, 7, 0, byte(200 + r.started)})}
	p.fqdn = p.pod.Name + "." + tailnet.Domain
	r.backend.AddAddr(b, "lan", netip.PrefixFrom(p.routed, 32))
	setUpTCP(b, p.pod.Host)
	// With DNAT the sender is the backend's kernel. A namespace may not make CUBIC its default.
	r.backend.Command(b, "ip", "route", "add", p.pod.IPv4.String(), "dev", "lan", "congctl", c.congestion(), "initcwnd", strconv.Itoa(c.firstWindow))
	uid, env := lab.Nobody, p.pod.Env
	if c.kernel {
		uid = 0
	}
	p.pod.Container = lab.NewContainer(b, p.pod.Host, c.programs(b), uid)
	p.pod.Env = env
	if r.pebble != nil {
		r.pebble.Serve(b, p.pod)
	}
	if c.sidecar {
		p.serveInPod(b)
	}
	switch {
	case c.stock:
		p.startStock(b)
	case c.sidecar:
		p.startOurSidecar(b)
	default:
		p.startOurs(b)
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

func (p *proxy) startOurs(b *testing.B) {
	args := append(p.pod.Flags, "--route", p.routed.String()+"/32", "--dnat", p.backend.IPv4.String(),
		"--http", "80=http://"+p.backendAt(rawWebPort))
	if p.pebble != nil {
		args = append(args, "--https", "443=http://"+p.backendAt(rawWebPort))
	}
	if p.hasAllOfWeb {
		args = append(args, p.webArgs(b)...)
	}
	if p.kernel {
		args = append(args, "--engine", "kernel")
	}
	if p.egress != nil {
		args = append(args, "--egress", fmt.Sprintf(":%d=%s:%[1]d", egressPort, p.client.Node4))
	}
	if p.nodes > 0 {
		args = p.perObjectArgs(b)
	}
	if p.apiProxy {
		args = p.apiProxyArgs(b)
	}
	if p.memoryLimit == 0 {
		p.process = p.pod.Shell(b, fmt.Sprintf("exec taskset -c %d tsappliance run %s", p.cpu, strings.Join(args, " ")))
		return
	}
	join := p.pod.LimitMemory(b, p.memoryLimit)
	p.process = p.pod.Shell(b, fmt.Sprintf("until [ -e /go ]; do sleep 0.01; done; exec taskset -c %d tsappliance run %s", p.cpu, strings.Join(args, " ")))
	join(p.process)
	p.pod.WriteFile(b, "/go", "")
}

// startStock sets it up as the operator does: serve for everything in userspace, and in
// the kernel DNAT and masquerading for all but HTTP.
func (p *proxy) startStock(b *testing.B) {
	const socket = lab.StateDir + "/tailscaled.sock"
	device := "userspace-networking"
	p.pod.Env = append(p.pod.Env, "TS_LOGS_DIR="+lab.StateDir, "TS_DEBUG_FIREWALL_MODE=nftables")
	if p.kernel {
		device = "tailscale0"
		p.pod.Sysctl(b, "ipv4/ip_forward", "1")
	} else if p.egress != nil {
		device += fmt.Sprint(" --socks5-server :", egressPort)
	}
	p.process = p.pod.Shell(b, fmt.Sprintf("exec taskset -c %d tailscaled --no-logs-no-support --tun %s --statedir %s --socket %s", p.cpu, device, lab.StateDir, socket))
	api := &local.Client{Socket: p.pod.Path(socket), UseSocketOnly: true}
	lab.WaitFor(b, "tailscaled to start", func() error {
		_, err := api.StatusWithoutPeers(b.Context())
		return err
	})
	sh(b, p.pod.Container, "tailscale --socket %s up --login-server %s --hostname %s --accept-dns=false --advertise-routes %s/32", socket, p.Tailnet.URL, p.pod.Name, p.routed)

	if p.server != nil {
		p.startWebServer(b, socket)
	}
	if p.server != nil || p.sidecar {
		return
	}
	config := &ipn.ServeConfig{TCP: map[uint16]*ipn.TCPPortHandler{httpPort: {HTTP: true}}}
	if p.pebble != nil {
		config.TCP[httpsPort] = &ipn.TCPPortHandler{HTTPS: true}
	}
	config.Web = map[ipn.HostPort]*ipn.WebServerConfig{}
	for port := range config.TCP {
		config.Web[ipn.HostPort(fmt.Sprint(p.fqdn, ":", port))] = &ipn.WebServerConfig{
			Handlers: map[string]*ipn.HTTPHandler{"/": {Proxy: "http://" + p.backendAt(rawWebPort)}},
		}
	}
	if p.kernel {
		sh(b, p.pod.Container, `nft -f - <<EOF
table ip proxy {
	chain pre { type nat hook prerouting priority dstnat; ip daddr %s dnat to %s; iifname lan tcp dport %d dnat to %s; }
	chain post { type nat hook postrouting priority srcnat; ip daddr { %[2]s, %[4]s } masquerade; }
}
EOF`, p.Tailnet.Node(p.pod.Name).Addresses[0].Addr(), p.backend.IPv4, egressPort, p.client.Node4)
	} else {
		for _, port := range []uint16{bulkPort, postgresPort, echoPort, sourcePort, rawWebPort} {
			config.TCP[port] = &ipn.TCPPortHandler{TCPForward: p.backendAt(port)}
		}
	}
	lab.Must(b, "set the serve config", api.SetServeConfig(b.Context(), config))
}

// confirm waits until the path is direct and, where the rig has what they take, the certificate is
// there and the backend is told who is calling.
func (p *proxy) confirm(b *testing.B) {
	b.Helper()
	p.wantDirect(b)
	if !p.apiProxy {
		p.wake(b)
	}
	if p.pebble != nil {
		lab.WaitFor(b, "the certificate of "+p.fqdn, func() error { return p.shakeHands(b.Context()) })
	}
	if p.hasNginx && p.server == nil && p.nodes == 0 && !p.apiProxy {
		lab.WaitFor(b, "identity headers from "+p.fqdn, func() error {
			login := sh(b, p.client.Container, "curl -s http://%s/whoami || true", p.fqdn)
			if !strings.Contains(login, "@") {
				return fmt.Errorf("the backend was told %q", login)
			}
			return nil
		})
	}
}

func (p *proxy) shakeHands(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, lab.Patience)
	defer cancel()
	conn, err := p.client.DialContext(ctx, "tcp", netip.AddrPortFrom(p.addr, httpsPort).String())
	if err != nil {
		return err
	}
	defer conn.Close()
	return tls.Client(conn, &tls.Config{ServerName: p.fqdn, RootCAs: p.pebble.Roots}).HandshakeContext(ctx)
}

// wake sends a byte each way, since nodes stop confirming the path to an idle peer.
func (p *proxy) wake(b *testing.B) {
	b.Helper()
	lab.WaitFor(b, "an echo through "+p.fqdn, func() error { return p.exchangeByte(b.Context()) })
	p.wantDirect(b)
}

func (p *proxy) exchangeByte(ctx context.Context) error {
	const limit = time.Second
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	conn, err := p.client.DialContext(ctx, "tcp", netip.AddrPortFrom(p.addr, echoPort).String())
	if err != nil {
		return err
	}
	defer conn.Close()
	buf := []byte{0}
	_, err = conn.Write(buf)
	err = errors.Join(err, conn.SetDeadline(time.Now().Add(limit)))
	if err != nil {
		return err
	}
	_, err = conn.Read(buf)
	return err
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
	if p.serving != nil {
		return cpuTimeOf(b, p.process) + cpuTimeOf(b, p.serving)
	}
	return cpuTimeOf(b, p.process)
}

func cpuTimeOf(b *testing.B, process *lab.Process) time.Duration {
	b.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", process.PID()))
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
