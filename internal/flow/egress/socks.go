package egress

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
)

// These are the numbers of RFC 1928.
const (
	socksVersion = 5

	methodNone, methodUnacceptable = 0, 0xff
	commandConnect, commandUDP     = 1, 3
	kindIPv4, kindName, kindIPv6   = 1, 3, 4
)

type socksReply byte

const (
	replySucceeded socksReply = iota
	replyFailed
	replyNotAllowed
	replyNoNetwork
	replyNoHost
	replyRefused
	_
	replyNoCommand
	replyNoAddressKind
)

var errAddressKind = errors.New("the kind of address is not known")

func replyFor(err error) socksReply {
	switch {
	case errors.Is(err, errAddressKind):
		return replyNoAddressKind
	case errors.Is(err, dial.ErrDenied), errors.Is(err, dial.ErrForbidden):
		return replyNotAllowed
	case errors.Is(err, dial.ErrNoRoute), errors.Is(err, syscall.ENETUNREACH):
		return replyNoNetwork
	case errors.Is(err, dial.ErrNoName), errors.Is(err, syscall.EHOSTUNREACH), os.IsTimeout(err):
		return replyNoHost
	case errors.Is(err, syscall.ECONNREFUSED):
		return replyRefused
	}
	return replyFailed
}

type byteReader interface {
	io.Reader
	io.ByteReader
}

func readBytes(r io.Reader, n int) ([]byte, error) {
	b := make([]byte, n)
	_, err := io.ReadFull(r, b)
	return b, err
}

func readCounted(r byteReader) ([]byte, error) {
	n, err := r.ReadByte()
	if err != nil {
		return nil, err
	}
	return readBytes(r, int(n))
}

func readSOCKSAddr(r byteReader) (target exposure.Endpoint, err error) {
	kind, err := r.ReadByte()
	var host []byte
	switch {
	case err != nil:
	case kind == kindIPv4:
		host, err = readBytes(r, net.IPv4len)
	case kind == kindIPv6:
		host, err = readBytes(r, net.IPv6len)
	case kind == kindName:
		host, err = readCounted(r)
	default:
		err = errAddressKind
	}
	if err == nil {
		err = binary.Read(r, binary.BigEndian, &target.Port)
	}
	if err == nil && kind == kindName {
		target.Host, err = parseSOCKSName(string(host))
	} else if addr, ok := netip.AddrFromSlice(host); ok {
		target.Host.Addr = addr.Unmap()
	}
	return target, err
}

// parseSOCKSName also takes an address, which many clients send as a name.
func parseSOCKSName(name string) (exposure.Host, error) {
	if addr, err := netip.ParseAddr(name); err == nil && addr.Zone() == "" {
		return exposure.Host{Addr: addr.Unmap()}, nil
	}
	host, err := exposure.ParseHost(name)
	if err != nil {
		return host, dial.ErrNoName
	}
	return host, nil
}

func appendSOCKSAddr(b []byte, addr netip.AddrPort) []byte {
	kind := byte(kindIPv6)
	if addr.Addr().Is4() {
		kind = kindIPv4
	}
	b = append(append(b, kind), addr.Addr().AsSlice()...)
	return binary.BigEndian.AppendUint16(b, addr.Port())
}

func (c *proxyConn) reply(code socksReply, bound netip.AddrPort) {
	if !bound.IsValid() {
		bound = netip.AddrPortFrom(netip.IPv4Unspecified(), 0)
	}
	_, _ = c.Write(appendSOCKSAddr([]byte{socksVersion, byte(code), 0}, bound)) // a caller that has gone shows in the next read
}

// greet asks for no password, as stock Tailscale does.
func (c *proxyConn) greet() bool {
	_, _ = c.in.Discard(1) // the version, which has been seen
	methods, err := readCounted(c.in)
	method := byte(methodUnacceptable)
	if slices.Contains(methods, methodNone) {
		method = methodNone
	}
	if err == nil {
		_, err = c.Write([]byte{socksVersion, method})
	}
	return err == nil && method == methodNone
}

func (l *listener) serveSOCKS(c *proxyConn) {
	if !c.greet() {
		return
	}
	head, err := readBytes(c.in, 3)
	if err != nil || head[0] != socksVersion {
		return
	}
	target, err := readSOCKSAddr(c.in)
	_ = c.SetDeadline(time.Time{}) // a closed connection shows in the relay
	switch command := head[1]; {
	case command == commandUDP && (err == nil || errors.Is(err, dial.ErrNoName)): // its host is not used, and some clients write "0"
		l.associate(c, target.Port)
	case err != nil:
		c.reply(replyFor(err), netip.AddrPort{})
	case command == commandConnect:
		l.connectSOCKS(c, target)
	default:
		c.reply(replyNoCommand, netip.AddrPort{})
	}
}

func (l *listener) connectSOCKS(c *proxyConn, target exposure.Endpoint) {
	call, err := l.dialFor(c, target)
	if err != nil {
		c.reply(replyFor(err), netip.AddrPort{})
		return
	}
	c.reply(replySucceeded, netip.AddrPort{})
	call.Relay(c.TCPConn, unread(c.in))
}

// associate carries one port's datagrams for as long as c is open. With port 0, that is the first to send.
func (l *listener) associate(c *proxyConn, port uint16) {
	socket, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addrOf(c.LocalAddr()).Addr(), 0)))
	if err != nil {
		c.reply(replyFailed, netip.AddrPort{})
		return
	}
	bound := exposure.Socket{Protocol: exposure.UDP, Addr: addrOf(socket.LocalAddr())}
	l.opts.Guard.Add(bound)
	defer l.opts.Guard.Remove(bound)
	c.reply(replySucceeded, bound.Addr)
	l.wg.Go(func() {
		defer socket.Close()
		defer contain.Connection(nil)
		_, _ = io.Copy(io.Discard, c.in) // it ends with the connection
	})

	var targets sessions[exposure.Endpoint]
	defer targets.close()
	client := netip.AddrPortFrom(addrOf(c.RemoteAddr()).Addr(), port)
	for from, datagram := range datagrams(socket) {
		if client.Port() == 0 && from.Addr() == client.Addr() {
			client = from
		}
		rest, isWhole := bytes.CutPrefix(datagram, []byte{0, 0, 0}) // fragments are not put together
		payload := bytes.NewBuffer(rest)
		target, err := readSOCKSAddr(payload)
		if from != client || !isWhole || err != nil {
			continue
		}
		s := targets.find(target)
		if s == nil {
			s = l.startSOCKSSession(&targets, socket, client, target)
		}
		if s != nil {
			s.Send(payload.Bytes())
		}
	}
}

// startSOCKSSession returns nil if the datagram is to be dropped.
func (l *listener) startSOCKSSession(all *sessions[exposure.Endpoint], socket *net.UDPConn, client netip.AddrPort, target exposure.Endpoint) *session[exposure.Endpoint] {
	addrs, err := l.lookUp(l.flows, target.Host)
	if err != nil {
		l.opts.Stack.Refused(exposure.UDP, err)
		return nil
	}
	to := netip.AddrPortFrom(addrs[0], target.Port)
	head := appendSOCKSAddr([]byte{0, 0, 0}, to)
	answer := func(datagram []byte) { _, _ = socket.WriteToUDPAddrPort(slices.Concat(head, datagram), client) } // it may be lost
	s, _ := all.start(target, to, answer, func(r dial.Receiver) (dial.Session, error) { return l.dialUDP(l.clientAt(client.Addr()), to, r) })
	return s
}
