package backend

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
)

// Ping returns nil if the host at addr answers before ctx ends.
//
// It uses an unprivileged ICMP socket. Where net.ipv4.ping_group_range forbids
// that, it dials the TCP echo port, and a refusal is proof of life too.
func Ping(ctx context.Context, addr netip.Addr) error {
	network := "udp4"
	request := icmp.Message{Type: ipv4.ICMPTypeEcho, Body: &icmp.Echo{Seq: 1}}
	var replyType icmp.Type = ipv4.ICMPTypeEchoReply
	if addr.Is6() {
		network, request.Type, replyType = "udp6", ipv6.ICMPTypeEchoRequest, ipv6.ICMPTypeEchoReply
	}
	conn, err := icmp.ListenPacket(network, "")
	if err != nil {
		return knock(ctx, addr)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	wire, err := request.Marshal(nil)
	if err != nil {
		return err
	}
	if _, err := conn.WriteTo(wire, &net.UDPAddr{IP: addr.AsSlice()}); err != nil {
		return err
	}
	buf := make([]byte, 256)
	for {
		n, from, err := conn.ReadFrom(buf)
		if err != nil {
			return err
		}
		reply, err := icmp.ParseMessage(replyType.Protocol(), buf[:n])
		if sender, ok := from.(*net.UDPAddr); ok && err == nil && reply.Type == replyType && sender.AddrPort().Addr().Unmap() == addr {
			return nil
		}
	}
}

func knock(ctx context.Context, addr netip.Addr) error {
	const echoPort = 7
	conn, err := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(addr, echoPort))
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil
	} else if err != nil {
		return err
	}
	return conn.Close()
}
