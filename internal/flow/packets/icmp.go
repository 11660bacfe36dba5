package packets

import "gvisor.dev/gvisor/pkg/tcpip/header"

// IsICMP reports whether the packet has the ICMP of its IP version.
func (p *IP) IsICMP() bool {
	return p.Proto == header.ICMPv4ProtocolNumber && p.Is4() || p.Proto == header.ICMPv6ProtocolNumber && !p.Is4()
}

// isMessage reports whether the packet begins an ICMP message of the type that is given for its IP version.
func (p *IP) isMessage(v4 header.ICMPv4Type, v6 header.ICMPv6Type) bool {
	if !p.IsICMP() || p.Later || len(p.Transport()) < header.ICMPv4MinimumSize {
		return false
	}
	if p.Is4() {
		return header.ICMPv4(p.Transport()).Type() == v4
	}
	return header.ICMPv6(p.Transport()).Type() == v6
}

// IsEchoRequest reports whether the packet is a ping.
func (p *IP) IsEchoRequest() bool { return p.isMessage(header.ICMPv4Echo, header.ICMPv6EchoRequest) }

// IsTooBig reports whether the packet says that another did not fit a link.
func (p *IP) IsTooBig() bool {
	return p.isMessage(header.ICMPv4DstUnreachable, header.ICMPv6PacketTooBig) &&
		(!p.Is4() || header.ICMPv4(p.Transport()).Code() == header.ICMPv4FragmentationNeeded)
}

// IsUnreachable reports whether the packet says that another could not be delivered, whatever its size.
func (p *IP) IsUnreachable() bool {
	return p.isMessage(header.ICMPv4DstUnreachable, header.ICMPv6DstUnreachable) && !p.IsTooBig()
}

// IsError reports whether the packet is an ICMP message about the fate of another.
func (p *IP) IsError() bool {
	return p.IsUnreachable() || p.IsTooBig() || p.isMessage(header.ICMPv4TimeExceeded, header.ICMPv6TimeExceeded) ||
		p.isMessage(header.ICMPv4ParamProblem, header.ICMPv6ParamProblem)
}

// Quoted returns the start of the packet that an ICMP error is about, which is taken to have no IP
// options. It is valid only with 8 bytes of the transport header: the ports, and TCP's sequence number.
func (p *IP) Quoted() IP {
	const transportLen = 8
	message := p.Transport()
	quote := message[min(header.ICMPv4MinimumSize, len(message)):]
	switch {
	case len(quote) < HeaderLen(p.Is4())+transportLen || is4(quote) != p.Is4():
		return IP{}
	case p.Is4():
		return IP{Data: quote, HeaderLen: header.IPv4MinimumSize, Proto: header.IPv4(quote).TransportProtocol()}
	}
	return IP{Data: quote, HeaderLen: header.IPv6MinimumSize, Proto: header.IPv6(quote).TransportProtocol()}
}
