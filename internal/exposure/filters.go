package exposure

import (
	"fmt"
	"net/url"
	"slices"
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
	// IsGRPC is set if every request is taken for one of gRPC.
	IsGRPC bool
	// UserHeaders is for an app that trusts tsdproxy's.
	UserHeaders UserHeaders
	// Edits is nil for the many rules that have none.
	Edits *Edits
	// KubeAPI is set if the backend is a Kubernetes API server.
	KubeAPI *KubeAPI
}

// UserHeaders says what becomes of Remote-User and its like. With the zero value, a client's own are passed on.
type UserHeaders string

// Either of these drops a client's own.
const (
	UserHeadersDropped UserHeaders = "dropped"
	UserHeadersSet     UserHeaders = "set"
)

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
	Host Template
	// Target replaces the whole path, and may bring a query. It is percent-encoded. With a Match
	// of the kind Pattern, $1 to $9 are what that has captured.
	Target  string
	CORS    *CORS
	Mirrors []Mirror
	// Timeout bounds the time from the request to the end of its answer.
	Timeout time.Duration
	Limits  Limits
	Retry   *Retry
	// BuffersBody reads a body of unknown length whole, so that the backend is told the length.
	BuffersBody bool
	// HSTS is the value of Strict-Transport-Security, for the answers over TLS to which port 80 redirects.
	HSTS string
	// HashBy sends the requests for which it has the same value to the same endpoint.
	HashBy Template
}

// Limits protect a backend, or its callers from one that hangs. Any that is zero is not set.
type Limits struct {
	BodyBytes int64
	// Connect bounds the making of a connection. Send and Read bound each wait for the backend to take or to give some bytes.
	Connect, Send, Read time.Duration
}

// Inside returns the narrower of each.
func (l Limits) Inside(wider Limits) Limits {
	return Limits{
		Narrower(l.BodyBytes, wider.BodyBytes), Narrower(l.Connect, wider.Connect), Narrower(l.Send, wider.Send), Narrower(l.Read, wider.Read),
	}
}

// Narrower returns the lesser of two limits, of which zero is none.
func Narrower[T int64 | time.Duration](a, b T) T {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}

// Retry sends a request again after a failure, or after an answer with one of its Codes.
type Retry struct {
	Attempts int
	Codes    []int
	// Backoff is the pause before each further attempt. Timeout, if set, bounds one attempt.
	Backoff, Timeout time.Duration
}

// HeaderChanges are made in the order of its fields. Names are in their canonical form.
type HeaderChanges struct {
	Remove   []string
	Set, Add []Header
	// AddIfWell is only for an answer that is a success or a redirect, as with nginx's add_header.
	AddIfWell []Header
}

// IsEmpty reports whether it changes nothing.
func (c HeaderChanges) IsEmpty() bool {
	return len(c.Remove)+len(c.Set)+len(c.Add)+len(c.AddIfWell) == 0
}

// Then returns the changes of both. Where they differ about a header, the later wins.
func (c HeaderChanges) Then(later HeaderChanges) HeaderChanges {
	isUndone := func(h Header) bool {
		return slices.Contains(later.Remove, h.Name) || slices.ContainsFunc(later.Set, func(set Header) bool { return set.Name == h.Name })
	}
	join := func(first, second []Header) []Header {
		return slices.Concat(slices.DeleteFunc(slices.Clone(first), isUndone), second)
	}
	return HeaderChanges{slices.Concat(c.Remove, later.Remove), join(c.Set, later.Set), join(c.Add, later.Add), join(c.AddIfWell, later.AddIfWell)}
}

// Header is one field of a message. One whose Value comes to nothing is left out.
type Header struct {
	Name  string
	Value Template
}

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
	// IgnoresAffinity decides afresh for a browser that has the cookie of an endpoint.
	IgnoresAffinity bool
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
