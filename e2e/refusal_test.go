//go:build linux

package e2e

import (
	"net/http"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestWhatAsksForAProtectionThatIsNotEnforcedIsForbidden(t *testing.T) {
	const gateway = `{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: edge},
  spec: {gatewayClassName: tailscale, listeners: [{name: http, port: 80, protocol: HTTP}]}}`
	const policy = `{apiVersion: gateway.envoyproxy.io/v1alpha1, kind: SecurityPolicy, metadata: {name: login},
  spec: {targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: admin}], basicAuth: {users: {name: users}}}}`
	s := newWebSite(t, tailnet.Options{})
	a := s.serve(t, gateway, policy, httpRoute("open", ""), httpRoute("admin", ""),
		httpRoute("typo", "tailscale.com/allow: ann@example.com"), httpRoute("verify", `haproxy.org/server-ca: ca`))
	a.WaitProblem(t, exposure.AccessControlNotEnforced)
	b := s.browser(t, a, http1)
	b.get(t, s.plain+"/open", http.StatusOK)
	for _, path := range []string{"/admin", "/typo", "/verify"} {
		b.get(t, s.plain+path, http.StatusForbidden)
	}
}
