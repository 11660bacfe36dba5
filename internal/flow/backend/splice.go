package backend

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

const (
	// ResetGrace is how long data that came before a reset, and no FIN, may take to be delivered.
	ResetGrace = 2 * time.Second
	// copierCost is the goroutine that copies one way.
	copierCost = 4 << 10
)

// Side is one end of a stream, above any TLS.
type Side interface {
	io.ReadWriter
	CloseWrite() error
}

// Splice is a stream between a client and a backend.
type Splice struct {
	Client, Server Side
	// CloseClient and ResetClient end the connection under Client, and so any read or write on it.
	CloseClient, ResetClient func()
	// Conn is the connection under Server.
	Conn   *Conn
	Memory *limit.Budget
	// Carried, if set, hears of the bytes that have passed.
	Carried func(toBackend, toClient int)
}

// Run carries the stream both ways, and closes both connections. What a side sent before
// its FIN is delivered whole, even if that side has gone since. A reset passes as a reset.
// The end of ctx resets both.
func (s *Splice) Run(ctx context.Context) error {
	var copying sync.WaitGroup
	defer copying.Wait()
	defer contain.Connection(s.resetBoth)
	stop := context.AfterFunc(ctx, contain.Func(s.resetBoth, nil))
	defer stop()
	ended := make(chan error, 4) // each way may report once more, by a panic
	breakOff := func() {
		ended <- contain.ErrPanic
		s.resetBoth()
	}
	copying.Go(contain.Func(func() { s.pass(s.Server, s.Client, func(n int) { s.count(n, 0) }, ended) }, breakOff))
	copying.Go(contain.Func(func() { s.pass(s.Client, s.Server, func(n int) { s.count(0, n) }, ended) }, breakOff))
	for range 2 {
		if err := <-ended; err != nil {
			s.ResetClient()
			s.Conn.ResetSoon(ctx)
			return err
		}
	}
	s.CloseClient()
	s.Conn.Flush(ctx)
	if ctx.Err() != nil {
		s.Conn.Reset()
		return context.Cause(ctx)
	}
	return s.Conn.Close()
}

func (s *Splice) count(toBackend, toClient int) {
	if s.Carried != nil {
		s.Carried(toBackend, toClient)
	}
}

func (s *Splice) resetBoth() {
	s.Conn.Reset()
	s.ResetClient()
}

// pass copies one direction, and says once that it has ended: with an error only if from
// broke off. If to has gone, that shows where to is read, after all that it had sent.
func (s *Splice) pass(to, from Side, count func(int), ended chan<- error) {
	charge := s.Memory.Open(copierCost, copierCost)
	defer charge.Close()
	buf := s.Memory.CopyBuffer()
	defer buf.Close()
	for {
		n, err := from.Read(buf.Bytes())
		if n > 0 {
			written, writeErr := to.Write(buf.Bytes()[:n])
			count(written)
			if writeErr != nil {
				ended <- nil
				// A sender that is left stuck in a write might never read what is still on its way.
				discarded, _ := io.CopyN(io.Discard, from, MostDiscarded)
				if discarded == MostDiscarded {
					s.resetBoth()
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

// ResetSoon gives the peer ResetGrace to take what has been written, and then resets the connection.
func (c *Conn) ResetSoon(ctx context.Context) {
	grace, cancel := context.WithTimeout(ctx, ResetGrace)
	defer cancel()
	c.Flush(grace)
	c.Reset()
}
