package main

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var (
	// loginVariables take file:PATH.
	loginVariables = []string{"TS_AUTHKEY", "TS_AUTH_KEY", "TS_CLIENT_ID", "TS_CLIENT_SECRET", "TS_ID_TOKEN"}
	// providerVariable matches those of the DNS providers, which are also read from NAME_FILE.
	providerVariable = regexp.MustCompile(`^(CF|CLOUDFLARE|RFC2136|EXEC)_[A-Z0-9_]+$`)
	ownVariable      = regexp.MustCompile(`^(TS|TSAPPLIANCE)_[A-Z0-9_]+$`)
)

// adoptSystemdCredentials lets each of systemd's credentials stand for the variable of its name, unless
// that is set. A secret is passed by its path, so that it stays out of the environment.
func adoptSystemdCredentials() error {
	dir := os.Getenv("CREDENTIALS_DIRECTORY")
	if dir == "" {
		return nil
	}
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) { // a unit whose credentials are all optional may have none
		return usagef("CREDENTIALS_DIRECTORY: %w; let this user read it, or unset the variable", err)
	}
	for _, entry := range entries {
		if err := adoptCredential(entry.Name(), filepath.Join(dir, entry.Name())); err != nil {
			return usagef("the credential %s: %w; make it a file of text that this user can read", entry.Name(), err)
		}
	}
	return nil
}

func adoptCredential(name, path string) error {
	if !providerVariable.MatchString(name) && !ownVariable.MatchString(name) || isVariableSet(name) {
		return nil
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	switch value := strings.TrimSpace(string(data)); {
	case value == "": // a unit makes a credential optional by giving it an empty default
		return nil
	case slices.Contains(loginVariables, name):
		return os.Setenv(name, "file:"+path)
	case providerVariable.MatchString(name):
		return os.Setenv(name+"_FILE", path)
	default:
		return os.Setenv(name, value)
	}
}

// isVariableSet also knows the other spellings of a variable.
func isVariableSet(name string) bool {
	return os.Getenv(name) != "" ||
		providerVariable.MatchString(name) && os.Getenv(name+"_FILE") != "" ||
		name == "TS_AUTHKEY" && os.Getenv("TS_AUTH_KEY") != ""
}
