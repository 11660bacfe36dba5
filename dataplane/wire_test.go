package dataplane

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/tailscale/wireguard-go/conn"
	"github.com/tailscale/wireguard-go/tun"
	"go.uber.org/goleak"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv6"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/icmp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

func TestMain(m *testing.M) {
	upstream.Isolate()
	if order := os.Getenv(proxyOrderVar); order != "" {
		runProxy(order)
	}
	// The parallel tests mostly wait for timers, so far more of them fit than there are CPUs.
	if err := flag.Set("test.parallel", "32"); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

const (
	patience = 30 * time.Second
	// wireOffset is the room that WireGuard leaves before each packet.
	wireOffset = 16
)

var (
	node4, node6     = netip.MustParseAddr("100.64.0.1"), netip.MustParseAddr("fd7a:115c:a1e0::1")
	client4, client6 = netip.MustParseAddr("100.64.0.2"), netip.MustParseAddr("fd7a:115c:a1e0::2")
	other4           = netip.MustParseAddr("100.64.0.3")
)

// wire joins an Engine to a client's gVisor stack, with no tunnel between them.
type wire struct {
	tb     testing.TB
	engine *Engine
	client *stack.Stack
	// drop, if set, sees each packet in either direction and says whether it is lost.
	drop atomic.Pointer[func(packets.IP) bool]
}

func newWire(tb testing.TB, tune ...func(*Limits)) *wire {
	tb.Helper()
	return newWireWithin(tb, limit.Unlimited(), tune...)
}

func newWireWithin(tb testing.TB, memory *limit.Budget, tune ...func(*Limits)) *wire {
	tb.Helper()
	limits := DefaultLimits()
	for _, f := range tune {
		f(&limits)
	}
	var w *wire
	tb.Cleanup(func() { wantAllGivenBack(tb, w.engine) }) // the wire's own cleanup comes first
	w = startWire(tb, Options{Limits: limits, Memory: memory})
	return w
}

func wantAllGivenBack(tb testing.TB, engine *Engine) {
	if q := engine.quotas; !q.flows.quota.Idle() || !q.dials.quota.Idle() || !q.sessions.quota.Idle() || !q.probes.quota.Idle() {
		tb.Errorf("quotas are still in use after Close: %+v", q)
	}
	if used := engine.memory.Used(); used != 0 {
		tb.Errorf("%d bytes of the budget are still in use after Close", used)
	}
}

func startWire(tb testing.TB, opts Options) *wire {
	tb.Helper()
	opts.PeerOf = func(src netip.Addr) netip.Addr {
		if src == client6 {
			return client4
		}
		return src
	}
	engine, err := New(opts)
	if err != nil {
		tb.Fatal(err)
	}
	clientLink := newLink()
	w := &wire{tb: tb, engine: engine, client: newClientStack(tb, clientLink)}
	clientDevice := newDevice(clientLink, isValid)
	var pumps sync.WaitGroup
	pumps.Go(func() { w.pump(engine.Device(), clientDevice) })
	pumps.Go(func() { w.pump(clientDevice, engine.Device()) })
	tb.Cleanup(func() {
		engine.Close()
		must(tb, errors.Join(engine.Device().Close(), clientDevice.Close()))
		pumps.Wait()
		w.client.Destroy()
	})
	return w
}

func newClientStack(tb testing.TB, l *link) *stack.Stack {
	s := stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol, ipv6.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol, udp.NewProtocol, icmp.NewProtocol4, icmp.NewProtocol6},
	})
	check(tb, s.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPRecovery(0))))
	check(tb, s.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPTimeWaitTimeoutOption(time.Millisecond))))
	// Linux lets a client's window grow about this far.
	check(tb, s.SetTransportProtocolOption(tcp.ProtocolNumber, &tcpip.TCPReceiveBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: 6 << 20, Max: 6 << 20}))
	check(tb, s.CreateNIC(nicID, l))
	for _, addr := range []netip.Addr{client4, other4, client6} {
		check(tb, s.AddProtocolAddress(nicID, tcpip.ProtocolAddress{
			Protocol: networkOf(addr), AddressWithPrefix: stackAddr(addr).WithPrefix(),
		}, stack.AddressProperties{}))
	}
	s.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, NIC: nicID}, {Destination: header.IPv6EmptySubnet, NIC: nicID}})
	return s
}

func check(tb testing.TB, err tcpip.Error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func networkOf(addr netip.Addr) tcpip.NetworkProtocolNumber {
	return tuple{dst: netip.AddrPortFrom(addr, 0)}.network()
}

func newBatch() (bufs [][]byte, sizes []int) {
	bufs = make([][]byte, conn.IdealBatchSize)
	for i := range bufs {
		bufs[i] = make([]byte, wireOffset+mtu)
	}
	return bufs, make([]int, len(bufs))
}

func (w *wire) pump(from, to tun.Device) {
	bufs, sizes := newBatch()
	var batch [][]byte
	for {
		n, err := from.Read(bufs, sizes, wireOffset)
		if err != nil {
			return
		}
		batch = batch[:0]
		for i := range n {
			pkt := bufs[i][:wireOffset+sizes[i]]
			if drop := w.drop.Load(); drop == nil || !(*drop)(packets.Parse(pkt[wireOffset:])) {
				batch = append(batch, pkt)
			}
		}
		_, _ = to.Write(batch, wireOffset)
	}
}

func (w *wire) setDrop(drop func(packets.IP) bool) { w.drop.Store(&drop) }

// forwarded is a port of the node, and where it leads.
type forwarded struct {
	object   string
	proto    exposure.Protocol
	port     uint16
	backends []netip.AddrPort
}

func forward(proto exposure.Protocol, port uint16, backends ...netip.AddrPort) forwarded {
	return forwarded{proto: proto, port: port, backends: backends}
}

func specOf(forwards ...forwarded) (spec exposure.Spec) {
	for _, f := range forwards {
		var endpoints []exposure.Endpoint
		for _, addr := range f.backends {
			endpoints = append(endpoints, exposure.EndpointAt(addr))
		}
		listener := exposure.Forward(exposure.Origin{Object: f.object}, f.proto, f.port, spec.Pools.Add(endpoints...), "")
		spec.Expose(exposure.Site{Listeners: []exposure.Listener{listener}})
	}
	return spec
}

func compile(forwards ...forwarded) *exposure.Plan {
	return exposure.Compile(specOf(forwards...), exposure.Facts{Grants: exposure.Grants{Addrs: []netip.Addr{node4, node6}}})
}

func (w *wire) expose(forwards ...forwarded) { w.engine.Apply(compile(forwards...)) }

func full(ap netip.AddrPort) tcpip.FullAddress {
	return tcpip.FullAddress{Addr: stackAddr(ap.Addr()), Port: ap.Port()}
}

// clientConn is a client's connection, and the endpoint through which it can be reset.
type clientConn struct {
	*gonet.TCPConn
	ep tcpip.Endpoint
}

// dialFrom connects from src, whose port may be 0.
func (w *wire) dialFrom(ctx context.Context, src, dst netip.AddrPort) (*clientConn, error) {
	queue := new(waiter.Queue)
	ep, err := w.client.NewEndpoint(tcp.ProtocolNumber, networkOf(dst.Addr()), queue)
	if err != nil {
		return nil, fmt.Errorf("socket: %s", err)
	}
	entry, ready := waiter.NewChannelEntry(waiter.WritableEvents)
	queue.EventRegister(&entry)
	defer queue.EventUnregister(&entry)
	if err = ep.Bind(full(src)); err == nil {
		err = ep.Connect(full(dst))
	}
	if _, started := err.(*tcpip.ErrConnectStarted); started {
		select {
		case <-ready:
			err = ep.LastError()
		case <-ctx.Done():
			err = &tcpip.ErrTimeout{}
		}
	}
	if err != nil {
		ep.Close()
		return nil, fmt.Errorf("connect: %s", err)
	}
	c := &clientConn{gonet.NewTCPConn(queue, ep), ep}
	return c, c.SetDeadline(time.Now().Add(patience))
}

func (w *wire) tryDial(src netip.Addr, port uint16) (*clientConn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	dst := node4
	if src.Is6() {
		dst = node6
	}
	return w.dialFrom(ctx, netip.AddrPortFrom(src, 0), netip.AddrPortFrom(dst, port))
}

func (w *wire) dial(port uint16) *clientConn {
	w.tb.Helper()
	c, err := w.tryDial(client4, port)
	must(w.tb, err)
	return c
}

func (w *wire) refused(proto protocolLabel, why refusal) int {
	return counted(w.engine.metrics.refused.WithLabelValues(string(proto), string(why)))
}

func (w *wire) openFlows() int {
	w.engine.mu.Lock()
	defer w.engine.mu.Unlock()
	return len(w.engine.flows) + len(w.engine.sessions)
}

func eventually(tb testing.TB, what string, ok func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(patience); !ok(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("gave up waiting until %s", what)
		}
	}
}

func listen(tb testing.TB) (*net.TCPListener, netip.AddrPort) {
	tb.Helper()
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(tb, err)
	tb.Cleanup(func() { _ = ln.Close() })
	return ln, netip.MustParseAddrPort(ln.Addr().String())
}

// serve runs handle for each connection to a new backend, and closes it afterwards.
func serve(tb testing.TB, handle func(*net.TCPConn)) netip.AddrPort {
	ln, addr := listen(tb)
	go func() {
		for {
			c, err := ln.AcceptTCP()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				handle(c)
			}()
		}
	}()
	return addr
}

func echo(c *net.TCPConn) { _, _ = io.Copy(c, struct{ io.Reader }{c}) }

// connect returns both ends of one relayed connection.
func (w *wire) connect() (*clientConn, *net.TCPConn) {
	w.tb.Helper()
	ln, addr := listen(w.tb)
	w.expose(forward(exposure.TCP, 80, addr))
	client := w.dial(80)
	server, err := ln.AcceptTCP()
	must(w.tb, err)
	must(w.tb, server.SetDeadline(time.Now().Add(patience)))
	w.tb.Cleanup(func() { _ = server.Close() })
	return client, server
}

func say(tb testing.TB, from io.Writer, to io.Reader, text string) {
	tb.Helper()
	_, err := io.WriteString(from, text)
	must(tb, err)
	got := make([]byte, len(text))
	_, err = io.ReadFull(to, got)
	must(tb, err)
	if string(got) != text {
		tb.Fatalf("got %q, want %q", got, text)
	}
}

func counted(c prometheus.Collector) int { return int(testutil.ToFloat64(c)) }

// reset closes conn with a RST.
func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0)
	_ = conn.Close()
}

// sendHalf returns the engine's sending side of c.
func (w *wire) sendHalf(c *clientConn) *sendHalf {
	w.tb.Helper()
	t := tuple{netip.MustParseAddrPort(c.LocalAddr().String()), netip.MustParseAddrPort(c.RemoteAddr().String())}
	eventually(w.tb, "the engine has the connection open", func() bool {
		h := w.engine.link.sendHalves.find(t)
		return h != nil && h.dropped.Load() != nil
	})
	return w.engine.link.sendHalves.find(t)
}

// fillUpload sends until the engine has acknowledged a good deal that the backend, which must
// not be reading, has no room for. It returns what was sent.
func (w *wire) fillUpload(c *clientConn) (sent []byte) {
	w.tb.Helper()
	const held = 32 << 10
	h, all := w.sendHalf(c), randomBytes(16<<20)
	received := func() uint32 {
		h.mu.Lock()
		defer h.mu.Unlock()
		return h.acks.latest.number
	}
	first, before := received(), counted(w.engine.metrics.tcp.toBackend)
	for len(sent)-(counted(w.engine.metrics.tcp.toBackend)-before) < held {
		piece := all[len(sent):][:4<<10]
		_, err := c.Write(piece)
		must(w.tb, err)
		sent = all[:len(sent)+len(piece)]
		eventually(w.tb, "the engine acknowledges it", func() bool { return int(received()-first) == len(sent) })
	}
	return sent
}

func isValid(p packets.IP) bool { return p.Valid() }
