package node

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"go.uber.org/zap"
	api "tailscale.com/client/tailscale/v2"
	"tailscale.com/ipn"
	"tailscale.com/syncs"
)

// Remove takes the stored node off its tailnet: through the API if there is an
// OAuth client that may, and otherwise by logging out. It then empties a state
// directory. A node that is gone already counts as removed.
func Remove(ctx context.Context, cfg Config, log *zap.Logger) (err error) {
	n := New(cfg, log, Hooks{Changed: func() {}})
	n.want = new(Adverts)
	state, err := openState(ctx, cfg, n.hooks.Changed)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, state.close()) }()
	if stored, known := state.identity(); !known {
		log.Info("no node is stored")
	} else if !n.deleteDevice(ctx, stored) {
		if err := checkState(state.store); err != nil {
			return err
		}
		if err := n.logOut(ctx, state, stored); err != nil {
			return fmt.Errorf("log out: %w; check --control-url and try again", err)
		}
	}
	if state.file == nil {
		return nil
	}
	return errors.Join(os.RemoveAll(filepath.Join(cfg.StateDir, stateFile)), os.RemoveAll(filepath.Join(cfg.StateDir, certDir)))
}

func (n *Node) deleteDevice(ctx context.Context, stored *ipn.Prefs) (deleted bool) {
	id := string(stored.Persist.NodeID)
	_, access, err := n.credentials(cmp.Or(n.cfg.ControlURL, stored.ControlURL))
	if access != nil {
		err = n.session.call(ctx, access.login, func(ctx context.Context, client *api.Client) error { return client.Devices().Delete(ctx, id) })
		if err == nil || api.IsNotFound(err) {
			n.log.Info("the device is deleted", zap.String("id", id))
			return true
		}
	}
	if err != nil {
		n.log.Warn("the API did not delete the device; logging out instead", zap.String("error", n.secrets.redact(err.Error())))
	}
	return false
}

// logOut gives tsnet a copy of the state. A logout that fails would otherwise
// leave the node marked as logged out, and control none the wiser.
func (n *Node) logOut(ctx context.Context, original *state, stored *ipn.Prefs) error {
	working := &state{dir: original.dir, store: &overlay{under: original.store}}
	server, client, err := n.start(working, stored, "", nil)
	if err != nil {
		return err
	}
	if err = client.Logout(ctx); err == nil || strings.Contains(err.Error(), "not found") {
		n.log.Info("the node is logged out")
		err = nil
	}
	return errors.Join(err, server.Close())
}

// overlay reads through to another store, and keeps what is written to itself.
type overlay struct {
	under   ipn.StateStore
	written syncs.Map[ipn.StateKey, []byte]
}

func (o *overlay) ReadState(key ipn.StateKey) ([]byte, error) {
	if value, ok := o.written.Load(key); ok {
		return value, nil
	}
	return o.under.ReadState(key)
}

func (o *overlay) WriteState(key ipn.StateKey, value []byte) error {
	o.written.Store(key, bytes.Clone(value))
	return nil
}
