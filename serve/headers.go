package serve

import (
	"mime"
	"net/http"
	"strings"

	"github.com/tsappliance/tsappliance/internal/match"
)

// reserved holds the beginnings of the header names that only we may set.
var reserved = []string{"tailscale-", "x-forwarded-", "forwarded", "x-real-ip"}

// isReserved takes any punctuation for a hyphen. CGI, PHP and others turn
// Tailscale_User.Login into the same variable as the real header.
func isReserved(name string) bool {
next:
	for _, prefix := range reserved {
		if len(name) < len(prefix) {
			continue
		}
		for i := range len(prefix) {
			if c := name[i]; match.IsAlphanumeric(c) && c|0x20 != prefix[i] || !match.IsAlphanumeric(c) && prefix[i] != '-' {
				continue next
			}
		}
		return true
	}
	return false
}

func dropReserved(h http.Header) {
	for name := range h {
		if isReserved(name) {
			delete(h, name)
		}
	}
}

// describeCaller sets the headers of `tailscale serve`, and two about the node.
func describeCaller(h http.Header, x *exchange, host string) {
	set := func(name, value string) {
		if value != "" {
			// This encodes control characters too, so a name cannot break out of its header.
			h[name] = []string{mime.QEncoding.Encode("utf-8", strings.ToValidUTF8(value, "\ufffd"))}
		}
	}
	h["X-Forwarded-For"] = []string{x.caller.addr.Addr().String()}
	h["X-Forwarded-Host"] = []string{host}
	if x.tls {
		set("X-Forwarded-Proto", "https")
	}
	if x.caller.via == viaFunnel {
		set("Tailscale-Funnel-Request", "?1")
	}
	set("Tailscale-Node-Name", x.who.Node)
	set("Tailscale-Node-Tags", x.who.Tags)
	set("Tailscale-App-Capabilities", x.who.Caps)
	if x.who.Login != "" {
		set("Tailscale-User-Login", x.who.Login)
		set("Tailscale-User-Name", x.who.Name)
		set("Tailscale-User-Profile-Pic", x.who.Picture)
		set("Tailscale-Headers-Info", "https://tailscale.com/s/serve-headers")
	}
}
