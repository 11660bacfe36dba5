package node

import (
	"encoding/base64"
	"encoding/json"
	"net/http"
	"strconv"
	"time"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/tsapi"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

var authorityLimits = retry.Limits{Server: "the certificate authority", Default: time.Minute, Growth: time.Hour, Max: 7 * 24 * time.Hour}

// authorityPause is shared by all nodes, as the authority's limits are.
var authorityPause = retry.NewPause(authorityLimits)

// pollPatience is the longest pause that an order waits out once it has been placed.
const pollPatience = time.Minute

// tsnet's ACME client, and the API client's requests for a token, use http.DefaultClient and take no other.
func init() { http.DefaultClient.Transport = defaultTransport{} }

// defaultTransport makes those two obey Retry-After, and leaves other requests as they are.
type defaultTransport struct{}

func (defaultTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	switch {
	case upstream.IsForAuthority(r):
		return authorityTransport{authorityPause, http.DefaultTransport}.RoundTrip(r)
	case upstream.IsForToken(r):
		return tsapi.PausingTransport{}.RoundTrip(r)
	}
	return http.DefaultTransport.RoundTrip(r)
}

// authorityTransport makes a refusal end the order at once. tsnet's ACME client would
// sleep on it in silence until the order timed out, and tell no other order of it.
type authorityTransport struct {
	pause *retry.Pause
	next  http.RoundTripper
}

func (t authorityTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	step := stepOf(r)
	if pause, paused := t.pause.Current(); paused && step == beginsOrder {
		if r.Body != nil {
			_ = r.Body.Close() // it is in memory
		}
		return nil, pause
	}
	resp, err := t.next.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	pause, refused := t.pause.Note(resp)
	switch {
	case !refused:
		return resp, nil
	case step == pollsOrder && pause.Left <= pollPatience: // the certificate may have been issued, and counted
		resp.Header.Set("Retry-After", strconv.Itoa(int(pause.Left.Seconds())+1))
		return resp, nil
	}
	_ = resp.Body.Close() // it is not read
	return nil, pause
}

// orderStep is the part that a request has in an order.
type orderStep uint8

const (
	// beginsOrder is the order itself, or the request for the directory that precedes it.
	beginsOrder orderStep = iota
	pollsOrder
	continuesOrder
)

// stepOf judges by the payload (RFC 8555), since the authority chooses its own URLs.
func stepOf(r *http.Request) orderStep {
	if r.Method == http.MethodGet {
		return beginsOrder
	} else if r.GetBody == nil {
		return continuesOrder
	}
	body, err := r.GetBody()
	if err != nil {
		return continuesOrder
	}
	defer body.Close()
	var signed struct{ Payload string }
	if json.NewDecoder(body).Decode(&signed) == nil && signed.Payload == "" {
		return pollsOrder
	}
	var order struct{ Identifiers []json.RawMessage }
	payload, err := base64.RawURLEncoding.DecodeString(signed.Payload)
	if err == nil && json.Unmarshal(payload, &order) == nil && len(order.Identifiers) > 0 {
		return beginsOrder
	}
	return continuesOrder
}
