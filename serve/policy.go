package serve

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/auth"
)

// admitsCaller checks what needs no request. Only the tailnet gives a caller an identity.
func (s *Server) admitsCaller(from *caller, checks []*check) bool {
	return !slices.ContainsFunc(checks, func(c *check) bool { return !s.policyAdmits(from, c.Policy) })
}

func (s *Server) policyAdmits(from *caller, policy *exposure.Policy) bool {
	for _, audience := range policy.Audiences {
		if from.via != viaTailnet {
			return false
		}
		if who, known := s.opts.Identify(from.addr.Addr(), from.dialled.Addr(), audience.Caps); !known || !audience.Includes(who) {
			return false
		}
	}
	if policy.Deny != nil && from.via == viaTailnet {
		if who, known := s.opts.Identify(from.addr.Addr(), from.dialled.Addr(), nil); !known || policy.DeniesPeer(who) {
			return false
		}
	}
	return policy.AdmitsSource(from.addr.Addr())
}

// authenticate may set headers of the answer that refuses.
func (s *Server) authenticate(site *site, x *exchange, r *http.Request) refusal {
	for _, c := range x.checks {
		why := admitted
		if c.Basic != nil {
			why = s.checkPassword(x, r, c.Basic)
		}
		if c.Forward != nil && why == admitted {
			why = s.askAuthService(site, x, r, c)
		}
		if why != admitted {
			return why
		}
	}
	return admitted
}

// stillAdmits reports whether what x has shown would pass the checks that have replaced its own.
func (s *Server) stillAdmits(x *exchange, checks []*check) bool {
	for _, now := range checks {
		samePassword := func(passed *check) bool {
			return passed.Basic != nil && passed.Basic.Users[x.user] == now.Basic.Users[x.user]
		}
		sameService := func(passed *check) bool { return reflect.DeepEqual(passed.Forward, now.Forward) }
		if now.Basic != nil && !slices.ContainsFunc(x.checks, samePassword) {
			return false
		}
		if now.Forward != nil && !slices.ContainsFunc(x.checks, sameService) {
			return false
		}
	}
	return s.admitsCaller(x.caller, checks)
}

// applyChecks removes what only the checks may see or set, and adds what an authentication service has vouched for.
func (x *exchange) applyChecks(r *http.Request) {
	if slices.ContainsFunc(x.checks, func(c *check) bool { return c.Basic != nil }) {
		delete(r.Header, "Authorization")
	}
	maps.DeleteFunc(r.Header, func(name string, _ []string) bool { return x.isOursToSet(name) })
	editRequest(&x.call, &exposure.Edits{Request: exposure.HeaderChanges{Set: x.vouched}})
}

func (s *Server) checkPassword(x *exchange, r *http.Request, basic *exposure.BasicAuth) refusal {
	user, given, hasLogin := r.BasicAuth()
	if hash, known := basic.Users[user]; hasLogin && known {
		matches, checked := s.passwords.check(r.Context(), hash, given)
		if !checked {
			return refusedRequestLimit
		} else if matches {
			x.user = user
			return admitted
		}
	}
	x.out.Header().Set("WWW-Authenticate", "Basic realm="+strconv.QuoteToASCII(basic.Realm))
	return refusedNoLogin
}

// passwords spares a right one the hash's cost, and leaves guesses only one core.
type passwords struct {
	salt             string
	hashing, waiting chan struct{}

	mu    sync.Mutex
	right map[[sha256.Size]byte]bool
}

func newPasswords() *passwords {
	const maxWaiting = 256
	return &passwords{salt: rand.Text(), hashing: make(chan struct{}, 1), waiting: make(chan struct{}, maxWaiting), right: map[[sha256.Size]byte]bool{}}
}

func (p *passwords) isKnown(key [sha256.Size]byte) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.right[key]
}

func (p *passwords) check(ctx context.Context, hash exposure.PasswordHash, given string) (matches, checked bool) {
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
	if !p.isKnown(key) && !auth.PasswordMatches(hash, given) {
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
