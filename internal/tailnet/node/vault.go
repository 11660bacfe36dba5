package node

import (
	"errors"

	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Vault is where replicas keep what a certificate authority must see only once.
// Its methods may wait for a server: tsnet holds no lock that traffic needs.
type Vault interface {
	// Account returns the key of the ACME account, in PEM.
	Account() ([]byte, error)
	// ReadCertificate returns the zero KeyPair if there is none.
	ReadCertificate(name string) (exposure.KeyPair, error)
	SaveCertificate(name string, pair exposure.KeyPair)
}

// AccountKey is where a store has the key of the ACME account.
const AccountKey ipn.StateKey = "acme-account.key.pem"

// vaultStore leaves the node's identity, and the certificate of its own name, in its own store.
type vaultStore struct {
	ipn.StateStore
	node *Node
}

func (s vaultStore) ReadState(key ipn.StateKey) ([]byte, error) {
	if key == AccountKey {
		return s.node.cfg.Vault.Account()
	}
	return s.StateStore.ReadState(key)
}

func (s vaultStore) isOwn(name string) bool { return name == s.node.latest().grants.FQDN }

func (s vaultStore) ReadTLSCertAndKey(name string) (cert, key []byte, err error) {
	if s.isOwn(name) {
		if cert, err = s.ReadState(ipn.StateKey(name + ".crt")); err == nil {
			key, err = s.ReadState(ipn.StateKey(name + ".key"))
		}
		return cert, key, err
	}
	pair, err := s.node.cfg.Vault.ReadCertificate(name)
	if err == nil && pair == (exposure.KeyPair{}) {
		err = ipn.ErrStateNotExist
	}
	return []byte(pair.Cert), []byte(pair.Key), err
}

func (s vaultStore) WriteTLSCertAndKey(name string, cert, key []byte) error {
	if s.isOwn(name) {
		return errors.Join(s.WriteState(ipn.StateKey(name+".key"), key), s.WriteState(ipn.StateKey(name+".crt"), cert))
	}
	s.node.cfg.Vault.SaveCertificate(name, exposure.KeyPair{Cert: string(cert), Key: string(key)})
	return nil
}
