// Package tailnet runs a whole tailnet inside the process: a control server, a
// DERP relay, a STUN server and, on request, client nodes. It is what
// `tsappliance dev` and the tests join. It keeps its state in memory, lets
// every node reach every other, and contacts nothing.
//
// It follows what Tailscale's source says of hosted control: it approves no route
// and no host of a Service unasked, and moves clients late.
package tailnet

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"tailscale.com/derp/derpserver"
	"tailscale.com/net/stun"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
	"tailscale.com/types/logger"

	"github.com/tsappliance/tsappliance/internal/pki"
)

// Domain is the tailnet's MagicDNS suffix.
const Domain = "dev.ts.net"

// HostedMoveDelay is the longest that hosted control takes to move clients, according
// to kube/services in Tailscale's source.
const HostedMoveDelay = 15 * time.Second

// Options configure a Tailnet.
type Options struct {
	// Addr is where the servers listen. The default is 127.0.0.1.
	Addr netip.Addr
	// AutoApprove stands for a policy whose autoApprovers cover every route and
	// Service. Without it, they wait for Approve and ApproveHost.
	AutoApprove bool
	// MoveDelay is how late clients learn that a Service has another host, or that
	// a route is withdrawn. The default is HostedMoveDelay.
	MoveDelay time.Duration
	// Configure may change the control server before it starts.
	Configure func(*testcontrol.Server)
}

// Tailnet is a running control plane.
type Tailnet struct {
	// URL is the control server's address.
	URL     string
	Control *testcontrol.Server
	// ControlGate and RelayGate are the ways in to the control server and to DERP.
	ControlGate, RelayGate *Gate

	closers []func() error
	wg      sync.WaitGroup

	// ctx ends with Close.
	ctx         context.Context
	cancel      context.CancelFunc
	autoApprove bool
	certDomains atomic.Pointer[[]string] // see setCertDomains

	// mu guards what follows, and is held while the control server is told of it.
	mu        sync.Mutex
	members   map[key.NodePublic]*member
	services  map[tailcfg.ServiceName]*service
	lastVIP   netip.Addr
	domains   []string
	moveDelay time.Duration
}

// Start opens every socket before it returns, on the calling thread, so a
// caller that has entered a network namespace gets a tailnet inside it.
func Start(opts Options) (_ *Tailnet, err error) {
	addr := cmp.Or(opts.Addr, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	ctx, cancel := context.WithCancel(context.Background())
	t := &Tailnet{
		ctx: ctx, cancel: cancel, autoApprove: opts.AutoApprove, moveDelay: cmp.Or(opts.MoveDelay, HostedMoveDelay),
		members: map[key.NodePublic]*member{}, services: map[tailcfg.ServiceName]*service{}, lastVIP: firstVIP,
	}
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("start the embedded tailnet: %w", err), t.Close())
		}
	}()
	relay, err := t.startRelay(addr)
	if err != nil {
		return nil, err
	}
	ln, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
	if err != nil {
		return nil, err
	}
	t.URL = "http://" + ln.Addr().String()
	t.Control = &testcontrol.Server{
		Logf:            t.onControlLog,
		HoldMapRequest:  t.onMapRequest,
		ExplicitBaseURL: t.URL,
		DERPMap:         &tailcfg.DERPMap{OmitDefaultRegions: true, Regions: map[int]*tailcfg.DERPRegion{relay.RegionID: relay}},
		DNSConfig:       &tailcfg.DNSConfig{Proxied: true},
		MagicDNSDomain:  Domain,
		TagOwners:       map[string][]string{},
		AllOnline:       true,
	}
	if opts.Configure != nil {
		opts.Configure(t.Control)
	}
	err = hideOwnRelay(t.Control)
	if err != nil {
		return nil, errors.Join(err, ln.Close())
	}
	// The control server ends the process on a path that it does not know.
	mux := http.NewServeMux()
	mux.Handle("GET /key", t.Control)
	mux.Handle("/ts2021", t.Control)
	t.ControlGate = newGate(ln)
	t.serve(t.ControlGate, mux)
	return t, nil
}

func (t *Tailnet) startRelay(addr netip.Addr) (*tailcfg.DERPRegion, error) {
	ca, err := pki.NewAuthority("tsappliance relay")
	if err != nil {
		return nil, err
	}
	cert, err := ca.Issue(time.Now().AddDate(1, 0, 0), addr.String())
	if err != nil {
		return nil, err
	}
	anyPort := netip.AddrPortFrom(addr, 0)
	udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(anyPort))
	if err != nil {
		return nil, err
	}
	t.closers = append(t.closers, udp.Close)
	t.wg.Go(func() { serveSTUN(udp) })

	ln, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(anyPort))
	if err != nil {
		return nil, err
	}
	derp := derpserver.New(key.NewNode(), logger.Discard)
	t.closers = append(t.closers, derp.Close)
	t.RelayGate = newGate(ln)
	t.serve(tls.NewListener(t.RelayGate, &tls.Config{Certificates: []tls.Certificate{cert.TLS}}), derpserver.Handler(derp))

	node := &tailcfg.DERPNode{
		Name: "1a", RegionID: 1, HostName: addr.String(), IPv4: addr.String(), IPv6: "none",
		DERPPort: ln.Addr().(*net.TCPAddr).Port, STUNPort: udp.LocalAddr().(*net.UDPAddr).Port,
		STUNTestIP: addr.String(), InsecureForTests: true,
	}
	return &tailcfg.DERPRegion{RegionID: 1, RegionCode: "local", RegionName: "Embedded", Nodes: []*tailcfg.DERPNode{node}}, nil
}

func serveSTUN(conn *net.UDPConn) {
	buf := make([]byte, 1500)
	for {
		n, from, err := conn.ReadFromUDPAddrPort(buf)
		if err != nil {
			return
		}
		if id, err := stun.ParseBindingRequest(buf[:n]); err == nil {
			_, _ = conn.WriteToUDPAddrPort(stun.Response(id, from), from) // the client asks again
		}
	}
}

func (t *Tailnet) serve(ln net.Listener, h http.Handler) {
	srv := &http.Server{Handler: h, ReadHeaderTimeout: 10 * time.Second, ErrorLog: logger.StdLogger(logger.Discard)}
	t.closers = append(t.closers, srv.Close)
	t.wg.Go(func() { _ = srv.Serve(ln) }) // ends with Close
}

// Approve makes routes, and no others, the approved routes of a node.
func (t *Tailnet) Approve(node *tailcfg.Node, routes ...netip.Prefix) {
	t.change(func() { t.member(node.Key).approved = slices.Clone(routes) })
}

// SetMoveDelay changes Options.MoveDelay for the moves that have not begun.
func (t *Tailnet) SetMoveDelay(delay time.Duration) {
	t.change(func() { t.moveDelay = delay })
}

// Node returns the newest node with the given hostname, or nil.
func (t *Tailnet) Node(hostname string) *tailcfg.Node {
	for _, n := range slices.Backward(t.Control.AllNodes()) {
		if n.Hostinfo.Valid() && n.Hostinfo.Hostname() == hostname {
			return n
		}
	}
	return nil
}

// Close stops the servers. Close the nodes first.
func (t *Tailnet) Close() error {
	// Under the lock, so that nothing is added to wg from here on.
	t.mu.Lock()
	t.cancel()
	t.mu.Unlock()
	var errs []error
	for _, closer := range slices.Backward(t.closers) {
		errs = append(errs, closer())
	}
	t.wg.Wait()
	return errors.Join(errs...)
}
