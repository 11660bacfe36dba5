package node

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"
	"tailscale.com/ipn/store/mem"
	"tailscale.com/tempfork/acme"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

func withOwnAuthorityPause(t *testing.T) {
	shared := authorityPause
	authorityPause = retry.NewPause(authorityLimits)
	t.Cleanup(func() { authorityPause = shared })
}

// This is tsnet's own ACME client, set up as tsnet does it.
func TestARefusalEndsNewOrdersAndNotThoseUnderWay(t *testing.T) {
	t.Parallel() // no other parallel test orders a certificate
	withOwnAuthorityPause(t)
	var orders, polls atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Replay-Nonce", rand.Text())
		switch r.URL.Path {
		case "/dir":
			fmt.Fprintf(w, `{"newNonce": "http://%[1]s/nonce", "newOrder": "http://%[1]s/new"}`, r.Host)
		case "/new":
			orders.Add(1)
			w.Header().Set("Retry-After", "7200")
			w.WriteHeader(http.StatusTooManyRequests)
		case "/order":
			if polls.Add(1) == 1 {
				w.Header().Set("Retry-After", "1")
				w.WriteHeader(http.StatusServiceUnavailable)
			}
			fmt.Fprint(w, `{"status": "valid"}`)
		}
	}))
	defer server.Close()
	account, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	newClient := func() *acme.Client {
		return &acme.Client{Key: account, KID: "account", UserAgent: "tailscaled/test", DirectoryURL: server.URL + "/dir"}
	}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	begun := newClient()
	if _, err := begun.GetOrder(ctx, server.URL+"/order"); err != nil {
		t.Errorf("a short pause ends an order that is under way: %v", err)
	}
	for _, client := range []*acme.Client{begun, begun, newClient()} {
		_, err := client.AuthorizeOrder(ctx, acme.DomainIDs("web.example.com"))
		if pause, paused := errors.AsType[retry.PausedError](err); !paused || pause.Left < time.Hour || orders.Load() != 1 {
			t.Errorf("after %d orders: %v", orders.Load(), err)
		}
	}
	if _, err := begun.GetOrder(ctx, server.URL+"/order"); err != nil {
		t.Errorf("another order's refusal ends one that is under way: %v", err)
	}
}

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestAllNodesWaitOutOneRefusalOfTheAuthority(t *testing.T) {
	withOwnAuthorityPause(t)
	synctest.Test(t, func(t *testing.T) {
		var requests atomic.Int32
		transport := authorityTransport{authorityPause, transportFunc(func(*http.Request) (*http.Response, error) {
			requests.Add(1)
			return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"10800"}}, Body: http.NoBody}, nil
		})}
		issue := func(context.Context, string, time.Duration) (_, _ []byte, err error) {
			_, err = transport.RoundTrip(httptest.NewRequest(http.MethodGet, "/dir", nil)) //nolint:bodyclose // it always fails
			return nil, nil, err
		}
		cfg := Config{Orders: rate.NewLimiter(rate.Every(2*time.Second), 1)}
		var nodes []*Node
		for range 30 {
			n := New(cfg, nil, Hooks{Changed: func() {}})
			n.Certify([]string{"web"})
			go n.certs.run(t.Context(), issue, n.orderSpacer(new(mem.Store)))
			nodes = append(nodes, n)
		}
		time.Sleep(1500 * time.Millisecond)
		for _, n := range nodes {
			if got := n.State().Issued["web"]; got.PausedUntil != "2000-01-01T03:00:00Z" || !strings.Contains(got.Err, got.PausedUntil) {
				t.Fatalf("a node reports %+v", got)
			}
		}
		for _, want := range []int32{1, 2} {
			time.Sleep(3*time.Hour - time.Minute)
			if got := requests.Load(); got != want {
				t.Fatalf("%d requests by %v, want %d", got, time.Now(), want)
			}
		}
	})
}

func TestAllNodesWaitOutOneRefusalOfTheAPI(t *testing.T) {
	t.Parallel()
	const idToken = "e30.eyJleHAiOjk5OTk5OTk5OTl9.x" // it expires in 2286
	// The cases only wait, so they all run at once, however few CPUs there are.
	var cases sync.WaitGroup
	defer cases.Wait()
	for name, c := range map[string]struct {
		refused     string
		status      int
		credentials Credentials
	}{
		"keys":     {"/keys", http.StatusTooManyRequests, Credentials{ClientSecret: "hush"}},
		"token":    {"/token", http.StatusTooManyRequests, Credentials{ClientSecret: "hush"}},
		"exchange": {"/token-exchange", http.StatusServiceUnavailable, Credentials{ClientID: "id", IDToken: idToken}},
	} {
		test := func(t *testing.T) {
			const pause = 3 * time.Second
			var refusedAt atomic.Pointer[time.Time]
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				now := time.Now()
				if at := refusedAt.Load(); at != nil && now.Sub(*at) < pause {
					t.Errorf("%s is asked for %v into the pause", r.URL.Path, now.Sub(*at))
				}
				if strings.HasSuffix(r.URL.Path, c.refused) && refusedAt.CompareAndSwap(nil, &now) {
					w.Header().Set("Retry-After", fmt.Sprint(pause.Seconds()))
					w.WriteHeader(c.status)
					return
				}
				w.Header().Set("Content-Type", "application/json")
				fmt.Fprint(w, `{"access_token": "token", "token_type": "Bearer", "expires_in": 3600, "key": "minted"}`)
			}))
			defer server.Close()
			var minting sync.WaitGroup
			defer minting.Wait()
			for range 3 { // each has a session of its own
				n := New(Config{ControlURL: server.URL, Credentials: c.credentials}, zap.NewNop(), Hooks{Changed: func() {}})
				n.Advertise(Adverts{Tags: []string{"tag:app"}})
				minting.Go(func() {
					if key, err := n.firstKey(t.Context()); key != "minted" {
						t.Errorf("the key is %q: %v", key, err)
					}
				})
				var problems []exposure.Problem
				awaitCondition(t, "the node reports the pause", func() bool {
					problems = n.State().Problems
					return len(problems) > 0
				})
				_, until, _ := strings.Cut(problems[0].Message, " until ")
				if at, err := time.Parse(time.RFC3339, until); err != nil || at.Before(refusedAt.Load().Add(pause)) || !strings.HasSuffix(problems[0].Cure, until) {
					t.Errorf("%v does not say until when", problems[0])
				}
			}
		}
		cases.Go(func() { t.Run(name, test) })
	}
}
