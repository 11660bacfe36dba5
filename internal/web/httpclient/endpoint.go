package httpclient

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/net/http2"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// maxIdle bounds the idle connections that any request may take, and apart from them those that Sessions keep.
	maxIdle = 512
	// idleTimeout is below the usual servers' own, for those that announce none. Apache's and Node's is 5 s, and they do.
	idleTimeout = 50 * time.Second
)

// endpoint is one address of a Group, and its connections.
type endpoint struct {
	group *Group
	addr  netip.AddrPort
	// token stands for it in a cookie, and seed in a hash.
	token string
	seed  uint64
	// busy counts its requests, and waiting those that have no answer yet.
	busy, waiting atomic.Int32
	answered      atomic.Bool // since the last tick
	down, retired atomic.Bool
	// wantsHTTP1 is set once it has answered HTTP_1_1_REQUIRED.
	wantsHTTP1 atomic.Bool
	health     watch

	mu sync.Mutex
	// idle has the oldest first. bound holds those that wait for one Session, and open every HTTP/1.1 connection.
	idle        []*conn
	bound, open map[*conn]struct{}
	multiplexed []*http2Conn
}

func newEndpoint(g *Group, pool exposure.PoolID, addr netip.AddrPort) *endpoint {
	sum := sha256.Sum256([]byte(string(pool) + " " + addr.String()))
	return &endpoint{group: g, addr: addr, token: hex.EncodeToString(sum[:16]), seed: binary.BigEndian.Uint64(sum[16:])}
}

// send makes one attempt.
func (e *endpoint) send(call *Call) error {
	e.busy.Add(1)
	call.endpoint, call.lastFailedToDial = e, false
	onlyHTTP1 := call.Upgrade != "" || call.hasLogin() && e.group.scheme != exposure.H2C || e.wantsHTTP1.Load() && !call.isGRPC()
	onlyHTTP2 := !onlyHTTP1 && (e.group.scheme == exposure.H2C || call.isGRPC())
	var c *conn
	if !onlyHTTP2 {
		c = e.takeIdle(call)
	}
	if c == nil && !onlyHTTP1 && (onlyHTTP2 || e.group.tls != nil) && !call.resent {
		if shared := e.reserveHTTP2(); shared != nil {
			return e.await(call, shared)
		}
	}
	if c != nil {
		return e.await(call, c)
	}
	c, err := e.dial(call.context(), protocols(onlyHTTP1, onlyHTTP2), call.ConnectTimeout, e.group.hasOtherThan(e))
	if errors.Is(err, syscall.EMFILE) && !onlyHTTP2 && !call.resent && !call.hasLogin() {
		if idle := e.awaitIdle(call); idle != nil {
			call.surplus = false
			return e.await(call, idle)
		}
	}
	if err != nil {
		call.lastFailedToDial = true
		if call.ConnectTimeout > 0 && (errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)) {
			return fmt.Errorf("%w: %w", ErrTimeout, err)
		}
		return err
	}
	if !onlyHTTP2 && !c.negotiatedHTTP2() {
		return e.await(call, c)
	}
	shared, err := e.startHTTP2(c)
	if err != nil {
		call.lastFailedToDial = true
		return err
	}
	return e.await(call, shared)
}

// awaitIdle is for when no socket can be had. It waits a moment for another request's connection.
func (e *endpoint) awaitIdle(call *Call) *conn {
	ctx, cancel := context.WithTimeout(call.context(), time.Second)
	defer cancel()
	for {
		othersBusy := e.busy.Load() > 1
		idle := call.Session.takeBound(e)
		if idle == nil {
			idle = e.takeAnyIdle()
		}
		if idle != nil || !othersBusy || !retry.Sleep(ctx, 5*time.Millisecond, nil) {
			return idle
		}
	}
}

func protocols(onlyHTTP1, onlyHTTP2 bool) []string {
	switch {
	case onlyHTTP1:
		return []string{"http/1.1"}
	case onlyHTTP2:
		return []string{http2.NextProtoTLS}
	}
	return []string{http2.NextProtoTLS, "http/1.1"}
}

// carrier is a connection of either version.
type carrier interface{ roundTrip(*Call) error }

func (e *endpoint) await(call *Call, over carrier) error {
	e.waiting.Add(1)
	defer e.waiting.Add(-1)
	err := over.roundTrip(call)
	if err == nil {
		e.noteAnswer()
	}
	return err
}

func (e *endpoint) noteAnswer() {
	e.answered.Store(true)
	e.down.Store(false)
	e.group.client.dialer.Health().Answered(e.addr)
}

// takeIdle returns nil if the request is to have a new connection.
//
// A backend may close an idle connection just as a request arrives, and no proxy can tell that
// from a backend which acted on the request and then failed. So one that cannot be repeated
// takes no idle connection, until there are so many that new ones would hold them up.
func (e *endpoint) takeIdle(call *Call) *conn {
	if c := call.Session.take(e); c != nil {
		return c
	}
	if call.resent || call.hasLogin() {
		return nil
	}
	if call.isRepeatable() {
		return e.takeAnyIdle()
	}
	hasBody, isRush := call.Body != nil, e.group.rush.add(call)
	isRush = isRush && call.Session.isRushing() // another caller's rush puts no risk on this one
	if isRush {
		if c := e.takeLeastExposed(call); c != nil {
			return c
		}
	}
	if (hasBody || e.hasIdle()) && e.group.client.fresh.Allow() {
		call.surplus = !isRush
		return nil
	}
	if c := e.takeLeastExposed(call); c != nil {
		return c
	}
	return e.takeAnyIdle()
}

// takeLeastExposed leaves the connections that all callers share to the requests that have no body.
func (e *endpoint) takeLeastExposed(call *Call) *conn {
	if call.Body != nil {
		return call.Session.takeBound(e)
	}
	return e.takeAnyIdle()
}

func (e *endpoint) takeAnyIdle() *conn {
	for {
		e.mu.Lock()
		last := len(e.idle) - 1
		if last < 0 {
			e.mu.Unlock()
			return nil
		}
		c := e.idle[last]
		e.idle[last], e.idle = nil, e.idle[:last]
		e.mu.Unlock()
		if c.isUsable() {
			return c
		}
		c.close()
	}
}

func (e *endpoint) hasIdle() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.idle) > 0
}

// putIdle reports whether it has kept c.
func (e *endpoint) putIdle(c *conn) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.retired.Load() || len(e.idle) >= maxIdle {
		return false
	}
	e.idle = append(e.idle, c)
	return true
}

// putBound reports whether there is room for a Session to keep c.
func (e *endpoint) putBound(c *conn) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.retired.Load() || len(e.bound) >= maxIdle {
		return false
	}
	if e.bound == nil {
		e.bound = map[*conn]struct{}{}
	}
	e.bound[c] = struct{}{}
	return true
}

// takeBound undoes putBound. It returns false if closeIdle has come first.
func (e *endpoint) takeBound(c *conn) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	_, waits := e.bound[c]
	delete(e.bound, c)
	return waits
}

// closeIdle closes those whose time is up, or all.
func (e *endpoint) closeIdle(all bool) {
	var closing []*conn
	expire := func(c *conn) bool {
		expired := all || time.Now().After(c.idleUntil)
		if expired {
			closing = append(closing, c)
		}
		return expired
	}
	e.mu.Lock()
	e.idle = slices.DeleteFunc(e.idle, expire)
	maps.DeleteFunc(e.bound, func(c *conn, _ struct{}) bool { return expire(c) })
	multiplexed := slices.Clone(e.multiplexed)
	e.mu.Unlock()
	for _, c := range closing {
		c.close()
	}
	for _, shared := range multiplexed {
		shared.closeIfIdle(all)
	}
}

// retire lets the requests in flight finish.
func (e *endpoint) retire() {
	e.retired.Store(true)
	e.closeIdle(true)
}

// dial includes the TLS handshake. hurried says that another endpoint could take the request.
func (e *endpoint) dial(ctx context.Context, protocols []string, timeout time.Duration, hurried bool) (*conn, error) {
	dialer := e.group.client.dialer
	if err := backend.CheckAdminPort(e.group.members.Load().pool, e.addr); err != nil {
		e.noteFailure(ctx, err)
		return nil, err
	}
	socket, err := dialer.DialOne(ctx, e.addr, timeout, hurried)
	if err != nil {
		e.noteFailure(ctx, err)
		return nil, err
	}
	c := newConn(e, socket)
	if e.group.tls == nil {
		return c, nil
	}
	limit := cmp.Or(timeout, dialer.Timeout)
	if hurried {
		limit = min(limit, probeTimeout)
	}
	handshake, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if err := c.startTLS(handshake, protocols); err != nil {
		c.reset()
		e.noteFailure(ctx, err)
		return nil, fmt.Errorf("start TLS with the backend: %w", err)
	}
	return c, nil
}

func (e *endpoint) noteFailure(ctx context.Context, err error) {
	if !errors.Is(ctx.Err(), context.Canceled) && !errors.Is(err, syscall.EMFILE) {
		e.down.Store(true)
		e.group.client.dialer.Health().Failed(e.addr, err)
	}
}
