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

func (s *Server) dialDirectTCP(ctx context.Context, memory *limit.Budget, to netip.AddrPort) (dial.Call, error) {
	dialer := backend.Dialer{Timeout: s.opts.Dialer.Timeout, PeerTimeout: s.opts.Dialer.PeerTimeout, Memory: memory}
	far, err := dialer.DialOne(ctx, to, 0, false)
	if err != nil {
		return nil, err
	}
	return directCall{ctx, far, memory, &s.directCalls}, nil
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

func (s *Server) dialDirectUDP(client dial.Client, to netip.AddrPort, receiver dial.Receiver) (dial.Session, error) {
	socket, err := backend.DialUDP(to)
	if err != nil {
		return nil, err
	}
	d := directSession{socket, s.opts.UDPIdleTimeout}
	room := s.admit(exposure.UDP, client, maxDatagram, d.Close)
	if room == nil {
		d.Close()
		return nil, dial.ErrLimit
	}
	s.wg.Go(func() {
		defer room.release()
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

// place is room for something that the Stack does not count.
type place struct {
	slot   limit.Hold
	memory limit.Charge
}

// admit returns nil if there is no room. It calls end if the room has to go to another.
func (s *Server) admit(protocol exposure.Protocol, client dial.Client, cost int, end limit.Ender) *place {
	p := new(place)
	if s.opts.Callers.Take(&p.slot, client.Owner, end) == limit.Taken && s.opts.Memory.Admit(&p.memory, client.Owner, end, cost) {
		return p
	}
	p.release()
	s.opts.Stack.Refused(protocol, dial.ErrLimit)
	return nil
}

func (p *place) release() {
	p.slot.Release()
	p.memory.Release()
}
