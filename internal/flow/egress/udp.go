package egress

import (
	"errors"
	"net"
	"net/netip"
	"sync"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
)

const maxDatagram = 1<<16 - 1

// sessions holds those of one socket, by their caller or by their destination. The Stack bounds them.
type sessions[K comparable] struct {
	mu   sync.Mutex
	open map[K]*session[K]
}

type session[K comparable] struct {
	dial.Session
	all     *sessions[K]
	key     K
	to      netip.AddrPort
	receive func([]byte)
}

func (s *session[K]) Receive(datagram []byte) { s.receive(datagram) }

func (s *session[K]) Ended() {
	s.all.mu.Lock()
	defer s.all.mu.Unlock()
	if s.all.open[s.key] == s {
		delete(s.all.open, s.key)
	}
}

func (all *sessions[K]) find(key K) *session[K] {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.open[key]
}

// start replaces any session with the same key. Only one goroutine may call it.
func (all *sessions[K]) start(key K, to netip.AddrPort, receive func([]byte), dial func(dial.Receiver) (dial.Session, error)) (_ *session[K], err error) {
	if last := all.find(key); last != nil {
		last.Close()
	}
	s := &session[K]{all: all, key: key, to: to, receive: receive}
	all.mu.Lock()
	defer all.mu.Unlock()
	s.Session, err = dial(s)
	if err != nil {
		return nil, err
	}
	if all.open == nil {
		all.open = map[K]*session[K]{}
	}
	all.open[key] = s
	return s, nil
}

func (all *sessions[K]) close() {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, s := range all.open {
		s.Close()
	}
}

// datagrams yields those of a socket until it closes. Each is valid until the next.
func datagrams(socket *net.UDPConn) func(yield func(netip.AddrPort, []byte) bool) {
	return func(yield func(netip.AddrPort, []byte) bool) {
		buf := make([]byte, maxDatagram)
		for {
			n, from, err := socket.ReadFromUDPAddrPort(buf)
			from = netip.AddrPortFrom(from.Addr().Unmap(), from.Port())
			if errors.Is(err, net.ErrClosed) || err == nil && !yield(from, buf[:n]) {
				return
			}
		}
	}
}

// forwardDatagrams returns when socket closes.
func (l *listener) forwardDatagrams(socket *net.UDPConn) {
	var callers sessions[netip.AddrPort]
	defer callers.close()
	for from, datagram := range datagrams(socket) {
		l.forwardDatagram(&callers, socket, from, datagram)
	}
}

func (l *listener) forwardDatagram(callers *sessions[netip.AddrPort], socket *net.UDPConn, from netip.AddrPort, datagram []byte) {
	defer contain.Connection(nil)
	to := *l.to.Load()
	if !to.IsValid() {
		l.opts.Stack.Refused(exposure.UDP, dial.ErrNoRoute)
		return
	}
	s := callers.find(from)
	if s == nil || s.to != to {
		client := l.clientAt(from.Addr())
		answer := func(datagram []byte) { _, _ = socket.WriteToUDPAddrPort(datagram, from) } // like any datagram, it may be lost
		s, _ = callers.start(from, to, answer, func(r dial.Receiver) (dial.Session, error) { return l.opts.Stack.DialUDP(client, to, r) })
	}
	if s != nil { // the dial.Stack has counted a refusal
		s.Send(datagram)
	}
}
