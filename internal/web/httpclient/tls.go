package httpclient

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// tlsConfig verifies only if it is told how. Backends mostly sign their own certificates.
func tlsConfig(want exposure.BackendTLS) *tls.Config {
	config := &tls.Config{ServerName: want.ServerName, ClientSessionCache: tls.NewLRUClientSessionCache(1), MinVersion: want.MinVersion, MaxVersion: want.MaxVersion}
	if want.CA != "" {
		config.RootCAs = x509.NewCertPool()
		config.RootCAs.AppendCertsFromPEM([]byte(want.CA))
	}
	if pair, err := tls.X509KeyPair([]byte(want.Client.Cert), []byte(want.Client.Key)); err == nil { // a source has checked any that is set
		config.Certificates = []tls.Certificate{pair}
	}
	if want.LongestChain > 0 {
		config.VerifyConnection = func(state tls.ConnectionState) error {
			if !slices.ContainsFunc(state.VerifiedChains, func(chain []*x509.Certificate) bool { return len(chain) <= want.LongestChain }) {
				return fmt.Errorf("the backend's chain has more than %d certificates", want.LongestChain)
			}
			return nil
		}
	}
	if want.AltNames != "" {
		config.InsecureSkipVerify = true // of ServerName alone
		config.VerifyConnection = func(state tls.ConnectionState) error {
			return verifyAltNames(state.PeerCertificates, config.RootCAs, strings.Fields(want.AltNames))
		}
	}
	if want.CA != "" || want.Public {
		return config
	}
	// With nobody verified, a strict handshake protects little, and would shut out old devices.
	config.InsecureSkipVerify, config.MinVersion, config.Renegotiation = true, max(want.MinVersion, tls.VersionTLS10), tls.RenegotiateFreelyAsClient
	config.CurvePreferences = []tls.CurveID{tls.X25519, tls.CurveP256, tls.CurveP384, tls.CurveP521}
	for _, suite := range slices.Concat(tls.CipherSuites(), tls.InsecureCipherSuites()) {
		if !strings.Contains(suite.Name, "RC4") {
			config.CipherSuites = append(config.CipherSuites, suite.ID)
		}
	}
	return config
}

func verifyAltNames(chain []*x509.Certificate, roots *x509.CertPool, names []string) error {
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool()}
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	if _, err := chain[0].Verify(options); err != nil {
		return err
	}
	for _, name := range names {
		if chain[0].VerifyHostname(name) == nil || slices.ContainsFunc(chain[0].URIs, func(uri *url.URL) bool { return uri.String() == name }) {
			return nil
		}
	}
	return fmt.Errorf("the backend's certificate has none of the names %v", names)
}
