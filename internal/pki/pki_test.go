package pki

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"testing"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestACertificateIsGoodOnlyForItsHostsTimeAndAuthority(t *testing.T) {
	ours, err := NewAuthority("test")
	must(t, err)
	other, err := NewAuthority("test")
	must(t, err)
	cert, err := ours.Issue(time.Now().Add(time.Hour), "web.example.com", "192.0.2.1")
	must(t, err)
	fromPEM := x509.NewCertPool()
	fromPEM.AppendCertsFromPEM(ours.PEM())
	for name, c := range map[string]struct {
		options x509.VerifyOptions
		good    bool
	}{
		"its name":             {x509.VerifyOptions{Roots: ours.Pool(), DNSName: "web.example.com"}, true},
		"its address":          {x509.VerifyOptions{Roots: fromPEM, DNSName: "192.0.2.1"}, true},
		"a clock that is slow": {x509.VerifyOptions{Roots: fromPEM, CurrentTime: time.Now().Add(-time.Minute)}, true},
		"another name":         {x509.VerifyOptions{Roots: fromPEM, DNSName: "db.example.com"}, false},
		"another authority":    {x509.VerifyOptions{Roots: other.Pool()}, false},
		"after its end":        {x509.VerifyOptions{Roots: fromPEM, CurrentTime: time.Now().Add(2 * time.Hour)}, false},
	} {
		if _, err := cert.TLS.Leaf.Verify(c.options); (err == nil) != c.good {
			t.Errorf("%s: got %v", name, err)
		}
	}
	if got := fmt.Sprintf("%#v %+v", ours, cert); got != "[authority] [certificate]" {
		t.Errorf("they print as %s", got)
	}
}

func TestAnAccountKeyIsInTheFormThatTsnetWrites(t *testing.T) {
	text, err := NewAccountKey()
	must(t, err)
	block, _ := pem.Decode(text)
	if block == nil || block.Type != "EC PRIVATE KEY" {
		t.Fatal("it is not an EC key in PEM")
	}
	_, err = x509.ParseECPrivateKey(block.Bytes)
	must(t, err)
}
