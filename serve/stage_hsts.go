package serve

import (
	"cmp"
	"net/http"
)

// hstsStage tells a browser to keep to HTTPS. It cannot be taken back, so it is said only where port 80 says the same.
type hstsStage struct{ passes }

func (hstsStage) editAnswer(x *exchange, h http.Header) {
	if x.tls && x.server.table.Load().siteOf(x.caller).redirectsToHTTPS(x) {
		h["Strict-Transport-Security"] = []string{x.route.Filters.Edits.HSTS}
	}
}

func (s *site) redirectsToHTTPS(x *exchange) bool {
	l := s.listeners[httpPort]
	if l == nil || l.TLS {
		return false
	}
	h := l.hostFor(x.fullHost)
	if h == nil {
		return false
	}
	rule := h.router.Find(x.fullHost, x.path, cmp.Or(x.asked, unknownRequest))
	return rule != nil && rule.LeadsToHTTPS()
}
