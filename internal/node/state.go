package node

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"tailscale.com/ipn"
	"tailscale.com/ipn/store"
	"tailscale.com/ipn/store/mem"
	"tailscale.com/types/logger"

	"github.com/tsappliance/tsappliance/internal/scratch"
)

const (
	// stateFile has stock tailscaled's name and format.
	stateFile = "tailscaled.state"
	// portKey holds the WireGuard port, in decimal. Stock tailscaled ignores it.
	portKey ipn.StateKey = "tsappliance-port"
)

// state is where the node keeps its identity, and a directory that tsnet may write.
type state struct {
	dir   string
	store ipn.StateStore
	close func() error
}

func openState(cfg Config, logf logger.Logf) (*state, error) {
	if cfg.Ephemeral {
		dir, err := scratch.Dir(cfg.StateDir)
		if err != nil {
			return nil, err
		}
		return &state{dir, new(mem.Store), func() error { return os.RemoveAll(dir) }}, nil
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

// identity reports whether the node has logged in before, and the tags that it
// asked for then. Asking for others now could make control expire its key.
func (s *state) identity() (tags []string, ok bool) {
	profile, err := s.store.ReadState(ipn.CurrentProfileStateKey)
	if err != nil || len(profile) == 0 {
		return nil, false
	}
	stored, err := s.store.ReadState(ipn.StateKey(profile))
	var prefs ipn.Prefs
	if err != nil || len(stored) == 0 || ipn.PrefsFromBytes(stored, &prefs) != nil {
		return nil, false
	}
	return prefs.AdvertiseTags, true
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
