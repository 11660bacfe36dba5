package node

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
)

const hush = "hushHushHush"

// printed is all that fmt and the loggers make of value.
func printed(value any) string {
	var out bytes.Buffer
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d"} {
		fmt.Fprintf(&out, verb+"\n", value)
	}
	encoder := zapcore.NewJSONEncoder(zap.NewProductionEncoderConfig())
	log := zap.New(zapcore.NewCore(encoder, zapcore.AddSync(&out), zap.InfoLevel))
	log.Info("", zap.Any("any", value), zap.Reflect("reflected", value))
	slog.New(slog.NewTextHandler(&out, nil)).Info("", "value", value)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("", "value", value)
	return out.String()
}

func TestNothingPrintsASecret(t *testing.T) {
	creds := Credentials{ClientID: hush, ClientSecret: oauthSecretPrefix + hush}
	n := New(Config{Credentials: creds}, zap.NewNop(), Hooks{Changed: func() {}})
	_, access, err := n.credentials("http://127.0.0.1:1")
	if err != nil {
		t.Fatal(err)
	}
	n.session.clientFor(access.login)
	pair := exposure.KeyPair{Cert: "public", Key: hush}
	n.certs.issued["web"] = exposure.Issued{Pair: pair}
	stored, err := lockStateDir(t.TempDir(), func() {})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = stored.close() }()
	copied := &overlay{under: stored.store}
	for _, store := range []ipn.StateStore{stored.store, copied} {
		if err := store.WriteState(ipn.MachineKeyStateKey, []byte(hush)); err != nil {
			t.Fatal(err)
		}
	}
	forms := []string{
		hush, hex.EncodeToString([]byte(hush)), "aHVzaEh1c2hIdXNo",
		strings.Trim(fmt.Sprintf("%d", []byte(hush)), "[]"), "0x68, 0x75, 0x73, 0x68",
	}
	for _, value := range []any{
		creds.ClientSecret, creds, n.cfg, n, n.session, access.login, Credentials{IDToken: hush, Session: n.session}, &n.secrets, n.certs, access, n.State(),
		stored, stored.store, copied, vaultStore{stored.store, n}, redactedError{errors.New(hush), "failed"},
		pair, exposure.Site{Certificates: []exposure.Certificate{{Pair: pair}}},
		exposure.Plan{PlannedSite: exposure.PlannedSite{Certificates: map[string]exposure.KeyPair{"web": pair}}},
		exposure.Rule{Filters: exposure.Filters{KubeAPI: &exposure.KubeAPI{Token: hush}}},
		pki.Certificate{KeyPEM: []byte(hush)},
	} {
		text := printed(value)
		for _, form := range forms {
			if strings.Contains(text, form) {
				t.Errorf("%T prints a secret as %s", value, form)
			}
		}
	}
}

func TestUnknownCredentialsAreRedactedToo(t *testing.T) {
	got := new(redactor).redact("bad tskey-api-k1-" + hush + ", hskey-auth-a_b-" + hush + ", eyJa.eyJb.c-d, privkey:00ff or nodekey:00ff")
	if want := "bad [redacted], [redacted], [redacted], [redacted] or nodekey:00ff"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
