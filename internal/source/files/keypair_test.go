package files

import (
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func issue(t *testing.T) (root, leaf, key string) {
	ca, err := pki.NewAuthority("test")
	must(t, err)
	cert, err := ca.Issue(time.Now().Add(time.Hour), "App.example.com")
	must(t, err)
	return string(ca.PEM()), string(cert.CertPEM), string(cert.KeyPEM)
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	root, leaf, key := issue(t)
	for name, written := range map[string][2]string{
		"in order":      {leaf + root, key},
		"root first":    {root + leaf, key},
		"one file":      {key + root + leaf, key + root + leaf},
		"from Windows":  {"\ufeff" + strings.ReplaceAll(leaf+root, "\n", "\r\n"), "\ufeff" + strings.ReplaceAll(key, "\n", "\r\n")},
		"from PKCS #12": {"Bag Attributes\n  friendlyName: ca\n" + root + "subject=/CN=app\n" + leaf, "Bag Attributes\n" + key},
	} {
		certPath, keyPath := filepath.Join(t.TempDir(), "tls.crt"), filepath.Join(t.TempDir(), "tls.key")
		must(t, errors.Join(os.WriteFile(certPath, []byte(written[0]), 0o600), os.WriteFile(keyPath, []byte(written[1]), 0o600)))
		spec, ok := KeyPairSource(certPath, keyPath).Load()
		if !ok {
			t.Errorf("%s: %v", name, spec.Problems)
			continue
		}
		got := spec.Supplied[0]
		served, err := tls.X509KeyPair([]byte(got.Pair.Cert), []byte(got.Pair.Key))
		if err != nil || len(served.Certificate) != 2 || !slices.Equal(got.Names, []string{"app.example.com"}) {
			t.Errorf("%s: a chain of %d for %v (error: %v)", name, len(served.Certificate), got.Names, err)
		}
	}
}

func TestTheCauseIsNamed(t *testing.T) {
	root, leaf, key := issue(t)
	for want, pair := range map[string]exposure.KeyPair{
		"switched":       {Cert: key, Key: leaf},
		"does not match": {Cert: root, Key: key},
		"PEM data":       {Cert: "\x30\x82\x01", Key: key},
		"encrypted":      {Cert: leaf, Key: "-----BEGIN ENCRYPTED PRIVATE KEY-----\n"},
		"limit of 16":    {Cert: strings.Repeat(root, 16) + leaf, Key: key},
	} {
		if _, err := ParseKeyPair(pair); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want %q in it", err, want)
		}
	}
}
