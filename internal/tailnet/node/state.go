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
	"tailscale.com/ipn/store/mem"
	"tailscale.com/tailcfg"
	"tailscale.com/types/persist"

	"github.com/tsappliance/tsappliance/internal/scratch"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

const (
	// portKey holds the WireGuard port, in decimal. Stock tailscaled ignores it.
	portKey ipn.StateKey = "tsappliance-port"
	// authKeyKey is where a sidecar's Secret may hold its auth key.
	authKeyKey ipn.StateKey = "authkey"
)

// state is where the node keeps its identity, and a directory that tsnet may write.
type state struct {
	dir   string
	store ipn.StateStore
	// file is the store, if that is in a state directory.
	file  *fileStore
	close func() error
}

func (c Config) usesStateDir() bool { return !c.Ephemeral && c.OpenStore == nil }

func openState(ctx context.Context, cfg Config, changed func()) (_ *state, err error) {
	if cfg.usesStateDir() {
		return lockStateDir(cfg.StateDir, changed)
	}
	s := &state{store: new(mem.Store)}
	if cfg.OpenStore != nil {
		upstream.KeepCertificatesInStore()
		if s.store, err = cfg.OpenStore(ctx); err != nil {
			return nil, err
		}
	}
	s.dir, err = scratch.Dir(cfg.StateDir)
	s.close = func() error { return os.RemoveAll(s.dir) }
	return s, err
}

// openStateToRun puts up with a directory that cannot be written only if it holds an
// identity. Otherwise each start would add a node to the tailnet.
func openStateToRun(ctx context.Context, cfg Config, changed func()) (s *state, err error) {
	if cfg.Opened != nil {
		s = new(*cfg.Opened.state)
		s.close = func() error { return nil }
	} else {
		s, err = openState(ctx, cfg, changed)
	}
	if err != nil || s.file == nil {
		return s, err
	}
	if _, known := s.identity(); s.file.unreadable != nil {
		return nil, errors.Join(s.file.unreadable, s.close())
	} else if !known && s.file.unsaved() != nil {
		return nil, errors.Join(unwritable(s.file.unsaved()), s.close())
	}
	s.makeRoomForTsnet()
	return s, nil
}

// lockStateDir opens a directory whatever state it is in, unless another process has it.
func lockStateDir(dir string, changed func()) (*state, error) {
	lock, err := lockDir(dir)
	if err != nil {
		return nil, err
	}
	file := openFileStore(dir, changed)
	return &state{dir: dir, store: file, file: file, close: lock.Close}, nil
}

// makeRoomForTsnet gives tsnet a spare directory if it cannot write its files in the state's, since it would not start.
func (s *state) makeRoomForTsnet() {
	if findDamage(s.store) != "" || s.file.unsaved() == nil && upstream.PrepareLogs(s.dir) == nil {
		return
	}
	spare, err := scratch.Dir()
	if err != nil {
		return // tsnet says so if it cannot do without
	}
	copyForTsnet(spare, s.dir)
	unlock := s.close
	s.dir, s.close = spare, func() error { return errors.Join(os.RemoveAll(spare), unlock()) }
}

func unwritable(err error) error {
	return fmt.Errorf("--state-dir: %w; mount a volume there that user %d can write", err, os.Getuid())
}

// lockDir keeps a second process from using the same node key, which would make
// the two take turns at being reachable.
func lockDir(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, unwritable(err)
	}
	path := filepath.Join(dir, lockFile)
	lock, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o600)
	for _, readable := range []string{path, dir} {
		if err != nil {
			lock, err = os.Open(readable)
		}
	}
	if err != nil {
		return nil, unwritable(err)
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
