package dev

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"syscall"
	"text/tabwriter"
	"time"

	"tailscale.com/net/socks5"
	"tailscale.com/types/logger"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	maxDatagram    = 1 << 16
	maxUDPClients  = 256
	udpIdleTimeout = time.Minute
)

// ports hands out local addresses, counting up past those that are in use.
type ports struct {
	host string
	next int
}

func listenNext[T io.Closer](p *ports, listen func(addr string) (T, error)) (socket T, err error) {
	for range 100 {
		socket, err = listen(net.JoinHostPort(p.host, strconv.Itoa(p.next)))
		if p.next != 0 {
			p.next++
		}
		if !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
	}
	if err != nil {
		return socket, fmt.Errorf("--listen: %w; choose another address", err)
	}
	return socket, nil
}

func listenTCP(addr string) (net.Listener, error)   { return net.Listen("tcp", addr) }
func listenUDP(addr string) (net.PacketConn, error) { return net.ListenPacket("udp", addr) }

// dialable returns the address that a program on this machine should use.
func dialable(addr net.Addr) netip.AddrPort {
	ap := netip.MustParseAddrPort(addr.String())
	if ap.Addr().IsUnspecified() {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), ap.Port())
	}
	return ap
}

// serveLocally opens a local address for each target, and serves until ctx ends.
func (d *demo) serveLocally(ctx context.Context) error {
	var listeners sync.WaitGroup
	defer listeners.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	open := func(socket io.Closer, serve func()) {
		context.AfterFunc(ctx, func() { _ = socket.Close() })
		listeners.Go(serve)
	}
	host, port, _ := net.SplitHostPort(d.Listen)
	local := &ports{host: host}
	local.next, _ = strconv.Atoi(port)

	w := tabwriter.NewWriter(d.Out, 0, 0, 2, ' ', 0)
	console.Fprintf(w, "These local addresses lead across the WireGuard tunnel, between the appliance and a client node:\n\n")
	for _, example := range d.egressExamples() {
		console.Fprintf(w, "  %s\t# out to the client\n", example.command)
	}
	for _, t := range d.targets() {
		if t.proto == exposure.UDP {
			socket, err := listenNext(local, listenUDP)
			if err != nil {
				return err
			}
			open(socket, func() { d.carryUDP(ctx, socket, t.dst) })
			at := dialable(socket.LocalAddr())
			console.Fprintf(w, "  echo hello | nc -u -w1 %s %d\t# %s\n", at.Addr(), at.Port(), t)
			continue
		}
		ln, err := listenNext(local, listenTCP)
		if err != nil {
			return err
		}
		open(ln, func() { d.carryTCP(ctx, ln, t.dst) })
		if t.web != nil {
			d.printCurls(w, t, dialable(ln.Addr()))
		} else {
			console.Fprintf(w, "  %s\t# %s\n", d.hint(t, dialable(ln.Addr())), t)
		}
	}
	if d.hasWildcard() {
		ln, err := listenNext(local, listenTCP)
		if err != nil {
			return err
		}
		proxy := &socks5.Server{Logf: logger.Discard, Dialer: d.dialName}
		open(ln, func() { _ = proxy.Serve(ln) })
		console.Fprintf(w, "  curl --socks5 %s http://%s/\t# any address and port that is exposed\n", dialable(ln.Addr()), d.exampleHost())
	}
	console.Fprintf(w, "\nIts page is at http://%[1]s/\nFor its status:  tsappliance status --admin-addr %[1]s\nStop with Ctrl-C.\n", d.appliance.Addr())
	if err := w.Flush(); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

func (d *demo) hint(t target, at netip.AddrPort) string {
	if d.sample != nil && t.dst.Port() == sampleEchoPort {
		return fmt.Sprintf("echo hello | nc -w1 %s %d", at.Addr(), at.Port())
	}
	return fmt.Sprintf("curl http://%s/", at)
}

func (d *demo) exampleHost() string {
	if !d.specOf(d.plans[0]).HasListener(func(l exposure.Listener) bool { return len(l.Streams) > 0 }) {
		return "HOST:PORT"
	}
	return d.nodeAddr().String() + ":PORT"
}

func (d *demo) dialName(ctx context.Context, network, addr string) (net.Conn, error) {
	target, err := exposure.ParseEndpoint(addr)
	if err != nil {
		return nil, err
	}
	ip := target.Host.Addr
	for _, plan := range d.plans {
		if name := target.Host.Name; name == plan.Hostname || name == plan.FQDN {
			ip = plan.Addrs[0]
		}
	}
	return d.client.Dial(ctx, network, netip.AddrPortFrom(ip, target.Port))
}

type halfCloser interface {
	net.Conn
	CloseWrite() error
}

func (d *demo) carryTCP(ctx context.Context, ln net.Listener, dst netip.AddrPort) {
	var conns sync.WaitGroup
	defer conns.Wait()
	for {
		accepted, err := ln.Accept()
		if err != nil {
			return
		}
		near := accepted.(*net.TCPConn)
		conns.Go(func() {
			defer near.Close()
			far, err := d.client.Dial(ctx, "tcp", dst)
			if err != nil {
				_ = near.SetLinger(0) // pass the refusal on as a reset
				return
			}
			defer far.Close()
			abort := func() { _, _, _ = near.SetLinger(0), near.Close(), far.Close() }
			defer context.AfterFunc(ctx, abort)()
			pipe := func(to, from halfCloser) {
				if _, err := io.Copy(to, from); err != nil || to.CloseWrite() != nil {
					abort()
				}
			}
			var up sync.WaitGroup
			up.Go(func() { pipe(far.(halfCloser), near) })
			pipe(near, far.(halfCloser))
			up.Wait()
		})
	}
}

func (d *demo) carryUDP(ctx context.Context, socket net.PacketConn, dst netip.AddrPort) {
	var replies sync.WaitGroup
	defer replies.Wait()
	var mu sync.Mutex
	clients := map[string]net.Conn{}
	buf := make([]byte, maxDatagram)
	for {
		n, from, err := socket.ReadFrom(buf)
		if err != nil {
			return
		}
		mu.Lock()
		far := clients[from.String()]
		if far == nil && len(clients) < maxUDPClients {
			if far, err = d.client.Dial(ctx, "udp", dst); err == nil {
				clients[from.String()] = far
				replies.Go(func() {
					carryReplies(ctx, socket, from, far)
					mu.Lock()
					defer mu.Unlock()
					delete(clients, from.String())
				})
			}
		}
		mu.Unlock()
		if far != nil {
			_, _ = far.Write(buf[:n]) // a datagram may be lost
		}
	}
}

func carryReplies(ctx context.Context, socket net.PacketConn, to net.Addr, far net.Conn) {
	defer far.Close()
	defer context.AfterFunc(ctx, func() { _ = far.Close() })()
	buf := make([]byte, maxDatagram)
	for far.SetReadDeadline(time.Now().Add(udpIdleTimeout)) == nil {
		n, err := far.Read(buf)
		if err != nil {
			return
		}
		_, _ = socket.WriteTo(buf[:n], to)
	}
}
