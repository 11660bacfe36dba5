package node

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	api "tailscale.com/client/tailscale/v2"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/tailnet/tsapi"
)

// apiLogin is all that a token for the API is asked for with. It has a secret or an idToken.
type apiLogin struct {
	baseURL                   url.URL
	clientID, secret, idToken string
}

func (l apiLogin) newClient() *api.Client {
	client := &api.Client{Tailnet: "-", UserAgent: "tsappliance", BaseURL: &l.baseURL, HTTP: tsapi.HTTPClient()}
	client.HTTP.Timeout = time.Minute // an exchange of tokens has no other
	if l.idToken != "" {
		client.Auth = &api.IdentityFederation{ClientID: l.clientID, IDTokenFunc: func() (string, error) { return l.idToken, nil }}
	} else {
		client.Auth = &api.OAuth{ClientID: l.clientID, ClientSecret: l.secret}
	}
	return client
}

// APISession keeps a token for the API for as long as the credentials stay the same, so that a
// workload's own token is exchanged only once. The zero value is ready to use.
type APISession struct {
	mu     sync.Mutex
	login  apiLogin
	client *api.Client
}

func (s *APISession) clientFor(login apiLogin) *api.Client {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client == nil || s.login != login {
		s.login, s.client = login, login.newClient()
	}
	return s.client
}

func (s *APISession) drop(client *api.Client) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client == client {
		s.client = nil
	}
}

// call does not wait past its deadline: the client fetches its token with no context.
func (s *APISession) call(ctx context.Context, login apiLogin, call func(context.Context, *api.Client) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	client := s.clientFor(login)
	done := make(chan error, 1)
	go func() { done <- contain.Node(func() error { return call(ctx, client) }) }()
	select {
	case err = <-done:
	case <-ctx.Done():
		err = ctx.Err()
	}
	refusal, _ := errors.AsType[api.APIError](err)
	// A request for a token that hangs holds up every later one, and a revoked token is of no more use.
	if errors.Is(err, context.DeadlineExceeded) || refusal.Status == http.StatusUnauthorized {
		s.drop(client)
	}
	return err
}

// HasOAuth reports whether the credentials are those of an OAuth client, federated or not.
func (c Credentials) HasOAuth() bool {
	key, _ := c.AuthKey.read("")
	return c.ClientVariable() != "" || strings.HasPrefix(key, oauthSecretPrefix)
}

// CallAPI is a [tsapi.CallFunc] with the node's OAuth client.
func (n *Node) CallAPI(ctx context.Context, call func(context.Context, *api.Client) error) error {
	controlURL := n.cfg.ControlURL
	if inUse := n.controlURL.Load(); inUse != nil {
		controlURL = *inUse
	}
	_, access, err := n.credentials(controlURL)
	if err != nil {
		return err
	} else if access == nil {
		return errors.New("there is no OAuth client")
	}
	if err := n.session.call(ctx, access.login, call); err != nil {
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
