package node

import (
	"context"
	"errors"
	"strings"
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
	for a := n.adverts(); a.Provisional && len(a.Tags) == 0 && n.cfg.Credentials.HasOAuth(); a = n.adverts() {
		n.changeSeen(func(s *observed) { s.awaitingTags = true })
		if !retry.Sleep(ctx, time.Minute, n.advertsChanged) {
			return "", nil
		}
	}
	n.changeSeen(func(s *observed) { s.awaitingTags = false })
	for backoff := loginBackoff(); ; {
		key, err := n.authKey(ctx, n.cfg.ControlURL)
		if !errors.Is(err, errMint) {
			n.changeSeen(func(s *observed) { s.noKey = "" })
			return key, err
		}
		n.reject(err)
		if !retry.Sleep(ctx, backoff.Next(), n.tagsChanged) {
			return "", nil
		}
	}
}

func (n *Node) reject(err error) {
	n.changeSeen(func(s *observed) { s.noKey = n.secrets.redact(err.Error()) })
}

// keepLoggedIn offers the credentials whenever control asks for a login. offered
// says that tsnet holds a key already; it keeps trying that while control is away.
func (n *Node) keepLoggedIn(ctx context.Context, client *local.Client, offered bool) {
	backoff := loginBackoff()
	droppedTags := false
	for woken(ctx, n.seenChanged) {
		s := n.latest()
		if s.running() {
			offered = false
			backoff.Reset()
		}
		switch {
		case s.tagsRefused && !droppedTags:
			droppedTags = true
		case !n.needsLogin(s, offered):
			continue
		case offered && (!retry.Sleep(ctx, backoff.Next(), n.tagsChanged) || !n.needsLogin(n.latest(), offered)):
			continue
		}
		offered = true
		if err := n.login(ctx, client); err != nil && ctx.Err() == nil {
			n.reject(err)
		}
	}
}

// mendsByDroppingTags reports whether control has refused a login that it would take with
// no tags asked for. headscale does so for any auth key, even one that has those tags.
// Tailscale does so only for tags that are not allowed, and there the node must not
// join as the key's user instead.
func (n *Node) mendsByDroppingTags(refusal string) bool {
	if !strings.Contains(refusal, "requested tags") || n.cfg.Credentials.empty() {
		return false
	}
	return !n.hasHostedControl()
}

// hasHostedControl reports whether control is Tailscale's own service. tsnet must have started.
func (n *Node) hasHostedControl() bool {
	return isHosted(*n.controlURL.Load())
}

func isHosted(controlURL string) bool {
	return controlURL == "" || ipn.IsLoginServerSynonym(strings.TrimRight(controlURL, "/"))
}

func (n *Node) latest() observed {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.seen
}

func (n *Node) needsLogin(s observed, offered bool) bool {
	row := loginTable[s.loginState()]
	switch {
	case n.cfg.Credentials.empty():
		return row.withoutCredentials
	case offered:
		return row.withKeyOffered
	}
	return row.withKeyUnused
}

// loginState is where the node stands with control.
type loginState uint8

const (
	// loggedIn also covers a node that is stopped, or waits for an approval.
	loggedIn loginState = iota
	connecting
	askedToLogIn
	refused
	showingURL
	expired
)

// loginTable says whether to start a login. Without credentials no URL comes unless one is asked for.
// With a key offered, tsnet keeps trying that by itself.
var loginTable = [...]struct{ withoutCredentials, withKeyUnused, withKeyOffered bool }{
	loggedIn:     {},
	connecting:   {},
	askedToLogIn: {withKeyUnused: true},
	refused:      {withKeyUnused: true, withKeyOffered: true},
	showingURL:   {withKeyUnused: true, withKeyOffered: true},
	expired:      {withoutCredentials: true, withKeyUnused: true, withKeyOffered: true},
}

func (s observed) loginState() loginState {
	asked := s.backend == ipn.NeedsLogin.String()
	switch {
	// Flow logs stop tsnet in whatever state it is.
	case !s.deleted && (s.Stopped || !asked && s.backend != ipn.NoState.String()):
		return loggedIn
	case s.authURL != "":
		return showingURL
	case s.expired():
		return expired
	case s.rejected != "" || s.noKey != "":
		return refused
	case asked:
		return askedToLogIn
	}
	return connecting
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
	prefs.Persist, prefs.WantRunning = nil, true
	switch tags := n.adverts().Tags; {
	case n.latest().tagsRefused:
		prefs.AdvertiseTags = nil
	case len(tags) > 0:
		prefs.AdvertiseTags = tags
	}
	n.changeSeen(func(s *observed) { s.noKey = "" })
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
