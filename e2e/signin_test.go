//go:build linux

package e2e

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// startOAuth2Proxy runs the real one beside a provider, and returns their address, which the client can reach too.
func (s *webSite) startOAuth2Proxy(t *testing.T, host string) netip.Addr {
	provider := s.Outsider(t)
	addr := at(provider.IPv4, 5556).String()
	lab.NewContainer(t, provider, lab.SignIn(t), lab.Nobody).Exec(t, "sso", addr, "client", "secret")
	lab.WaitFor(t, "the provider", func() error {
		_, _, err := provider.Get(t.Context(), "http://"+addr+"/oidc/.well-known/openid-configuration")
		return err
	})
	lab.NewContainer(t, provider, lab.SignIn(t), lab.Nobody).Exec(t, "oauth2-proxy", "--http-address=0.0.0.0:4180", "--provider=oidc",
		"--oidc-issuer-url=http://"+addr+"/oidc", "--client-id=client", "--client-secret=secret", "--email-domain=*", "--reverse-proxy",
		"--cookie-secret="+strings.Repeat("k", 32), "--cookie-domain=.example.com", "--whitelist-domain=.example.com",
		"--redirect-url=https://"+host+"/oauth2/callback", "--set-xauthrequest", "--skip-provider-button")
	lab.WaitFor(t, "oauth2-proxy", func() error {
		_, _, err := provider.Get(t.Context(), "http://127.0.0.1:4180/ping")
		return err
	})
	s.pod.WriteFile(t, manifestDir+"/sso.yaml", fmt.Sprintf(`
{apiVersion: v1, kind: Service, metadata: {name: sso, namespace: auth}, spec: {clusterIP: %s, ports: [{port: 4180}]}}
---
{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: sso, namespace: auth}, spec: {tls: [{hosts: [%s]}],
  rules: [{host: %[2]s, http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: sso, port: {number: 4180}}}}]}}]}}`, provider.IPv4, host))
	return provider.IPv4
}

func TestABrowserSignsInThroughOAuth2Proxy(t *testing.T) {
	for _, mode := range []string{"a shared node", "a node for each app"} {
		t.Run(mode, func(t *testing.T) {
			const nginx, sso, wiki = "nginx.ingress.kubernetes.io/", "sso.example.com", "wiki.example.com"
			s, ca := newSiteWithoutHTTPS(t)
			s.putPair(t, ca, "all", "*.example.com")
			s.write(t, ingress{name: "wiki", host: wiki, tls: "{hosts: [" + wiki + "]}", paths: []string{"/"}, annotations: strings.Join([]string{
				nginx + `auth-url: "https://sso.example.com/oauth2/auth"`,
				nginx + `auth-signin: "https://sso.example.com/oauth2/start?rd=$scheme://$http_host$escaped_request_uri"`,
				nginx + "auth-response-headers: X-Auth-Request-Email",
				nginx + `auth-snippet: "proxy_set_header X-Forwarded-Host $http_host;"`,
				nginx + `auth-cache-key: "$cookie__oauth2_proxy"`,
			}, ", ")}.yaml())
			provider := s.startOAuth2Proxy(t, sso)
			flags := append(pairFlags("all"), "--resolve-interval=100ms")
			var names map[string]netip.Addr
			if mode == "a shared node" {
				a := s.run(t, append(flags, "-f", manifestDir)...)
				names = map[string]netip.Addr{sso: a.Node4, wiki: a.Node4}
			} else {
				addrs := s.startNodes(t, flags...).WaitNodes(t, "sso", "wiki")
				names = map[string]netip.Addr{sso: addrs["sso"], wiki: addrs["wiki"]}
			}

			// The service is another namespace's, so it is not asked until its name leads to it.
			plain := s.browserAt(t, names[wiki], http1)
			plain.waitGet(t, "https://"+wiki+"/", http.StatusInternalServerError)
			s.DNS.Set(sso, names[sso])
			plain.header.Set("X-Auth-Request-Email", "forged@example.com")
			plain.waitGet(t, "https://"+wiki+"/", http.StatusFound)
			s.browserAt(t, names[sso], http1).waitGet(t, "https://"+sso+"/ping", http.StatusOK)

			names[provider.String()] = provider
			browser := s.client.ChromiumWith(t, names, "--ignore-certificate-errors")
			const page = "https://" + wiki + "/a%20page?x=1&y=2"
			browser.Open(t, page)
			where, text := browser.Eval(t, "location.href"), browser.Eval(t, "document.body.innerText")
			if where != page || !strings.Contains(text, "jane.doe@example.com") {
				t.Errorf("after signing in, the browser is at %s and shows %s", where, text)
			}
		})
	}
}
