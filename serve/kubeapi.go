package serve

import (
	"errors"
	"maps"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/auth"
)

// withNodeCaps is for a request to a VIP. The operator's proxy reads the grants at its node's own
// address, so that is where policies have them, a demand for a recorder included.
func (s *Server) withNodeCaps(x *exchange, who exposure.Identity) (_ exposure.Identity, known bool) {
	client, own := x.caller.addr.Addr(), s.table.Load().plan.Addrs
	i := slices.IndexFunc(own, func(addr netip.Addr) bool { return addr.Is4() == client.Is4() })
	if i < 0 || own[i] == x.caller.dialled.Addr() {
		return who, true
	}
	atNode, known := s.opts.Identify(client, own[i], x.route.Filters.AppCaps)
	who.NodeCaps = atNode.Caps
	return who, known
}

// admitToKubeAPI finds out whom the request is to be made as.
func (s *Server) admitToKubeAPI(x *exchange, r *http.Request) refusal {
	if x.route.Filters.KubeAPI.Impersonate && isForgedByWebPage(r) {
		return refusedForeignPage
	}
	user, err := auth.KubeUserOf(x.who)
	switch {
	case err == nil:
		x.kubeUser = &user
		return admitted
	case errors.Is(err, auth.ErrRecorder):
		return refusedRecorder
	case errors.Is(err, auth.ErrBadGrant):
		s.grantLog.Do(func() {
			s.log.Warn("a caller of the Kubernetes API is refused; mend the grant in the tailnet's policy", zap.String("node", x.who.Node), zap.Error(err))
		})
		return refusedBadGrant
	}
	return refusedNoIdentity
}

// isForgedByWebPage reports whether a browser sent r for a page of another site. A caller's identity
// goes with every request of its machine: forms, images, reports and WebSockets included.
func isForgedByWebPage(r *http.Request) bool {
	origin := r.Header.Get("Origin")
	if origin == "" {
		return slices.Contains([]string{"cross-site", "same-site"}, r.Header.Get("Sec-Fetch-Site"))
	}
	page, err := url.Parse(origin)
	if err != nil {
		return true
	}
	addr, _ := netip.ParseAddr(page.Hostname()) // a name gives no address
	isDesktopApp := addr.IsLoopback() || page.Hostname() == "localhost" || page.Scheme == "file"
	return !isDesktopApp && !strings.EqualFold(strings.TrimSuffix(page.Host, ":443"), strings.TrimSuffix(r.Host, ":443"))
}

// impersonate comes after every other change, so that nothing can take its fields away again.
func (x *exchange) impersonate(h http.Header) {
	maps.DeleteFunc(h, func(name string, _ []string) bool {
		return name == "Authorization" || strings.HasPrefix(name, "Impersonate-")
	})
	if token := x.route.Filters.KubeAPI.Token; token != "" {
		h.Set("Authorization", "Bearer "+token)
	}
	h.Set("Impersonate-User", x.kubeUser.Name)
	for _, group := range x.kubeUser.Groups {
		h.Add("Impersonate-Group", group)
	}
}
