package podnet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/egress"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

const dnsPort = 53

// dnsServer answers for 100.100.100.100. It listens on free ports of the node's address, since
// port 53 may be a program's, such as a DNS filter's.
type dnsServer struct {
	addr      netip.Addr
	resolvers []netip.AddrPort
	udp       *net.UDPConn
	tcp       *net.TCPListener
	stop      context.CancelFunc
	serving   sync.WaitGroup
}

func (d *dnsServer) port(protocol exposure.Protocol) uint16 {
	if protocol == exposure.UDP {
		return uint16(d.udp.LocalAddr().(*net.UDPAddr).Port)
	}
	return uint16(d.tcp.Addr().(*net.TCPAddr).Port)
}

// serveDNS keeps a server on the IPv4 address among addrs, if there is one.
func (n *Network) serveDNS(addrs []netip.Addr, resolvers []netip.AddrPort) error {
	i, last := slices.IndexFunc(addrs, netip.Addr.Is4), n.dns.Load()
	if last != nil && i >= 0 && last.addr == addrs[i] && slices.Equal(last.resolvers, resolvers) {
		return nil
	}
	if last != nil {
		n.dns.Store(nil)
		last.stop()
		_, _ = last.udp.Close(), last.tcp.Close() // they hold nothing that could be delivered
		last.serving.Wait()
	}
	if i < 0 {
		return nil
	}
	d, anyPort := &dnsServer{addr: addrs[i], resolvers: resolvers}, netip.AddrPortFrom(addrs[i], 0)
	var err error
	if d.udp, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(anyPort)); err != nil {
		return fmt.Errorf("serve MagicDNS: %w", err)
	}
	if d.tcp, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(anyPort)); err != nil {
		return errors.Join(fmt.Errorf("serve MagicDNS: %w", err), d.udp.Close())
	}
	var ctx context.Context
	ctx, d.stop = context.WithCancel(context.Background())
	answer := n.parts.Resolver(resolvers)
	n.dns.Store(d)
	d.serving.Go(func() { egress.ServeDNSDatagrams(ctx, d.udp, answer) })
	d.serving.Go(func() { egress.ServeDNSStreams(ctx, d.tcp, answer) })
	return nil
}

// reflect gives the kernel back a packet for 100.100.100.100 as one from there. A question for
// port 53 goes to the server's port, and its answer comes from port 53.
func (n *Network) reflect(p *packets.IP, flow kernelFlow) {
	d := n.dns.Load()
	if d == nil || !p.HasPorts() || flow.local.Addr() != d.addr {
		return
	}
	buf := append(make([]byte, netdev.Headroom, netdev.Headroom+len(p.Data)), p.Data...)
	ip := header.IPv4(buf[netdev.Headroom:])
	var ports header.ChecksummableTransport = header.TCP(ip.Payload())
	if p.IsUDP() {
		ports = header.UDP(ip.Payload())
	}
	switch {
	case flow.peer.Port() == dnsPort:
		ports.SetDestinationPortWithChecksumUpdate(d.port(flow.protocol))
	case flow.local.Port() == d.port(flow.protocol):
		ports.SetSourcePortWithChecksumUpdate(dnsPort)
	default:
		return
	}
	source := ip.SourceAddress()
	ip.SetSourceAddress(ip.DestinationAddress())
	ip.SetDestinationAddress(source)
	_, _ = n.tun.Write([][]byte{buf}, netdev.Headroom) // like any packet, it may be lost
}
