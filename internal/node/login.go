package node

import (
	"context"
	"errors"
	"time"

	"tailscale.com/client/local"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/retry"
)

func loginBackoff() retry.Backoff { return retry.Backoff{Min: 2 * time.Second, Max: 5 * time.Minute} }

// firstKey returns the key for a node that has no identity, or "" to log in by
// URL. It waits out a failing API, but not credentials that cannot be read.
func (n *Node) firstKey(ctx context.Context) (string, error) {
	// A minted key fixes the node's tags for good.
	for a := n.adverts(); a.Provisional && len(a.Tags) == 0 && n.cfg.Credentials.ClientSecret != ""; a = n.adverts() {
		n.see(func(s *sight) { s.awaitingTags = true })
		if !retry.Sleep(ctx, time.Minute, n.advertsChanged) {
			return "", nil
		}
	}
	n.see(func(s *sight) { s.awaitingTags = false })
	for backoff := loginBackoff(); ; {
		key, err := n.authKey(ctx, n.cfg.ControlURL)
		if !errors.Is(err, errMint) {
			n.see(func(s *sight) { s.noKey = "" })
			return key, err
		}
		n.reject(err)
		if !backoff.Wait(ctx) {
			return "", nil
		}
	}
}

func (n *Node) reject(err error) {
	n.see(func(s *sight) { s.noKey = n.secrets.redact(err.Error()) })
}

// keepLoggedIn offers the credentials whenever control asks for a login. offered
// says that tsnet holds a key already; it keeps trying that while control is away.
func (n *Node) keepLoggedIn(ctx context.Context, client *local.Client, offered bool) {
	backoff := loginBackoff()
	for {
		select {
		case <-n.sightChanged:
		case <-ctx.Done():
			return
		}
		s := n.seen()
		if s.running() {
			offered = false
			backoff.Reset()
		}
		if !n.needsLogin(s, offered) {
			continue
		}
		if offered && (!backoff.Wait(ctx) || !n.needsLogin(n.seen(), offered)) {
			continue
		}
		offered = true
		if err := n.login(ctx, client); err != nil && ctx.Err() == nil {
			n.reject(err)
		}
	}
}

func (n *Node) seen() sight {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.sight
}

func (n *Node) needsLogin(s sight, offered bool) bool {
	switch {
	case !s.deleted && s.backend != ipn.NeedsLogin.String() && s.backend != ipn.NoState.String():
		return false
	case n.cfg.Credentials.empty():
		return s.expired() && s.authURL == "" // no login URL comes unless one is asked for
	}
	return s.expired() || s.rejected != "" || s.noKey != "" || s.authURL != "" || !offered && s.backend == ipn.NeedsLogin.String()
}

func (n *Node) login(ctx context.Context, client *local.Client) error {
	prefs, err := client.GetPrefs(ctx)
	if err != nil {
		return err
	}
	key, err := n.authKey(ctx, prefs.ControlURL)
	if err != nil {
		return err
	}
	if prefs.Persist = nil; len(n.adverts().Tags) > 0 {
		prefs.AdvertiseTags = n.adverts().Tags
	}
	n.see(func(s *sight) { s.noKey = "" })
	// tsnet would go on with an abandoned call, and start a control client after Close.
	ctx = context.WithoutCancel(ctx)
	if err := client.Start(ctx, ipn.Options{AuthKey: key, UpdatePrefs: prefs}); err != nil {
		return err
	}
	// Start logs in by itself if it has a node key, and a second login beside that
	// one could spend a single-use key twice. With a key, this needs no person.
	if status, err := client.StatusWithoutPeers(ctx); err != nil || status.BackendState != ipn.NeedsLogin.String() {
		return err
	}
	return client.StartLoginInteractive(ctx)
}
