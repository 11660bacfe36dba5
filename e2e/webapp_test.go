//go:build linux

package e2e

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"testing"

	"github.com/coder/websocket"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const (
	appPort = 8080
	// largeBody is more than any window or buffer on the way holds.
	largeBody = 16<<20 + 1
)

// seen is a request as the backend got it.
type seen struct {
	Host, Target, Proto string
	Header              http.Header
}

// webApp is an HTTP backend. It answers most paths with a seen.
type webApp struct {
	// streams gets each request for events, once its headers have been sent.
	streams chan *eventSource
}

// eventSource is the backend's end of a stream. Closing events ends the response.
type eventSource struct {
	events chan string
	ended  <-chan struct{}
}

func serveWebApp(t *testing.T, h *lab.Host) *webApp {
	t.Helper()
	app := &webApp{streams: make(chan *eventSource, 1)}
	srv := &http.Server{
		Handler: app, ReadHeaderTimeout: lab.Patience, Protocols: new(http.Protocols),
		BaseContext: func(net.Listener) context.Context { return t.Context() },
	}
	srv.Protocols.SetHTTP1(true)
	srv.Protocols.SetUnencryptedHTTP2(true)
	ln := h.ListenTCP(t, appPort)
	var wg sync.WaitGroup
	wg.Go(func() { _ = srv.Serve(ln) }) // ends with Close
	t.Cleanup(func() {
		lab.Must(t, "close the backend", srv.Close())
		wg.Wait()
	})
	return app
}

// ServeHTTP chooses by the query, so that every rule leads to every behaviour.
// It drops its errors, since the client reports what matters.
func (app *webApp) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch r.URL.RawQuery {
	case "websocket":
		_ = echoMessages(w, r)
	case "events":
		_ = app.sendEvents(w, r)
	case "download":
		_, _ = io.Copy(w, large())
	case "upload":
		if sum, err := checksum(r.Body); err == nil {
			_, _ = io.WriteString(w, sum)
		}
	default:
		_ = json.NewEncoder(w).Encode(seen{r.Host, r.RequestURI, r.Proto, r.Header})
	}
}

func echoMessages(w http.ResponseWriter, r *http.Request) (err error) {
	conn, err := websocket.Accept(w, r, nil)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, conn.CloseNow()) }()
	for {
		kind, message, err := conn.Read(r.Context())
		if err != nil {
			return err
		}
		if err := conn.Write(r.Context(), kind, message); err != nil {
			return err
		}
	}
}

func (app *webApp) sendEvents(w http.ResponseWriter, r *http.Request) error {
	w.Header().Set("Content-Type", "text/event-stream")
	out := http.NewResponseController(w)
	if err := out.Flush(); err != nil {
		return err
	}
	source := &eventSource{events: make(chan string, 1), ended: r.Context().Done()}
	select {
	case app.streams <- source:
	case <-source.ended:
	}
	for {
		select {
		case event, open := <-source.events:
			if !open {
				return nil
			}
			_, err := fmt.Fprintf(w, "data: %s\n\n", event)
			if err = errors.Join(err, out.Flush()); err != nil {
				return err
			}
		case <-source.ended:
			return r.Context().Err()
		}
	}
}

// large returns the same largeBody bytes each time.
func large() io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), largeBody) }

func checksum(r io.Reader) (string, error) {
	hash := sha256.New()
	n, err := io.Copy(hash, r)
	return fmt.Sprintf("%d bytes with SHA-256 %x", n, hash.Sum(nil)), err
}
