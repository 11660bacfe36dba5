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

func (s *settings) takeCredentials() {
	s.credentials = node.Credentials{
		AuthKey:      node.Secret(cmp.Or(takeEnv("TS_AUTHKEY"), takeEnv("TS_AUTH_KEY"))),
		ClientID:     node.Secret(takeEnv("TS_CLIENT_ID")),
		ClientSecret: node.Secret(takeEnv("TS_CLIENT_SECRET")),
		IDToken:      node.Secret(takeEnv("TS_ID_TOKEN")),
		Session:      new(node.APISession),
	}
	s.audience = takeEnv("TS_AUDIENCE")
	takeEnv("TS_CONTROL_URL") // the flag has it by now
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
