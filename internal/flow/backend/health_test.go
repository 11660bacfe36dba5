package backend

import (
	"net/netip"
	"syscall"
	"testing"
	"time"
)

func TestAFailureStandsUntilASuccess(t *testing.T) {
	db, routed := netip.MustParseAddrPort("10.0.0.7:5432"), netip.MustParseAddrPort("10.0.1.1:1")
	backends, aWeekOn := map[netip.AddrPort]bool{db: true}, time.Now().Add(7*24*time.Hour)
	var h Health
	h.review(backends, time.Now())
	for port := range uint16(2 * maxOthers) { // a scan of a subnet takes no room from it
		h.Failed(netip.AddrPortFrom(routed.Addr(), port), syscall.ECONNREFUSED)
	}
	h.Failed(db, syscall.ECONNREFUSED)
	if down := h.review(backends, aWeekOn); len(down) != 1 || down[db] == "" || h.HaveAnswered()[db] {
		t.Errorf("%d are down, and the backend is %q", len(down), down[db])
	}
	h.Answered(db)
	if down := h.review(backends, aWeekOn); len(down) > 0 || !h.HaveAnswered()[db] {
		t.Errorf("after a success, %v are down", down)
	}
	h.Failed(db, syscall.ECONNREFUSED)
	if down := h.review(nil, time.Now()); len(down)+len(h.HaveAnswered()) > 0 {
		t.Error("an address that has left its backend is remembered")
	}
}
