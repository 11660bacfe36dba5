package tailnet

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"

	"tailscale.com/tailcfg"
	"tailscale.com/tka"
	"tailscale.com/types/key"
)

// EnableLock turns tailnet lock on for good, with a key that only the Admin has. Each
// node is locked out until it is signed, and drops the peers that are not.
func (a *Admin) EnableLock() error {
	signer := key.NewNLPrivate()
	_, genesis, err := tka.Create(tka.ChonkMem(), tka.State{
		Keys:              []tka.Key{{Kind: tka.Key25519, Public: signer.Public().Verifier(), Votes: 1}},
		DisablementValues: [][]byte{tka.DisablementKDF([]byte(rand.Text()))},
	}, signer)
	if err != nil {
		return fmt.Errorf("create the lock's authority: %w", err)
	}
	request := tailcfg.TKAInitBeginRequest{Version: tailcfg.CurrentCapabilityVersion, GenesisAUM: genesis.Serialize()}
	if err := a.callLock("init/begin", request); err != nil {
		return err
	}
	a.change(func() { a.lockKey = signer })
	return nil
}

// Sign does what the `tailscale lock sign NODE-KEY ROTATION-KEY` in text would do on a signing node.
func (a *Admin) Sign(text string) error {
	_, args, _ := strings.Cut(text, "tailscale lock sign ")
	words := strings.Fields(args)
	if len(words) < 2 {
		return fmt.Errorf("there is no whole `tailscale lock sign` command in %q", text)
	}
	var node key.NodePublic
	var rotation key.NLPublic
	if err := errors.Join(node.UnmarshalText([]byte(words[0])), rotation.UnmarshalText([]byte(words[1]))); err != nil {
		return fmt.Errorf("read the keys in %q: %w", text, err)
	}
	a.mu.Lock()
	signer, known := a.lockKey, (*a.nodes)[node] != nil
	a.mu.Unlock()
	if signer.IsZero() || !known {
		return fmt.Errorf("sign %s: the lock is off, or there is no such node", node)
	}
	public, err := node.MarshalBinary()
	if err != nil {
		return err
	}
	signature := tka.NodeKeySignature{
		SigKind: tka.SigDirect, KeyID: signer.KeyID(), Pubkey: public, WrappingPubkey: rotation.Verifier(),
	}
	signature.Signature, err = signer.SignNKS(signature.SigHash())
	if err != nil {
		return err
	}
	return a.callLock("sign", tailcfg.TKASubmitSignatureRequest{
		Version: tailcfg.CurrentCapabilityVersion, Signature: signature.Serialize(),
	})
}

// Unsign takes a node's signature away, as removing the key that signed it would.
func (a *Admin) Unsign(node key.NodePublic) {
	a.change(func() {
		if n := (*a.nodes)[node]; n != nil {
			n.KeySignature = nil
		}
	})
}

func (a *Admin) callLock(path string, request any) error {
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	answer := httptest.NewRecorder()
	a.tailnet.Control.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/machine/tka/"+path, bytes.NewReader(body)))
	if answer.Code != http.StatusOK {
		return fmt.Errorf("tailnet lock %s: %d %s", path, answer.Code, answer.Body)
	}
	return nil
}
