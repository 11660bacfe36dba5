package admin

import (
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/admin/page"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// forTailnet serves the page and nothing else. Only the callers whom a Plan admits can reach it.
func (s *Server) forTailnet() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+page.AssetPrefix, page.ServeAsset)
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) { s.drawPage(w, r, exposure.Problem.WithoutLoginURL) })
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !s.opts.Snapshot().isHomeName(hostOf(r)) { // a web page could lead its own name here
			http.Error(w, "open this page by the node's name or address", http.StatusMisdirectedRequest)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

func (s Snapshot) isHomeName(host string) bool {
	host = strings.ToLower(strings.TrimSuffix(host, "."))
	if _, err := netip.ParseAddr(host); err == nil {
		return true
	}
	return slices.ContainsFunc(s.Nodes, func(n Node) bool {
		return n.Object == exposure.Home && (host == n.Plan.FQDN || slices.Contains(n.Plan.Aliases, host))
	})
}
