package httpclient

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/net/http2"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
)

const (
	maxProbes    = 64
	probeTimeout = 2 * time.Second
	// An endpoint is probed once requests have waited for so many ticks with no answer to any.
	// A lone one has no other to give way to, so there is no hurry.
	quietTicks, quietTicksAlone = 2, 20
	// restTicks follow a probe that was answered, since a long poll looks the same as silence.
	restTicks = 10
)

// pace is how quickly a Client judges its endpoints.
type pace struct {
	tick, probeTimeout time.Duration
	// stuckAfter is how long a silent endpoint may only be busy. Its requests then go elsewhere, if they can.
	stuckAfter time.Duration
}

var usualPace = pace{tick: 500 * time.Millisecond, probeTimeout: probeTimeout, stuckAfter: 10 * time.Second}

var errMoved = errors.New("the endpoint has stopped answering")

// watch is what Run knows of an endpoint. A probe has it while running is set.
type watch struct {
	running     atomic.Bool
	quiet       int
	silentSince time.Time
}

func (e *endpoint) needsProbe(hasOthers bool) bool {
	w := &e.health
	if w.running.Load() {
		return false
	}
	w.quiet++
	if e.answered.Swap(false) || e.waiting.Load() == 0 && !e.down.Load() {
		w.quiet, w.silentSince = 0, time.Time{}
	}
	limit := quietTicksAlone
	if hasOthers || e.down.Load() {
		limit = quietTicks
	}
	w.running.Store(w.quiet > limit)
	return w.quiet > limit
}

// probe asks what every HTTP server answers by itself. Any answer will do.
func (e *endpoint) probe(ctx context.Context) {
	w := &e.health
	defer w.running.Store(false)
	limited, cancel := context.WithTimeout(ctx, e.group.client.dialer.Timeout)
	defer cancel()
	c, err := e.dial(limited, protocols(false, false), 0, e.group.hasOtherThan(e))
	connected := err == nil
	if connected {
		defer c.close() // after a panic too
		err = c.askAnything(ctx)
		c.close()
	}
	if err == nil {
		e.noteAnswer()
		e.answered.Store(false)
		w.quiet, w.silentSince = -restTicks, time.Time{}
		return
	}
	w.quiet, w.silentSince = 0, cmp.Or(w.silentSince, time.Now())
	if connected && !e.answered.Load() {
		e.noteFailure(ctx, backend.ErrSilent)
	}
	// A server that refuses connections may be finishing its last requests.
	gone := !connected && !errors.Is(err, syscall.ECONNREFUSED)
	stuck := time.Since(w.silentSince) > e.group.client.pace.stuckAfter
	if (gone || stuck) && !e.answered.Load() && e.group.hasOtherThan(e) {
		e.moveWaiting()
	}
}

// askAnything fails only if the backend says nothing at all. Hanging up is a sign of life too.
func (c *conn) askAnything(ctx context.Context) error {
	defer context.AfterFunc(ctx, contain.Func(c.reset, nil))()
	question := "OPTIONS * HTTP/1.1\r\nHost: localhost\r\nUser-Agent: tsappliance-probe\r\nConnection: close\r\n\r\n"
	if c.endpoint.group.scheme == exposure.H2C || c.negotiatedHTTP2() {
		question = http2Greeting
	}
	timeout := c.endpoint.group.client.pace.probeTimeout
	_ = c.stream.SetDeadline(time.Now().Add(timeout)) // a broken connection shows in the read
	_, _ = io.WriteString(c.stream, question)
	if _, err := c.stream.Read(make([]byte, 1024)); os.IsTimeout(err) {
		return err
	}
	return nil
}

// moveWaiting breaks off the requests that can be repeated, so that they try another endpoint.
func (e *endpoint) moveWaiting() {
	e.mu.Lock()
	open := slices.Collect(maps.Keys(e.open))
	e.mu.Unlock()
	for _, c := range open {
		if c.movable.CompareAndSwap(true, false) {
			c.reset()
		}
	}
}

// http2Greeting is a client's preface and its empty settings.
const http2Greeting = http2.ClientPreface + "\x00\x00\x00\x04\x00\x00\x00\x00\x00"

// SpeaksHTTP2 reports whether the peer answers a client's greeting with its own settings. It spends the connection.
func SpeaksHTTP2(conn net.Conn) bool {
	_ = conn.SetDeadline(time.Now().Add(probeTimeout)) // a broken connection shows in the read
	_, _ = io.WriteString(conn, http2Greeting)
	frame, err := http2.ReadFrameHeader(conn)
	return err == nil && frame.Type == http2.FrameSettings && frame.StreamID == 0
}
