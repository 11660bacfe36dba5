// Package pki makes keys: that of an ACME account, the one that pods share, and a throwaway certificate authority
// for `tsappliance dev` and for tests. It stores none.
package pki

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"time"
)

// Certificate is a certificate with its key.
type Certificate struct {
	TLS     tls.Certificate `json:"-"`
	CertPEM []byte
	KeyPEM  []byte `json:"-"`
}

// Format prints no key, whatever the verb.
func (Certificate) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[certificate]") }

// Authority signs certificates.
type Authority struct{ root Certificate }

// NewAuthority makes a root that is valid for a year.
func NewAuthority(name string) (*Authority, error) {
	root, err := create(&x509.Certificate{
		Subject:               pkix.Name{CommonName: name},
		NotAfter:              time.Now().AddDate(1, 0, 0),
		IsCA:                  true,
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageCertSign,
	}, nil)
	return &Authority{root}, err
}

// Format prints no key, whatever the verb.
func (Authority) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[authority]") }

// PEM returns the root certificate.
func (a *Authority) PEM() []byte { return a.root.CertPEM }

// Pool returns a pool that trusts only this authority.
func (a *Authority) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(a.root.TLS.Leaf)
	return pool
}

// Issue signs a server certificate for DNS names and IP addresses.
func (a *Authority) Issue(notAfter time.Time, hosts ...string) (Certificate, error) {
	template := &x509.Certificate{
		NotAfter:    notAfter,
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return create(template, &a.root.TLS)
}

// SelfSigned returns a certificate that serves a name and its clients alike.
func SelfSigned(notAfter time.Time, name string) (Certificate, error) {
	return create(&x509.Certificate{
		Subject: pkix.Name{CommonName: name}, DNSNames: []string{name}, NotAfter: notAfter, KeyUsage: x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, nil)
}

// create signs template with parent, or with its own new key if parent is nil.
func create(template *x509.Certificate, parent *tls.Certificate) (Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return Certificate{}, fmt.Errorf("generate a key: %w", err)
	}
	if parent == nil {
		parent = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	template.NotBefore = time.Now().Add(-time.Hour)
	der, err := x509.CreateCertificate(rand.Reader, template, parent.Leaf, key.Public(), parent.PrivateKey)
	if err != nil {
		return Certificate{}, fmt.Errorf("sign a certificate: %w", err)
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return Certificate{}, fmt.Errorf("encode a key: %w", err)
	}
	c := Certificate{
		CertPEM: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}),
		KeyPEM:  pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}),
	}
	c.TLS, err = tls.X509KeyPair(c.CertPEM, c.KeyPEM)
	return c, err
}

// NewAccountKey returns the key of a new ACME account, in PEM.
func NewAccountKey() ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	der, err := x509.MarshalECPrivateKey(key)
	return pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}), err
}
