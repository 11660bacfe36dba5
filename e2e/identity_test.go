//go:build linux

package e2e

import (
	"fmt"
	"maps"
	"net/http"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// spoof makes b claim to be someone else, in several spellings.
func spoof(b *browser) {
	for _, name := range []string{
		"Tailscale-User-Login", "tailscale-user-name", "Tailscale_User_Login", "Tailscale.User.Login",
		"Tailscale-Node-Name", "Tailscale-Node-Tags", "Tailscale-App-Capabilities", "Tailscale-Funnel-Request",
		"X-Forwarded-For", "X_Forwarded_For", "X-Forwarded-Host", "X-Forwarded-Proto", "Forwarded", "X-Real-IP",
	} {
		b.header[name] = []string{"spoofed"}
	}
}

// checkHeaders compares all the headers that the backend gets, but for those
// that any client sends.
func checkHeaders(t *testing.T, b *browser, url string, want map[string]string) error {
	t.Helper()
	got := map[string]string{}
	for name, values := range b.seen(t, url).Header {
		if name != "User-Agent" && name != "Accept-Encoding" {
			got[name] = strings.Join(values, "\n")
		}
	}
	want = maps.Clone(want)
	want["X-Scheme"], want["X-Forwarded-Scheme"] = want["X-Forwarded-Proto"], want["X-Forwarded-Proto"]
	want["X-Request-Id"] = fmt.Sprintf("%32s", got["X-Request-Id"]) // any of that length
	if diff := cmp.Diff(want, got); diff != "" {
		return fmt.Errorf("the headers for %s differ (-want +got):\n%s", url, diff)
	}
	return nil
}

// userHeaders is what the backend is told of the client, over plain HTTP.
func (s *webSite) userHeaders(t *testing.T) map[string]string {
	t.Helper()
	node := s.Tailnet.Node(s.client.Name)
	netmap, err := s.Tailnet.Control.MapResponse(&tailcfg.MapRequest{NodeKey: node.Key})
	lab.Must(t, "ask control for the users", err)
	for _, user := range netmap.UserProfiles {
		if user.ID == node.User {
			return map[string]string{
				"Tailscale-User-Login":       user.LoginName,
				"Tailscale-User-Name":        user.DisplayName,
				"Tailscale-User-Profile-Pic": user.ProfilePicURL,
				"Tailscale-Headers-Info":     "https://tailscale.com/s/serve-headers",
				"Tailscale-Node-Name":        s.client.Name + "." + tailnet.Domain,
				"X-Forwarded-For":            s.client.Node4.String(),
				"X-Forwarded-Host":           s.fqdn,
				"X-Forwarded-Proto":          "http",
				"X-Forwarded-Port":           "80",
				"X-Real-Ip":                  s.client.Node4.String(),
			}
		}
	}
	t.Fatalf("control has no profile of %v", node.User)
	return nil
}

func testIdentityHeaders(t *testing.T, e lab.Engine) {
	s := newWebSiteOn(t, e, tailnet.Options{})
	s.usePebble(t, longLife)
	s.Tailnet.Control.SetGlobalAppCaps(tailcfg.PeerCapMap{
		"example.com/cap/accepted": {`{"role":"admin"}`},
		"example.com/cap/other":    {`{"role":"owner"}`},
	})
	a := s.run(t, "--http", s.toApp(80), "--https", s.toApp(443), "--accept-app-caps", "example.com/cap/accepted,example.com/cap/ungranted")
	waitSettled(t, a)

	for _, proto := range []string{http1, http2} {
		b, want := s.browser(t, a, proto), s.userHeaders(t)
		spoof(b)
		want["Tailscale-App-Capabilities"] = `{"example.com/cap/accepted":[{"role":"admin"}]}`
		lab.Must(t, proto, checkHeaders(t, b, s.plain, want))
		want["X-Forwarded-Proto"], want["X-Forwarded-Port"] = "https", "443"
		lab.Must(t, proto, checkHeaders(t, b, s.secure, want))
	}

	b, want := s.browser(t, a, http1), s.userHeaders(t)
	stream := b.openEvents(t, s.app, s.plain+"/")
	s.Tailnet.Control.SetGlobalAppCaps(nil)
	stream.wantCut(t)
	want["Tailscale-App-Capabilities"] = "{}"
	lab.Must(t, "withdraw the grant", checkHeaders(t, b, s.plain, want))
}

func TestTaggingAPeerTakesEffectOnOpenConnections(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	a := s.run(t, "--http", s.toApp(80))
	keptAlive, streams := s.browser(t, a, http1), s.browser(t, a, http1)
	spoof(keptAlive)
	lab.Must(t, "be a user", checkHeaders(t, keptAlive, s.plain, s.userHeaders(t)))
	stream, ws := streams.openEvents(t, s.app, s.plain+"/"), streams.openWebSocket(t, s.plain+"/")

	node := s.Tailnet.Node(s.client.Name)
	node.Tags = []string{"tag:ci", "tag:prod"}
	s.Tailnet.Control.UpdateNode(node)
	stream.wantCut(t)
	ws.wantCut(t)
	lab.Must(t, "be tagged", checkHeaders(t, keptAlive, s.plain, map[string]string{
		"Tailscale-Node-Name": s.client.Name + "." + tailnet.Domain,
		"Tailscale-Node-Tags": "tag:ci,tag:prod",
		"X-Forwarded-For":     s.client.Node4.String(),
		"X-Forwarded-Host":    s.fqdn,
		"X-Forwarded-Proto":   "http",
		"X-Forwarded-Port":    "80",
		"X-Real-Ip":           s.client.Node4.String(),
	}))
	if dials := keptAlive.dials.Load(); dials != 1 {
		t.Errorf("the requests took %d connections, want one", dials)
	}
	streams.get(t, s.plain, http.StatusOK)
}
