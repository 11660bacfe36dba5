//go:build linux

package e2e

import (
	"net/http"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestAPolicyGuardsItsPlaceOnEveryPort(t *testing.T) {
	s, ca := newSiteWithoutHTTPS(t)
	s.putPair(t, ca, "all", "*.example.com")
	const nginx, onlyAnn = "nginx.ingress.kubernetes.io/", "tsappliance.io/allow: ann@example.com"
	const ownLogin = nginx + `auth-url: "https://$host/oauth2/auth"`
	root, admin := []string{"/"}, []string{"/admin"}
	secure := func(host string) string { return "{hosts: [" + host + "]}" }
	s.write(t,
		ingress{name: "a", host: "a.example.com", paths: root}.yaml(),
		ingress{name: "a-admin", host: "a.example.com", paths: admin, annotations: onlyAnn, tls: secure("a.example.com")}.yaml(),
		ingress{name: "b", host: "b.example.com", paths: []string{`"/?(.*)"`}, annotations: nginx + "rewrite-target: /$1"}.yaml(),
		ingress{name: "b-admin", host: "b.example.com", paths: admin, annotations: onlyAnn}.yaml(),
		ingress{name: "c", host: "c.example.com", paths: root}.yaml(),
		ingress{name: "c-admin", host: "c.example.com", paths: admin, annotations: ownLogin}.yaml(),
		ingress{name: "d", host: "d.example.com", paths: root, annotations: nginx + `ssl-passthrough: "true"`}.yaml(),
		ingress{name: "d-admin", host: "d.example.com", paths: admin, annotations: onlyAnn}.yaml(),
		// Its login is only on port 443, where the app stands in for a service that admits all.
		ingress{name: "e-admin", host: "e.example.com", paths: admin, annotations: ownLogin}.yaml(),
		ingress{name: "e-login", host: "e.example.com", paths: []string{"/oauth2"}, tls: secure("e.example.com")}.yaml())
	a := s.run(t, append(pairFlags("all"), "-f", manifestDir)...)
	a.WaitProblem(t, exposure.Guarded)
	a.WaitProblem(t, exposure.InvalidPolicy)
	b := s.browser(t, a, http1)
	b.waitGet(t, "http://a.example.com/", http.StatusOK)
	for url, want := range map[string]int{
		"http://a.example.com/admin":    http.StatusForbidden,
		"https://a.example.com/Admin":   http.StatusForbidden,
		"http://b.example.com/x":        http.StatusOK,
		"http://b.example.com/admin/x":  http.StatusForbidden,
		"http://c.example.com/admin":    http.StatusInternalServerError,
		"https://d.example.com/admin/x": http.StatusForbidden,
		"http://e.example.com/admin":    http.StatusOK,
	} {
		b.get(t, url, want)
	}
}
