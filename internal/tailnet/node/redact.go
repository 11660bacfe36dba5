package node

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
)

const redacted = "[redacted]"

// Whatever holds a key or a credential has a Format method, which covers every verb.
// A method of the field's own type is not enough: fmt calls none below an unexported
// field, and prints what it finds there. tsnet puts its store in errors.

func (Secret) Format(f fmt.State, _ rune)          { fmt.Fprint(f, redacted) }
func (*Node) Format(f fmt.State, _ rune)           { fmt.Fprint(f, "[node]") }
func (apiLogin) Format(f fmt.State, _ rune)        { fmt.Fprint(f, redacted) }
func (*APISession) Format(f fmt.State, _ rune)     { fmt.Fprint(f, "[API client]") }
func (*apiAccess) Format(f fmt.State, _ rune)      { fmt.Fprint(f, "[OAuth client]") }
func (*certificates) Format(f fmt.State, _ rune)   { fmt.Fprint(f, "[certificates]") }
func (*redactor) Format(f fmt.State, _ rune)       { fmt.Fprint(f, redacted) }
func (e redactedError) Format(f fmt.State, _ rune) { fmt.Fprint(f, e.text) }

// A store prints as the place where it is kept.

func (s *fileStore) Format(f fmt.State, _ rune) { fmt.Fprint(f, filepath.Join(s.dir, stateFile)) }
func (s *state) Format(f fmt.State, _ rune)     { fmt.Fprint(f, s.store) }
func (s vaultStore) Format(f fmt.State, _ rune) { fmt.Fprint(f, s.StateStore) }
func (o *overlay) Format(f fmt.State, _ rune)   { fmt.Fprint(f, o.under) }

// MarshalText keeps a Secret out of JSON, and so out of structured logs.
func (Secret) MarshalText() ([]byte, error) { return []byte(redacted), nil }

// looksSecret matches the credentials and private keys of Tailscale and headscale, and a JWT. It
// catches those that the node never sees, such as the API client's access token.
var looksSecret = regexp.MustCompile(`\b[th]skey-[a-z]+-[\w+/=-]+|\b(privkey|nlpriv):\w+|\beyJ[\w-]+\.[\w-]+\.[\w-]+`)

// loginURL matches those of Tailscale, headscale and the embedded control server.
var loginURL = regexp.MustCompile(`https?://[^/\s]+/(a|auth|register)/\S+`)

// redactor removes credentials from text. Servers quote them in their errors.
type redactor struct {
	mu     sync.Mutex
	recent []string
}

func (r *redactor) add(secret string) {
	const keep = 8
	r.mu.Lock()
	defer r.mu.Unlock()
	if secret != "" && !slices.Contains(r.recent, secret) {
		r.recent = append(r.recent[max(0, len(r.recent)-keep+1):], secret)
	}
}

func (r *redactor) redact(text string) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, secret := range r.recent {
		text = strings.ReplaceAll(text, secret, redacted)
	}
	return looksSecret.ReplaceAllLiteralString(text, redacted)
}
