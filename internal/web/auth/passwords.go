package auth

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Passwords checks them. It spares a right one the hash's cost, and leaves guesses only one core.
type Passwords struct {
	salt             string
	hashing, waiting chan struct{}

	mu    sync.Mutex
	right map[[sha256.Size]byte]bool
}

// NewPasswords returns one that knows none yet.
func NewPasswords() *Passwords {
	const maxWaiting = 256
	return &Passwords{
		salt: rand.Text(), right: map[[sha256.Size]byte]bool{},
		hashing: make(chan struct{}, 1), waiting: make(chan struct{}, maxWaiting),
	}
}

func (p *Passwords) isKnown(key [sha256.Size]byte) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.right[key]
}

// Check reports whether given matches hash, unless too many are waiting to be checked, or it has waited too long.
func (p *Passwords) Check(ctx context.Context, hash exposure.PasswordHash, given string) (matches, checked bool) {
	const maxKnown, longestPassword, longestWait = 4096, 1024, 10 * time.Second
	key := sha256.Sum256([]byte(p.salt + string(hash) + "\x00" + given))
	if p.isKnown(key) || len(given) > longestPassword {
		return len(given) <= longestPassword, true
	}
	select {
	case p.waiting <- struct{}{}:
		defer func() { <-p.waiting }()
	default:
		return false, false
	}
	ctx, cancel := context.WithTimeout(ctx, longestWait)
	defer cancel()
	select {
	case p.hashing <- struct{}{}:
		defer func() { <-p.hashing }()
	case <-ctx.Done():
		return false, false
	}
	if !p.isKnown(key) && !PasswordMatches(hash, given) {
		return false, true
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.right) >= maxKnown {
		clear(p.right)
	}
	p.right[key] = true
	return true, true
}
