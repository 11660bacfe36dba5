package files

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// maxChain bounds the certificates of one chain, since each is compared with each.
const maxChain = 16

// KeyPair is a pair that can be served.
type KeyPair struct {
	// Pair has the leaf first, and then each issuer after what it has signed.
	Pair exposure.KeyPair
	Leaf *x509.Certificate
}

// Names returns the DNS names of the leaf, in lower case.
func (p KeyPair) Names() (names []string) {
	for _, name := range p.Leaf.DNSNames {
		names = append(names, strings.ToLower(name))
	}
	return names
}

// ParseKeyPair takes the chain in any order. Its errors quote no part of the key.
func ParseKeyPair(pair exposure.KeyPair) (KeyPair, error) {
	chain, err := certificatesIn(pair.Cert)
	if err != nil {
		return KeyPair{}, err
	}
	if strings.Contains(pair.Key, "ENCRYPTED") {
		return KeyPair{}, errors.New("the key is encrypted, and must be decrypted with `openssl pkey`")
	}
	for i, leaf := range chain {
		if _, err := tls.X509KeyPair(encode(leaf), []byte(pair.Key)); err != nil {
			continue
		}
		if ordered := orderFrom(i, chain); !slices.Equal(ordered, chain) {
			pair.Cert = string(encode(ordered...))
		}
		return KeyPair{pair, leaf}, nil
	}
	// The library words what is wrong: swapped files, text that is not PEM, or the key of another certificate.
	_, err = tls.X509KeyPair([]byte(pair.Cert), []byte(pair.Key))
	return KeyPair{}, err
}

func certificatesIn(text string) (chain []*x509.Certificate, err error) {
	for block, rest := pem.Decode([]byte(text)); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			continue
		}
		if len(chain) == maxChain {
			return nil, fmt.Errorf("the chain has more certificates than the limit of %d", maxChain)
		}
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("certificate %d of the chain: %w", len(chain)+1, err)
		}
		chain = append(chain, cert)
	}
	return chain, nil
}

// orderFrom puts the leaf at index first, then its issuers. Any others follow as they were.
func orderFrom(index int, chain []*x509.Certificate) (ordered []*x509.Certificate) {
	rest := slices.Clone(chain)
	for index >= 0 {
		signed := rest[index]
		ordered = append(ordered, signed)
		rest = slices.Delete(rest, index, index+1)
		index = slices.IndexFunc(rest, func(c *x509.Certificate) bool { return bytes.Equal(c.RawSubject, signed.RawIssuer) })
	}
	return append(ordered, rest...)
}

func encode(chain ...*x509.Certificate) (text []byte) {
	for _, cert := range chain {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Raw})...)
	}
	return text
}
