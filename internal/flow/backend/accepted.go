package backend

import (
	"context"
	"errors"
	"iter"
	"net"
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// Adopt makes a Conn of a connection that a listener accepted, for its bounded buffers
// and its ways of closing. It does not watch for a dead peer.
func Adopt(tcp *net.TCPConn, memory *limit.Budget) *Conn {
	c := newConn(memory)
	c.attach(tcp, 0, false)
	return c
}

// HasEnded reports whether the peer of an accepted connection has sent its FIN or a reset, whatever is still unread.
func HasEnded(tcp *net.TCPConn) bool {
	raw, _ := tcp.SyscallConn() // fails only for a nil connection
	state := socket{raw}.state()
	return state.sawFIN || state.over
}

// Finish sends a FIN, and closes once the peer has acknowledged everything, or has gone,
// or ctx ends. After a plain Close the kernel gives up on a peer that has paused reading,
// and answers whatever that peer sends with a reset, which drops the rest.
func (c *Conn) Finish(ctx context.Context) {
	_ = c.CloseWrite() // a broken connection has nothing pending
	backoff := retry.Backoff{Min: time.Millisecond, Max: 100 * time.Millisecond}
	for {
		pending := c.Pending()
		c.socket.discard()
		if !pending || !backoff.Wait(ctx) {
			_ = c.Close() // fails only if it is closed already
			return
		}
	}
}

// Accepted yields the connections of a listener until that closes.
func Accepted(ln *net.TCPListener) iter.Seq[*net.TCPConn] {
	return func(yield func(*net.TCPConn) bool) {
		for {
			conn, err := ln.AcceptTCP()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				time.Sleep(50 * time.Millisecond) // out of descriptors, most likely
			case !yield(conn):
				return
			}
		}
	}
}
