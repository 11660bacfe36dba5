// Package backend reaches the servers behind the appliance. A [Resolver] keeps
// their names resolved, and a [Dialer] spreads connections over their
// addresses. Which backend a flow may reach is the Plan's decision, not this
// package's.
package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

const (
	// attemptTimeout is how long a silent address may delay the next. It
	// leaves time for one retransmitted SYN.
	attemptTimeout = 1500 * time.Millisecond
)

// ErrNoAddress is returned for a backend that has no address.
var ErrNoAddress = errors.New("the backend has no address")

var errForbidden = errors.New("it leads back into the tailnet, which no peer may be sent to")

// unlimited stands in for a Dialer's Memory.
var unlimited = limit.Unlimited()

// Dialer connects to backends. Set its fields before the first call.
type Dialer struct {
	// Timeout bounds one DialTCP, over all addresses.
	Timeout time.Duration
	// PeerTimeout is about how long a connected backend may stay silent when it
	// owes an answer. With zero, the kernel decides.
	PeerTimeout time.Duration
	// Memory, if set, is charged for the kernel's buffers of each connection.
	Memory *limit.Budget
	// OnFailure, if set, hears of each address that failed. It must not block.
	OnFailure func(netip.AddrPort)
	// Forbids, if set, says which addresses must not be dialled.
	Forbids func(exposure.Protocol, netip.AddrPort) bool

	// Shared, if set, is told of failures in place of a Health of the Dialer's own.
	Shared *Health

	spare      sparePorts
	own        Health
	affinities affinities
}

// Health returns what the Dialer knows of its endpoints.
func (d *Dialer) Health() *Health { return cmp.Or(d.Shared, &d.own) }

// KeepAlive spends half of timeout idle and the other half probing.
func KeepAlive(timeout time.Duration) net.KeepAliveConfig {
	return net.KeepAliveConfig{Enable: true, Idle: timeout / 2, Interval: timeout / 10, Count: 5}
}

// Failed records that addr did not accept a flow.
func (d *Dialer) Failed(addr netip.AddrPort, err error) {
	d.Health().Failed(addr, err)
	if d.OnFailure != nil {
		d.OnFailure(addr)
	}
}

// RefusedDatagram is Failed for UDP.
func (d *Dialer) RefusedDatagram(addr netip.AddrPort, err error) {
	d.Health().RefusedDatagram(addr, err)
	if d.OnFailure != nil {
		d.OnFailure(addr)
	}
}

// DialTCP connects to the first of addrs that accepts. It dials one address
// at a time, so a backend never sees a connection that is then abandoned.
func (d *Dialer) DialTCP(ctx context.Context, addrs []netip.AddrPort) (*Conn, error) {
	return d.DialTCPWithin(ctx, d.Memory, addrs)
}

// DialTCPWithin is DialTCP that charges memory in place of the Dialer's own.
func (d *Dialer) DialTCPWithin(ctx context.Context, memory *limit.Budget, addrs []netip.AddrPort) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, d.Timeout)
	defer cancel()
	err := ErrNoAddress
	for i, addr := range addrs {
		var conn *Conn
		conn, err = d.dialOne(ctx, memory, addr, d.Timeout, i < len(addrs)-1)
		if err == nil {
			d.Health().Answered(addr)
		}
		if err == nil || ctx.Err() != nil {
			return conn, err
		}
	}
	return nil, err
}

// DialOne connects to one address, within timeout if that is set. hurried says that others are waiting their turn.
func (d *Dialer) DialOne(ctx context.Context, addr netip.AddrPort, timeout time.Duration, hurried bool) (*Conn, error) {
	return d.dialOne(ctx, d.Memory, addr, cmp.Or(timeout, d.Timeout), hurried)
}

func (d *Dialer) dialOne(ctx context.Context, memory *limit.Budget, addr netip.AddrPort, timeout time.Duration, hurried bool) (dialled *Conn, _ error) {
	conn := newConn(cmp.Or(memory, unlimited))
	defer func() {
		if dialled == nil {
			conn.release()
		}
	}()
	dialer := net.Dialer{KeepAliveConfig: KeepAlive(d.PeerTimeout), Timeout: timeout}
	dialer.Control = func(_, _ string, raw syscall.RawConn) error {
		socket{raw}.prepare(conn.in.allowance.Size())
		return CheckReserve(raw)
	}
	if hurried {
		dialer.Timeout = min(timeout, attemptTimeout)
	}
	stream, err := d.connect(ctx, dialer, addr)
	if err == nil {
		conn.attach(stream, d.PeerTimeout, canResumeTuning())
		return conn, nil
	}
	if !errors.Is(ctx.Err(), context.Canceled) && !errors.Is(err, syscall.EMFILE) {
		d.Failed(addr, err)
	}
	return nil, fmt.Errorf("dial backend: %w", err)
}

func (d *Dialer) connect(ctx context.Context, dialer net.Dialer, addr netip.AddrPort) (stream, error) {
	if d.Forbids != nil && d.Forbids(exposure.TCP, addr) {
		return nil, errForbidden
	}
	if path, isSocket := exposure.SocketPath(addr.Addr()); isSocket {
		return dialer.DialUnix(ctx, "unix", nil, &net.UnixAddr{Name: path, Net: "unix"})
	}
	return d.spare.dial(ctx, dialer, addr)
}
