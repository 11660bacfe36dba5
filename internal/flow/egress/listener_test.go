package egress

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
)

func wantReset(t *testing.T, conn net.Conn) {
	t.Helper()
	if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the connection ended with %v, want a reset", err)
	}
}

func TestAForwardPassesOnAHalfClose(t *testing.T) {
	r := newRig(t)
	r.onPeer(80, serve(t, shout))
	wantText(t, call(t, r.apply(forwardTo(exposure.TCP, netip.AddrPortFrom(db4, 80))), "hello"), "HELLO")
}

func TestAMovedTargetKeepsItsFlowsAndARemovedOneDoesNot(t *testing.T) {
	r := newRig(t)
	r.onPeer(80, serve(t, func(conn *net.TCPConn) { _, _ = io.Copy(conn, struct{ io.Reader }{conn}) }))
	r.onPeer(81, serve(t, shout))
	conn := connect(t, "tcp", r.apply(forwardTo(exposure.TCP, netip.AddrPortFrom(db4, 80))))
	wantText(t, exchange(t, conn, "a"), "a")
	wantText(t, call(t, r.apply(forwardTo(exposure.TCP, netip.AddrPortFrom(db4, 81))), "new"), "NEW")
	wantText(t, exchange(t, conn, "b"), "b")
	r.server.Apply(new(exposure.Plan))
	wantReset(t, conn)
}

func TestEachUDPCallerHasASessionThatFollowsTheTarget(t *testing.T) {
	r := newRig(t)
	addr := r.apply(forwardTo(exposure.UDP, netip.AddrPortFrom(db4, 53)))
	first, second := connect(t, "udp", addr), connect(t, "udp", addr)
	wantText(t, exchange(t, first, "a"), "100.64.0.2:53 got a")
	wantText(t, exchange(t, second, "b"), "100.64.0.2:53 got b")
	wantText(t, exchange(t, first, "c"), "100.64.0.2:53 got c")
	r.apply(forwardTo(exposure.UDP, netip.AddrPortFrom(db4, 54)))
	wantText(t, exchange(t, first, "d"), "100.64.0.2:54 got d")
	if open := r.openSessions(); open != 2 {
		t.Errorf("two callers have %d sessions", open)
	}
}

func TestADatagramForALostTargetIsCounted(t *testing.T) {
	r := newRig(t)
	send(t, connect(t, "udp", r.apply(forwardTo(exposure.UDP, netip.AddrPort{}))), "anyone?")
	eventually(t, "it is refused", func() bool { return len(r.refused()) > 0 })
	if err := r.refused()[0]; !errors.Is(err, dial.ErrNoRoute) {
		t.Errorf("it is refused with %v", err)
	}
}
