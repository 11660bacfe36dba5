package main

import (
	"cmp"
	"os"
	"path/filepath"

	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

// takeEnv returns a variable and removes it from the environment. tsnet would
// otherwise act on it too: it mints a key at every start, needed or not, and
// does not understand file:.
func takeEnv(name string) string {
	value := os.Getenv(name)
	_ = os.Unsetenv(name) // cannot fail for a valid name
	return value
}

func takeCredentials() (node.Credentials, error) {
	creds := node.Credentials{
		AuthKey:      node.Secret(cmp.Or(takeEnv("TS_AUTHKEY"), takeEnv("TS_AUTH_KEY"))),
		ClientID:     node.Secret(takeEnv("TS_CLIENT_ID")),
		ClientSecret: node.Secret(takeEnv("TS_CLIENT_SECRET")),
		IDToken:      node.Secret(takeEnv("TS_ID_TOKEN")),
		Session:      new(node.APISession),
	}
	audience := takeEnv("TS_AUDIENCE")
	takeEnv("TS_CONTROL_URL") // the flag has it by now
	switch variable := creds.ClientVariable(); {
	case audience != "" && creds.IDToken == "":
		return creds, usagef("TS_AUDIENCE: no cloud is asked for a token; mount one for that audience, and set TS_ID_TOKEN=file:PATH")
	case creds.AuthKey != "" && (creds.ClientID != "" || variable != ""):
		return creds, usagef("TS_AUTHKEY and an OAuth client (TS_CLIENT_ID, TS_CLIENT_SECRET, TS_ID_TOKEN) are both set; keep one")
	case creds.ClientSecret != "" && creds.IDToken != "":
		return creds, usagef("TS_CLIENT_SECRET and TS_ID_TOKEN are both set; keep one")
	case creds.ClientID != "" && variable == "":
		return creds, usagef("TS_CLIENT_ID is set without TS_CLIENT_SECRET or TS_ID_TOKEN; add one of them")
	case creds.IDToken != "" && creds.ClientID == "":
		return creds, usagef("TS_ID_TOKEN is set without TS_CLIENT_ID; set that to the federated identity's client ID")
	}
	return creds, nil
}

func defaultStateDir() (string, error) {
	if dir := os.Getenv("XDG_STATE_HOME"); dir != "" {
		return filepath.Join(dir, "tsappliance"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", usagef("--state-dir: there is no home directory to keep the node's identity in; name a directory, or use --ephemeral")
	}
	return filepath.Join(home, ".local", "state", "tsappliance"), nil
}
