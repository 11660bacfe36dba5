package dataplane

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tailscale/wireguard-go/tun"
	"go.uber.org/zap"
	"tailscale.com/tsnet"
	"tailscale.com/types/logger"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// BenchmarkTunnel sends traffic through WireGuard on loopback to the engine, and
// to what a tsnet program would otherwise do: Listen and io.Copy.
//
// The proxy has a process of its own with one CPU, like a small pod, so that the
// client's work and garbage are not charged to it. Both get the same client.
// PROXY_PROFILE names a file for the proxy's CPU profile.
func BenchmarkTunnel(b *testing.B) {
	for _, kind := range []string{"engine", "baseline"} {
		b.Run(kind, func(b *testing.B) {
			network, err := tailnet.Start(tailnet.Options{})
			must(b, err)
			b.Cleanup(func() { _ = network.Close() })
			proxy := startProxy(b, proxyOrder{kind == "baseline", network.URL, b.TempDir(), benchBackends(b)}, (*exec.Cmd).Start)
			awaitNode(b, network, "proxy")
			benchProxy(b, startTunnelClient(b, network).dialPort, proxy.meter)
		})
	}
}

func awaitNode(b *testing.B, network *tailnet.Tailnet, name string) {
	eventually(b, name+" has a relay", func() bool { n := network.Node(name); return n != nil && n.HomeDERP != 0 })
}

func runNode(ctx context.Context, name, controlURL, dir string, device tun.Device) (*node.Node, func() error) {
	n := node.New(node.Config{ControlURL: controlURL, StateDir: dir}, zap.NewNop(), node.Hooks{Changed: func() {}})
	n.Advertise(node.Adverts{Hostname: name})
	return n, func() error { return n.Run(ctx, device) }
}

// startTunnelClient joins a gVisor stack behind a device like the engine's. Like
// a kernel client it is cheap; with tsnet's stack the figures would be that stack's.
func startTunnelClient(b *testing.B, network *tailnet.Tailnet) *wire {
	l := newLink()
	w := &wire{tb: b, client: newClientStack(b, l)}
	n, run := runNode(b.Context(), "client", network.URL, b.TempDir(), newDevice(l, isValid))
	stopped := make(chan error, 1)
	go func() { stopped <- run() }()
	b.Cleanup(func() {
		must(b, <-stopped)
		w.client.Destroy()
	})
	awaitNode(b, network, "client")
	eventually(b, "the path is direct", func() bool {
		must(b, w.dial(echoPort).Close())
		peers, err := n.Peers(b.Context())
		return err == nil && len(peers) == 1 && peers[0].Path == exposure.Direct
	})
	return w
}

const proxyOrderVar = "TSAPPLIANCE_TEST_PROXY"

type proxyOrder struct {
	Baseline        bool
	ControlURL, Dir string
	Backends        map[uint16]netip.AddrPort
}

type proxyCosts struct {
	Allocs, Bytes uint64
	CPU           time.Duration
}

// proxyProcess answers each byte on its standard input with its costs so far.
type proxyProcess struct {
	ask     io.WriteCloser
	answers *json.Decoder
}

func startProxy(b *testing.B, order proxyOrder, start func(*exec.Cmd) error) *proxyProcess {
	text, err := json.Marshal(order)
	must(b, err)
	cmd := exec.Command(os.Args[0])
	cmd.Env, cmd.Stderr = append(os.Environ(), proxyOrderVar+"="+string(text), "GOMAXPROCS=1"), os.Stderr
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	must(b, errors.Join(inErr, outErr, start(cmd)))
	b.Cleanup(func() { must(b, errors.Join(in.Close(), cmd.Wait())) })
	return &proxyProcess{in, json.NewDecoder(out)}
}

func (p *proxyProcess) costs(b *testing.B) (c proxyCosts) {
	_, err := p.ask.Write([]byte{0})
	must(b, errors.Join(err, p.answers.Decode(&c)))
	return c
}

func (p *proxyProcess) meter(b *testing.B) func() {
	procs := runtime.GOMAXPROCS(max(1, runtime.NumCPU()-1)) // leaves the proxy its CPU
	before := p.costs(b)
	return func() {
		runtime.GOMAXPROCS(procs)
		after, n := p.costs(b), float64(b.N)
		b.ReportMetric(float64(after.CPU-before.CPU)/n, "proxy-cpu-ns/op")
		b.ReportMetric(float64(after.Allocs-before.Allocs)/n, "proxy-allocs/op")
		b.ReportMetric(float64(after.Bytes-before.Bytes)/n, "proxy-B/op")
	}
}

func orDie(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// runProxy is the main function of the proxy's process.
func runProxy(text string) {
	var order proxyOrder
	orDie(json.Unmarshal([]byte(text), &order))
	if path := os.Getenv("PROXY_PROFILE"); path != "" {
		profile, err := os.Create(path)
		orDie(errors.Join(err, pprof.StartCPUProfile(profile)))
	}
	if order.Baseline {
		server := &tsnet.Server{Dir: order.Dir, Hostname: "proxy", ControlURL: order.ControlURL, UserLogf: logger.Discard}
		for port, backend := range order.Backends {
			ln, err := server.Listen("tcp", netip.AddrPortFrom(node4, port).String())
			orDie(err)
			go copyProxy(ln, backend)
		}
	} else {
		engine, err := New(Options{Limits: DefaultLimits()})
		orDie(err)
		engine.Apply(compile(forwardsTo(order.Backends)...))
		_, run := runNode(context.Background(), "proxy", order.ControlURL, order.Dir, engine.Device())
		go func() { orDie(run()) }()
	}
	for question := make([]byte, 1); ; {
		if _, err := os.Stdin.Read(question); err != nil {
			pprof.StopCPUProfile()
			os.Exit(0)
		}
		var mem runtime.MemStats
		runtime.ReadMemStats(&mem)
		var usage syscall.Rusage
		orDie(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		orDie(json.NewEncoder(os.Stdout).Encode(proxyCosts{mem.Mallocs, mem.TotalAlloc, time.Duration(usage.Utime.Nano() + usage.Stime.Nano())}))
	}
}

func copyProxy(ln net.Listener, backend netip.AddrPort) {
	for {
		near, err := ln.Accept()
		if err != nil {
			return
		}
		go func() {
			defer near.Close()
			far, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(backend))
			if err != nil {
				return
			}
			var up sync.WaitGroup
			up.Go(func() {
				_, _ = io.Copy(far, near)
				_ = far.Close()
			})
			_, _ = io.Copy(near, far)
			_ = near.Close()
			up.Wait()
		}()
	}
}
