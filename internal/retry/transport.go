package retry

import (
	"io"
	"net/http"
	"time"
)

const (
	// transportPatience is the longest pause that a request waits out.
	transportPatience = 10 * time.Second
	maxResponseBody   = 4 << 20
)

// Transport makes a library's HTTP client obey Retry-After. A request waits out a short pause, and fails during a long one.
type Transport struct {
	Pause *Pause
	Next  http.RoundTripper
}

// RoundTrip returns a [PausedError] in place of a refusal. It cuts a response's body at 4 MiB.
func (t Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	pause, paused := t.Pause.Current()
	if paused && pause.Left <= transportPatience {
		paused = !Sleep(r.Context(), pause.Left, nil)
	}
	if paused {
		if r.Body != nil {
			_ = r.Body.Close() // it is not sent
		}
		return nil, pause
	}
	resp, err := t.Next.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	pause, refused := t.Pause.Note(resp)
	if refused {
		_ = resp.Body.Close() // it is not read
		return nil, pause
	}
	resp.Body = struct {
		io.Reader
		io.Closer
	}{io.LimitReader(resp.Body, maxResponseBody), resp.Body}
	return resp, nil
}
