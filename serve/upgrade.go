package serve

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"

	"go.uber.org/zap"
)

// errSwitched tells the proxy that a connection has been carried to its end in another protocol.
var errSwitched = errors.New("the protocol was switched")

// switchProtocols takes an upgraded connection from the proxy, which would drop what the client sent
// early, cut one direction when the other fails, and pass a reset on as a FIN.
func (s *Server) switchProtocols(x *exchange, resp *http.Response) error {
	asked, got := resp.Request.Header.Get("Upgrade"), resp.Header.Get("Upgrade")
	server, writable := resp.Body.(halfCloser)
	if !writable || asked == "" || !strings.EqualFold(asked, got) {
		return fmt.Errorf("the backend switched to the protocol %q when %q was asked for", got, asked)
	}
	conn, buffered, err := http.NewResponseController(x.out).Hijack()
	if err != nil {
		return fmt.Errorf("switch protocols: %w", err)
	}
	early, _ := buffered.Peek(buffered.Reader.Buffered()) // cannot fail for what is buffered
	head := *resp
	head.Body, head.Header = nil, x.out.Header()
	maps.Copy(head.Header, resp.Header)
	_ = head.Write(buffered) // a client that has gone shows in the stream
	_ = buffered.Flush()

	to := x.backend.Load()
	to.streaming()
	client := side{io.MultiReader(bytes.NewReader(early), conn), conn.(halfCloser)}
	err = s.splice(x.ctx, client, x.conn, side{resp.Body, server}, to.Conn)
	if err != nil {
		s.log.Debug("stream", zap.Stringer("client", x.caller.addr), zap.Stringer("rule", x.route.Origin), zap.Error(err))
	}
	return errSwitched
}
