package upstream

import (
	"net/netip"
	"unsafe"

	"github.com/tailscale/wireguard-go/device"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"tailscale.com/net/tstun"
)

// adoptFirstBatch brings into the budget the buffers that WireGuard's reader of the device took before there
// was one. They are 8 MiB, all resident unless the process is new. The reader shows a buffer only when it asks for
// the peer of the packet in it, so it is given one batch of packets that lead nowhere.
func (ext *extension) adoptFirstBatch(wrapper *tstun.Wrapper) {
	if ext.buffers == nil || ext.staging == nil {
		return
	}
	wireGuard, usual, left := ext.staging.device, ext.staging.peerFor, wrapper.BatchSize()
	wireGuard.SetPeerByIPPacketFunc(func(src, dst netip.Addr, packet []byte) (device.NoisePublicKey, bool) {
		if !dst.IsUnspecified() {
			return usual(src, dst, packet)
		}
		if buf := bufferOf(packet); buf != nil {
			ext.buffers.adopt(buf)
		}
		left--
		if left == 0 {
			ext.buffers.endAdoption()
			wireGuard.SetPeerByIPPacketFunc(usual)
		}
		return device.NoisePublicKey{}, false
	})
	_ = wrapper.InjectOutboundPacketBuffer(segmentsToNowhere(left)) // fails only for one that is too large
}

// bufferOf returns nil if the packet does not lie where WireGuard has always put it.
func bufferOf(packet []byte) *packetBuffer {
	const offset = device.MessageEncapsulatingTransportSize + device.MessageTransportHeaderSize
	if cap(packet) != device.MaxMessageSize-offset {
		return nil
	}
	return (*packetBuffer)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(packet)), -offset))
}

// segmentsToNowhere returns a packet for 0.0.0.0 that tsnet cuts into so many.
func segmentsToNowhere(count int) *stack.PacketBuffer {
	data := make([]byte, header.IPv4MinimumSize+header.TCPMinimumSize+count)
	header.IPv4(data).Encode(&header.IPv4Fields{TotalLength: uint16(len(data)), Protocol: uint8(header.TCPProtocolNumber)})
	header.TCP(data[header.IPv4MinimumSize:]).Encode(&header.TCPFields{DataOffset: header.TCPMinimumSize})
	packet := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(data)})
	packet.GSOOptions = stack.GSO{Type: stack.GSOTCPv4, MSS: 1, L3HdrLen: header.IPv4MinimumSize, CsumOffset: header.TCPChecksumOffset}
	return packet
}
