package egress

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// use is what a socket is for.
type use struct {
	object            string
	target            exposure.Endpoint
	socks5, http, dns bool
}

func usesOf(plan *exposure.Plan) map[exposure.Socket]use {
	uses := map[exposure.Socket]use{}
	for _, e := range plan.Outbound.Sockets {
		shared := uses[e.Socket]
		uses[e.Socket] = use{
			object: e.Origin.Object, target: e.Target, dns: e.Role == exposure.EgressDNS,
			socks5: shared.socks5 || e.Role == exposure.EgressSOCKS5, http: shared.http || e.Role == exposure.EgressHTTP,
		}
	}
	return uses
}

// listener is one socket, for as long as it has one use.
type listener struct {
	*Server
	socket exposure.Socket
	use    use
	// to is not valid while the target cannot be found.
	to atomic.Pointer[netip.AddrPort]
	// flows ends when the listener does, which resets them.
	flows context.Context
	reset context.CancelFunc

	// Server.mu guards these.
	opened  io.Closer
	failure string
}

func (s *Server) newListener(socket exposure.Socket, u use) *listener {
	l := &listener{Server: s, socket: socket, use: u}
	l.flows, l.reset = context.WithCancel(s.ctx)
	return l
}

// open does nothing to one that is open.
func (l *listener) open() {
	if l.opened != nil {
		return
	}
	listen := l.listenTCP
	if l.socket.Protocol == exposure.UDP {
		listen = l.listenUDP
	}
	l.failure = ""
	if err := listen(); err != nil {
		l.failure = err.Error()
	} else if !l.use.dns {
		l.opts.Guard.Add(l.socket)
	}
}

func (l *listener) close() {
	if l.opened != nil {
		_ = l.opened.Close() // it holds nothing that could be delivered
	}
	if l.opened != nil && !l.use.dns {
		l.opts.Guard.Remove(l.socket)
	}
	l.reset()
}

func (l *listener) listenTCP() error {
	config := net.ListenConfig{KeepAliveConfig: backend.KeepAlive(l.opts.Dialer.PeerTimeout)}
	config.SetMultipathTCP(false) // its sockets lack some of the options that bound a buffer
	ln, err := config.Listen(context.Background(), "tcp", l.socket.Address())
	if err != nil {
		return err
	}
	l.opened = ln
	tcp := ln.(*net.TCPListener)
	switch {
	case l.use.dns:
		l.wg.Go(func() { ServeDNSStreams(l.flows, tcp, l.answerForTargets) })
	case l.use.socks5 || l.use.http:
		l.wg.Go(func() { l.serveProxies(tcp) })
	default:
		l.wg.Go(func() { l.accept(tcp, l.forward) })
	}
	return nil
}

func (l *listener) listenUDP() error {
	const receiveBuffer = 4 << 20 // for a burst from many callers; the kernel may allow less
	socket, err := net.ListenPacket("udp", l.socket.Address())
	if err != nil {
		return err
	}
	l.opened = socket
	udp := socket.(*net.UDPConn)
	if l.use.dns {
		l.wg.Go(func() { ServeDNSDatagrams(l.flows, udp, l.answerForTargets) })
		return nil
	}
	_ = udp.SetReadBuffer(receiveBuffer) // a closed socket shows in the read
	l.wg.Go(func() { l.forwardDatagrams(udp) })
	return nil
}

// accept returns when ln closes.
func (l *listener) accept(ln *net.TCPListener, serve func(*net.TCPConn)) {
	for conn := range backend.Accepted(ln) {
		raw, _ := conn.SyscallConn() // fails only for a nil connection
		if err := backend.CheckReserve(raw); err != nil {
			l.opts.Stack.Refused(exposure.TCP, err)
			reset(conn)
			continue
		}
		l.wg.Go(contain.Func(func() { serve(conn) }, func() { reset(conn) }))
	}
}

// clientAt counts a program's flows against the namespace of the object that has the socket.
func (l *listener) clientAt(addr netip.Addr) dial.Client {
	return dial.Client{Owner: limit.Owner{App: exposure.Origin{Object: l.use.object}.Namespace(), Peer: addr}}
}

func (l *listener) clientOn(conn *net.TCPConn) dial.Client {
	client := l.clientAt(addrOf(conn.RemoteAddr()).Addr())
	client.HasLeft = func() bool { return backend.HasEnded(conn) }
	return client
}

func (l *listener) forward(conn *net.TCPConn) {
	to := *l.to.Load()
	if !to.IsValid() {
		l.opts.Stack.Refused(exposure.TCP, dial.ErrNoRoute)
		reset(conn)
		return
	}
	call, err := l.opts.Stack.DialTCP(l.flows, l.clientOn(conn), to)
	if err == nil {
		l.opts.Dialer.Health().Answered(to)
		call.Relay(conn, nil)
		return
	}
	reset(conn)
	if l.flows.Err() == nil && !errors.Is(err, dial.ErrLimit) {
		l.opts.Dialer.Health().Failed(to, err)
		l.logFailure(l.use.target, err)
	}
}

func (s *Server) logFailure(target exposure.Endpoint, err error) {
	s.failureLog.Do(func() {
		s.opts.Logger.Warn("an egress connection failed; further failures are logged at most every 10 s",
			zap.Stringer("target", target), zap.Error(err))
	})
}

func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0) // fails only if it is closed already
	_ = conn.Close()
}

func addrOf(addr net.Addr) netip.AddrPort {
	with, _ := addr.(interface{ AddrPort() netip.AddrPort })
	if with == nil {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(with.AddrPort().Addr().Unmap(), with.AddrPort().Port())
}
