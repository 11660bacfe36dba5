// Package firewall installs rules in the host's nftables or iptables. A [Ruleset] is a plain value
// that can be printed on any system. Installing one replaces the last, and one with no chains leaves
// nothing behind. [Openings] are the only rules that go into other programs' chains.
package firewall

import (
	"net/netip"
	"slices"
	"strings"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// Mark is the bit that rules set and test, on connections and on packets.
const Mark = 0x2000

// Family is an IP version.
type Family uint8

// The families.
const (
	bothFamilies Family = iota
	IPv4
	IPv6
)

// Action is what a Rule does with a packet.
type Action uint8

// The actions.
const (
	Accept Action = iota
	Drop
	MarkConnection
	MarkPacket
	// ClampMSS makes a SYN ask for segments that fit the tunnel. Its Rule needs a Family.
	ClampMSS
	Translate
	Masquerade
)

// Rule matches the packets that meet every field which is set.
type Rule struct {
	// Family may be left out where Dst or To implies it.
	Family Family
	// In and Out name the devices that the packet comes from and goes to.
	In, Out string
	Dst     netip.Prefix
	Proto   exposure.Protocol
	// MorePorts is how many that follow Port match too.
	Port, MorePorts uint16
	// These are about the packet's connection.
	Marked, Translated, Established bool
	// OneIn matches that share of the packets, at random.
	OneIn uint32

	Action Action
	To     netip.AddrPort // for Translate; port 0 keeps the packet's
}

// Only returns the prefix that has no other address.
func Only(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

func (r Rule) family() Family {
	switch {
	case r.Dst.Addr().Is4(), r.To.Addr().Is4():
		return IPv4
	case r.Dst.Addr().Is6(), r.To.Addr().Is6():
		return IPv6
	}
	return r.Family
}

func (r Rule) mss() uint16 {
	return uint16(packets.MTU - packets.HeaderLen(r.family() == IPv4) - header.TCPMinimumSize)
}

// Hook is where a firewall sees packets, named as in nftables.
type Hook string

// The hooks.
const (
	Prerouting  Hook = "prerouting"
	Input       Hook = "input"
	Forward     Hook = "forward"
	Output      Hook = "output"
	Postrouting Hook = "postrouting"
)

// builtIn returns the name of the hook's chain in iptables.
func (h Hook) builtIn() string { return strings.ToUpper(string(h)) }

// Stage is a Chain's place within its Hook, named as the table of iptables.
type Stage string

// The stages.
const (
	Mangle Stage = "mangle"
	NAT    Stage = "nat"
	Filter Stage = "filter"
)

// Chain accepts what none of its rules decides.
type Chain struct {
	Stage Stage
	Hook  Hook
	Rules []Rule
}

func (c Chain) name() string { return string(c.Stage) + "-" + string(c.Hook) }

// nftType returns the type and priority that nftables has for the chain's stage.
func (c Chain) nftType() (kind string, priority int32) {
	switch {
	case c.Stage == NAT && c.Hook == Prerouting:
		return "nat", -100
	case c.Stage == NAT:
		return "nat", 100
	case c.Stage == Mangle && c.Hook == Output:
		return "route", -150
	case c.Stage == Mangle:
		return "filter", -150
	}
	return "filter", 0
}

// Ruleset is all that one part of the program wants of the firewall.
type Ruleset struct {
	// Table is its name in nftables. It begins with "tsappliance", so that no Opening is put there.
	Table  string
	Chains []Chain
}

// Equal reports whether the two would install the same rules.
func (r Ruleset) Equal(other Ruleset) bool {
	return slices.EqualFunc(r.Chains, other.Chains, func(a, b Chain) bool {
		return a.Stage == b.Stage && a.Hook == b.Hook && slices.Equal(a.Rules, b.Rules)
	})
}
