package exposure

import (
	"fmt"
	"net/url"
	"strings"
	"time"
)

// Filters change a request on its way to a backend, and the answer on its way back.
type Filters struct {
	// AppCaps are the peer capabilities to pass on.
	AppCaps []string
	Mount   Mount
	// NameServer adds a Server header to an answer that has none.
	NameServer bool
	// Edits is nil for the many rules that have none.
	Edits *Edits
	// KubeAPI is set if the backend is a Kubernetes API server.
	KubeAPI *KubeAPI
}

// KubeAPI says as whom requests reach an API server. It prints as a placeholder.
type KubeAPI struct {
	// Impersonate replaces the caller's credentials with ours, and its identity on the tailnet.
	Impersonate bool
	// Token is empty where a client certificate stands in for it.
	Token string `json:"-"`
}

// Format keeps the token out of every verb.
func (KubeAPI) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[Kubernetes API]") }

// Mount takes From off a request's path, puts To before the rest, and adds Query. To is percent-encoded.
type Mount struct{ From, To, Query string }

// Edits are the filters that users ask for one by one.
type Edits struct {
	Request, Answer HeaderChanges
	// Host replaces the request's.
	Host string
	// Target replaces the whole path, and may bring a query. It is percent-encoded. With a Match
	// of the kind Pattern, $1 to $9 are what that has captured.
	Target  string
	CORS    *CORS
	Mirrors []Mirror
	// Timeout bounds the time from the request to the end of its answer.
	Timeout time.Duration
}

// HeaderChanges are made in the order of its fields. Names are in their canonical form.
type HeaderChanges struct {
	Remove   []string
	Set, Add []Header
}

// Header is one field of a message.
type Header struct{ Name, Value string }

// Mirror gets a copy of some requests. Its answers are dropped.
type Mirror struct {
	Backend Backend
	// Share is from 0 to 1.
	Share float64
}

// CORS answers a browser's preflight requests, and tells it which origins may read an answer.
type CORS struct {
	// Origins are in lower case. A star is any origin, or in place of a label, any labels.
	Origins []string
	// These are header values. A star allows what is asked for.
	Methods, Headers, Expose string
	MaxAge                   int
	Credentials              bool
	// KeepsStar answers with a star for any origin, as nginx does. A browser then sends no credentials.
	KeepsStar bool
}

// AllowedOrigin returns what to tell a browser on a page of origin, or "" if that is not allowed.
func (c *CORS) AllowedOrigin(origin string) string {
	lower := strings.ToLower(origin)
	for _, allowed := range c.Origins {
		before, after, isWildcard := strings.Cut(allowed, "*")
		labels, hasBefore := strings.CutPrefix(lower, before)
		labels, hasAfter := strings.CutSuffix(labels, after)
		switch {
		case allowed == "*" && c.KeepsStar:
			return allowed
		case allowed == "*", allowed == lower:
			return origin
		case c.KeepsStar && strings.Contains(labels, "."): // nginx's star is one label
		case isWildcard && hasBefore && hasAfter && labels != "" && strings.Trim(labels, "abcdefghijklmnopqrstuvwxyz0123456789-.") == "":
			return origin
		}
	}
	return ""
}

// Canary says which requests a second Backend takes from the first, as ingress-nginx decides that.
type Canary struct {
	// Object is the one that asks for it, as in Origin.
	Object string
	// Header decides first, by Value, by Pattern, or else by being "always" or "never". Cookie does so next.
	Header, Value, Pattern, Cookie string
	// Share is its part of the rest, from 0 to 1.
	Share float64
}

// EscapeTarget percent-encodes what cannot stand in a request line, and keeps the escapes that text has.
func EscapeTarget(text string) string {
	var escaped strings.Builder
	for _, c := range []byte(text) {
		if c <= ' ' || c >= 0x7f || c == '#' || c == '\\' {
			escaped.WriteString(url.PathEscape(string([]byte{c})))
		} else {
			escaped.WriteByte(c)
		}
	}
	return escaped.String()
}
