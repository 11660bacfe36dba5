//go:build linux

package fault

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/soak"
)

// hoard opens up to n flows to each address, and keeps those that it gets until release.
func hoard(t *testing.T, from *lab.Client, n int, network string, to ...netip.AddrPort) (release func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	const atOnce = 20
	for _, addr := range to {
		for range atOnce {
			wg.Go(func() {
				for i := 0; i < n/atOnce && ctx.Err() == nil; i++ {
					if conn, err := from.DialContext(ctx, network, addr.String()); err == nil {
						_, _ = io.WriteString(conn, "G") // many are refused, which the metrics must show
						context.AfterFunc(ctx, func() { _ = conn.Close() })
					}
				}
			})
		}
	}
	release = func() { cancel(); wg.Wait() }
	t.Cleanup(release)
	return release
}

func TestFaultOnePeerFloods(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		greedy := s.Client(t)
		s.run(t, "--max-flows", "400", "--max-flows-per-peer", "200",
			"--max-udp-sessions", "200", "--max-udp-sessions-per-peer", "100", "--udp-idle-timeout", "5s")
		greedy.Reach(t, s.a)
		traffic := s.send(t, s.client, steady, soak.Unharmed)
		s.endure(t, traffic, func() {
			flows := s.watch(t, "tsappliance_refused_total", "reason=peer_flow_limit")
			sessions := s.watch(t, "tsappliance_refused_total", "reason=peer_session_limit")
			defer hoard(t, greedy, 600, "tcp", s.at(steady.port), s.at(80))()
			defer hoard(t, greedy, 600, "udp", s.at(steady.port))()
			flows(500)
			sessions(1)
			s.send(t, s.client, steady, soak.Unharmed).Stop()
		})
	})
}

func TestFaultDescriptorsRunOut(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		greedy := s.Client(t)
		s.run(t, "--resolve-interval", "500ms", "--header-timeout", "1m")
		greedy.Reach(t, s.a)
		traffic := s.send(t, s.client, steady, soak.StaysOpen)
		s.endure(t, traffic, func() {
			// The userspace engine needs one for each forward, and the kernel engine for each HTTP client.
			refused := s.watch(t, "tsappliance_refused_total", "reason=no_socket")
			usual := s.a.LimitFiles(t, 128)
			release := hoard(t, greedy, 200, "tcp", s.at(steady.port), s.at(80))
			refused(50)
			traffic.WaitOpenFlowing(t)
			if code, body := s.a.GetAdmin(t, "/readyz"); code != http.StatusOK {
				t.Errorf("/readyz: %d %s", code, body)
			}
			release()
			traffic.WaitFlowing(t)

			// Now there is none at all, not even for the admin port, the files or DNS.
			s.a.LimitFiles(t, 3)
			release = hoard(t, greedy, 20, "tcp", s.at(steady.port), s.at(80))
			ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
			defer cancel()
			if _, _, err := s.a.Get(ctx, "http://"+s.a.Admin.String()+"/readyz"); err == nil {
				t.Error("a probe passed with no descriptor left")
			}
			traffic.WaitOpenFlowing(t)
			release()
			s.a.LimitFiles(t, usual)
		})
	})
}

const secureHost = "secure.example.com"

// slowClient sends the start of something, and then a byte of it at a time.
type slowClient struct {
	// alpn is empty for no TLS.
	alpn  string
	port  uint16
	start string
}

func slowClients() map[string]slowClient {
	const (
		request  = "GET / HTTP/1.1\r\nHost: steady.example.com\r\n"
		settings = http2.ClientPreface + "\x00\x00\x00\x04\x00\x00\x00\x00\x00"
		// These frames are 4096 bytes long. The second follows an empty one that lacks END_HEADERS.
		headers   = "\x00\x10\x00\x01\x04\x00\x00\x00\x01"
		continued = "\x00\x00\x00\x01\x00\x00\x00\x00\x01" + "\x00\x10\x00\x09\x04\x00\x00\x00\x01"
	)
	return map[string]slowClient{
		"HTTP/1.1":                {"", 80, request + "Slow: "},
		"HTTP/1.1, second":        {"", 80, request + "\r\n" + request + "Slow: "},
		"HTTP/1.1 over TLS":       {"http/1.1", 443, request + "Slow: "},
		"TLS handshake":           {"", 443, "\x16\x03\x01\x10\x00"},
		"HTTP/2":                  {"", 80, settings + headers},
		"HTTP/2 over TLS":         {"h2", 443, settings + headers},
		"HTTP/2 over TLS, pieces": {"h2", 443, settings + continued},
	}
}

// dawdle returns nil once the appliance has hung up.
func (c slowClient) dawdle(ctx context.Context, conn net.Conn, config *tls.Config) error {
	if c.alpn != "" {
		config = config.Clone()
		config.NextProtos = []string{c.alpn}
		conn = tls.Client(conn, config)
	}
	if _, err := io.WriteString(conn, c.start); err != nil {
		return err
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	wg.Go(func() {
		for retry.Sleep(ctx, 200*time.Millisecond, nil) {
			_, _ = io.WriteString(conn, "a") // the read sees the end
		}
	})
	if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	return nil
}

func TestFaultOnePeerSendsHeadersSlowly(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		ca, err := pki.NewAuthority("web")
		lab.Must(t, "make an authority", err)
		cert, err := ca.Issue(time.Now().AddDate(1, 0, 0), secureHost)
		lab.Must(t, "issue a certificate", err)
		s.write(t, steady.yaml(), fmt.Sprintf(`
{apiVersion: v1, kind: Secret, metadata: {name: cert}, type: kubernetes.io/tls, stringData: {tls.crt: %q, tls.key: %q}}
---
{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: secure}, spec: {tls: [{hosts: [%[3]s], secretName: cert}],
  rules: [{host: %[3]s, http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: steady-web, port: {number: %d}}}}]}}]}}`,
			cert.CertPEM, cert.KeyPEM, secureHost, soak.WebPort))
		slow, config := s.Client(t), &tls.Config{RootCAs: ca.Pool(), ServerName: secureHost}
		s.run(t, "--header-timeout", "3s")
		slow.Reach(t, s.a)
		traffic, sent := s.send(t, s.client, steady, soak.Unharmed), 0.0
		s.endure(t, traffic, func() {
			var wg sync.WaitGroup
			defer wg.Wait()
			for name, c := range slowClients() {
				for range 10 {
					conn := slow.Dial(t, "tcp", s.at(c.port))
					sent++
					wg.Go(func() {
						defer conn.Close()
						if err := c.dawdle(t.Context(), conn, config); err != nil {
							t.Errorf("%s: %v", name, err)
						}
					})
				}
			}
			traffic.WaitFlowing(t)
			s.a.WaitMetric(t, sent, "tsappliance_http_header_timeouts_total")
		})
	})
}
