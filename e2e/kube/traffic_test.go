//go:build linux

package kube

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// loginHeader carries the caller's identity to a backend, which sends it back.
const loginHeader = "Tailscale-User-Login"

func at(addr netip.Addr, port uint16) netip.AddrPort { return netip.AddrPortFrom(addr, port) }

// serveName answers HTTP with name, or for /login with the caller's identity.
func serveName(t *testing.T, h *lab.Host, addr netip.AddrPort, name string) {
	t.Helper()
	h.ServeTCP(t, addr, func(conn net.Conn) {
		for stream := bufio.NewReader(conn); ; {
			req, err := http.ReadRequest(stream)
			if err == nil {
				_, err = io.Copy(io.Discard, req.Body) // a request is under way until it is whole
			}
			if err != nil {
				return
			}
			body := name
			if req.URL.Path == "/login" {
				body = req.Header.Get(loginHeader)
			}
			if _, err := fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(body), body); err != nil {
				return
			}
		}
	})
}

// call is an HTTP request over a connection of its own.
type call struct {
	from *lab.Host
	to   netip.AddrPort
	// host defaults to the address.
	host, path string
	// ca, if set, asks for TLS.
	ca *x509.CertPool
	// login, if set, is an identity that the caller claims for itself.
	login string
}

// call returns a request from the tailnet client.
func (s *site) call(to netip.Addr, port uint16) call {
	return call{from: s.client.Host, to: at(to, port)}
}

func (c call) named(host string) call {
	c.host = host
	return c
}

func (c call) trusting(ca *x509.CertPool) call {
	c.ca = ca
	return c
}

func (c call) String() string { return fmt.Sprintf("%s%s at %s", c.host, c.path, c.to) }

func (c call) do(ctx context.Context, timeout time.Duration) (string, error) {
	transport := &http.Transport{DialContext: c.from.DialContext, DisableKeepAlives: true}
	scheme := "http://"
	if c.ca != nil {
		scheme, transport.TLSClientConfig = "https://", &tls.Config{RootCAs: c.ca, ServerName: c.host}
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, scheme+c.to.String()+c.path, nil)
	if err != nil {
		return "", err
	}
	if req.Host = c.host; c.login != "" {
		req.Header.Set(loginHeader, c.login)
	}
	return bodyOf(&http.Client{Transport: transport, Timeout: timeout}, req)
}

// bodyOf fails on any status but 200.
func bodyOf(client *http.Client, req *http.Request) (string, error) {
	resp, err := client.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", resp.Status, body)
	}
	return string(body), err
}

// want expects the answer at the first try.
func (c call) want(t *testing.T, answer string) {
	t.Helper()
	if got, err := c.do(t.Context(), lab.Patience); err != nil || got != answer {
		t.Fatalf("%s: %q, %v; want %q", c, got, err, answer)
	}
}

func (c call) wait(t *testing.T, answer string) {
	t.Helper()
	lab.WaitFor(t, fmt.Sprintf("%q from %s", answer, c), func() error {
		got, err := c.do(t.Context(), time.Second)
		if err != nil {
			return err
		}
		return differs(got, answer)
	})
}

func (c call) answered(t *testing.T) error {
	if got, err := c.do(t.Context(), time.Second); err == nil {
		return errors.New("it is answered by " + got)
	}
	return nil
}

func (c call) wantNoAnswer(t *testing.T) {
	t.Helper()
	lab.Must(t, c.String(), c.answered(t))
}

func (c call) waitNoAnswer(t *testing.T) {
	t.Helper()
	lab.WaitFor(t, c.String()+" to go", func() error { return c.answered(t) })
}

// open makes one connection. The function that it returns asks again over it.
func (c call) open(t *testing.T, answer string) (wantAlive func()) {
	t.Helper()
	conn := c.from.Dial(t, "tcp", c.to)
	stream := bufio.NewReader(conn)
	wantAlive = func() {
		t.Helper()
		lab.Must(t, "renew the deadline", conn.SetDeadline(time.Now().Add(lab.Patience)))
		_, err := fmt.Fprintf(conn, "GET / HTTP/1.1\r\nHost: %s\r\n\r\n", c.to)
		lab.Must(t, "write to the open flow", err)
		resp, err := http.ReadResponse(stream, nil)
		lab.Must(t, "read from the open flow", err)
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		lab.Must(t, "read from the open flow", errors.Join(err, differs(string(body), answer)))
	}
	wantAlive()
	return wantAlive
}
