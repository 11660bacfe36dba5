package serve

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// supplied returns one certificate for some names, as --tls-cert gives it.
func supplied(t *testing.T, names ...string) exposure.Supplied {
	t.Helper()
	ca, err := pki.NewAuthority("test")
	must(t, err)
	cert, err := ca.Issue(time.Now().Add(time.Hour), names...)
	must(t, err)
	return exposure.Supplied{Pair: exposure.KeyPair{Cert: string(cert.CertPEM), Key: string(cert.KeyPEM)}, Names: names}
}

func tlsSecret(t *testing.T, name string, hosts ...string) string {
	pair, encode := supplied(t, hosts...).Pair, base64.StdEncoding.EncodeToString
	return fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: %s}, data: {tls.crt: %s, tls.key: %s}}",
		name, encode([]byte(pair.Cert)), encode([]byte(pair.Key)))
}

// redirectOf returns where a request is sent, or else its status.
func (r *rig) redirectOf(host string) string {
	c := r.dial(viaTailnet)
	c.send("GET /a?b HTTP/1.1\r\nHost: " + host + "\r\n\r\n")
	a := c.answer()
	return cmp.Or(strings.TrimSuffix(a.header.Get("Location"), "/a?b"), fmt.Sprint(a.code))
}

func TestARedirectLeadsOnlyToANameWithACertificate(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	const operators, nginxs = "tailscale.com/http-redirect: 'true'", "nginx.ingress.kubernetes.io/ssl-redirect: 'true'"
	secure := func(name, annotation, tls string) string {
		return fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %s, annotations: {%s}},
  spec: {tls: [%s], defaultBackend: {service: {name: app, port: {number: 80}}}}}`, name, annotation, tls)
	}
	gateway := func(listeners string) string {
		redirect := httpRoute("up", "", "filters: [{type: RequestRedirect, requestRedirect: {scheme: https}}]")
		redirect = strings.Replace(redirect, "{name: edge}", "{name: edge, sectionName: http}", 1)
		return strings.Replace(plainGateway, "listeners: [", "listeners: ["+listeners+", ", 1) + "\n---\n" + redirect
	}
	const (
		short, own     = "{hosts: [web]}", "{hosts: [" + appHost + "], secretName: own}"
		https          = "name: https, protocol: HTTPS, port: 443"
		toNode, toOwn  = "https://" + fqdn, "https://" + appHost
		nowhere        = "503"
		tailnetsOption = ", tls: {options: {tsappliance.io/certificate: tailnet}}"
	)
	common := []string{r.service("app", reporter("app")), tlsSecret(t, "own", appHost), tlsSecret(t, "bare", "web")}
	pending := exposure.Facts{Grants: exposure.Grants{CertDomains: []string{fqdn}}}
	issued := pending
	issued.Issued = map[string]exposure.Issued{fqdn: {Pair: supplied(t, fqdn).Pair}}
	for name, c := range map[string]struct {
		// With no manifest, the Spec is that of --https 443.
		manifest string
		flag     bool
		tlsCert  []string
		// The zero value is a tailnet that issues no certificates.
		facts      exposure.Facts
		host, want string
	}{
		"issued":                      {manifest: secure("a", operators, short), facts: issued, want: toNode},
		"pending":                     {manifest: secure("a", operators, short), facts: pending, want: nowhere},
		"never issued":                {manifest: secure("a", operators, short), want: nowhere},
		"never issued, in full":       {manifest: secure("a", nginxs, short), host: fqdn, want: nowhere},
		"the node's from a file":      {manifest: secure("a", nginxs, short), tlsCert: []string{"*.tail.ts.net"}, want: toNode},
		"own host":                    {manifest: secure("a", nginxs, own), want: toOwn},
		"own host, by the flag":       {manifest: secure("a", "", own), flag: true, want: toOwn},
		"own host, by address":        {manifest: secure("a", operators, own), host: "100.64.0.1", want: toOwn},
		"own host beside the node's":  {manifest: secure("a", nginxs, short+","+own), want: toOwn},
		"own host without its Secret": {manifest: secure("a", nginxs, "{hosts: ["+appHost+"]}"), facts: issued, host: appHost, want: nowhere},
		"another object's host":       {manifest: secure("a", nginxs, short) + "\n---\n" + secure("b", nginxs, own), want: nowhere},
		"another object's node name":  {manifest: secure("a", nginxs, own) + "\n---\n" + secure("b", "", short), facts: issued, host: "100.64.0.1", want: toOwn},
		"a Secret for another name":   {manifest: secure("a", nginxs, "{hosts: [web], secretName: own}"), want: nowhere},
		"a Secret for the short name": {manifest: secure("a", nginxs, "{hosts: [web], secretName: bare}"), want: "https://web"},
		"a file for other hosts":      {manifest: secure("a", nginxs, short), tlsCert: []string{appHost}, want: nowhere},
		"passthrough":                 {manifest: ingress("a", "/", "app", "ssl-passthrough=true"), host: appHost, want: toOwn},

		"flags, issued":         {facts: issued, want: toNode},
		"flags, pending":        {facts: pending, want: nowhere},
		"flags, one name":       {tlsCert: []string{appHost}, want: toOwn},
		"flags, a whole domain": {tlsCert: []string{"example.com", "*.example.com"}, want: nowhere},

		"Gateway, issued":       {manifest: gateway("{" + https + tailnetsOption + "}"), facts: issued, want: toNode},
		"Gateway, pending":      {manifest: gateway("{" + https + tailnetsOption + "}"), facts: pending, want: nowhere},
		"Gateway, a Secret":     {manifest: gateway("{" + https + ", tls: {certificateRefs: [{name: own}]}}"), want: toOwn},
		"Gateway, a file":       {manifest: gateway("{" + https + ", hostname: " + appHost + "}"), tlsCert: []string{"*.example.com"}, want: toOwn},
		"Gateway, another host": {manifest: gateway("{" + https + tailnetsOption + "}"), host: "other.test", want: "https://other.test"},
	} {
		opts := manifest.Options{HasCertificateFiles: c.tlsCert != nil, Placement: exposure.Placement{HTTPRedirect: c.flag}}
		spec := r.translate(opts, append(common, c.manifest)...)
		if c.manifest == "" {
			all := exposure.Rule{Match: exposure.Match{Kind: exposure.Prefix, Path: "/"}, Action: exposure.Respond{Text: "secret"}}
			spec.Expose(exposure.Site{
				Listeners:    []exposure.Listener{{Port: 443, Kind: exposure.KindHTTPS, Rules: []exposure.Rule{all}}},
				Certificates: []exposure.Certificate{{Host: exposure.NodeHost}},
			})
			spec.RedirectToHTTPS(exposure.Origin{})
		}
		if c.tlsCert != nil {
			spec.Supplied = []exposure.Supplied{supplied(t, c.tlsCert...)}
		}
		problems := r.compile(80, spec, c.facts)
		if got := r.redirectOf(cmp.Or(c.host, "web")); got != c.want {
			t.Errorf("%s: got %s, want %s; the Problems are %s", name, got, c.want, problems)
		}
	}
}
