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
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	api "tailscale.com/client/tailscale/v2"

	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	oauthSecretPrefix = "tskey-client-"
	maxSecretFile     = 16 << 10
	// anyClientID is what stock Tailscale sends. The secret names its client, but OAuth requires an ID.
	anyClientID = "some-client-id"
)

var errMint = errors.New("create an auth key with the OAuth client")

// Secret is a credential, or file:PATH. It prints as a placeholder.
type Secret string

func (Secret) String() string { return redacted }

// Credentials let the node log in with no person present.
type Credentials struct {
	// AuthKey may also hold an OAuth client's secret.
	AuthKey                Secret
	ClientID, ClientSecret Secret
	// IDToken is a workload's JWT, which stands in for ClientSecret.
	IDToken Secret
	// Session, if set, lets the nodes of a process share one token for the API.
	Session *APISession
	// StockKeys makes minted keys ephemeral and not preauthorized, as stock Tailscale's
	// are, unless the secret's options say otherwise.
	StockKeys bool
}

func (c Credentials) empty() bool { return c.AuthKey == "" && c.ClientVariable() == "" }

// ClientVariable names the variable that proves the client's identity, or is empty if neither is set.
func (c Credentials) ClientVariable() string {
	switch {
	case c.ClientSecret != "":
		return "TS_CLIENT_SECRET"
	case c.IDToken != "":
		return "TS_ID_TOKEN"
	}
	return ""
}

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
	data, err := io.ReadAll(transform.NewReader(io.LimitReader(f, maxSecretFile), unicode.BOMOverride(transform.Nop)))
	if err != nil {
		return "", fmt.Errorf("%s: %w; name a file that holds only the value", variable, err)
	}
	value := strings.TrimSpace(string(data))
	if value == "" {
		return "", fmt.Errorf("%s: %s is empty; put the value in it", variable, path)
	}
	return value, nil
}

// apiAccess is an OAuth client, and the options that came with it.
type apiAccess struct {
	login                    apiLogin
	ephemeral, preauthorized bool
}

// credentials reads the credentials. At most one of the results is set.
func (n *Node) credentials(controlURL string) (authKey string, access *apiAccess, err error) {
	creds := n.cfg.Credentials
	variable := "TS_AUTHKEY"
	if creds.AuthKey == "" {
		variable = creds.ClientVariable()
	}
	value, err := cmp.Or(creds.AuthKey, creds.ClientSecret, creds.IDToken).read(variable)
	if err != nil || value == "" {
		return "", nil, err
	}
	if creds.AuthKey != "" && !strings.HasPrefix(value, oauthSecretPrefix) {
		n.secrets.add(value)
		return value, nil, nil
	}
	id, err := creds.ClientID.read("TS_CLIENT_ID")
	if err != nil {
		return "", nil, err
	}
	access = &apiAccess{ephemeral: n.cfg.Ephemeral || creds.StockKeys, preauthorized: !creds.StockKeys}
	var options string
	if creds.IDToken != "" { // a token has no room for options, so they follow the ID
		variable, access.login.idToken = "TS_CLIENT_ID", value
		access.login.clientID, options, _ = strings.Cut(id, "?")
	} else {
		access.login.clientID = cmp.Or(id, anyClientID)
		access.login.secret, options, _ = strings.Cut(value, "?")
	}
	n.secrets.add(cmp.Or(access.login.idToken, access.login.secret))
	if !access.setOptions(options, controlURL) {
		return "", nil, fmt.Errorf("%s: the options after ? are not understood; use ephemeral=BOOL, preauthorized=BOOL or baseURL=URL", variable)
	}
	return "", access, nil
}

// setOptions reads the query that Tailscale's tools accept after an OAuth secret.
func (a *apiAccess) setOptions(options, base string) (ok bool) {
	if isHosted(base) {
		base = "https://api.tailscale.com"
	}
	query, err := url.ParseQuery(options)
	for name := range query {
		if err != nil {
			return false
		}
		switch value := query.Get(name); name {
		case "ephemeral":
			a.ephemeral, err = strconv.ParseBool(value)
		case "preauthorized":
			a.preauthorized, err = strconv.ParseBool(value)
		case "baseURL":
			base = value
		default:
			return false
		}
	}
	if err != nil {
		return false
	}
	baseURL, err := url.Parse(base)
	if err == nil {
		a.login.baseURL = *baseURL
	}
	return err == nil
}

// authKey returns the key to log in with, or "" if there are no credentials. An
// OAuth client mints one for a single use.
func (n *Node) authKey(ctx context.Context, controlURL string) (string, error) {
	key, access, err := n.credentials(controlURL)
	if access == nil {
		return key, err
	}
	request := api.CreateKeyRequest{Description: "tsappliance", ExpirySeconds: int64(time.Hour.Seconds())}
	create := &request.Capabilities.Devices.Create
	create.Tags, create.Ephemeral, create.Preauthorized = n.adverts().Tags, access.ephemeral, access.preauthorized
	for _, fallback := range [][]string{n.latest().tags, n.adverts().DefaultTags} {
		if len(create.Tags) == 0 {
			create.Tags = fallback
		}
	}
	if len(create.Tags) == 0 {
		return "", errors.New("an OAuth client can only add tagged nodes; set --tags to tags that it owns")
	}
	var minted *api.Key
	if err := n.session.call(ctx, access.login, func(ctx context.Context, client *api.Client) (err error) {
		minted, err = client.Keys().CreateAuthKey(ctx, request)
		return err
	}); err != nil {
		if pause, paused := errors.AsType[retry.PausedError](err); paused {
			return "", n.waitOut(ctx, pause)
		}
		return "", fmt.Errorf("%w: %w", errMint, err)
	}
	n.secrets.add(minted.Key)
	return minted.Key, nil
}

// waitOut reports a pause of the API while it lasts. It returns an error even so, since
// the caller must look again whether the node needs a key, and for which tags.
func (n *Node) waitOut(ctx context.Context, pause retry.PausedError) error {
	err := fmt.Errorf("%w: %w", errMint, pause)
	n.changeSeen(func(s *observed) { s.noKey, s.apiPause = err.Error(), pause })
	retry.Sleep(ctx, pause.Left, nil)
	return err
}
