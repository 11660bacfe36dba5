//go:build linux

package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// silence is how long a test listens before it concludes that nothing answers.
const silence = 700 * time.Millisecond

var at = netip.AddrPortFrom

func everywhere(port uint16) netip.AddrPort { return at(netip.IPv6Unspecified(), port) }

func portOf(addr net.Addr) uint16 { return netip.MustParseAddrPort(addr.String()).Port() }

// serveName answers TCP connections and datagrams on port with name.
func serveName(t *testing.T, h *lab.Host, port uint16, name string) {
	t.Helper()
	h.ServeTCP(t, everywhere(port), say(name))
	h.ServeUDP(t, port, func([]byte) []byte { return []byte(name) })
}

func say(text string) func(net.Conn) {
	return func(conn net.Conn) { _, _ = io.WriteString(conn, text) } // the client checks what arrives
}

// serveEcho returns whatever arrives on port, over TCP or UDP.
func serveEcho(t *testing.T, h *lab.Host, port uint16) {
	t.Helper()
	h.ServeTCP(t, everywhere(port), func(conn net.Conn) { _, _ = io.Copy(conn, conn) }) // the client checks what arrives
	h.ServeUDP(t, port, func(b []byte) []byte { return b })
}

// askName returns what serveName says to a new flow.
func askName(ctx context.Context, c *lab.Client, network string, to netip.AddrPort) (_ string, err error) {
	conn, err := c.DialContext(ctx, network, to.String())
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, conn.Close()) }()
	if err := conn.SetDeadline(time.Now().Add(lab.Patience)); err != nil {
		return "", err
	}
	if network == "tcp" {
		name, err := io.ReadAll(conn)
		return string(name), err
	}
	if _, err := io.WriteString(conn, "who?"); err != nil {
		return "", err
	}
	buf := make([]byte, 100)
	n, err := conn.Read(buf)
	return string(buf[:n]), err
}

func wantName(t *testing.T, c *lab.Client, network string, to netip.AddrPort, want string) {
	t.Helper()
	if got, err := askName(t.Context(), c, network, to); err != nil || got != want {
		t.Fatalf("%s to %s: got %q, %v; want %q", network, to, got, err, want)
	}
}

// waitName is wantName for when a route or a backend is still on its way.
func waitName(t *testing.T, c *lab.Client, to netip.AddrPort, want string) {
	t.Helper()
	lab.WaitFor(t, fmt.Sprintf("%s to answer %q", to, want), func() error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		got, err := askName(ctx, c, "tcp", to)
		if err == nil && got != want {
			err = fmt.Errorf("it answers %q", got)
		}
		return err
	})
}

// wantRefused expects a reset in answer to the SYN, or for UDP a port unreachable.
func wantRefused(t *testing.T, c *lab.Client, network string, to netip.AddrPort) {
	t.Helper()
	if got, err := askName(t.Context(), c, network, to); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("%s to %s: got %q, %v; want a refusal", network, to, got, err)
	}
}

// wantDropped expects no answer at all to a SYN.
func wantDropped(t *testing.T, c *lab.Client, to netip.AddrPort) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), silence)
	defer cancel()
	var timeout net.Error
	if got, err := askName(ctx, c, "tcp", to); !errors.As(err, &timeout) || !timeout.Timeout() {
		t.Fatalf("tcp to %s: got %q, %v; want silence", to, got, err)
	}
}

// wantShutOut is wantDropped for a node that control may already have hidden from the client.
func wantShutOut(t *testing.T, c *lab.Client, to netip.AddrPort) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), silence)
	defer cancel()
	got, err := askName(ctx, c, "tcp", to)
	timeout, ok := errors.AsType[net.Error](err)
	dropped := ok && timeout.Timeout()
	if !dropped && !errors.Is(err, syscall.ENETUNREACH) {
		t.Fatalf("tcp to %s: got %q, %v; want silence, or no route", to, got, err)
	}
}

// wantCounted runs refuse and expects the appliance to count it under reason.
func wantCounted(t *testing.T, a *lab.Appliance, protocol, reason string, refuse func()) {
	t.Helper()
	count := func() float64 {
		return a.Metric(t, "tsappliance_refused_total", "protocol="+protocol, "reason="+reason)
	}
	before := count()
	refuse()
	lab.WaitFor(t, "a refusal of "+protocol+" counted as "+reason, func() error {
		if count() == before {
			return fmt.Errorf("the count is still %v", before)
		}
		return nil
	})
}

func wantRefusedAs(t *testing.T, a *lab.Appliance, reason string, c *lab.Client, network string, to netip.AddrPort) {
	t.Helper()
	wantCounted(t, a, network, reason, func() {
		t.Helper()
		wantRefused(t, c, network, to)
	})
}

// pass writes text to one end and expects it at the other. With an echo server,
// both ends are the same.
func pass(t *testing.T, from, to net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(from, text)
	lab.Must(t, "write", err)
	got := make([]byte, len(text))
	_, err = io.ReadFull(to, got)
	lab.Must(t, "read "+text, err)
	if !bytes.Equal(got, []byte(text)) {
		t.Fatalf("read %q, want %q", got, text)
	}
}

// openEcho returns a flow to serveEcho that has carried data both ways.
func openEcho(t *testing.T, c *lab.Client, network string, to netip.AddrPort) net.Conn {
	t.Helper()
	conn := c.Dial(t, network, to)
	pass(t, conn, conn, "hello")
	return conn
}

func wantReadError(t *testing.T, conn net.Conn, want error) {
	t.Helper()
	if n, err := conn.Read(make([]byte, 1)); !errors.Is(err, want) {
		t.Fatalf("read %d bytes, %v; want %v", n, err, want)
	}
}
