package match

import (
	"net/netip"
	"strings"
)

// HostName reduces a Host header to the name that rules are written for. It
// refuses what is not plainly a name or an address: a backend might read that as
// some other rule's host.
func HostName(header string) (name string, ok bool) {
	name = header
	if colon := strings.LastIndexByte(name, ':'); colon > strings.LastIndexByte(name, ']') {
		if strings.Trim(name[colon+1:], "0123456789") != "" {
			return "", false
		}
		name = name[:colon]
	}
	if strings.HasPrefix(name, "[") {
		addr, err := netip.ParseAddr(strings.TrimSuffix(name[1:], "]"))
		return "[" + addr.String() + "]", err == nil && addr.Is6() && addr.Zone() == "" && strings.HasSuffix(name, "]")
	}
	if name == "" {
		return "", header == ""
	}
	name = strings.TrimSuffix(name, ".")
	last := byte('.')
	for _, c := range []byte(name) {
		if c == '.' && last == '.' || c != '.' && c != '-' && c != '_' && !IsAlphanumeric(c) {
			return "", false
		}
		last = c
	}
	return strings.ToLower(name), last != '.'
}

// IsAlphanumeric is true of ASCII letters and digits.
func IsAlphanumeric(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
}
