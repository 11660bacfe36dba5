package nodeset

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"syscall"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

// FreeName renames a node that is not running, so that another can have its name. It keeps its identity.
func (s *Set) FreeName(ctx context.Context, id string, log *zap.Logger) error {
	cfg, store := s.Node(id)
	exists, err := !cfg.Ephemeral, error(nil)
	if store != nil {
		exists, err = store.Claim(ctx)
	}
	if err == nil && exists {
		err = node.FreeName(ctx, cfg, log)
	}
	if err != nil {
		return err
	}
	return s.Update(func(entries map[string]Entry) {
		if entry, isListed := entries[id]; isListed {
			entry.FQDN, entry.Name, entry.Alias = "", "", ""
			entries[id] = entry
		}
	})
}

// Forget takes a node that is not running off the tailnet, and deletes its state and its Entry.
func (s *Set) Forget(ctx context.Context, id string, log *zap.Logger) error {
	cfg, store := s.Node(id)
	var err error
	switch {
	case store != nil:
		err = forgetStore(ctx, cfg, store, log)
	case !cfg.Ephemeral:
		err = forgetDirectory(ctx, cfg, log)
	}
	if err != nil {
		return err
	}
	return s.Update(func(entries map[string]Entry) { delete(entries, id) })
}

func forgetStore(ctx context.Context, cfg node.Config, store Store, log *zap.Logger) error {
	exists, err := store.Claim(ctx)
	if err != nil || !exists {
		return err
	}
	if err := node.Remove(ctx, cfg, log); err != nil {
		return err
	}
	return store.Delete(ctx)
}

func forgetDirectory(ctx context.Context, cfg node.Config, log *zap.Logger) error {
	if err := node.Remove(ctx, cfg, log); err != nil {
		return err
	}
	_ = syscall.Rmdir(cfg.StateDir) // it stays if the user has files in it
	return nil
}

// ForgetAll goes on after a node that cannot be removed.
func (s *Set) ForgetAll(ctx context.Context, log *zap.Logger) error {
	if s.damage != nil {
		return s.damage
	}
	const atOnce = 2 // a logout starts tsnet, whose buffers take 40 MB
	ids := slices.Sorted(maps.Keys(s.Entries()))
	errs, slots := make([]error, len(ids)), make(chan struct{}, atOnce)
	var forgetting sync.WaitGroup
	for i, id := range ids {
		slots <- struct{}{}
		forgetting.Go(func() {
			defer func() { <-slots }()
			if err := s.Forget(ctx, id, log.With(zap.String("app", id))); err != nil {
				errs[i] = fmt.Errorf("the node of %s: %w", id, err)
			}
		})
	}
	forgetting.Wait()
	return errors.Join(errs...)
}
