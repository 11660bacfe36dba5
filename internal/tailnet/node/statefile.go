package node

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"tailscale.com/atomicfile"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// stateFile has stock tailscaled's name and format, and so has certDir.
	stateFile = "tailscaled.state"
	certDir   = "certs"
	saveRetry = 2 * time.Second
)

// unfinishedState matches the names under which atomicfile writes the state.
var unfinishedState = regexp.MustCompile(`^tailscaled\.state\.tmp[0-9]+$`)

// fileStore keeps the state in a directory, and in memory while that cannot be
// written. tsnet's own store would fail the change, and never try the write again.
type fileStore struct {
	dir     string
	changed func()
	// failure is why the file is behind, or nil.
	failure atomic.Pointer[error]
	// wasEmpty is set if the file was there, with nothing in it.
	wasEmpty bool
	// unreadable is why the file could not be read. It is then never written.
	unreadable error

	mu     sync.Mutex // held during a write
	values map[ipn.StateKey][]byte
}

// openFileStore needs the directory's lock. It calls changed when its problems may have.
func openFileStore(dir string, changed func()) *fileStore {
	s := &fileStore{dir: dir, changed: changed}
	path := filepath.Join(dir, stateFile)
	text, err := os.ReadFile(path)
	if len(text) > 0 {
		err = errors.Join(err, json.Unmarshal(text, &s.values))
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.unreadable = fmt.Errorf("open %s: %w; restore the file, or remove it to join as a new node", path, err)
		s.values = map[ipn.StateKey][]byte{}
		return s
	}
	if s.values == nil {
		s.values, s.wasEmpty = map[ipn.StateKey][]byte{}, err == nil
	}
	if findDamage(s) != "" {
		return s // whoever mends it needs the directory as it is
	}
	// A process that was killed as it wrote has left a copy of the keys.
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if unfinishedState.MatchString(entry.Name()) {
			_ = os.Remove(filepath.Join(dir, entry.Name())) // the next start tries again
		}
	}
	s.saveLocked()
	return s
}

func (s *fileStore) ReadState(key ipn.StateKey) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if value, ok := s.values[key]; ok {
		return value, nil
	}
	// In a pod, tsnet asks the store for the certificates that it otherwise keeps as files.
	if value, err := os.ReadFile(filepath.Join(s.dir, certDir, filepath.Base(string(key)))); err == nil {
		return value, nil
	}
	return nil, ipn.ErrStateNotExist
}

func (s *fileStore) WriteState(key ipn.StateKey, value []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if bytes.Equal(s.values[key], value) {
		return nil
	}
	s.values[key] = bytes.Clone(value)
	if value == nil {
		delete(s.values, key)
	}
	s.saveLocked()
	return nil
}

func (s *fileStore) saveLocked() {
	if s.unreadable != nil {
		return
	}
	text, _ := json.MarshalIndent(s.values, "", "  ") // bytes always encode
	var failure *error
	if err := atomicfile.WriteFile(filepath.Join(s.dir, stateFile), text, 0o600); err != nil {
		// The temporary file's name would make each failure look like a new one.
		for errors.Unwrap(err) != nil {
			err = errors.Unwrap(err)
		}
		failure = new(fmt.Errorf("write %s: %w", filepath.Join(s.dir, stateFile), err))
	}
	if s.failure.Swap(failure) != failure {
		s.changed()
	}
}

// unsaved returns why the file is behind, or nil. It does not wait for a write.
func (s *fileStore) unsaved() error {
	if s == nil {
		return nil
	} else if failure := s.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// keepSaved repeats a write that failed, for the last time when ctx ends.
func (s *fileStore) keepSaved(ctx context.Context) {
	for live := s != nil; live; {
		live = retry.Sleep(ctx, untilTick(saveRetry), nil)
		if s.unsaved() != nil {
			s.mu.Lock()
			s.saveLocked()
			s.mu.Unlock()
		}
	}
}

func (s *fileStore) problems() []exposure.Problem {
	err := s.unsaved()
	if err == nil {
		return nil
	}
	return []exposure.Problem{exposure.NewProblem(exposure.Origin{}, exposure.StateNotSaved,
		fmt.Sprintf("%v, so changes are kept in memory", err), "make room on the state volume, or make it writable").AsWarning()}
}
