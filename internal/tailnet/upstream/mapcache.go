package upstream

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"strings"

	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnlocal/netmapcache"
	"tailscale.com/types/netmap"
)

// NetworkMap returns the map with its peers, or nil. The caller may change its fields, but not what they point to.
func (inner *Internals) NetworkMap() *netmap.NetworkMap { return inner.backend.NetMapWithPeers() }

// MapCache is a network map in the form in which tsnet keeps one on disk: a value for each file.
type MapCache map[string]json.RawMessage

// NewMapCache needs a map that has come from control.
func NewMapCache(ctx context.Context, nm *netmap.NetworkMap) (MapCache, error) {
	cache := MapCache{}
	return cache, netmapcache.NewCache(cacheStore(cache)).Store(ctx, nm)
}

// Map reads the cache as tsnet would.
func (c MapCache) Map(ctx context.Context) (*netmap.NetworkMap, error) {
	nm, err := netmapcache.NewCache(cacheStore(c)).Load(ctx)
	if err != nil {
		return nil, err
	}
	if !nm.SelfNode.Valid() {
		return nil, errors.New("the map lacks the node itself")
	}
	return nm, nil
}

// Install makes this the cache that a tsnet in dir finds when it starts with the profile. A nil one leaves it none.
func (c MapCache) Install(ctx context.Context, dir string, profile ipn.ProfileID) error {
	dir = filepath.Join(dir, "profile-data", string(profile), "netmap-cache")
	if err := os.RemoveAll(dir); err != nil || c == nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	for name, value := range c {
		if err := netmapcache.FileStore(dir).Store(ctx, name, value); err != nil {
			return errors.Join(err, os.RemoveAll(dir))
		}
	}
	return nil
}

// cacheStore is a MapCache as a netmapcache.Store.
type cacheStore MapCache

func (s cacheStore) List(_ context.Context, prefix string) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for name := range s {
			if strings.HasPrefix(name, prefix) && !yield(name, nil) {
				return
			}
		}
	}
}

func (s cacheStore) Load(_ context.Context, name string) ([]byte, error) {
	value, found := s[name]
	if !found {
		return nil, fmt.Errorf("%s: %w", name, netmapcache.ErrKeyNotFound)
	}
	return value, nil
}

func (s cacheStore) Store(_ context.Context, name string, value []byte) error {
	s[name] = value
	return nil
}

func (s cacheStore) Remove(_ context.Context, name string) error {
	delete(s, name)
	return nil
}
