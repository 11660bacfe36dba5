package serve

import (
	"bytes"
	"crypto/sha1"
	"crypto/x509"
	"encoding/hex"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

var (
	refusedNoClientCertificate = refusal{"client_certificate", http.StatusBadRequest, "a valid client certificate is required"}
	refusedToCertificatePage   = refusal{"client_certificate", http.StatusFound, "a valid client certificate is required"}
)

// certificateFields begins the names of those that describe a client's certificate.
const certificateFields = "Ssl-Client-"

// certificateStage holds what a TLS client has shown to each policy that asks for a certificate.
type certificateStage struct{ passes }

func (certificateStage) admit(x *exchange, _ *http.Request) refusal {
	for _, c := range x.checks {
		if c.Certificate == nil {
			continue
		}
		if x.tls && !x.caller.wasAskedForCertificate {
			return refusedMisdirected // a browser then makes a connection for this host
		}
		shown := c.authority.verify(x)
		why := c.judgeCertificate(shown)
		if why == refusedNoClientCertificate && c.Certificate.ErrorPage != "" {
			x.checking = c
			x.out.Header().Set("Location", x.fillURL(c.Certificate.ErrorPage))
			x.checking = nil
			return refusedToCertificatePage
		} else if why != admitted {
			return why
		}
		if x.certificate == nil {
			x.certificate = shown
			x.vouched = append(x.vouched, shown.fields(x.passesCertificateOn())...)
		}
	}
	return admitted
}

func (x *exchange) passesCertificateOn() bool {
	return slices.ContainsFunc(x.checks, func(c *check) bool { return c.Certificate != nil && c.Certificate.PassedOn })
}

func (c *check) judgeCertificate(shown *shownCertificate) refusal {
	asked := c.Certificate
	switch {
	case shown.leaf == nil && !asked.Optional, shown.leaf != nil && !shown.isValid && !asked.AnyIssuer:
		return refusedNoClientCertificate
	case c.subject != nil && !c.subject.MatchString(shown.value(exposure.VariableSubject)):
		return refusedPolicy
	}
	return admitted
}

func (b builder) askForCertificate(c *check) {
	asked := c.Certificate
	c.authority = b.authority(asked)
	if asked.Subject != "" {
		c.subject = b.pattern(asked.Subject)
	}
}

// authorityKey is all that decides whether a certificate is valid.
type authorityKey struct {
	ca, revoked       string
	mostIntermediates int
}

// authority verifies the certificates of clients.
type authority struct {
	roots             *x509.CertPool
	revoked           []*x509.RevocationList
	mostIntermediates int
}

func (b builder) authority(asked *exposure.ClientCertificate) *authority {
	return carry(b.next.authorities, b.old.authorities, authorityKey{asked.CA, asked.Revoked, asked.MostIntermediates}, newAuthority)
}

func newAuthority(key authorityKey) *authority {
	a := &authority{roots: x509.NewCertPool(), mostIntermediates: key.mostIntermediates}
	a.roots.AppendCertsFromPEM([]byte(key.ca))
	for block, rest := pem.Decode([]byte(key.revoked)); block != nil; block, rest = pem.Decode(rest) {
		if list, err := x509.ParseRevocationList(block.Bytes); err == nil { // every source checks them first
			a.revoked = append(a.revoked, list)
		}
	}
	return a
}

// shownCertificate is what an authority has made of a client's. It has no leaf if the client showed none.
type shownCertificate struct {
	leaf    *x509.Certificate
	isValid bool
}

// verdict is one of an authority on a connection's certificate.
type verdict struct {
	shown *shownCertificate
	until time.Time
}

// verify does the work once a minute for each connection.
func (a *authority) verify(x *exchange) *shownCertificate {
	const mostKept = 8
	if x.request.TLS == nil || len(x.request.TLS.PeerCertificates) == 0 {
		return new(shownCertificate)
	}
	c, chain := x.conn, x.request.TLS.PeerCertificates
	c.verdictsMu.Lock()
	defer c.verdictsMu.Unlock()
	if last := c.verdicts[a]; time.Now().Before(last.until) {
		return last.shown
	}
	if c.verdicts == nil || len(c.verdicts) >= mostKept {
		c.verdicts = map[*authority]verdict{}
	}
	next := verdict{&shownCertificate{chain[0], a.isValid(chain)}, time.Now().Add(time.Minute)}
	if next.shown.isValid && chain[0].NotAfter.Before(next.until) {
		next.until = chain[0].NotAfter
	}
	c.verdicts[a] = next
	return next.shown
}

func (a *authority) isValid(shown []*x509.Certificate) bool {
	options := x509.VerifyOptions{Roots: a.roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	for _, cert := range shown[1:] {
		options.Intermediates.AddCert(cert)
	}
	chains, _ := shown[0].Verify(options) // it finds none if it fails
	return slices.ContainsFunc(chains, func(chain []*x509.Certificate) bool {
		return len(chain)-2 <= a.mostIntermediates && !slices.ContainsFunc(chain, a.hasRevoked)
	})
}

func (a *authority) hasRevoked(cert *x509.Certificate) bool {
	isIt := func(entry x509.RevocationListEntry) bool { return entry.SerialNumber.Cmp(cert.SerialNumber) == 0 }
	return slices.ContainsFunc(a.revoked, func(list *x509.RevocationList) bool {
		return bytes.Equal(list.RawIssuer, cert.RawIssuer) && slices.ContainsFunc(list.RevokedCertificateEntries, isIt)
	})
}

// value takes a nil receiver for a request that no policy asks a certificate of.
func (s *shownCertificate) value(v exposure.Variable) string {
	if s == nil || s.leaf == nil {
		return textIf(v == exposure.VariableVerified, "NONE")
	}
	switch v {
	case exposure.VariableVerified:
		if s.isValid {
			return "SUCCESS"
		}
		return "FAILED:the certificate is not valid"
	case exposure.VariableSubject:
		return distinguishedName(s.leaf.RawSubject)
	case exposure.VariableIssuer:
		return distinguishedName(s.leaf.RawIssuer)
	case exposure.VariableSerial:
		return fmt.Sprintf("%X", s.leaf.SerialNumber.Bytes())
	case exposure.VariableFingerprint:
		sum := sha1.Sum(s.leaf.Raw)
		return hex.EncodeToString(sum[:])
	case exposure.VariableClientCertPEM:
		text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.leaf.Raw})
		return strings.ReplaceAll(url.QueryEscape(string(text)), "+", "%20")
	}
	return ""
}

func (s *shownCertificate) fields(withPEM bool) (fields []httpclient.Field) {
	add := func(name string, v exposure.Variable) {
		if value := s.value(v); value != "" {
			fields = append(fields, httpclient.Field{Name: certificateFields + name, Value: value})
		}
	}
	add("Verify", exposure.VariableVerified)
	add("Subject-Dn", exposure.VariableSubject)
	add("Issuer-Dn", exposure.VariableIssuer)
	if withPEM {
		add("Cert", exposure.VariableClientCertPEM)
	}
	return fields
}
