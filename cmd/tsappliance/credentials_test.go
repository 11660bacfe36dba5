package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestCredentialsStandForVariables(t *testing.T) {
	dir := t.TempDir()
	want := map[string]string{
		"TS_CLIENT_SECRET": "file:" + filepath.Join(dir, "TS_CLIENT_SECRET"), "TS_CONTROL_URL": "value",
		"CF_DNS_API_TOKEN": "", "CF_DNS_API_TOKEN_FILE": filepath.Join(dir, "CF_DNS_API_TOKEN"),
		"TS_CLIENT_ID": "given", "TS_AUTH_KEY": "given", "TS_AUTHKEY": "", "RFC2136_TSIG_SECRET_FILE": "given", "HTTPS_PROXY": "",
	}
	for name, value := range want {
		if value != "given" {
			value = ""
		}
		t.Setenv(name, value)
	}
	for _, name := range strings.Fields("TS_CLIENT_SECRET TS_CONTROL_URL CF_DNS_API_TOKEN TS_CLIENT_ID TS_AUTHKEY RFC2136_TSIG_SECRET HTTPS_PROXY") {
		if err := os.WriteFile(filepath.Join(dir, name), []byte("value\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("CREDENTIALS_DIRECTORY", dir)
	if err := adoptSystemdCredentials(); err != nil {
		t.Fatal(err)
	}
	for name, value := range want {
		if got := os.Getenv(name); got != value {
			t.Errorf("%s is %q, want %q", name, got, value)
		}
	}

	t.Setenv("TS_ID_TOKEN", "")
	if err := os.Mkdir(filepath.Join(dir, "TS_ID_TOKEN"), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := adoptSystemdCredentials(); err == nil || !strings.Contains(err.Error(), "the credential TS_ID_TOKEN") {
		t.Errorf("a credential that cannot be read gives %v", err)
	}
}
