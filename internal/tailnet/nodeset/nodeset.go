// Package nodeset stores the nodes of a process that has one for each app. Each has a
// subdirectory or a Secret of its own. The process's own state has the list of them, and the
// ACME account that they share. It runs no node, except to rename one or to log it out.
package nodeset

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/absence"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

const (
	// listKey holds a JSON object of an Entry for each ID.
	listKey ipn.StateKey = "tsappliance-nodes"
	// subdirectory has a directory for each node.
	subdirectory = "nodes"
	// orderInterval spaces the orders for certificates.
	orderInterval = 2 * time.Second
	// maxEntries keeps the list within one Secret. Past it, a new object waits for a node to be forgotten.
	maxEntries = 4000
)

// Config says where the nodes are stored, and for how long.
type Config struct {
	// StoreOf returns the Store for a node's ID. If it is nil, the nodes are kept in directories, or in memory.
	StoreOf func(id string) Store
	// ForgetAfter is how long a node outlasts its object, in running time.
	ForgetAfter time.Duration
}

// Store keeps one node's state outside the file system.
type Store interface {
	Open(context.Context) (ipn.StateStore, error)
	// Claim takes the state from whoever holds it, and reports whether there is any.
	Claim(context.Context) (bool, error)
	Delete(context.Context) error
}

// Entry is what the list says of one node.
type Entry struct {
	exposure.StoredNode
	// GoneSince is zero while the object exists. It is for people to read, and decides nothing.
	GoneSince time.Time `json:"goneSince,omitzero"`
	// MissingFor is the running time for which the object has certainly been missing.
	MissingFor time.Duration `json:"missingFor,omitempty"`
	// File is the one that last had the object, if that ended with a whole line.
	File string `json:"file,omitempty"`
}

// Set is safe for concurrent use.
type Set struct {
	*node.Store
	cfg    Config
	base   node.Config
	orders *rate.Limiter
	ledger *absence.Ledger // belongs to Review and Reload

	mu      sync.Mutex // held while the store is written
	entries map[string]Entry
	// text is the list as it was last read or written.
	text []byte
	// damage is why the stored list cannot be read. It is then left as it is, and a new one is kept in memory.
	damage error
	// unsaved is set by a change that the next Update stores.
	unsaved bool
}

// Open may wait for the process's Secret. base is what each node is given, and names the process's own state.
func Open(ctx context.Context, cfg Config, base node.Config, changed func()) (*Set, error) {
	store, err := node.OpenStore(ctx, base, changed)
	if err != nil {
		return nil, err
	}
	return New(cfg, base, store), nil
}

// New is Open for a process that has opened its own state.
func New(cfg Config, base node.Config, store *node.Store) *Set {
	base.Regulars = new(node.Regulars)
	s := &Set{Store: store, cfg: cfg, base: base, orders: rate.NewLimiter(rate.Every(orderInterval), 1)}
	s.Reload()
	return s
}

// Reload reads the list again, and reports whether another process has changed it. Only the caller of Review may call it.
func (s *Set) Reload() (changed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	text, _ := s.ReadState(listKey) // at first there is none
	if s.entries != nil && bytes.Equal(text, s.text) {
		return false
	}
	s.text, s.entries, s.damage = text, nil, s.Damage()
	if len(text) > 0 && json.Unmarshal(text, &s.entries) != nil {
		s.damage = fmt.Errorf("the state in %v is damaged: %s cannot be read; remove that key, which loses only the nodes whose objects have gone", s.Store, listKey)
	}
	if s.entries == nil || s.damage != nil {
		s.entries = map[string]Entry{}
	}
	missing := map[string]time.Duration{}
	for id, entry := range s.entries {
		missing[id] = entry.MissingFor
	}
	s.ledger = absence.New(s.cfg.ForgetAfter, missing)
	return true
}

// CheckUsable fails if the state directory holds no node, and could not take one.
func (s *Set) CheckUsable() error {
	if stored, _ := os.ReadDir(filepath.Join(s.base.StateDir, subdirectory)); len(stored) > 0 {
		return nil
	}
	return s.Unwritable()
}

// IsDamaged reports whether the list is kept only in memory.
func (s *Set) IsDamaged() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.damage != nil
}

// Problems says why the stored list is behind.
func (s *Set) Problems() []exposure.Problem {
	if s.damage == nil {
		return s.Store.Problems()
	}
	return []exposure.Problem{exposure.NewProblem(exposure.Origin{}, exposure.StateNotSaved,
		fmt.Sprintf("the list of nodes is kept in memory: %v", s.damage), "follow the message in `tsappliance status`, and restart").AsWarning()}
}

// Enter puts a node on the list, before anything is stored for it. It reports false if the list is full.
func (s *Set) Enter(id string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, listed := s.entries[id]; !listed && len(s.entries) >= maxEntries {
		return false
	} else if !listed {
		s.entries[id], s.unsaved = Entry{}, true
	}
	return true
}

// Format prints where the list is kept, whatever the verb.
func (s *Set) Format(f fmt.State, _ rune) { fmt.Fprint(f, s.Store) }

var unfitForNames = regexp.MustCompile(`[^a-z0-9]+`)

// Name returns that of a node's directory, which also ends the name of its Secret. It is part of the stored format.
func Name(id string) string {
	const longest = 100
	readable := unfitForNames.ReplaceAllLiteralString(id, "-")
	sum := sha256.Sum256([]byte(id))
	return fmt.Sprintf("%s-%x", strings.Trim(readable[:min(len(readable), longest)], "-"), sum[:5])
}

// Home returns the Config of the home node, which shares its state with the list.
func (s *Set) Home() node.Config {
	cfg := s.base
	cfg.Opened, cfg.Orders, cfg.HasLittleRoom = s.Store, s.orders, true
	if cfg.Vault == nil {
		cfg.Vault = account{s}
	}
	return cfg
}

// Node returns the Config of an app's node, and its Store, if it has one.
func (s *Set) Node(id string) (node.Config, Store) {
	cfg := s.base
	cfg.Vault, cfg.Orders, cfg.NeedsTags = account{s}, s.orders, true
	cfg.SpareName = "retired-" + Name(id)[strings.LastIndexByte(Name(id), '-')+1:]
	if s.cfg.StoreOf != nil {
		store := s.cfg.StoreOf(id)
		cfg.OpenStore = store.Open
		return cfg, store
	}
	if !cfg.Ephemeral {
		cfg.StateDir = filepath.Join(cfg.StateDir, subdirectory, Name(id))
	}
	return cfg, nil
}

// Entries returns a copy of the list.
func (s *Set) Entries() map[string]Entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.entries)
}

// Stored returns what the list says of whose each node is.
func (s *Set) Stored() map[string]exposure.StoredNode {
	s.mu.Lock()
	defer s.mu.Unlock()
	nodes := make(map[string]exposure.StoredNode, len(s.entries))
	for id, entry := range s.entries {
		nodes[id] = entry.StoredNode
	}
	return nodes
}

// Update changes the list, and stores it if it differs.
func (s *Set) Update(change func(map[string]Entry)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := maps.Clone(s.entries)
	change(s.entries)
	if !s.unsaved && reflect.DeepEqual(before, s.entries) || s.damage != nil {
		return nil
	}
	s.unsaved = false
	text, err := json.Marshal(s.entries)
	if err != nil {
		return err
	}
	s.text = text
	return s.WriteState(listKey, text)
}
