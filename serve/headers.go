package serve

import (
	"mime"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
	"github.com/tsappliance/tsappliance/internal/web/match"
)

// These are the header names that no client may set, and the beginnings of more. Apps take them for
// a proxy's word, and CGI makes Proxy the variable HTTP_PROXY.
var (
	reservedNames    = []string{"proxy", "x-scheme"}
	reservedPrefixes = []string{"tailscale-", "x-forwarded-", "forwarded", "x-real-ip", "x-original-"}
)

func isReserved(name string) bool {
	hasPrefix := func(prefix string) bool { return beginsLike(name, prefix) }
	return slices.ContainsFunc(reservedPrefixes, hasPrefix) || spelledLike(name, reservedNames)
}

// spelledLike reports whether a backend might take name for one of names.
func spelledLike(name string, names []string) bool {
	return slices.ContainsFunc(names, func(other string) bool { return len(name) == len(other) && beginsLike(name, other) })
}

// beginsLike ignores case, and takes any punctuation for a hyphen. CGI, PHP and others turn
// Tailscale_User.Login into the same variable as the real header.
func beginsLike(name, prefix string) bool {
	if len(name) < len(prefix) {
		return false
	}
	for i := range len(prefix) {
		if plainByte(name[i]) != plainByte(prefix[i]) {
			return false
		}
	}
	return true
}

func plainByte(c byte) byte {
	if match.IsAlphanumeric(c) {
		return c | 0x20
	}
	return '-'
}

// isHopByHop takes a name in its canonical form.
func isHopByHop(name string) bool {
	switch name {
	case "Connection", "Proxy-Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization",
		"Te", "Trailer", "Transfer-Encoding", "Upgrade":
		return true
	}
	return false
}

// dropNamedByConnection removes the fields that a message says are for one hop.
func dropNamedByConnection(h http.Header) {
	for _, value := range h["Connection"] {
		if value == "keep-alive" { // the usual one, and isHopByHop has it
			continue
		}
		for name := range strings.SplitSeq(value, ",") {
			h.Del(strings.TrimSpace(name))
		}
	}
}

// cleanRequest leaves what the backend may see of a client's header.
func cleanRequest(h http.Header) {
	wantsTrailers := httpguts.HeaderValuesContainsToken(h["Te"], "trailers")
	dropNamedByConnection(h)
	for name := range h {
		if isHopByHop(name) || isReserved(name) {
			delete(h, name)
		}
	}
	if wantsTrailers {
		h["Te"] = []string{"trailers"}
	}
}

func copyAnswerHeader(to, from http.Header) {
	dropNamedByConnection(from)
	for name, values := range from {
		if !isHopByHop(name) {
			to[name] = values
		}
	}
}

// description is the fields that say who is calling, and what they were made from.
type description struct {
	who    exposure.Identity
	host   string
	fields []httpclient.Field
}

// describeCaller returns the fields of `tailscale serve`, two about the node, and those that
// apps expect of ingress-nginx. They must not be changed.
func (x *exchange) describeCaller(host string) []httpclient.Field {
	if last := x.conn.described.Load(); last != nil && last.who == x.who && last.host == host {
		return last.fields
	}
	client := x.caller.addr.Addr().String()
	fields := []httpclient.Field{{Name: "X-Forwarded-Host", Value: host}}
	add := func(name, value string) {
		if value != "" {
			// This encodes control characters too, so a name cannot break out of its header.
			fields = append(fields, httpclient.Field{Name: name, Value: mime.QEncoding.Encode("utf-8", strings.ToValidUTF8(value, "\ufffd"))})
		}
	}
	add("X-Forwarded-For", client)
	add("X-Real-Ip", client)
	add("X-Forwarded-Proto", x.scheme())
	add("X-Forwarded-Scheme", x.scheme())
	add("X-Scheme", x.scheme())
	add("X-Forwarded-Port", strconv.Itoa(int(x.caller.dialled.Port())))
	if x.caller.via == viaFunnel {
		add("Tailscale-Funnel-Request", "?1")
	}
	add("Tailscale-Node-Name", x.who.Node)
	add("Tailscale-Node-Tags", x.who.Tags)
	add("Tailscale-App-Capabilities", x.who.Caps)
	if x.who.Login != "" {
		add("Tailscale-User-Login", x.who.Login)
		add("Tailscale-User-Name", x.who.Name)
		add("Tailscale-User-Profile-Pic", x.who.Picture)
		add("Tailscale-Headers-Info", "https://tailscale.com/s/serve-headers")
	}
	x.conn.described.Store(&description{x.who, host, fields})
	return fields
}

// setAffinityCookie adds the cookie, unless the client has sent that very one.
func setAffinityCookie(h http.Header, want exposure.AffinityCookie, sent, token string) {
	if want.Name == "" || sent == token {
		return
	}
	sameSite := map[string]http.SameSite{"none": http.SameSiteNoneMode, "lax": http.SameSiteLaxMode, "strict": http.SameSiteStrictMode}
	cookie := http.Cookie{
		Name: want.Name, Value: token, Path: want.Path, Domain: want.Domain, MaxAge: want.MaxAge,
		Secure: want.Secure, HttpOnly: true, SameSite: sameSite[want.SameSite],
	}
	h.Add("Set-Cookie", cookie.String())
}
