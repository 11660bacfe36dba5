package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	api "tailscale.com/client/tailscale/v2"
	"tailscale.com/ipn"
)

const (
	oauthSecretPrefix = "tskey-client-"
	maxSecretFile     = 16 << 10
)

var errMint = errors.New("create an auth key with the OAuth client")

// Secret is a credential, or file:PATH. It prints as a placeholder.
type Secret string

func (Secret) String() string { return "[redacted]" }

// Credentials let the node log in with no person present.
type Credentials struct {
	// AuthKey may also hold an OAuth client's secret.
	AuthKey                Secret
	ClientID, ClientSecret Secret
}

func (c Credentials) empty() bool { return c.AuthKey == "" && c.ClientSecret == "" }

// read returns the value. A file is read at each use, so it can be replaced
// while the appliance runs and removed once it has logged in.
func (s Secret) read(variable string) (string, error) {
	path, ok := strings.CutPrefix(string(s), "file:")
	if !ok {
		return strings.TrimSpace(string(s)), nil
	}
	f, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("%s: %w; mount the file, or set the value itself", variable, err)
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxSecretFile))
	if err != nil {
		return "", fmt.Errorf("%s: %w; name a file that holds only the value", variable, err)
	}
	value := strings.TrimSpace(strings.TrimPrefix(string(data), "\ufeff"))
	if value == "" {
		return "", fmt.Errorf("%s: %s is empty; put the value in it", variable, path)
	}
	return value, nil
}

// authKey returns the key to log in with, or "" if there are no credentials.
func (n *Node) authKey(ctx context.Context) (string, error) {
	creds := n.cfg.Credentials
	source, variable := creds.AuthKey, "TS_AUTHKEY"
	if source == "" {
		source, variable = creds.ClientSecret, "TS_CLIENT_SECRET"
	}
	value, err := source.read(variable)
	if err != nil || value == "" {
		return "", err
	}
	if creds.AuthKey != "" && !strings.HasPrefix(value, oauthSecretPrefix) {
		n.secrets.add(value)
		return value, nil
	}
	secret, options, _ := strings.Cut(value, "?")
	n.secrets.add(secret)
	request, base, err := n.keyRequest(options)
	if err != nil {
		return "", fmt.Errorf("%s: %w", variable, err)
	}
	id, err := creds.ClientID.read("TS_CLIENT_ID")
	if err != nil {
		return "", err
	}
	client := &api.Client{BaseURL: base, Tailnet: "-", UserAgent: "tsappliance", Auth: &api.OAuth{ClientID: id, ClientSecret: secret}}
	key, err := mint(ctx, client, request)
	if err != nil {
		return "", fmt.Errorf("%w: %w", errMint, err)
	}
	n.secrets.add(key)
	return key, nil
}

// mint does not wait for the call past ctx: the client fetches its OAuth token
// with no context and no deadline.
func mint(ctx context.Context, client *api.Client, request api.CreateKeyRequest) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	var key *api.Key
	done := make(chan error, 1)
	go func() {
		var err error
		key, err = client.Keys().CreateAuthKey(ctx, request)
		done <- err
	}()
	select {
	case err := <-done:
		if err != nil {
			return "", err
		}
		return key.Key, nil
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

// keyRequest describes a single-use key, and returns the API to ask for it.
// options is the query that Tailscale's tools accept after an OAuth secret.
func (n *Node) keyRequest(options string) (request api.CreateKeyRequest, base *url.URL, err error) {
	create := &request.Capabilities.Devices.Create
	create.Tags, create.Ephemeral, create.Preauthorized = n.adverts().Tags, n.cfg.Ephemeral, true
	if len(create.Tags) == 0 {
		create.Tags = n.adverts().DefaultTags
	}
	request.Description, request.ExpirySeconds = "tsappliance", int64(time.Hour.Seconds())
	if len(create.Tags) == 0 {
		return request, nil, errors.New("an OAuth client can only add tagged nodes; set --tags to tags that it owns")
	}
	badOptions := errors.New("the options after ? are not understood; use ephemeral=BOOL, preauthorized=BOOL or baseURL=URL")
	query, err := url.ParseQuery(options)
	if err != nil {
		return request, nil, badOptions
	}
	for name := range query {
		switch name {
		case "ephemeral":
			create.Ephemeral, err = strconv.ParseBool(query.Get(name))
		case "preauthorized":
			create.Preauthorized, err = strconv.ParseBool(query.Get(name))
		case "baseURL":
		default:
			err = badOptions
		}
		if err != nil {
			return request, nil, badOptions
		}
	}
	apiURL := n.cfg.ControlURL
	if apiURL == "" || ipn.IsLoginServerSynonym(apiURL) {
		apiURL = "https://api.tailscale.com"
	}
	if base, err = url.Parse(cmp.Or(query.Get("baseURL"), apiURL)); err != nil {
		return request, nil, badOptions
	}
	return request, base, nil
}

// redactor removes credentials from text. Servers quote them in their errors.
type redactor struct {
	mu     sync.Mutex
	recent []string
}

func (r *redactor) add(secret string) {
	const keep = 8
	r.mu.Lock()
	defer r.mu.Unlock()
	if secret != "" {
		r.recent = append(r.recent[max(0, len(r.recent)-keep+1):], secret)
	}
}

func (r *redactor) redact(text string) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, secret := range r.recent {
		text = strings.ReplaceAll(text, secret, Secret(secret).String())
	}
	return text
}
