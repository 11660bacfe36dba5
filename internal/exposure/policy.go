package exposure

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Policy says whom a Rule serves. Every part that is set must agree.
type Policy struct {
	// Allow, unless it is nil, holds the only sources that are admitted. Deny wins over it.
	Allow, Deny []netip.Prefix
	Audiences   []Audience
	Basic       *BasicAuth
	Forward     *ForwardAuth
}

// AdmitsSource reports whether a caller's address passes.
func (p *Policy) AdmitsSource(addr netip.Addr) bool {
	return (p.Allow == nil || within(p.Allow, addr)) && !within(p.Deny, addr)
}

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

// ForwardAuth asks another service about each request. Target and SignIn may hold Variables.
type ForwardAuth struct {
	// Backend and Host are empty if the service is at the request's own host, under another rule.
	Backend        Backend
	Host           string
	Method, Target string
	// SignIn is where a caller is sent whom the service does not know.
	SignIn string
	// Headers are those of its answer that the backend gets, and that no client can supply.
	Headers []string
}

// These stand for parts of a request in a Location, or in a ForwardAuth.
const (
	VariableScheme     = "${SCHEME}"
	VariableHost       = "${HOST}"
	VariableURI        = "${REQUEST_URI}"
	VariableEscapedURI = "${ESCAPED_REQUEST_URI}"
)
