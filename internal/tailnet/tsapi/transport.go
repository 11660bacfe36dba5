// Package tsapi keeps a proxy group's Tailscale Services in step through the
// Tailscale API. It carries no traffic, so an API that is down stops none. A
// [Registrar] works until the context of [Registrar.Run] ends.
package tsapi

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	api "tailscale.com/client/tailscale/v2"

	"github.com/tsappliance/tsappliance/internal/retry"
)

const maxAnswer = 32 << 20

var apiLimits = retry.Limits{Server: "the Tailscale API", Default: 5 * time.Second, Growth: time.Minute, Max: time.Hour}

// pauses has a *retry.Pause for each host that the settings name as an API. Every client in the process shares it.
var pauses sync.Map

func pauseOf(host string) *retry.Pause {
	pause, _ := pauses.LoadOrStore(host, retry.NewPause(apiLimits))
	return pause.(*retry.Pause)
}

// CallFunc runs one call with a client, within a deadline.
type CallFunc func(context.Context, func(context.Context, *api.Client) error) error

// unavailableError is an answer that says nothing about the request.
type unavailableError struct {
	status     int
	retryAfter time.Duration
	// pause is set if the API has asked to be left alone.
	pause error
}

func pausedBy(pause retry.PausedError) unavailableError {
	return unavailableError{status: pause.Status, retryAfter: pause.Left, pause: pause}
}

func (e unavailableError) Unwrap() error { return e.pause }

func (e unavailableError) Error() string {
	if e.pause != nil {
		return e.pause.Error()
	} else if e.status >= http.StatusInternalServerError {
		return fmt.Sprintf("the API answered %d", e.status)
	}
	return fmt.Sprintf("the API answered %d, and not in JSON", e.status)
}

// HTTPClient returns the client to put under Tailscale's. That one loses the status
// of an error which is not JSON, hides Retry-After, and takes any 2xx or 3xx page
// of a proxy's for a write that was made.
func HTTPClient() *http.Client { return &http.Client{Transport: strictTransport{}} }

// PausingTransport sends nothing to an API that has answered 429 or 503, until Retry-After has
// passed. Such a request fails with a [retry.PausedError].
type PausingTransport struct{}

// RoundTrip implements http.RoundTripper.
func (PausingTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	shared := pauseOf(r.URL.Host)
	if pause, paused := shared.Current(); paused {
		if r.Body != nil {
			_ = r.Body.Close() // it is in memory
		}
		return nil, pausedBy(pause)
	}
	resp, err := http.DefaultTransport.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	if pause, refused := shared.Note(resp); refused {
		_ = resp.Body.Close() // it is not read
		return nil, pausedBy(pause)
	}
	return resp, nil
}

type strictTransport struct{}

func (strictTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	resp, err := PausingTransport{}.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxAnswer))
	if err != nil {
		return nil, err
	}
	code := resp.StatusCode
	if len(bytes.TrimSpace(body)) == 0 && r.Method != http.MethodGet {
		body = []byte("{}")
	}
	if code/100 != 2 && code/100 != 4 || !json.Valid(body) {
		return nil, unavailableError{status: code}
	}
	answer := *resp
	answer.Body = io.NopCloser(bytes.NewReader(body))
	return &answer, nil
}
