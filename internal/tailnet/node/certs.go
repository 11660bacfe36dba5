package node

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"tailscale.com/client/local"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	orderTimeout = 5 * time.Minute
	maxOrders    = 8
	// adviceInterval is how often the authority is asked whether to renew early.
	adviceInterval = 6 * time.Hour
	// renewalsLead lets renewals go first after a pause. The first new name may well begin the next one.
	renewalsLead = time.Minute
)

// Issuer returns a certificate for name that is valid for at least minValidity.
type Issuer func(ctx context.Context, name string, minValidity time.Duration) (certPEM, keyPEM []byte, err error)

// certificates keeps the wanted names certified, each in a goroutine of its own.
type certificates struct {
	changed func()
	wake    chan struct{}

	mu     sync.Mutex
	wanted []string
	issued map[string]exposure.Issued
}

// Certify sets the names to get certificates for and to keep renewed. They
// appear in State.Issued.
func (n *Node) Certify(names []string) {
	c := n.certs
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Equal(c.wanted, names) {
		c.wanted = names
		retry.Wake(c.wake)
	}
}

func (c *certificates) snapshot() map[string]exposure.Issued {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.issued)
}

func (c *certificates) run(ctx context.Context, issue Issuer, space orderSpacer) {
	keepers := workers{ctx: ctx}
	defer keepers.Wait()
	running := map[string]context.CancelFunc{}
	// An order that has begun is seen through, wanted or not: it counts against the
	// authority's limits either way.
	slots := make(chan struct{}, maxOrders)
	inTurn := func(wanted context.Context, name string, minValidity time.Duration) (certPEM, keyPEM []byte, err error) {
		if err := space(wanted, name, minValidity); err != nil {
			return nil, nil, err
		}
		select {
		case slots <- struct{}{}:
			defer func() { <-slots }()
		case <-wanted.Done():
			return nil, nil, wanted.Err()
		}
		ctx, cancel := context.WithTimeout(ctx, orderTimeout)
		defer cancel()
		return issue(ctx, name, minValidity)
	}
	for woken(ctx, c.wake) {
		c.mu.Lock()
		for name, stop := range running {
			if !slices.Contains(c.wanted, name) {
				stop()
				delete(running, name)
				delete(c.issued, name)
			}
		}
		for _, name := range c.wanted {
			if running[name] == nil {
				keepCtx, stop := context.WithCancel(ctx)
				running[name] = stop
				keepers.Go(func() { c.keep(keepCtx, name, inTurn) })
			}
		}
		c.mu.Unlock()
	}
}

// keep renews when two thirds of a certificate's life have passed. It asks for
// that itself, because tsnet's own renewal reports no failure and no rate limit.
func (c *certificates) keep(ctx context.Context, name string, issue Issuer) {
	backoff := retry.Backoff{Min: 30 * time.Second, Max: time.Hour}
	var state exposure.Issued
	var renewAt, expiry time.Time
	for {
		minValidity := time.Second // any stored certificate will do
		if remaining := time.Until(expiry); time.Now().Before(renewAt) {
			if _, paused := authorityPause.Current(); !paused {
				minValidity = 0 // tsnet renews in the background if the authority advises it
			}
		} else if remaining > 0 {
			minValidity = remaining + time.Second
		}
		pair, leaf, err := order(ctx, issue, name, minValidity)
		var wait time.Duration
		if err == nil {
			state, expiry = exposure.Issued{Pair: pair}, leaf.NotAfter
			renewAt = expiry.Add(-expiry.Sub(leaf.NotBefore) / 3)
			wait = min(time.Until(renewAt), adviceInterval)
			if wait > 0 || minValidity == time.Second {
				backoff.Reset()
			} else {
				wait = backoff.Next() // it is due again already
			}
		} else if pause, paused := authorityPause.Current(); paused {
			state.Err, state.PausedUntil, wait = pause.Error(), pause.End(), pause.Left
			if state.Pair == (exposure.KeyPair{}) {
				wait += min(pause.Left/4, renewalsLead)
			}
		} else {
			limit, _ := local.RateLimitRetryAfter(err)
			state.Err, state.PausedUntil = err.Error(), ""
			wait = max(backoff.Next(), min(limit, authorityLimits.Max))
		}
		c.publish(ctx, name, state)
		if left := time.Until(expiry); err != nil && left < wait {
			retry.Sleep(ctx, left, nil)
			state.Pair, wait = exposure.KeyPair{}, wait-max(left, 0)
			c.publish(ctx, name, state)
		}
		if !retry.Sleep(ctx, wait, nil) {
			return
		}
	}
}

func order(ctx context.Context, issue Issuer, name string, minValidity time.Duration) (exposure.KeyPair, *x509.Certificate, error) {
	certPEM, keyPEM, err := issue(ctx, name, minValidity)
	if err != nil {
		return exposure.KeyPair{}, nil, err
	}
	parsed, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return exposure.KeyPair{}, nil, fmt.Errorf("read the issued certificate: %w", err)
	}
	return exposure.KeyPair{Cert: string(certPEM), Key: string(keyPEM)}, parsed.Leaf, nil
}

func (c *certificates) publish(ctx context.Context, name string, state exposure.Issued) {
	c.mu.Lock()
	if ctx.Err() == nil {
		c.issued[name] = state
	}
	c.mu.Unlock()
	c.changed()
}

// orderSpacer waits for the turn of a call to an Issuer.
type orderSpacer func(ctx context.Context, name string, minValidity time.Duration) error

// orderSpacer lets a call through at once if a stored certificate will answer it, or if the
// authority is left alone: it then fails without an order, and says so.
func (n *Node) orderSpacer(store ipn.StateStore) orderSpacer {
	return func(ctx context.Context, name string, minValidity time.Duration) error {
		if n.cfg.Orders == nil {
			return nil
		}
		certPEM, _ := store.ReadState(ipn.StateKey(name + ".crt"))
		keyPEM, _ := store.ReadState(ipn.StateKey(name + ".key"))
		if stored, err := tls.X509KeyPair(certPEM, keyPEM); err == nil && time.Until(stored.Leaf.NotAfter) > minValidity {
			return nil
		}
		turn := n.cfg.Orders.Reserve()
		for turn.Delay() > 0 {
			_, paused := authorityPause.Current()
			if paused || !retry.Sleep(ctx, min(turn.Delay(), time.Second), nil) {
				turn.Cancel()
				break
			}
		}
		return ctx.Err()
	}
}
