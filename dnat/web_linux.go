package dnat

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
)

// web is the kernel listeners to which the firewall sends every HTTP port of every Site.
type web struct {
	listeners []net.Listener
	accepting sync.WaitGroup
}

func listenWeb(addrs []netip.Addr, serve func(net.Conn)) (*web, error) {
	w := new(web)
	// The table of flows watches for dead peers.
	config := net.ListenConfig{KeepAlive: -1, Control: func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) {
			err = errors.Join(unix.BindToDevice(int(fd), deviceName), unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, mark))
		}), err)
	}}
	config.SetMultipathTCP(false)
	for _, addr := range addrs {
		ln, err := config.Listen(context.Background(), "tcp", netip.AddrPortFrom(addr, 0).String())
		if err != nil {
			w.close()
			return nil, fmt.Errorf("--engine kernel: %w", err)
		}
		w.listeners = append(w.listeners, ln)
		w.accepting.Go(func() { acceptAll(ln.(*net.TCPListener), serve) })
	}
	return w, nil
}

func (w *web) addrs() (addrs []netip.AddrPort) {
	for _, ln := range w.listeners {
		addr := ln.Addr().(*net.TCPAddr)
		addrs = append(addrs, netip.AddrPortFrom(addrOf(addr.IP), uint16(addr.Port)))
	}
	return addrs
}

func (w *web) close() {
	for _, ln := range w.listeners {
		_ = ln.Close() // it holds no data
	}
	w.accepting.Wait()
}

func acceptAll(ln *net.TCPListener, serve func(net.Conn)) {
	for conn := range backend.Accepted(ln) {
		frontend, err := originalDestination(conn)
		if err != nil {
			_ = conn.Close()
			continue
		}
		contain.Run(func() { serve(dialledConn{conn, net.TCPAddrFromAddrPort(frontend)}) }, func() { _ = conn.Close() })
	}
}

// dialledConn has the address that its client dialled.
type dialledConn struct {
	*net.TCPConn
	frontend net.Addr
}

func (c dialledConn) LocalAddr() net.Addr { return c.frontend }

// Socket lets the HTTP server size the kernel's buffers.
func (c dialledConn) Socket() *net.TCPConn { return c.TCPConn }

// originalDestination borrows the getters of two options that have room for a socket address.
func originalDestination(conn *net.TCPConn) (dst netip.AddrPort, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return dst, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		if conn.LocalAddr().(*net.TCPAddr).IP.To4() != nil {
			var v4 *unix.IPv6Mreq
			if v4, err = unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST); err == nil {
				dst = netip.AddrPortFrom(netip.AddrFrom4([4]byte(v4.Multiaddr[4:])), binary.BigEndian.Uint16(v4.Multiaddr[2:]))
			}
			return
		}
		var v6 *unix.IPv6MTUInfo
		if v6, err = unix.GetsockoptIPv6MTUInfo(int(fd), unix.SOL_IPV6, unix.SO_ORIGINAL_DST); err == nil {
			dst = netip.AddrPortFrom(netip.AddrFrom16(v6.Addr.Addr), binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, v6.Addr.Port)))
		}
	})
	return dst, errors.Join(controlErr, err)
}
