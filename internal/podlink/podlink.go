// Package podlink lets the pods of one appliance call each other over HTTP. Both sides show the one
// certificate that they share, and trust no other. A [Link] answers until the context of [Link.Serve] ends.
package podlink

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/net/netutil"

	"github.com/tsappliance/tsappliance/internal/pki"
)

const (
	serverName = "pods.tsappliance.invalid"
	maxConns   = 256
	maxAnswer  = 64 << 20
)

// NewCertificate returns one for the pods to share, with its key, in PEM.
func NewCertificate() ([]byte, error) {
	c, err := pki.SelfSigned(time.Now().AddDate(100, 0, 0), serverName)
	return append(c.CertPEM, c.KeyPEM...), err
}

// Link is one pod's end. The zero value takes no call and makes none, until it is given a certificate.
type Link struct{ config atomic.Pointer[tls.Config] }

// Use takes what NewCertificate has returned.
func (l *Link) Use(pem []byte) error {
	pair, err := tls.X509KeyPair(pem, pem)
	if err != nil {
		return err
	}
	trusted := x509.NewCertPool()
	trusted.AddCert(pair.Leaf)
	l.config.Store(&tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{pair}, ServerName: serverName,
		RootCAs: trusted, ClientCAs: trusted, ClientAuth: tls.RequireAndVerifyClientCert,
	})
	return nil
}

// Format prints no key, whatever the verb.
func (*Link) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[link between pods]") }

func (l *Link) current() (*tls.Config, error) {
	if config := l.config.Load(); config != nil {
		return config, nil
	}
	return nil, errors.New("the pods' certificate has not been read yet")
}

// Serve closes ln.
func (l *Link) Serve(ctx context.Context, ln net.Listener, handler http.Handler) error {
	server := &http.Server{
		Handler: handler, ErrorLog: log.New(io.Discard, "", 0), MaxHeaderBytes: 16 << 10,
		ReadTimeout: 2 * time.Second, WriteTimeout: 30 * time.Second,
	}
	server.SetKeepAlivesEnabled(false)
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	config := &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return l.current() }}
	if err := server.Serve(tls.NewListener(netutil.LimitListener(ln, maxConns), config)); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve the other pods: %w", err)
	}
	return nil
}

// Call returns the body of a pod's answer. The body of a refusal is the error.
func (l *Link) Call(ctx context.Context, addr, method, target string) ([]byte, error) {
	if addr == "" {
		return nil, errors.New("it has not said where it can be called")
	}
	config, err := l.current()
	if err != nil {
		return nil, err
	}
	req, err := http.NewRequestWithContext(ctx, method, "https://"+addr+target, nil)
	if err != nil {
		return nil, err
	}
	resp, err := (&http.Transport{TLSClientConfig: config, DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxAnswer))
	if err == nil && resp.StatusCode != http.StatusOK {
		return nil, errors.New(strings.TrimSpace(string(body)))
	}
	return body, err
}
