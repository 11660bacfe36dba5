package node

import (
	"context"
	"fmt"

	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Store is a state directory or a state Secret that is opened without a node.
type Store struct {
	ipn.StateStore
	state *state
}

// OpenStore opens the place that cfg names, even a directory whose state is damaged or cannot be
// written. It may wait. The Store calls changed when its Problems may have.
func OpenStore(ctx context.Context, cfg Config, changed func()) (*Store, error) {
	opened, err := openState(ctx, cfg, changed)
	if err != nil {
		return nil, err
	}
	return &Store{opened.store, opened}, nil
}

// Damage says why a directory's state could not be read. The Store is then empty, and lasts only in memory.
func (s *Store) Damage() error {
	if s.state.file == nil {
		return nil
	}
	return s.state.file.unreadable
}

// Unwritable says why a state directory is behind, with the cure.
func (s *Store) Unwritable() error {
	if err := s.state.file.unsaved(); err != nil {
		return unwritable(err)
	}
	return nil
}

// KeepSaved repeats the writes that fail, until ctx ends.
func (s *Store) KeepSaved(ctx context.Context) { s.state.file.keepSaved(ctx) }

// Problems says why a state directory is behind.
func (s *Store) Problems() []exposure.Problem { return s.state.file.problems() }

// Close lets another process open it.
func (s *Store) Close() error { return s.state.close() }

// Format prints where it is kept, whatever the verb.
func (s *Store) Format(f fmt.State, _ rune) { fmt.Fprint(f, s.state) }
