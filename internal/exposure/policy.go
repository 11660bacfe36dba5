package exposure

import (
	"cmp"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
)

// Policy says whom a Rule serves, and how often. Every part that is set must agree.
type Policy struct {
	// Namespace is its author's. A Gateway's Policy keeps that on the routes of other namespaces.
	Namespace string
	// Allow, unless it is nil, holds the only sources that are admitted. Deny wins over it.
	Allow, Deny []netip.Prefix
	Audiences   []Audience
	Basic       *BasicAuth
	Forward     *ForwardAuth
	// AnyOne makes one of Allow, Basic and Forward enough. It is set only beside one of the last two.
	AnyOne      bool
	Certificate *ClientCertificate
	Rate        *RateLimit
	// Within is a wider one that must agree too, such as a Gateway's.
	Within *Policy
}

// Chain yields the Policy, which may be nil, and each that it lies within.
func (p *Policy) Chain(yield func(*Policy) bool) {
	for p != nil && yield(p) {
		p = p.Within
	}
}

// Inside returns the Policy that holds where both do. Either may be nil, and neither is changed.
func (p *Policy) Inside(wider *Policy) *Policy {
	if p == nil || wider == nil {
		return cmp.Or(p, wider)
	}
	both := *p
	both.Within = p.Within.Inside(wider)
	return &both
}

// has reports whether some Policy of the Chain meets a condition.
func (p *Policy) has(meets func(*Policy) bool) bool {
	return p != nil && (meets(p) || p.Within.has(meets))
}

// Restricts reports whether some Policy of the Chain keeps anyone out. A limit on a rate does not.
func (p *Policy) Restricts() bool {
	return p.has(func(part *Policy) bool {
		return part.Allow != nil || part.Deny != nil || part.Audiences != nil ||
			part.Basic != nil || part.Forward != nil || part.Certificate != nil
	})
}

// asksTheSame compares two chains, whoever has written them.
func (p *Policy) asksTheSame(other *Policy) bool {
	if p == nil || other == nil {
		return p == other
	}
	first := *p
	first.Namespace, first.Within = other.Namespace, other.Within
	return reflect.DeepEqual(&first, other) && p.Within.asksTheSame(other.Within)
}

// AllowsSource reports whether a caller's address is among those of Allow, if that is set.
func (p *Policy) AllowsSource(addr netip.Addr) bool { return p.Allow == nil || within(p.Allow, addr) }

// DeniesSource reports whether it is among those of Deny.
func (p *Policy) DeniesSource(addr netip.Addr) bool { return within(p.Deny, addr) }

// DeniesPeer reports whether either of a peer's addresses is denied, since it may use the other.
func (p *Policy) DeniesPeer(who Identity) bool {
	return within(p.Deny, who.Addrs[0]) || within(p.Deny, who.Addrs[1])
}

// Audience admits a peer that has any one of its logins, tags or capabilities.
type Audience struct{ Logins, Tags, Caps []string }

// Includes takes an Identity that was asked for the Audience's Caps.
func (a Audience) Includes(who Identity) bool {
	isLogin := func(login string) bool { return strings.ToLower(who.Login) == login }
	isTag := func(tag string) bool { return slices.Contains(a.Tags, tag) }
	return slices.ContainsFunc(a.Logins, isLogin) || slices.ContainsFunc(strings.Split(who.Tags, ","), isTag) ||
		len(a.Caps) > 0 && who.Caps != "" && who.Caps != "{}"
}

// ParseAudience reads a comma-separated list of logins, tag:NAME and cap:NAME.
func ParseAudience(text string) (a Audience, err error) {
	const cure = "write a list such as ann@example.com, tag:ci, cap:example.com/cap/admin"
	for item := range listOf(text) {
		kind, name, hasKind := strings.Cut(item, ":")
		var names []string
		switch {
		case hasKind && kind == "tag":
			names, err = ParseTags(item)
			a.Tags = append(a.Tags, names...)
		case hasKind && kind == "cap" && name != "":
			names, err = ParseAppCaps(name)
			a.Caps = append(a.Caps, names...)
		case hasKind || strings.ContainsAny(item, "* \t/"):
			err = Mistakef("%q is not a login, a tag or a capability", item).Cure(cure)
		default:
			a.Logins = append(a.Logins, strings.ToLower(item))
		}
		if err != nil {
			return a, err
		}
	}
	if len(a.Logins)+len(a.Tags)+len(a.Caps) == 0 {
		return a, Mistakef("the list is empty").Cure(cure)
	}
	return a, nil
}

// ParseRanges reads a comma-separated list of addresses and prefixes. It returns nil for an empty one.
func ParseRanges(text string) (ranges []netip.Prefix, err error) {
	for item := range listOf(text) {
		prefix, err := netip.ParsePrefix(item)
		if addr, addrErr := netip.ParseAddr(item); addrErr == nil && addr.Zone() == "" {
			prefix, err = hostPrefix(addr), nil
		}
		if err != nil || prefix.Addr().Is4In6() {
			return nil, Mistakef("%q is not an address or a range", item).Cure("write a list such as 100.64.0.0/10, fd7a:115c:a1e0::/48")
		}
		ranges = append(ranges, prefix.Masked())
	}
	return ranges, nil
}

// BasicAuth asks for a password.
type BasicAuth struct {
	Realm string
	Users map[string]PasswordHash
}

// PasswordHash is in one of htpasswd's formats. It prints as a placeholder.
type PasswordHash string

// Format covers every verb.
func (PasswordHash) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[hash]") }

// MarshalText writes the placeholder.
func (h PasswordHash) MarshalText() ([]byte, error) { return fmt.Append(nil, h), nil }

// ForwardAuth asks another service about each request.
type ForwardAuth struct {
	At LoginPath
	// Backend is empty if the service is at the request's own host, under another rule.
	Backend Backend
	Method  string
	Target  Template
	// Edits change the question's header and host.
	Edits Edits
	// SignIn is where a caller is sent whom the service does not know. ReturnParameter tells that page where the caller was going.
	SignIn          Template
	ReturnParameter string
	// Headers are those of its answer that the backend gets, and that no client can supply.
	Headers []string
}

// ClientCertificate asks a TLS client for one.
type ClientCertificate struct {
	// CA and Revoked are in PEM. The second may be empty.
	CA, Revoked string
	// MostIntermediates bounds the certificates between the client's and the authority's.
	MostIntermediates int
	// Optional also admits a client that shows none, and AnyIssuer one whose certificate is not valid.
	Optional, AnyIssuer bool
	// Subject is a pattern that the certificate's distinguished name must match.
	Subject string
	// ErrorPage, if set, is where a client without a valid one is sent.
	ErrorPage Template
	// PassedOn gives the backend the whole certificate, and not only its names.
	PassedOn bool
}

// RateKey says which callers count as one.
type RateKey string

// The keys. A caller that has no user counts by its node, and one that has no node by its address.
const (
	ByAddress RateKey = "address"
	ByNode    RateKey = "node"
	ByUser    RateKey = "user"
)

// RateLimit bounds each caller's requests. A number that is zero sets no bound.
type RateLimit struct {
	// Object is the one that asks for it, as in Origin. All of its rules share one count.
	Object               string
	PerSecond, PerMinute int
	// Burst times a rate may come at once.
	Burst int
	// InFlight bounds those that have not ended.
	InFlight int
	By       RateKey
	Exempt   []netip.Prefix
}

// Exempts reports whether a caller's address is not counted.
func (l *RateLimit) Exempts(addr netip.Addr) bool { return within(l.Exempt, addr) }
