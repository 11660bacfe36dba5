package egress

import (
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// TestAPanicEndsOnlyItsCaller gives the Server no Stack and no Tailnet, so each caller ends in a panic.
func TestAPanicEndsOnlyItsCaller(t *testing.T) {
	memory, callers := limit.NewBudget(1<<30), new(limit.Quotas).Of(limit.Callers, 10, 10)
	s := New(Options{
		Guard: new(backend.ClosedSockets), Dialer: new(backend.Dialer), Memory: memory, Callers: callers,
		HeaderTimeout: time.Minute, Changed: func() {}, Logger: zap.NewNop(),
	})
	defer s.Close()
	panics := func() float64 { return testutil.ToFloat64(contain.Panics.WithLabelValues("connection")) }
	for name, c := range map[string]struct {
		protocol exposure.Protocol
		use      use
		says     string
	}{
		"TCP":     {exposure.TCP, use{}, ""},
		"UDP":     {exposure.UDP, use{}, "hello"},
		"SOCKS5":  {exposure.TCP, use{socks5: true}, "\x05\x01\x00\x05\x01\x00\x01\x64\x40\x00\x02\x00\x50"},
		"CONNECT": {exposure.TCP, use{http: true}, "CONNECT 100.64.0.2:80 HTTP/1.1\r\nHost: 100.64.0.2:80\r\n\r\n"},
		"URL":     {exposure.TCP, use{http: true}, "GET http://100.64.0.2/ HTTP/1.0\r\n\r\n"},
		"DNS":     {exposure.UDP, use{dns: true}, "\x00\x01\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x02db\x00\x00\x01\x00\x01"},
	} {
		l := s.newListener(exposure.Socket{Protocol: c.protocol, Addr: netip.MustParseAddrPort("127.0.0.1:0")}, c.use)
		l.to.Store(new(netip.AddrPort))
		l.open()
		defer l.close()
		var addr net.Addr
		switch opened := l.opened.(type) {
		case net.Listener:
			addr = opened.Addr()
		case net.PacketConn:
			addr = opened.LocalAddr()
		}
		for range 2 { // the listener outlasts the first
			before, deadline := panics(), time.Now().Add(30*time.Second)
			if conn, err := net.Dial(addr.Network(), addr.String()); err == nil { // a reset may come before the dial returns
				defer conn.Close()
				_, _ = io.WriteString(conn, c.says)
			}
			for panics() == before || memory.Used() > 0 || !callers.Idle() {
				if time.Now().After(deadline) {
					t.Fatalf("%s: %v panics were counted, and %d bytes are in use", name, panics()-before, memory.Used())
				}
				time.Sleep(5 * time.Millisecond)
			}
		}
	}
}
