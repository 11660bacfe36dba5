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
	"strconv"
	"time"

	api "tailscale.com/client/tailscale/v2"
)

const (
	maxAnswer     = 32 << 20
	maxRetryAfter = time.Hour
)

// Caller runs one call with a client, within a deadline.
type Caller func(context.Context, func(context.Context, *api.Client) error) error

// unavailableError is an answer that says nothing about the request.
type unavailableError struct {
	status     int
	retryAfter time.Duration
}

func (e unavailableError) Error() string {
	if e.status == http.StatusTooManyRequests || e.status >= http.StatusInternalServerError {
		return fmt.Sprintf("the API answered %d", e.status)
	}
	return fmt.Sprintf("the API answered %d, and not in JSON", e.status)
}

// HTTPClient returns the client to put under Tailscale's. That one loses the status
// of an error which is not JSON, hides Retry-After, and takes any 2xx or 3xx page
// of a proxy's for a write that was made.
func HTTPClient() *http.Client { return &http.Client{Transport: strictTransport{}} }

type strictTransport struct{}

func (strictTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	resp, err := http.DefaultTransport.RoundTrip(r)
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
	if code == http.StatusTooManyRequests || code/100 != 2 && code/100 != 4 || !json.Valid(body) {
		return nil, unavailableError{code, retryAfter(resp.Header.Get("Retry-After"))}
	}
	answer := *resp
	answer.Body = io.NopCloser(bytes.NewReader(body))
	return &answer, nil
}

func retryAfter(header string) time.Duration {
	if at, err := http.ParseTime(header); err == nil {
		return min(time.Until(at), maxRetryAfter)
	}
	seconds, _ := strconv.ParseUint(header, 10, 32)
	return min(time.Duration(seconds)*time.Second, maxRetryAfter)
}
