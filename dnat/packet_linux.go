package dnat

import (
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// packet is as much of an IP packet as says whose it is. The kernel checks the rest.
type packet struct {
	packets.IP
	exposure.Flow
}

// parse reports whether the packet's protocol and ports can be trusted. A later fragment has no ports.
func (p *packet) parse(raw []byte) bool {
	p.IP = packets.Parse(raw)
	p.Src, p.Dst = p.Ends()
	switch {
	case !p.Valid() || p.HidesProtocol():
		return false
	case p.IsTCP():
		return p.Later || p.HasTCPHeader()
	}
	return !p.IsUDP() || p.Later || p.HasPorts()
}

// key returns the flow of a packet from one side.
func (p *packet) key(from side) flowKey {
	if from == server {
		return flowKey{exposure.Flow{Src: p.Dst, Dst: p.Src}, p.IsUDP()}
	}
	return flowKey{p.Flow, p.IsUDP()}
}
