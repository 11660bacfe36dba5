package serve

import (
	"context"
	"errors"
	"io"
	"sync"

	"github.com/tsappliance/tsappliance/internal/backend"
	"github.com/tsappliance/tsappliance/internal/budget"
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
	stop := context.AfterFunc(ctx, resetBoth)
	defer stop()
	c.endless.Store(true)
	ended := make(chan error, 2)
	copying.Go(func() { pass(server, client, s.memory, ended, resetBoth) })
	copying.Go(func() { pass(client, server, s.memory, ended, resetBoth) })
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
func pass(to halfCloser, from io.Reader, memory *budget.Budget, ended chan<- error, giveUp func()) {
	buf := newCopyBuffer(memory)
	defer buf.close()
	for {
		n, err := from.Read(buf.bytes)
		if n > 0 {
			_, writeErr := to.Write(buf.bytes[:n])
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
		buf.follow(n)
	}
}

// copyBuffer is large only while its stream is busy and memory is plentiful.
type copyBuffer struct {
	bytes  []byte
	pool   *bufferPool
	memory *budget.Budget
	charge budget.Allowance
}

func newCopyBuffer(memory *budget.Budget) *copyBuffer {
	charge := memory.Open(0, 0)
	charge.Set(copierCost + smallBuffers.size)
	return &copyBuffer{bytes: smallBuffers.Get(), pool: smallBuffers, memory: memory, charge: charge}
}

// follow chooses the size for the next read from that of the last.
func (b *copyBuffer) follow(read int) {
	next := smallBuffers
	if read >= smallBuffers.size && !short(b.memory) {
		next = largeBuffers
	}
	if next != b.pool {
		b.pool.Put(b.bytes)
		b.bytes, b.pool = next.Get(), next
		b.charge.Set(copierCost + next.size)
	}
}

func (b *copyBuffer) close() {
	b.pool.Put(b.bytes)
	b.charge.Close()
}
