package main

import (
	"cmp"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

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

// defaultStateDir is the one that systemd gives, unless the user's own has an identity already.
func defaultStateDir() (string, error) {
	ofUser, err := userStateDir()
	ofUnit, _, _ := strings.Cut(os.Getenv("STATE_DIRECTORY"), ":")
	if ofUnit == "" {
		return ofUser, err
	}
	userState := statIdentity(ofUser)
	if userState == nil {
		return ofUnit, nil
	}
	if unitState := statIdentity(ofUnit); unitState != nil && !os.SameFile(userState, unitState) {
		return "", usagef("--state-dir: both %s and STATE_DIRECTORY, %s, hold an identity; name the one to use", ofUser, ofUnit)
	}
	return ofUser, nil
}

// statIdentity returns nil unless this process can see stored nodes in dir.
func statIdentity(dir string) fs.FileInfo {
	for _, name := range []string{"tailscaled.state", "nodes"} {
		if info, err := os.Stat(filepath.Join(dir, name)); dir != "" && err == nil {
			return info
		}
	}
	return nil
}

func userStateDir() (string, error) {
	if dir := os.Getenv("XDG_STATE_HOME"); dir != "" {
		return filepath.Join(dir, "tsappliance"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", usagef("--state-dir: there is no home directory to keep the node's identity in; name a directory, or use --ephemeral")
	}
	return filepath.Join(home, ".local", "state", "tsappliance"), nil
}
