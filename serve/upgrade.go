package serve

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"go.uber.org/zap"
	"golang.org/x/net/http/httpguts"

	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// switchProtocols carries an upgraded connection to its end. It fails only before it has begun.
func (s *Server) switchProtocols(x *exchange) error {
	resp := x.call.Response
	asked, got := x.call.Upgrade, resp.Header.Get("Upgrade")
	if asked == "" || !strings.EqualFold(asked, got) && !httpguts.HeaderValuesContainsToken([]string{asked}, got) {
		return fmt.Errorf("the backend switched to the protocol %q when %q was asked for", got, asked)
	}
	if x.upload != nil {
		x.finishUpload()
	}
	ctx, cancel := context.WithCancelCause(s.ctx)
	defer cancel(nil)
	x.upgraded.Store(&cancel)
	conn, buffered, err := http.NewResponseController(&x.out).Hijack()
	if err != nil {
		return fmt.Errorf("switch protocols: %w", err)
	}
	early, _ := buffered.Peek(buffered.Reader.Buffered()) // cannot fail for what is buffered
	x.editAnswer(resp.Header)
	setAffinityCookie(resp.Header, x.backend.Cookie, x.call.Token, x.call.EndpointToken())
	head := *resp
	head.Body, head.Header = nil, make(http.Header, len(resp.Header))
	for name, values := range resp.Header {
		head.Header[httpclient.UsualSpelling(name)] = values
	}
	_ = head.Write(buffered) // a client that has gone shows in the stream
	_ = buffered.Flush()

	server := x.call.TakeUpgraded()
	client := side{x.pauses.follow(io.MultiReader(bytes.NewReader(early), conn)), conn.(halfCloser)}
	carried := func(toBackend, toClient int) { x.route.metrics.app().Carried(int64(toBackend), int64(toClient)) }
	x.route.metrics.app().Heard(x.out.started, time.Since(x.out.started), false)
	if err := s.splice(ctx, client, x.conn, side{x.pauses.follow(server.Reader), server.Writer}, server.Socket, carried); err != nil {
		s.log.Debug("stream", zap.Stringer("client", x.caller.addr), zap.Stringer("rule", x.route.Origin), zap.Error(err))
	}
	return nil
}
