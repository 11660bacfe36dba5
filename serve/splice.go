package serve

import (
	"context"
	"errors"
	"io"
	"sync"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

type halfCloser interface {
	io.Writer
	CloseWrite() error
}

// side is one end of a stream, above any TLS.
type side struct {
	io.Reader
	halfCloser
}

// splice carries a stream both ways, and closes both connections. What a side sent before
// its FIN is delivered whole, even if that side has gone since. A reset passes as a reset.
// The end of ctx resets both.
func (s *Server) splice(ctx context.Context, client side, c *callerConn, server side, conn *backend.Conn) error {
	var copying sync.WaitGroup
	defer copying.Wait()
	resetBoth := func() {
		conn.Reset()
		c.reset()
	}
	defer contain.Connection(resetBoth)
	stop := context.AfterFunc(ctx, contain.Func(resetBoth, nil))
	defer stop()
	c.endless.Store(true)
	ended := make(chan error, 4) // each way may report once more, by a panic
	breakOff := func() {
		ended <- contain.ErrPanic
		resetBoth()
	}
	copying.Go(contain.Func(func() { pass(server, client, s.memory, ended, resetBoth) }, breakOff))
	copying.Go(contain.Func(func() { pass(client, server, s.memory, ended, resetBoth) }, breakOff))
	for range 2 {
		if err := <-ended; err != nil {
			c.reset()
			resetSoon(ctx, conn)
			return err
		}
	}
	_ = c.Close() // it reports nothing
	conn.Flush(ctx)
	if ctx.Err() != nil {
		conn.Reset()
		return context.Cause(ctx)
	}
	return conn.Close()
}

// pass copies one direction, and says once that it has ended: with an error only if from
// broke off. If to has gone, that shows where to is read, after all that it had sent.
func pass(to halfCloser, from io.Reader, memory *limit.Budget, ended chan<- error, giveUp func()) {
	charge := memory.Open(copierCost, copierCost)
	defer charge.Close()
	buf := memory.CopyBuffer()
	defer buf.Close()
	for {
		n, err := from.Read(buf.Bytes())
		if n > 0 {
			_, writeErr := to.Write(buf.Bytes()[:n])
			if writeErr != nil {
				ended <- nil
				// A sender that is left stuck in a write might never read what is still on its way.
				discarded, _ := io.CopyN(io.Discard, from, backend.MostDiscarded)
				if discarded == backend.MostDiscarded {
					giveUp()
				}
				return
			}
		}
		if errors.Is(err, io.EOF) {
			_ = to.CloseWrite() // fails only if to has gone
			ended <- nil
			return
		} else if err != nil {
			ended <- err
			return
		}
		buf.Follow(n)
	}
}
