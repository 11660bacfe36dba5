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
	"golang.org/x/time/rate"

	"github.com/tsappliance/tsappliance/internal/web/auth"
)

var (
	refusedNoIdentity = refusal{"no_identity", http.StatusForbidden,
		"the caller has no identity on the tailnet; call from a node of it, and not through a subnet router"}
	refusedBadGrant = refusal{"bad_grant", http.StatusForbidden,
		"a grant of tailscale.com/cap/kubernetes cannot be read; mend it in the tailnet's policy"}
	refusedRecorder = refusal{"recorder_required", http.StatusForbidden,
		"a grant of tailscale.com/cap/kubernetes has enforceRecorder, and this proxy records no sessions"}
	refusedForeignPage = refusal{"foreign_page", http.StatusForbidden, "a page of another site may not call the Kubernetes API"}
)

// kubeAPIStage finds out who the caller is to a Kubernetes API server, and makes the request as that user.
type kubeAPIStage struct {
	passes
	// grantLog spaces the lines about the tailnet's policy.
	grantLog rate.Sometimes
}

func (b builder) kubeAPIStage(r *route) stage {
	if r.Filters.KubeAPI == nil {
		return nil
	}
	return kept(b, r, &kubeAPIStage{grantLog: rate.Sometimes{Interval: b.failureLog.Interval}})
}

// capsAtNode is for a request to a VIP. The operator's proxy reads the grants at its node's own
// address, so that is where policies have them, a demand for a recorder included.
func (x *exchange) capsAtNode() (caps string, known bool) {
	client, own := x.caller.addr.Addr(), x.server.table.Load().plan.Addrs
	i := slices.IndexFunc(own, func(addr netip.Addr) bool { return addr.Is4() == client.Is4() })
	if x.caller.via != viaTailnet || i < 0 || own[i] == x.caller.dialled.Addr() {
		return "", true
	}
	atNode, known := x.server.opts.Identify(client, own[i], x.route.Filters.AppCaps)
	return atNode.Caps, known
}

func (*kubeAPIStage) stillHolds(x *exchange) bool {
	caps, known := x.capsAtNode()
	return known && caps == x.nodeCaps
}

func (k *kubeAPIStage) admit(x *exchange, r *http.Request) refusal {
	var known bool
	x.nodeCaps, known = x.capsAtNode()
	if !known {
		return refusedUnknownPeer
	}
	if x.route.Filters.KubeAPI.Impersonate && isForgedByWebPage(r) {
		return refusedForeignPage
	}
	who := x.who
	who.NodeCaps = x.nodeCaps
	user, err := auth.KubeUserOf(who)
	switch {
	case err == nil:
		x.kubeUser = &user
		return admitted
	case errors.Is(err, auth.ErrRecorder):
		return refusedRecorder
	case errors.Is(err, auth.ErrBadGrant):
		k.grantLog.Do(func() {
			x.server.log.Warn("a caller of the Kubernetes API is refused; mend the grant in the tailnet's policy",
				zap.String("node", x.who.Node), zap.Error(err))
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

// editRequest replaces the caller's credentials with ours and its identity, if the rule impersonates.
func (*kubeAPIStage) editRequest(x *exchange) {
	if !x.route.Filters.KubeAPI.Impersonate {
		return
	}
	h := x.call.Request.Header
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
