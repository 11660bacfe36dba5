package node

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	api "tailscale.com/client/tailscale/v2"

	"github.com/tsappliance/tsappliance/internal/tsapi"
)

// apiClient keeps an OAuth token for as long as the credentials stay the same.
type apiClient struct {
	controlURL atomic.Pointer[string] // nil until tsnet starts

	mu     sync.Mutex
	auth   api.OAuth
	client *api.Client
}

// HasOAuth reports whether the credentials are those of an OAuth client.
func (c Credentials) HasOAuth() bool {
	key, _ := c.AuthKey.read("")
	return c.ClientSecret != "" || strings.HasPrefix(key, oauthSecretPrefix)
}

// CallAPI is a [tsapi.Caller] with the node's OAuth client.
func (n *Node) CallAPI(ctx context.Context, call func(context.Context, *api.Client) error) error {
	controlURL := n.cfg.ControlURL
	if inUse := n.api.controlURL.Load(); inUse != nil {
		controlURL = *inUse
	}
	_, access, err := n.credentials(controlURL)
	if err != nil {
		return err
	} else if access == nil {
		return errors.New("there is no OAuth client")
	}
	n.api.mu.Lock()
	if auth := *access.client.Auth.(*api.OAuth); auth.ClientID != n.api.auth.ClientID || auth.ClientSecret != n.api.auth.ClientSecret {
		access.client.HTTP = tsapi.HTTPClient()
		n.api.auth, n.api.client = auth, access.client
	}
	client := n.api.client
	n.api.mu.Unlock()
	err = callAPI(ctx, func(ctx context.Context) error { return call(ctx, client) })
	if errors.Is(err, context.DeadlineExceeded) { // a token request that hangs holds up every later one
		n.api.mu.Lock()
		n.api.auth = api.OAuth{}
		n.api.mu.Unlock()
	}
	if err != nil {
		return redactedError{err, n.secrets.redact(err.Error())}
	}
	return nil
}

type redactedError struct {
	cause error
	text  string
}

func (e redactedError) Error() string { return e.text }
func (e redactedError) Unwrap() error { return e.cause }

// callAPI does not wait for call past its deadline: the client fetches its OAuth
// token with no context.
func callAPI(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- call(ctx) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
