//go:build linux

package e2e

import (
	"fmt"
	"net/http"
	"syscall"
	"testing"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const tailnetGateway = `{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: edge}, spec: {gatewayClassName: tailscale, listeners: [
  {name: http, port: 80, protocol: HTTP},
  {name: https, port: 443, protocol: HTTPS, tls: {options: {tsappliance.io/certificate: tailnet}}}]}}`

// httpRoute leads /NAME to the Service "app".
func httpRoute(name, annotations string) string {
	return fmt.Sprintf(`{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {name: %s, annotations: {%s}},
  spec: {parentRefs: [{name: edge}], rules: [{matches: [{path: {value: /%[1]s}}], backendRefs: [{name: app, port: %[3]d}]}]}}`, name, annotations, appPort)
}

func TestGatewayHasTheTailnetsCertificateIdentityAndFunnel(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	const publish = `tailscale.com/funnel: "true"`
	login := s.userHeaders(t)["Tailscale-User-Login"]
	a := s.serve(t, tailnetGateway, httpRoute("private", ""), httpRoute("public", publish), httpRoute("mine", publish+", tsappliance.io/allow: "+login))
	waitSettled(t, a)
	inside, outside := s.browser(t, a, http2), newBrowser(t, s.funnel(a), s.roots, http1)
	spoof(inside)
	if got := inside.seen(t, s.secure+"/mine").Header.Get("Tailscale-User-Login"); got != login {
		t.Errorf("the backend is told of %q, want %q", got, login)
	}
	inside.get(t, s.secure+"/private", http.StatusOK)
	outside.waitGet(t, s.secure+"/public", http.StatusOK)
	outside.get(t, s.secure+"/private", http.StatusNotFound)
	outside.header.Set("Tailscale-User-Login", login)
	outside.get(t, s.secure+"/mine", http.StatusForbidden)
}

func TestAudienceFollowsTheManifestsAndTheTailnet(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	s.Tailnet.Control.SetGlobalAppCaps(tailcfg.PeerCapMap{"example.com/cap/admin": {`{}`}})
	login := s.userHeaders(t)["Tailscale-User-Login"]
	manifests := func(readers string) []string {
		return []string{
			ingress{name: "open", paths: []string{"/"}}.yaml(),
			ingress{name: "read", annotations: fmt.Sprintf("tsappliance.io/allow: %q", readers), paths: []string{"/read"}}.yaml(),
			ingress{name: "admin", annotations: `tsappliance.io/allow: "cap:example.com/cap/admin"`, paths: []string{"/admin"}}.yaml(),
		}
	}
	a := s.serve(t, manifests("tag:ci, "+login)...)
	b := s.browser(t, a, http1)
	open, read, admin := b.openEvents(t, s.app, s.plain+"/"), b.openWebSocket(t, s.plain+"/read"), b.openEvents(t, s.app, s.plain+"/admin")

	s.write(t, manifests("tag:ci")...)
	read.wantCut(t)
	b.get(t, s.plain+"/read", http.StatusForbidden)
	admin.pass(t, "after the edit")

	s.Tailnet.Control.SetGlobalAppCaps(nil)
	admin.wantCut(t)
	b.get(t, s.plain+"/admin", http.StatusForbidden)
	open.pass(t, "after both")
}

func testSourceRanges(t *testing.T, e lab.Engine) {
	service := func(ranges string) string {
		return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: echo}, spec: {type: LoadBalancer, loadBalancerClass: tailscale,
  clusterIP: BACKEND, loadBalancerSourceRanges: [%s], ports: [{name: tcp, port: 7}, {name: udp, port: 7, protocol: UDP}]}}`, ranges)
	}
	s := newWebSiteOn(t, e, tailnet.Options{})
	serveEcho(t, s.backend, 7)
	a := s.serve(t, service(s.client.Node4.String()+"/32"))
	conn := openEcho(t, s.client, "tcp", at(a.Node4, 7))
	openEcho(t, s.client, "udp", at(a.Node4, 7))
	wantRefused(t, s.client, "tcp", at(a.Node6, 7))

	s.write(t, service("100.99.0.0/16"))
	wantReadError(t, conn, syscall.ECONNRESET)
	wantRefused(t, s.client, "tcp", at(a.Node4, 7))
	wantRefused(t, s.client, "udp", at(a.Node4, 7))
}
