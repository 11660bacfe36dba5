package domain

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

// Store is where a Keeper has what must outlast the process, and what replicas share. Neither method waits for a server.
type Store interface {
	// Read returns nothing at first. isKnown is false until the store can tell.
	Read() (encoded []byte, isKnown bool)
	// Write fails if the value will not outlast the process though it should. Read returns it even so.
	Write(encoded []byte) error
}

// state is never changed once it is shared. Its JSON form is a stored format.
type state struct {
	// Owner names this installation in the marks of its records.
	Owner string `json:"owner"`
	// Account is the key of the ACME account. It and the next two are in PEM.
	Account     string `json:"account,omitempty"`
	Certificate string `json:"certificate,omitempty"`
	Key         string `json:"key,omitempty"`
	// Directory is that of the authority which issued the Certificate.
	Directory string   `json:"directory,omitempty"`
	Orders    attempts `json:"orders,omitzero"`
	// Records has, for each flag that keeps records, the object of each name that may have some.
	Records map[string]map[string]string `json:"records,omitempty"`

	// leaf is nil unless Certificate and Key can be used.
	leaf *x509.Certificate
}

// attempts is what holds the next order back.
type attempts struct {
	// Digest is that of the Config under which they were made.
	Digest string `json:"digest"`
	// Unfinished counts the orders since the last certificate. Each is counted before it is placed.
	Unfinished int       `json:"unfinished,omitempty"`
	Next       time.Time `json:"next"`
	// PausedBy is the directory of an authority that has asked for no order before Next.
	PausedBy string `json:"pausedBy,omitempty"`
	// Failure and Cure are those of the last order that has ended.
	Failure string `json:"failure,omitempty"`
	Cure    string `json:"cure,omitempty"`
}

// Format prints no key, whatever the verb.
func (state) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[state of the domain]") }

func parseLeaf(certificate, key string) (*x509.Certificate, error) {
	pair, err := tls.X509KeyPair([]byte(certificate), []byte(key))
	return pair.Leaf, err
}

// storedState is the state, and the place where it is kept.
type storedState struct {
	current atomic.Pointer[state]
	// isBehind is set if the last write failed.
	isBehind atomic.Bool

	// mu is held during a write.
	mu      sync.Mutex
	store   Store
	encoded []byte
}

// latest returns nil until the store has been read.
func (s *storedState) latest() *state { return s.current.Load() }

func (s *storedState) load(store Store, log *zap.Logger) {
	s.mu.Lock()
	defer s.mu.Unlock()
	encoded, isKnown := store.Read()
	if !isKnown || s.store != nil && bytes.Equal(encoded, s.encoded) {
		return
	}
	var next state
	if len(encoded) > 0 && json.Unmarshal(encoded, &next) != nil {
		log.Warn("what is stored for the domain cannot be read, so it starts afresh")
		next = state{}
	}
	next.leaf, _ = parseLeaf(next.Certificate, next.Key) // without one, another is ordered
	s.store, s.encoded = store, encoded
	s.current.Store(&next)
}

// update is for the leader. change gets a shallow copy.
func (s *storedState) update(change func(*state)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := *s.latest()
	next.Owner = cmp.Or(next.Owner, strings.ToLower(rand.Text()))
	change(&next)
	encoded, err := json.Marshal(next)
	if err != nil {
		return err
	}
	s.encoded = encoded
	s.current.Store(&next)
	err = s.store.Write(encoded)
	s.isBehind.Store(err != nil)
	return err
}
