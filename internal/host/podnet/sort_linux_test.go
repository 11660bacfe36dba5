package podnet

import (
	"net/netip"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"tailscale.com/net/tsaddr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

const (
	syn, ack, fin = header.TCPFlagSyn, header.TCPFlagAck, header.TCPFlagFin
	// The Plan forwards exposedPort, and the engine has dialled from dialledPort.
	exposedPort, dialledPort = 80, dial.FirstPortOnDevice
)

var (
	node = netip.MustParseAddr("100.64.0.1")
	peer = netip.MustParseAddrPort("100.64.0.2:4000")
)

func onNode(port uint16) netip.AddrPort { return netip.AddrPortFrom(node, port) }

type standInStack struct{ dial.Stack }

func (standInStack) Owns(flow exposure.Flow) bool { return flow.Dst.Port() == dialledPort }

// newSorter returns a Network that has no TUN.
func newSorter(shieldsUp bool) *Network {
	var spec exposure.Spec
	pool := spec.Pools.Add(exposure.EndpointAt(netip.MustParseAddrPort("127.0.0.1:8080")))
	spec.Expose(exposure.Site{Listeners: []exposure.Listener{exposure.Forward(exposure.Origin{}, exposure.TCP, exposedPort, pool, "")}})
	plan := exposure.Compile(spec, exposure.Facts{Grants: exposure.Grants{Addrs: []netip.Addr{node}}})
	plan.Outbound.ShieldsUp = shieldsUp
	n := &Network{parts: Parts{Stack: standInStack{}, Guard: new(backend.ClosedSockets)}}
	n.plan.Store(plan)
	return n
}

func segment(src, dst netip.AddrPort, flags header.TCPFlags) []byte {
	return packets.Segment(0, src, dst, header.TCPFields{Flags: flags})
}

// message returns a packet from the peer to the node, with a header of 8 bytes that begins with start.
func message(proto tcpip.TransportProtocolNumber, start ...byte) []byte {
	packet := make([]byte, header.IPv4MinimumSize+8)
	copy(packet[packets.WriteHeader(packet, proto, peer.Addr(), node):], start)
	packets.SetLength(packet)
	return packet
}

func (n *Network) sortOne(packet []byte) netdev.Way {
	kernel, engine := n.Sort([][]byte{packet}, 0)
	return netdev.Way(len(kernel))*toKernel | netdev.Way(len(engine))*toEngine
}

func (n *Network) passes(packet []byte) bool {
	return n.Screen([][]byte{packet}, []int{len(packet)}, 0, nil) == 1
}

func TestSort(t *testing.T) {
	n := newSorter(false)
	n.parts.Guard.Add(exposure.Socket{Protocol: exposure.TCP, Addr: onNode(1055)})
	later := message(header.UDPProtocolNumber)
	header.IPv4(later).SetFlagsFragmentOffset(0, 1256)
	for name, c := range map[string]struct {
		packet []byte
		want   netdev.Way
	}{
		"an exposed port":       {segment(peer, onNode(exposedPort), syn), toEngine},
		"the same port for UDP": {message(header.UDPProtocolNumber, 0, 1, 0, exposedPort), toKernel},
		"another port":          {segment(peer, onNode(22), syn), toKernel},
		"a proxy's port":        {segment(peer, onNode(1055), syn), toEngine},
		"another address":       {segment(peer, netip.MustParseAddrPort("10.0.0.1:22"), syn), toEngine},
		"the engine's own call": {segment(peer, onNode(dialledPort), syn|ack), toEngine},
		"a ping":                {message(header.ICMPv4ProtocolNumber, byte(header.ICMPv4Echo)), toKernel},
		"an ICMP error":         {message(header.ICMPv4ProtocolNumber, byte(header.ICMPv4DstUnreachable)), toKernel | toEngine},
		"a later fragment":      {later, toKernel | toEngine},
		"a forged DNS question": {segment(netip.AddrPortFrom(tsaddr.TailscaleServiceIP(), 4000), onNode(22), syn), 0},
		"no packet":             {[]byte("hello"), toEngine},
	} {
		if got := n.sortOne(c.packet); got != c.want {
			t.Errorf("%s goes way %02b, want %02b", name, got, c.want)
		}
	}
}

func TestABatchIsSortedPacketByPacket(t *testing.T) {
	exposed, other := segment(peer, onNode(exposedPort), ack), segment(peer, onNode(22), ack)
	kernel, engine := newSorter(false).Sort([][]byte{exposed, exposed, other, other, exposed}, 0)
	if len(kernel) != 2 || len(engine) != 3 {
		t.Errorf("the kernel gets %d and the engine %d", len(kernel), len(engine))
	}
}

func TestShieldsLetInOnlyAnswers(t *testing.T) {
	n, local := newSorter(true), onNode(40000)
	want := func(flags header.TCPFlags, way netdev.Way, why string) {
		t.Helper()
		if got := n.sortOne(segment(peer, local, flags)); got != way {
			t.Errorf("%s goes way %02b, want %02b", why, got, way)
		}
	}
	want(syn|ack, toEngine, "an answer to nothing")
	if !n.passes(segment(local, peer, syn)) {
		t.Fatal("the host cannot open a flow")
	}
	want(syn|ack, toKernel, "the answer")
	want(fin|ack, toKernel, "the flow's end")
	want(syn, toEngine, "a new flow between the same ports")
	want(ack, toEngine, "the rest of that")
}

func TestDNSQuestionsNeverReachPeers(t *testing.T) {
	if newSorter(false).passes(segment(onNode(40000), netip.AddrPortFrom(tsaddr.TailscaleServiceIP(), dnsPort), syn)) {
		t.Error("it has gone to the tunnel")
	}
}
