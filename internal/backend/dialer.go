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
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/budget"
)

const (
	// failedFor is how long an address that failed is tried after the others.
	failedFor = 10 * time.Second
	// maxFailed bounds the table of such addresses.
	maxFailed = 4096
	// attemptTimeout is how long a silent address may delay the next. It
	// leaves time for one retransmitted SYN.
	attemptTimeout = 1500 * time.Millisecond
)

// ErrNoAddress is returned for a backend that has no address.
var ErrNoAddress = errors.New("the backend has no address")

// unlimited stands in for a Dialer's Memory.
var unlimited = budget.Unlimited()

// Dialer connects to backends. Set its fields before the first call.
type Dialer struct {
	// Timeout bounds one DialTCP, over all addresses.
	Timeout time.Duration
	// PeerTimeout is about how long a connected backend may stay silent when it
	// owes an answer. With zero, the kernel decides.
	PeerTimeout time.Duration
	// Memory, if set, is charged for the kernel's buffers of each connection.
	Memory *budget.Budget
	// OnFailure, if set, hears of each address that failed. It must not block.
	OnFailure func(netip.AddrPort)

	spare sparePorts

	mu     sync.Mutex
	failed map[netip.AddrPort]time.Time
}

// KeepAlive spends half of timeout idle and the other half probing.
func KeepAlive(timeout time.Duration) net.KeepAliveConfig {
	return net.KeepAliveConfig{Enable: true, Idle: timeout / 2, Interval: timeout / 10, Count: 5}
}

// Order returns addrs in the order to try them: shuffled,
// with those that failed lately last.
func (d *Dialer) Order(addrs []netip.AddrPort) []netip.AddrPort {
	if len(addrs) < 2 {
		return addrs
	}
	good := make([]netip.AddrPort, 0, len(addrs))
	var bad []netip.AddrPort
	d.mu.Lock()
	for _, addr := range addrs {
		if at, ok := d.failed[addr]; ok && time.Since(at) < failedFor {
			bad = append(bad, addr)
		} else {
			good = append(good, addr)
		}
	}
	d.mu.Unlock()
	rand.Shuffle(len(good), func(i, j int) { good[i], good[j] = good[j], good[i] })
	return append(good, bad...)
}

// Failed records that addr did not accept a flow.
func (d *Dialer) Failed(addr netip.AddrPort) {
	d.mu.Lock()
	if d.failed == nil || len(d.failed) >= maxFailed {
		d.failed = map[netip.AddrPort]time.Time{}
	}
	d.failed[addr] = time.Now()
	d.mu.Unlock()
	if d.OnFailure != nil {
		d.OnFailure(addr)
	}
}

// DialTCP connects to the first of addrs that accepts. It dials one address
// at a time, so a backend never sees a connection that is then abandoned.
func (d *Dialer) DialTCP(ctx context.Context, addrs []netip.AddrPort) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, d.Timeout)
	defer cancel()
	err := ErrNoAddress
	for i, addr := range d.Order(addrs) {
		var conn *Conn
		if conn, err = d.DialOne(ctx, addr, i < len(addrs)-1); err == nil || ctx.Err() != nil {
			return conn, err
		}
	}
	return nil, err
}

// DialOne connects to one address. hurried says that others are waiting their turn.
func (d *Dialer) DialOne(ctx context.Context, addr netip.AddrPort, hurried bool) (*Conn, error) {
	conn := newConn(cmp.Or(d.Memory, unlimited))
	dialer := net.Dialer{KeepAliveConfig: KeepAlive(d.PeerTimeout), Timeout: d.Timeout}
	dialer.Control = func(_, _ string, raw syscall.RawConn) error {
		socket{raw}.prepare(conn.in.allowance.Size())
		return CheckReserve(raw)
	}
	if hurried {
		dialer.Timeout = min(d.Timeout, attemptTimeout)
	}
	tcp, err := d.spare.dial(ctx, dialer, addr)
	if err == nil {
		conn.attach(tcp, d.PeerTimeout, canResumeTuning())
		return conn, nil
	}
	conn.release()
	if !errors.Is(ctx.Err(), context.Canceled) && !errors.Is(err, syscall.EMFILE) {
		d.Failed(addr)
	}
	return nil, fmt.Errorf("dial backend: %w", err)
}
