package dev

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/scratch"
)

// authority stands in for the tailnet's certificates, and for missing Secrets.
type authority struct {
	*pki.Authority
	file string // the root, for curl
}

func newAuthority() (*authority, error) {
	ca, err := pki.NewAuthority("tsappliance dev")
	if err != nil {
		return nil, err
	}
	dir, err := scratch.Dir()
	if err != nil {
		return nil, err
	}
	a := &authority{ca, filepath.Join(dir, "ca.pem")}
	return a, os.WriteFile(a.file, ca.PEM(), 0o600)
}

func (a *authority) close() { _ = os.RemoveAll(filepath.Dir(a.file)) }

func (a *authority) issue(_ context.Context, name string, _ time.Duration) (certPEM, keyPEM []byte, err error) {
	cert, err := a.Issue(time.Now().AddDate(0, 3, 0), name)
	return cert.CertPEM, cert.KeyPEM, err
}

// fillIn certifies the user's own hosts that have no Secret, as those which
// cert-manager would serve in a cluster do not.
func (a *authority) fillIn(spec exposure.Spec) exposure.Spec {
	spec.Sites = slices.Clone(spec.Sites)
	for i := range spec.Sites {
		spec.Sites[i].Certificates = a.certify(spec.Sites[i].Certificates)
	}
	return spec
}

func (a *authority) certify(asked []exposure.Certificate) []exposure.Certificate {
	certificates, made := slices.Clone(asked), map[string]exposure.KeyPair{}
	for i, cert := range asked {
		if _, isTailnet := exposure.TailnetLabel(cert.Host); isTailnet || cert.Host == exposure.NodeHost || cert.Pair != (exposure.KeyPair{}) {
			continue
		}
		if _, ok := made[cert.Host]; !ok {
			certPEM, keyPEM, _ := a.issue(context.Background(), cert.Host, 0) // without them, the Problem stands
			made[cert.Host] = exposure.KeyPair{Cert: string(certPEM), Key: string(keyPEM)}
		}
		certificates[i].Pair = made[cert.Host]
	}
	return certificates
}

// exampleURLs returns a URL for each of the first rules that lead to a backend.
func exampleURLs(t target) (urls []url.URL) {
	const most = 20
	l := t.web
	for _, r := range l.Rules {
		u := url.URL{Scheme: "http", Host: strings.Replace(cmp.Or(r.Host, t.site.DefaultHost()), "*", "any", 1), Path: cmp.Or(r.Match.Path, "/")}
		if r.Match.Kind == exposure.Pattern {
			continue
		} else if l.TLS {
			u.Scheme = "https"
		}
		if r.Action.Reply() == "" && (!l.TLS || t.site.Certified(u.Host)) && len(urls) < most && !slices.Contains(urls, u) {
			urls = append(urls, u)
		}
	}
	return urls
}

func (d *demo) printCurls(w io.Writer, t target, at netip.AddrPort) {
	urls := exampleURLs(t)
	if len(urls) == 0 {
		console.Fprintf(w, "  curl -i --connect-to ::%s http://%s/\n", at, t.site.DefaultHost())
	}
	for _, u := range urls {
		trust := ""
		if t.web.TLS {
			trust = " --cacert " + d.ca.file
		}
		// The URL comes from a manifest, and is pasted into a shell.
		console.Fprintf(w, "  curl%s --connect-to ::%s '%s'\n", trust, at, strings.ReplaceAll(u.String(), "'", "%27"))
	}
}

// checkURL passes on any answer but the two that say the backend gave none.
func (d *demo) checkURL(ctx context.Context, dst netip.AddrPort, u url.URL) (string, error) {
	roots := d.ca.Pool()
	for _, plan := range d.plans {
		for _, site := range plan.Sites() {
			for _, pair := range site.Certificates {
				roots.AppendCertsFromPEM([]byte(pair.Cert))
			}
		}
	}
	transport := &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots},
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return d.client.Dial(ctx, "tcp", dst) },
	}
	resp, err := transport.RoundTrip((&http.Request{Method: http.MethodGet, URL: &u, Header: http.Header{}}).WithContext(ctx))
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusBadGateway || resp.StatusCode == http.StatusServiceUnavailable {
		return "", errors.New(resp.Status)
	}
	return resp.Status, nil
}
