package domain

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mholt/acmez/v3/acme"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
)

type memoryStore struct {
	encoded []byte
	failure error
}

func (s *memoryStore) Read() ([]byte, bool) { return s.encoded, true }

func (s *memoryStore) Write(encoded []byte) error {
	s.encoded = encoded
	return s.failure
}

// startKeeper returns a leader whose authority is a server on loopback.
func startKeeper(server *httptest.Server, store Store) (*Keeper, *authority) {
	cfg := Config{Name: "example.test", Directory: server.URL, Credentials: []string{"hunter2"}}
	k := New(cfg, zap.NewNop(), func() {})
	k.Load(store)
	k.Lead(true)
	return k, newAuthority(cfg, k.log)
}

func serve(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server
}

func TestOrdersThatAreCutShortBackOff(t *testing.T) {
	store := new(memoryStore)
	for _, want := range []time.Duration{time.Minute, 2 * time.Minute, 4 * time.Minute} {
		ctx, stop := context.WithCancel(t.Context())
		server := serve(t, func(http.ResponseWriter, *http.Request) { stop() })
		k, ca := startKeeper(server, store)
		k.order(ctx, ca)
		stop()
		k, _ = startKeeper(server, store)
		if got := time.Until(k.attempts().Next).Round(time.Minute); got != want {
			t.Errorf("after a restart the next order is in %v, want %v", got, want)
		}
		if problem := k.Problems()[0]; !strings.Contains(problem.Message, "cut short") {
			t.Errorf("the problem is %v", problem)
		}
	}
}

func TestNothingIsOrderedThatCannotBeStored(t *testing.T) {
	var requests atomic.Int32
	k, ca := startKeeper(serve(t, func(http.ResponseWriter, *http.Request) { requests.Add(1) }), &memoryStore{failure: errors.New("disk full")})
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	k.changed = stop
	k.order(ctx, ca)
	if problem := k.Problems()[0]; requests.Load() > 0 || !strings.Contains(problem.Message, "disk full") || !k.Supplied().IsFailing {
		t.Errorf("after %d requests, the problem is %v", requests.Load(), problem)
	}
}

func TestAQuotedCredentialIsNeitherShownNorStored(t *testing.T) {
	store := &memoryStore{encoded: []byte("damaged")}
	k, ca := startKeeper(serve(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "not hunter2", http.StatusForbidden) }), store)
	k.order(t.Context(), ca)
	text := fmt.Sprintf("%v %+v %#v %s", k.Problems(), k, k.cfg, store.encoded)
	if strings.Contains(text, "hunter2") || !strings.Contains(text, "not [redacted]") {
		t.Errorf("it shows %s", text)
	}
}

func TestOnlyAValidCertificateOfTheDomainIsSupplied(t *testing.T) {
	ca, err := pki.NewAuthority("test")
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		domain string
		left   time.Duration
		want   bool
	}{{"example.test", time.Hour, true}, {"example.test", -time.Minute, false}, {"other.test", time.Hour, false}} {
		cert, err := ca.Issue(time.Now().Add(c.left), Names(c.domain)...)
		if err != nil {
			t.Fatal(err)
		}
		store := &memoryStore{encoded: fmt.Appendf(nil, `{"certificate": %q, "key": %q}`, cert.CertPEM, cert.KeyPEM)}
		k, _ := startKeeper(serve(t, http.NotFound), store)
		if got := k.Supplied().Pair != (exposure.KeyPair{}); got != c.want || len(k.Problems()) > 0 == c.want {
			t.Errorf("%+v: supplied is %t, with the problems %v", c, got, k.Problems())
		}
	}
}

func TestTimeOfRenewal(t *testing.T) {
	start := time.Now()
	day := func(n int) time.Time { return start.Add(time.Duration(n) * 24 * time.Hour) }
	leaf := &x509.Certificate{Raw: []byte("leaf"), NotBefore: day(0), NotAfter: day(120)}
	_, ca := startKeeper(serve(t, http.NotFound), new(memoryStore))
	if got := (renewal{}).review(t.Context(), ca, leaf).at; !got.Equal(day(80)) {
		t.Errorf("with no advice it is after %v", got.Sub(start))
	}
	for _, c := range []struct{ from, to, least, most int }{{10, 12, 10, 12}, {115, 130, 90, 90}} {
		var advice acme.RenewalInfo
		advice.SuggestedWindow.Start, advice.SuggestedWindow.End = day(c.from), day(c.to)
		if got := advisedTime(leaf, advice); got.Before(day(c.least)) || got.After(day(c.most)) {
			t.Errorf("advised days %d to %d, it is after %v", c.from, c.to, got.Sub(start))
		}
	}
}
