package dnat

import (
	"net"
	"net/netip"
	"time"

	"github.com/tailscale/wireguard-go/tun"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Firewall says what holds the rules.
type Firewall string

// The firewalls. Auto takes nftables if the kernel has it.
const (
	Auto     Firewall = "auto"
	NFTables Firewall = "nftables"
	IPTables Firewall = "iptables"
)

// Relay is the userspace engine beside this one. It decides every new flow, so both
// have the same limits, refusals and metrics.
type Relay struct {
	// Device takes the packets that are not the kernel's.
	Device tun.Device
	// Offload admits a flow for the kernel to carry, or says no. It calls end, on a
	// goroutine of its own, if the flow must be reset.
	Offload func(proto exposure.Protocol, flow exposure.Flow, end func()) (Ticket, bool)
	// Carries reports whether the relay has the flow open itself.
	Carries func(exposure.Protocol, exposure.Flow) bool
	// Forbid counts a packet for a place that no route may reach.
	Forbid func(exposure.Protocol, exposure.Flow)
}

// Ticket is an offloaded flow's place in the relay's tables.
type Ticket interface {
	// Open says that the flow is established.
	Open()
	// Repeated says that the client has sent its SYN again.
	Repeated()
	Count(toBackend, toClient int)
	// Close may give the reason for which the backend was never reached.
	Close(failure error)
	// Silent says that the client has answered nothing since lastHeard, for PeerTimeout or more.
	Silent(lastHeard time.Time)
	// Heard undoes Silent.
	Heard()
}

// Options configure an Engine. All but SleepTimeout are required.
type Options struct {
	Firewall Firewall
	Relay    Relay
	// DialTimeout, PeerTimeout and UDPIdleTimeout are the relay's.
	DialTimeout, PeerTimeout, UDPIdleTimeout time.Duration
	// SleepTimeout, if it is longer, replaces PeerTimeout for a client, whose machine may only be asleep.
	SleepTimeout time.Duration
	// ServeConn takes over each connection to an HTTP listener of the Plan.
	ServeConn func(net.Conn)
	// OnDialFailure hears of each backend address that failed, and Changed that the
	// Problems have. Neither may block.
	OnDialFailure func(netip.AddrPort)
	Changed       func()
	// Failed hears of a panic after which the engine cannot go on. It must not block.
	Failed func(error)
	Logger *zap.Logger
}
