package node

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"tailscale.com/ipn"
	"tailscale.com/ipn/store"
	"tailscale.com/ipn/store/mem"
	"tailscale.com/tailcfg"
	"tailscale.com/types/logger"
	"tailscale.com/types/persist"

	"github.com/tsappliance/tsappliance/internal/scratch"
)

const (
	// stateFile has stock tailscaled's name and format.
	stateFile = "tailscaled.state"
	// portKey holds the WireGuard port, in decimal. Stock tailscaled ignores it.
	portKey ipn.StateKey = "tsappliance-port"
	// authKeyKey is where a sidecar's Secret may hold its auth key.
	authKeyKey ipn.StateKey = "authkey"
)

// state is where the node keeps its identity, and a directory that tsnet may write.
type state struct {
	dir   string
	store ipn.StateStore
	close func() error
}

func openState(ctx context.Context, cfg Config, logf logger.Logf) (_ *state, err error) {
	if cfg.Ephemeral || cfg.OpenStore != nil {
		s := &state{store: new(mem.Store)}
		if cfg.OpenStore != nil {
			keepCertificatesInStore()
			if s.store, err = cfg.OpenStore(ctx); err != nil {
				return nil, err
			}
		}
		s.dir, err = scratch.Dir(cfg.StateDir)
		s.close = func() error { return os.RemoveAll(s.dir) }
		return s, err
	}
	lock, err := lockDir(cfg.StateDir)
	if err != nil {
		return nil, err
	}
	path := filepath.Join(cfg.StateDir, stateFile)
	files, err := store.NewFileStore(logf, path)
	if err != nil {
		return nil, errors.Join(
			fmt.Errorf("open %s: %w; restore the file, or remove it to join as a new node", path, err), lock.Close())
	}
	return &state{cfg.StateDir, files, lock.Close}, nil
}

// lockDir keeps a second process from using the same node key, which would make
// the two take turns at being reachable.
func lockDir(dir string) (*os.File, error) {
	err := os.MkdirAll(dir, 0o700)
	var lock *os.File
	if err == nil {
		lock, err = os.OpenFile(filepath.Join(dir, "tsappliance.lock"), os.O_CREATE|os.O_RDWR, 0o600)
	}
	if err != nil {
		return nil, fmt.Errorf("--state-dir: %w; mount a volume there that user %d can write", err, os.Getuid())
	}
	// Some network file systems cannot lock at all, which is no reason to stop.
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); errors.Is(err, syscall.EWOULDBLOCK) {
		return nil, errors.Join(fmt.Errorf("--state-dir: another tsappliance is using %s; give each its own directory", dir), lock.Close())
	}
	return lock, nil
}

// identity reports whether the node has logged in before, and its settings then.
// Only plain fields are read: an attestation key of stock tailscaled's would not parse.
func (s *state) identity() (_ *ipn.Prefs, ok bool) {
	var stored struct {
		ControlURL, Hostname string
		AdvertiseTags        []string
		AdvertiseRoutes      []netip.Prefix
		Config               struct{ NodeID tailcfg.StableNodeID }
	}
	profile, _ := s.store.ReadState(ipn.CurrentProfileStateKey)
	text, _ := s.store.ReadState(ipn.StateKey(profile))
	if len(profile) == 0 || json.Unmarshal(text, &stored) != nil {
		return new(ipn.Prefs), false
	}
	return &ipn.Prefs{
		ControlURL: stored.ControlURL, Hostname: stored.Hostname, AdvertiseTags: stored.AdvertiseTags, AdvertiseRoutes: stored.AdvertiseRoutes,
		Persist: &persist.Persist{NodeID: stored.Config.NodeID},
	}, true
}

// port returns the WireGuard port. Unless the user chose one, it is picked once
// and kept: peers that still know it find a restarted node seconds sooner. If it
// is taken, tsnet uses another.
func (s *state) port(chosen uint16) uint16 {
	if chosen != 0 {
		return chosen
	}
	text, _ := s.store.ReadState(portKey)
	if port, err := strconv.ParseUint(string(text), 10, 16); err == nil {
		return uint16(port)
	}
	const first = 49152
	port := first + rand.N(1<<16-first)
	_ = s.store.WriteState(portKey, []byte(strconv.Itoa(port))) // only a speed-up is lost
	return uint16(port)
}
