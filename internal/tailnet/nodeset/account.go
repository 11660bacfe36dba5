package nodeset

import (
	"encoding/pem"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

// account is a node.Vault that shares only the ACME account. Each node keeps its own certificate.
type account struct{ set *Set }

func (a account) Account() ([]byte, error) { return a.set.Account() }

// Account returns the key of the ACME account that the nodes share, and makes one if there is none.
func (s *Set) Account() ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stored, _ := s.ReadState(node.AccountKey)
	if block, _ := pem.Decode(stored); block != nil { // a damaged key would fail every node's orders
		return stored, nil
	}
	key, err := pki.NewAccountKey()
	if err != nil {
		return nil, err
	}
	return key, s.WriteState(node.AccountKey, key)
}

func (account) ReadCertificate(string) (exposure.KeyPair, error) { return exposure.KeyPair{}, nil }
func (account) SaveCertificate(string, exposure.KeyPair)         {}
