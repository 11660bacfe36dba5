//go:build linux

package e2e

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const (
	http1 = "HTTP/1.1"
	http2 = "HTTP/2.0"
)

type dialFunc func(ctx context.Context, network, addr string) (net.Conn, error)

// browser is an HTTP client that speaks one version, keeps its connections
// alive and follows no redirect.
type browser struct {
	client *http.Client
	// header goes with each request.
	header http.Header
	dials  atomic.Int32
}

func newBrowser(t *testing.T, dial dialFunc, roots *x509.CertPool, proto string) *browser {
	b := &browser{header: http.Header{}}
	transport := &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots}, Protocols: new(http.Protocols),
		DialContext: func(ctx context.Context, network, addr string) (net.Conn, error) {
			b.dials.Add(1)
			return dial(ctx, network, addr)
		},
	}
	transport.Protocols.SetHTTP1(proto == http1)
	transport.Protocols.SetHTTP2(proto == http2)
	transport.Protocols.SetUnencryptedHTTP2(proto == http2)
	t.Cleanup(transport.CloseIdleConnections)
	b.client = &http.Client{
		Transport:     transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return b
}

// patiently returns a context that ends with the test, or after lab.Patience.
func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	t.Cleanup(cancel)
	return ctx
}

func (b *browser) request(t *testing.T, method, url string, body io.Reader) *http.Request {
	t.Helper()
	req, err := http.NewRequestWithContext(patiently(t), method, url, body)
	lab.Must(t, "make a request", err)
	req.Header = b.header.Clone()
	if host := b.header.Get("Host"); host != "" {
		req.Host = host
	}
	return req
}

// answer is a response that has been read to its end.
type answer struct {
	code   int
	proto  string
	header http.Header
	body   []byte
	leaf   *x509.Certificate // nil without TLS
}

func (b *browser) try(req *http.Request) (answer, error) {
	resp, err := b.client.Do(req)
	if err != nil {
		return answer{}, err
	}
	got := answer{code: resp.StatusCode, proto: resp.Proto, header: resp.Header}
	if resp.TLS != nil {
		got.leaf = resp.TLS.PeerCertificates[0]
	}
	got.body, err = io.ReadAll(resp.Body)
	return got, errors.Join(err, resp.Body.Close())
}

func (b *browser) tryGet(t *testing.T, url string, code int) (answer, error) {
	t.Helper()
	got, err := b.try(b.request(t, http.MethodGet, url, nil))
	if err == nil && got.code != code {
		err = fmt.Errorf("got %d %.200q, want %d", got.code, got.body, code)
	}
	return got, err
}

func (b *browser) get(t *testing.T, url string, code int) answer {
	t.Helper()
	got, err := b.tryGet(t, url, code)
	lab.Must(t, "get "+url, err)
	return got
}

func (b *browser) waitGet(t *testing.T, url string, code int) {
	t.Helper()
	lab.WaitFor(t, url, func() error {
		_, err := b.tryGet(t, url, code)
		return err
	})
}

// seen returns what the webApp made of a request for url.
func (b *browser) seen(t *testing.T, url string) (s seen) {
	t.Helper()
	lab.Must(t, "decode the answer to "+url, json.Unmarshal(b.get(t, url, http.StatusOK).body, &s))
	return s
}

// leaf returns the certificate that a new connection is shown.
func (b *browser) leaf(t *testing.T, url string) *x509.Certificate {
	t.Helper()
	b.client.CloseIdleConnections()
	return b.get(t, url, http.StatusOK).leaf
}

// eventStream is both ends of a stream of server-sent events.
type eventStream struct {
	*eventSource
	body io.Reader
}

func (b *browser) openEvents(t *testing.T, app *webApp, url string) eventStream {
	t.Helper()
	resp, err := b.client.Do(b.request(t, http.MethodGet, url+"?events", nil))
	lab.Must(t, "ask for events", err)
	t.Cleanup(func() { _ = resp.Body.Close() }) // the stream may have been cut
	if resp.StatusCode != http.StatusOK {
		t.Fatalf("%s answered %s", url, resp.Status)
	}
	var stream eventStream
	select {
	case source := <-app.streams:
		stream = eventStream{source, resp.Body}
	case <-time.After(lab.Patience):
		t.Fatal("the backend got no request for events")
	}
	stream.pass(t, "hello")
	return stream
}

// pass fails if anything on the way holds an event back for more to come.
func (s eventStream) pass(t *testing.T, event string) {
	t.Helper()
	s.events <- event
	want := "data: " + event + "\n\n"
	got := make([]byte, len(want))
	if _, err := io.ReadFull(s.body, got); err != nil || string(got) != want {
		t.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

// finish has the backend end the response, and expects a clean end.
func (s eventStream) finish(t *testing.T) {
	t.Helper()
	close(s.events)
	if rest, err := io.ReadAll(s.body); err != nil || len(rest) > 0 {
		t.Fatalf("the stream ended with %q, %v", rest, err)
	}
}

// wantCut expects an end that the client cannot take for the backend's own.
func (s eventStream) wantCut(t *testing.T) {
	t.Helper()
	if rest, err := io.ReadAll(s.body); err == nil || timedOut(err) || len(rest) > 0 {
		t.Fatalf("the stream ended with %q, %v; want it cut", rest, err)
	}
	select {
	case <-s.ended:
	case <-time.After(lab.Patience):
		t.Fatal("the backend's request goes on")
	}
}

func timedOut(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)
}

// webSocket is a connection to the webApp's echo.
type webSocket struct{ conn *websocket.Conn }

func (b *browser) openWebSocket(t *testing.T, url string) webSocket {
	t.Helper()
	//nolint:bodyclose // the library owns the body
	conn, _, err := websocket.Dial(patiently(t), url+"?websocket", &websocket.DialOptions{HTTPClient: b.client})
	lab.Must(t, "open a WebSocket", err)
	t.Cleanup(func() { _ = conn.CloseNow() }) // it may have been closed or cut
	ws := webSocket{conn}
	ws.echo(t, "hello")
	return ws
}

func (ws webSocket) echo(t *testing.T, message string) {
	t.Helper()
	ctx := patiently(t)
	lab.Must(t, "send a message", ws.conn.Write(ctx, websocket.MessageBinary, []byte(message)))
	if _, got, err := ws.conn.Read(ctx); err != nil || string(got) != message {
		t.Fatalf("the echo is %.40q, %v; want %.40q", got, err, message)
	}
}

func (ws webSocket) close(t *testing.T) {
	t.Helper()
	lab.Must(t, "close the WebSocket", ws.conn.Close(websocket.StatusNormalClosure, "done"))
}

func (ws webSocket) wantCut(t *testing.T) {
	t.Helper()
	if _, got, err := ws.conn.Read(patiently(t)); err == nil || timedOut(err) {
		t.Fatalf("the WebSocket gave %q, %v; want it cut", got, err)
	}
}
