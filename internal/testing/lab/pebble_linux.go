package lab

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/pki"
)

const (
	proxyPort      = 13000
	acmePort       = 14000
	managementPort = 15000
)

// Pebble is Let's Encrypt's test authority, on the LAN. It really validates
// challenges, against the lab's DNS.
type Pebble struct {
	// Roots verifies the certificates that it issues.
	Roots    *x509.CertPool
	RootsPEM string

	host    *Host
	process *Process
	// ca signs the certificate of its own API.
	ca *pki.Authority
	// limitEnds is in Unix nanoseconds.
	limitEnds, refused atomic.Int64
}

// Pebble starts an authority whose certificates are valid for lifetime.
func (l *Lab) Pebble(t testing.TB, lifetime time.Duration) *Pebble {
	t.Helper()
	return l.newHost(t, "pebble", l.lan).ServePebble(t, l.DNS, lifetime)
}

// ServePebble starts one on h, that looks for its challenges in dns.
func (h *Host) ServePebble(t testing.TB, dns *DNS, lifetime time.Duration) *Pebble {
	t.Helper()
	return h.servePebble(t, dns.addr, lifetime)
}

func (h *Host) servePebble(t testing.TB, dns netip.Addr, lifetime time.Duration) *Pebble {
	t.Helper()
	bin, err := pebbleDir()
	Must(t, "build pebble", err)
	p := &Pebble{Roots: x509.NewCertPool(), host: h}
	p.ca, err = pki.NewAuthority("pebble's API")
	Must(t, "make an authority", err)
	cert, err := p.ca.Issue(time.Now().AddDate(0, 0, 1), p.host.IPv4.String())
	Must(t, "certify pebble", err)

	c := NewContainer(t, p.host, bin, Nobody)
	c.Env = []string{"PEBBLE_VA_NOSLEEP=1", "PEBBLE_WFE_NONCEREJECT=0", "PEBBLE_AUTHZREUSE=0"}
	c.WriteFile(t, "/cert.pem", string(cert.CertPEM))
	c.WriteFile(t, "/key.pem", string(cert.KeyPEM))
	c.WriteFile(t, "/pebble.json", fmt.Sprintf(`{"pebble": {
		"listenAddress": ":%d", "managementListenAddress": ":%d",
		"certificate": "/cert.pem", "privateKey": "/key.pem", "keyAlgorithm": "ecdsa",
		"retryAfter": {"authz": 1, "order": 1},
		"profiles": {"default": {"validityPeriod": %d}}
	}}`, acmePort, managementPort, int(lifetime.Seconds())))
	p.process = c.Exec(t, "pebble", "-config", "/pebble.json", "-dnsserver", netip.AddrPortFrom(dns, 53).String())

	WaitFor(t, "pebble to start", func() error {
		root, rootErr := p.get(t, managementPort, "/roots/0")
		_, err := p.get(t, acmePort, "/dir")
		p.RootsPEM = string(root)
		if err = errors.Join(err, rootErr); err == nil && !p.Roots.AppendCertsFromPEM(root) {
			err = fmt.Errorf("the root is %q", root)
		}
		return err
	})
	p.serveProxy(t, cert.TLS)
	return p
}

// serveProxy adds the order's URL to the answer that finalizes it. Let's Encrypt
// sends that and Tailscale's client needs it, but pebble leaves it out.
func (p *Pebble) serveProxy(t testing.TB, cert tls.Certificate) {
	t.Helper()
	proxy := &httputil.ReverseProxy{
		Transport: p.transport(),
		ErrorLog:  log.New(&p.process.Stderr, "", 0),
		// Pebble makes its URLs from the Host, which stays the proxy's.
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "https", netip.AddrPortFrom(p.host.IPv4, acmePort).String()
		},
		ModifyResponse: func(resp *http.Response) error {
			if id, ok := strings.CutPrefix(resp.Request.URL.Path, "/finalize-order/"); ok {
				resp.Header.Set("Location", p.url(proxyPort, "/my-order/"+id))
			}
			return nil
		},
	}
	srv := &http.Server{Handler: p.limited(proxy), ReadHeaderTimeout: Patience, ErrorLog: proxy.ErrorLog}
	ln := tls.NewListener(p.host.ListenTCP(t, proxyPort), &tls.Config{Certificates: []tls.Certificate{cert}})
	var wg sync.WaitGroup
	wg.Go(func() { _ = srv.Serve(ln) }) // ends with Close
	t.Cleanup(func() {
		Must(t, "close pebble's proxy", srv.Close())
		wg.Wait()
	})
}

// LimitOrders answers each new order with 429 for a time, as Let's Encrypt does at a rate limit.
func (p *Pebble) LimitOrders(d time.Duration) { p.limitEnds.Store(time.Now().Add(d).UnixNano()) }

// Refused counts the orders that LimitOrders has turned down.
func (p *Pebble) Refused() int { return int(p.refused.Load()) }

func (p *Pebble) limited(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		left := time.Until(time.Unix(0, p.limitEnds.Load()))
		if r.URL.Path != "/order-plz" || left <= 0 {
			next.ServeHTTP(w, r)
			return
		}
		p.refused.Add(1)
		w.Header().Set("Retry-After", fmt.Sprint(int(left.Seconds())+1))
		http.Error(w, `{"type": "urn:ietf:params:acme:error:rateLimited", "detail": "too many certificates"}`, http.StatusTooManyRequests)
	})
}

// Serve makes the processes that pod starts from now on order from p.
func (p *Pebble) Serve(t testing.TB, pod *Pod) {
	t.Helper()
	pod.WriteFile(t, "/pebble.pem", p.TrustPEM())
	pod.Env = append(pod.Env, p.Env("/pebble.pem")...)
}

// TrustPEM verifies both its API and the certificates that it issues.
func (p *Pebble) TrustPEM() string { return string(p.ca.PEM()) + p.RootsPEM }

// Env makes a node order from p, given a file that holds TrustPEM.
func (p *Pebble) Env(trustFile string) []string {
	return []string{"SSL_CERT_FILE=" + trustFile, "TS_DEBUG_ACME_DIRECTORY_URL=" + p.url(proxyPort, "/dir")}
}

// Orders counts the orders placed so far.
func (p *Pebble) Orders() int { return strings.Count(p.process.Stdout.String(), "Added order ") }

// Accounts counts the accounts made so far.
func (p *Pebble) Accounts() int {
	return strings.Count(p.process.Stdout.String(), " accounts in memory")
}

func (p *Pebble) url(port uint16, path string) string {
	return "https://" + netip.AddrPortFrom(p.host.IPv4, port).String() + path
}

func (p *Pebble) transport() *http.Transport {
	return &http.Transport{DialContext: p.host.DialContext, DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: p.ca.Pool()}}
}

func (p *Pebble) get(t testing.TB, port uint16, path string) ([]byte, error) {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, p.url(port, path), nil)
	if err != nil {
		return nil, err
	}
	client := http.Client{Timeout: Patience, Transport: p.transport()}
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	body, err := io.ReadAll(resp.Body)
	return body, errors.Join(err, resp.Body.Close())
}
