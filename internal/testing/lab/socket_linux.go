package lab

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
)

// DialContext connects from the host to a literal address. A name would be
// resolved on another goroutine, and so outside the host. The connection sends
// no keep-alives, so an idle one is really idle.
func (h *Host) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	if _, err := netip.ParseAddrPort(address); err != nil {
		return nil, err
	}
	err = h.Do(func() (err error) {
		conn, err = (&net.Dialer{Timeout: Patience, KeepAlive: -1}).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Dial returns a connection that times out after Patience and closes with the test.
func (h *Host) Dial(t testing.TB, network string, to netip.AddrPort) net.Conn {
	t.Helper()
	conn, err := h.DialContext(t.Context(), network, to.String())
	Must(t, "dial from "+h.Name, err)
	closeWith(t, conn)
	Must(t, "set a deadline", conn.SetDeadline(time.Now().Add(Patience)))
	return conn
}

// ListenTCP listens on every address of the host. Port 0 picks a free one.
func (h *Host) ListenTCP(t testing.TB, port uint16) *net.TCPListener {
	t.Helper()
	return h.listenTCP(t, netip.AddrPortFrom(netip.IPv6Unspecified(), port))
}

func (h *Host) listenTCP(t testing.TB, addr netip.AddrPort) *net.TCPListener {
	t.Helper()
	var ln *net.TCPListener
	Must(t, "listen on "+h.Name, h.Do(func() (err error) {
		ln, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(addr))
		return err
	}))
	closeWith(t, ln)
	return ln
}

// Accept returns the next connection, on the same terms as Dial.
func Accept(t testing.TB, ln *net.TCPListener) *net.TCPConn {
	t.Helper()
	Must(t, "set a deadline", ln.SetDeadline(time.Now().Add(Patience)))
	conn, err := ln.AcceptTCP()
	Must(t, "accept", err)
	closeWith(t, conn)
	Must(t, "set a deadline", conn.SetDeadline(time.Now().Add(Patience)))
	return conn
}

// ListenUDP listens on every address of the host. Port 0 picks a free one.
func (h *Host) ListenUDP(t testing.TB, port uint16) *net.UDPConn {
	t.Helper()
	var conn *net.UDPConn
	Must(t, "listen on "+h.Name, h.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", &net.UDPAddr{Port: int(port)})
		return err
	}))
	closeWith(t, conn)
	return conn
}

// ServeTCP calls handle for each connection to addr, and then closes it. The
// end of the test closes the connection under handle and waits for it.
func (h *Host) ServeTCP(t testing.TB, addr netip.AddrPort, handle func(net.Conn)) {
	t.Helper()
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	ln, ctx := h.listenTCP(t, addr), t.Context()
	wg.Go(func() {
		for {
			conn, err := ln.Accept()
			if err != nil {
				return
			}
			wg.Go(func() {
				hangUp := func() { _ = conn.Close() } // the other end reports what matters
				defer context.AfterFunc(ctx, hangUp)()
				defer hangUp()
				handle(conn)
			})
		}
	})
}

// ServeUDP replies to each datagram on port with what answer returns, if anything.
func (h *Host) ServeUDP(t testing.TB, port uint16, answer func([]byte) []byte) {
	t.Helper()
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	conn := h.ListenUDP(t, port)
	wg.Go(func() {
		buf := make([]byte, 1<<16)
		for {
			n, from, err := conn.ReadFromUDPAddrPort(buf)
			if err != nil {
				return
			}
			if reply := answer(buf[:n]); reply != nil {
				_, _ = conn.WriteToUDPAddrPort(reply, from) // the sender notices the loss
			}
		}
	})
}

// Get fetches a URL from the host, over a connection of its own.
func (h *Host) Get(ctx context.Context, url string) (code int, body string, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, "", err
	}
	client := http.Client{Timeout: Patience, Transport: &http.Transport{DialContext: h.DialContext, DisableKeepAlives: true}}
	resp, err := client.Do(req)
	if err != nil {
		return 0, "", err
	}
	data, err := io.ReadAll(resp.Body)
	return resp.StatusCode, string(data), errors.Join(err, resp.Body.Close())
}

// Ping sends one echo request with size random bytes, and waits for a reply
// from the same address with the same bytes.
func (h *Host) Ping(to netip.Addr, size int, timeout time.Duration) (err error) {
	network, request, reply := "ip4:1", icmp.Type(ipv4.ICMPTypeEcho), icmp.Type(ipv4.ICMPTypeEchoReply)
	if to.Is6() {
		network, request, reply = "ip6:58", ipv6.ICMPTypeEchoRequest, ipv6.ICMPTypeEchoReply
	}
	sent := &icmp.Echo{ID: 7, Seq: 9, Data: Random(size)}
	packet, err := (&icmp.Message{Type: request, Body: sent}).Marshal(nil)
	if err != nil {
		return err
	}
	var conn *net.IPConn
	if err := h.Do(func() (err error) {
		conn, err = net.ListenIP(network, nil)
		return err
	}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, conn.Close()) }()
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	if _, err := conn.WriteToIP(packet, &net.IPAddr{IP: to.AsSlice()}); err != nil {
		return err
	}
	for buf := make([]byte, 1<<16); ; {
		n, from, err := conn.ReadFromIP(buf)
		if err != nil {
			return err
		}
		msg, err := icmp.ParseMessage(request.Protocol(), buf[:n])
		if err != nil || msg.Type != reply || !from.IP.Equal(to.AsSlice()) {
			continue
		}
		if got, ok := msg.Body.(*icmp.Echo); ok && got.ID == sent.ID && got.Seq == sent.Seq && bytes.Equal(got.Data, sent.Data) {
			return nil
		}
	}
}

// Random returns n random bytes.
func Random(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b) // documented never to fail
	return b
}

func closeWith(t testing.TB, c io.Closer) {
	t.Cleanup(func() {
		if err := c.Close(); err != nil && !errors.Is(err, net.ErrClosed) {
			t.Error(err)
		}
	})
}
