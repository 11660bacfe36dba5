package serve

import (
	"context"
	"io"

	"github.com/tsappliance/tsappliance/internal/flow/backend"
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

// splice carries a stream both ways, and closes both connections.
func (s *Server) splice(ctx context.Context, client side, c *callerConn, server side, conn *backend.Conn, carried func(toBackend, toClient int)) error {
	c.endless.Store(true)
	stream := backend.Splice{
		Client: client, Server: server, Conn: conn, Memory: c.charge.Budget(),
		CloseClient: func() { _ = c.Close() }, // it reports nothing
		ResetClient: c.reset, Carried: carried,
	}
	return stream.Run(ctx)
}
