// Package embedded runs a whole tailnet inside the process: a control server, a DERP
// relay, a STUN server and, on request, client nodes. It keeps its state in memory, lets
// every node reach every other, and contacts nothing.
package embedded

import (
	"cmp"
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

// Options configure Servers. Each may be zero.
type Options struct {
	// Addr is where the servers listen. The default is 127.0.0.1.
	Addr netip.Addr
	// Configure may change the control server before it starts.
	Configure func(*testcontrol.Server) error
	// WrapControl and WrapRelay are given the listeners of the two.
	WrapControl, WrapRelay func(net.Listener) net.Listener
}

// Servers are a running control plane. By themselves they grant no route and no Service.
type Servers struct {
	// URL is the control server's address.
	URL     string
	Control *testcontrol.Server

	closers     []func() error
	wg          sync.WaitGroup
	certDomains atomic.Pointer[[]string] // see SetCertDomains
}

// Start opens every socket before it returns, on the calling thread, so a
// caller that has entered a network namespace gets a tailnet inside it.
func (s *Servers) Start(opts Options) (err error) {
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("start the embedded tailnet: %w", err), s.Close())
		}
	}()
	addr := cmp.Or(opts.Addr, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	relay, err := s.startRelay(addr, orUnwrapped(opts.WrapRelay))
	if err != nil {
		return err
	}
	ln, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
	if err != nil {
		return err
	}
	s.URL = "http://" + ln.Addr().String()
	s.Control = &testcontrol.Server{
		Logf:            s.onControlLog,
		ExplicitBaseURL: s.URL,
		DERPMap:         &tailcfg.DERPMap{OmitDefaultRegions: true, Regions: map[int]*tailcfg.DERPRegion{relay.RegionID: relay}},
		DNSConfig:       &tailcfg.DNSConfig{Proxied: true},
		MagicDNSDomain:  Domain,
		TagOwners:       map[string][]string{},
		AllOnline:       true,
	}
	if opts.Configure != nil {
		if err := opts.Configure(s.Control); err != nil {
			return errors.Join(err, ln.Close())
		}
	}
	// The control server ends the process on a path that it does not know.
	mux := http.NewServeMux()
	mux.Handle("GET /key", s.Control)
	mux.Handle("/ts2021", s.Control)
	s.serve(orUnwrapped(opts.WrapControl)(ln), mux)
	return nil
}

func orUnwrapped(wrap func(net.Listener) net.Listener) func(net.Listener) net.Listener {
	if wrap == nil {
		return func(ln net.Listener) net.Listener { return ln }
	}
	return wrap
}

func (s *Servers) startRelay(addr netip.Addr, wrap func(net.Listener) net.Listener) (*tailcfg.DERPRegion, error) {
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
	s.closers = append(s.closers, udp.Close)
	s.wg.Go(func() { serveSTUN(udp) })

	ln, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(anyPort))
	if err != nil {
		return nil, err
	}
	derp := derpserver.New(key.NewNode(), logger.Discard)
	s.closers = append(s.closers, derp.Close)
	s.serve(tls.NewListener(wrap(ln), &tls.Config{Certificates: []tls.Certificate{cert.TLS}}), derpserver.Handler(derp))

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

func (s *Servers) serve(ln net.Listener, h http.Handler) {
	srv := &http.Server{Handler: h, ReadHeaderTimeout: 10 * time.Second, ErrorLog: logger.StdLogger(logger.Discard)}
	s.closers = append(s.closers, srv.Close)
	s.wg.Go(func() { _ = srv.Serve(ln) }) // ends with Close
}

// Node returns the newest node with the given hostname, or nil.
func (s *Servers) Node(hostname string) *tailcfg.Node {
	for _, n := range slices.Backward(s.Control.AllNodes()) {
		if n.Hostinfo.Valid() && n.Hostinfo.Hostname() == hostname {
			return n
		}
	}
	return nil
}

// Close stops the servers. Close the nodes first.
func (s *Servers) Close() error {
	var errs []error
	for _, closer := range slices.Backward(s.closers) {
		errs = append(errs, closer())
	}
	s.wg.Wait()
	return errors.Join(errs...)
}
