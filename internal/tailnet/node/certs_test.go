package node

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"tailscale.com/client/local"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
)

// rateLimit returns the error that tsnet gives for a rate limit, which has no constructor.
func rateLimit(t *testing.T, seconds string) error {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", seconds)
		http.Error(w, "too many certificates", http.StatusTooManyRequests)
	}))
	defer server.Close()
	client := &local.Client{Dial: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("tcp", server.Listener.Addr().String())
	}}
	_, _, err := client.CertPair(t.Context(), "web")
	return err
}

func TestCertificateLifetime(t *testing.T) {
	const day = 24 * time.Hour
	limited := rateLimit(t, "432000") // five days
	synctest.Test(t, func(t *testing.T) {
		ca, err := pki.NewAuthority("test")
		if err != nil {
			t.Fatal(err)
		}
		var mu sync.Mutex
		var stored pki.Certificate
		var failure error
		orders := 0
		issue := func(_ context.Context, name string, minValidity time.Duration) (_, _ []byte, err error) {
			mu.Lock()
			defer mu.Unlock()
			if stored.TLS.Leaf == nil || time.Until(stored.TLS.Leaf.NotAfter) < minValidity {
				if orders++; failure != nil {
					return nil, nil, failure
				}
				stored, err = ca.Issue(time.Now().Add(90*day), name)
			}
			return stored.CertPEM, stored.KeyPEM, err
		}
		n := New(Config{}, nil, Hooks{Changed: func() {}})
		n.Certify([]string{"web"})
		go n.certs.run(t.Context(), issue, n.orderSpacer(nil))
		step := func(wait time.Duration, fail error, wantOrders int, wantPair bool) {
			t.Helper()
			mu.Lock()
			failure = fail
			mu.Unlock()
			time.Sleep(wait)
			synctest.Wait()
			got := n.State().Issued["web"]
			if wantOrders > 0 && orders != wantOrders || (got.Pair != exposure.KeyPair{}) != wantPair || (got.Err != "") != (fail != nil) {
				t.Fatalf("%d orders, want %d; pair wanted: %v; got %q, %d bytes", orders, wantOrders, wantPair, got.Err, len(got.Pair.Cert))
			}
		}
		step(59*day, nil, 1, true)
		step(2*day, nil, 2, true)
		step(63*day, limited, 3, true) // due on day 120, and not tried again before day 125
		step(2*day, limited, 4, true)
		step(25*day, errors.New("unreachable"), 0, false) // it expired on day 150
		step(2*time.Hour, nil, 0, true)
	})
}
