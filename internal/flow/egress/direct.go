package egress

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// directCall is a proxy's connection to something that is not on the tailnet.
type directCall struct {
	ctx      context.Context
	far      *backend.Conn
	memory   *limit.Budget
	relaying *atomic.Int64
}

func (s *Server) dialDirectTCP(ctx context.Context, to netip.AddrPort) (dial.Call, error) {
	dialer := backend.Dialer{Timeout: s.opts.Dialer.Timeout, PeerTimeout: s.opts.Dialer.PeerTimeout, Memory: s.opts.Memory}
	far, err := dialer.DialOne(ctx, to, false)
	if err != nil {
		return nil, err
	}
	return directCall{ctx, far, s.opts.Memory, &s.directCalls}, nil
}

func (c directCall) Conn() net.Conn { return c.far }

func (c directCall) Relay(conn *net.TCPConn, early []byte) {
	c.relaying.Add(1)
	defer c.relaying.Add(-1)
	near := backend.Adopt(conn, c.memory)
	stream := backend.Splice{
		Client: prefixed{near, io.MultiReader(bytes.NewReader(early), near)}, Server: c.far, Conn: c.far, Memory: c.memory,
		CloseClient: func() { near.Finish(c.ctx) },
		ResetClient: func() { near.ResetSoon(c.ctx) },
	}
	_ = stream.Run(c.ctx) // both sides have been told by a reset
}

// prefixed is a connection that is read through in.
type prefixed struct {
	backend.Side
	in io.Reader
}

func (p prefixed) Read(b []byte) (int, error) { return p.in.Read(b) }

// directSession is a proxy's UDP traffic with something that is not on the tailnet.
type directSession struct {
	socket *net.UDPConn
	idle   time.Duration
}

func (s *Server) dialDirectUDP(client netip.Addr, to netip.AddrPort, receiver dial.Receiver) (dial.Session, error) {
	if !s.admit(exposure.UDP, client, maxDatagram) {
		return nil, dial.ErrLimit
	}
	socket, err := backend.DialUDP(to)
	if err != nil {
		s.release(client, maxDatagram)
		return nil, err
	}
	d := directSession{socket, s.opts.UDPIdleTimeout}
	s.wg.Go(func() {
		defer s.release(client, maxDatagram)
		defer contain.Connection(nil)
		defer receiver.Ended()
		defer d.Close()
		for buf := make([]byte, maxDatagram); ; {
			d.touch()
			n, err := socket.Read(buf)
			if err == nil {
				receiver.Receive(buf[:n])
			} else if !errors.Is(err, syscall.ECONNREFUSED) {
				return
			}
		}
	})
	return d, nil
}

func (d directSession) touch() { _ = d.socket.SetReadDeadline(time.Now().Add(d.idle)) } // a closed socket shows in the read

func (d directSession) Send(datagram []byte) {
	d.touch()
	_, _ = d.socket.Write(datagram) // like any datagram, it may be lost
}

func (d directSession) Close() { _ = d.socket.Close() } // it holds nothing that could be delivered

// admit takes room for something that the Stack does not count.
func (s *Server) admit(protocol exposure.Protocol, client netip.Addr, cost int) bool {
	if s.opts.Callers.Take(client) == limit.Taken {
		if s.opts.Memory.Admit(cost) {
			return true
		}
		s.opts.Callers.Release(client)
	}
	s.opts.Stack.Refused(protocol, dial.ErrLimit)
	return false
}

func (s *Server) release(client netip.Addr, cost int) {
	s.opts.Memory.Leave(cost)
	s.opts.Callers.Release(client)
}
