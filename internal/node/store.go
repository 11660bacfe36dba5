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

// OpenStore opens the place that cfg names. It may wait. The Store calls changed when its Problems may have.
func OpenStore(ctx context.Context, cfg Config, changed func()) (*Store, error) {
	state, err := openState(ctx, cfg, changed)
	if err != nil {
		return nil, err
	}
	return &Store{state.store, state}, nil
}

// KeepSaved repeats the writes that fail, until ctx ends.
func (s *Store) KeepSaved(ctx context.Context) { s.state.file.keepSaved(ctx) }

// Problems says why a state directory is behind.
func (s *Store) Problems() []exposure.Problem { return s.state.file.problems() }

// Close lets another process open it.
func (s *Store) Close() error { return s.state.close() }

// Format prints where it is kept, whatever the verb.
func (s *Store) Format(f fmt.State, _ rune) { fmt.Fprint(f, s.state) }
