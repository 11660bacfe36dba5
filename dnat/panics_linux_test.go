package dnat

import (
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

func (r *rig) sortSYN() (kernel, relay [][]byte) {
	return r.Sort([][]byte{packets.Segment(netdev.Headroom, ends[0][1-client], ends[0][client], header.TCPFields{Flags: syn})}, netdev.Headroom)
}

func TestAPanicOverAPacketDropsOnlyThat(t *testing.T) {
	r := newRig(Options{})
	route := r.route
	r.route = func(func(*exposure.Plan) exposure.Verdict, exposure.Flow) routing { panic("a trap") }
	if kernel, relay := r.sortSYN(); len(kernel)+len(relay) > 0 {
		t.Error("the packet was passed on")
	}
	r.route = route
	if kernel, _ := r.sortSYN(); len(kernel) != 1 {
		t.Error("the next packet was not passed on")
	}
}

func TestAPanicOverAFlowGivesItsTicketBack(t *testing.T) {
	r := newRig(Options{})
	r.sortSYN()
	r.visit(func(*flow) []segment { panic("a trap") })
	if r.closed != 1 || len(r.flows) > 0 || !r.mu.TryLock() {
		t.Errorf("%d tickets were closed and %d flows are left, or the table is still locked", r.closed, len(r.flows))
	}
}
