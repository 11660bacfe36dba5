package node

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"go.uber.org/zap"
	"tailscale.com/client/local"
	api "tailscale.com/client/tailscale/v2"
	"tailscale.com/ipn"
	"tailscale.com/syncs"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// Remove takes the stored node off its tailnet: through the API if there is an
// OAuth client that may, and otherwise by logging out. It then deletes the node's files
// from a state directory. A node that its own control server no longer has counts as removed.
func Remove(ctx context.Context, cfg Config, log *zap.Logger) error {
	return withStored(ctx, cfg, log, func(n *Node, state *state) error {
		if err := n.leaveTailnet(ctx, state); err != nil || state.file == nil {
			return err
		}
		return state.file.removeFiles()
	})
}

// FreeName tells control that the stored node is now called by its SpareName. Its state stays as it is.
func FreeName(ctx context.Context, cfg Config, log *zap.Logger) error {
	return withStored(ctx, cfg, log, func(n *Node, state *state) error {
		stored, known := state.identity()
		if !known {
			return nil
		}
		return n.runCopy(state, stored, func(client *local.Client) error { return n.awaitSpareName(ctx, client) })
	})
}

// withStored opens a node's state, if there is any, for a node that serves nothing.
func withStored(ctx context.Context, cfg Config, log *zap.Logger, use func(*Node, *state) error) (err error) {
	if cfg.usesStateDir() && !HasStateFile(cfg.StateDir) {
		log.Info("no node is stored")
		return nil
	}
	n := New(cfg, log, Hooks{Changed: func() {}})
	n.want = &Adverts{Hostname: cfg.SpareName}
	store, err := OpenStore(ctx, cfg, n.hooks.Changed)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	if err := store.Damage(); err != nil {
		return err
	}
	return use(n, store.state)
}

func (n *Node) leaveTailnet(ctx context.Context, state *state) error {
	stored, known := state.identity()
	if !known {
		if err := checkState(state.store); err != nil {
			return err
		}
		n.log.Info("no node is stored")
		return nil
	}
	// Any other server would say that it has no such node, or agree to anything.
	if given := n.cfg.ControlURL; given != "" && controlServer(given) != controlServer(stored.ControlURL) {
		return fmt.Errorf("--control-url: the stored node belongs to %s, so it is left as it is; give that URL or none, "+
			"or if the server has moved, run the node once with the new one", controlServer(stored.ControlURL))
	}
	if n.deleteDevice(ctx, stored) {
		return nil
	}
	if err := checkState(state.store); err != nil {
		return err
	}
	if err := n.runCopy(state, stored, func(client *local.Client) error { return n.logOut(ctx, client) }); err != nil {
		return fmt.Errorf("log out: %w; the state is kept, so check --control-url and try again", err)
	}
	return nil
}

// controlServer gives the ways to write one server's URL the same text. It leaves out a password.
func controlServer(text string) string {
	text = strings.TrimRight(text, "/")
	if isHosted(text) {
		return ipn.DefaultControlURL
	}
	u, err := url.Parse(text)
	if err != nil {
		return "a server whose URL cannot be read"
	}
	defaultPort := map[string]string{"http": ":80", "https": ":443"}[u.Scheme]
	return u.Scheme + "://" + strings.TrimSuffix(strings.ToLower(u.Host), defaultPort) + u.Path
}

// deleteDevice does not take a 404 for success: the OAuth client may be another tailnet's.
func (n *Node) deleteDevice(ctx context.Context, stored *ipn.Prefs) (deleted bool) {
	id := string(stored.Persist.NodeID)
	_, access, err := n.credentials(cmp.Or(n.cfg.ControlURL, stored.ControlURL))
	if access != nil {
		err = retry.WaitOut(ctx, func() error {
			return n.session.call(ctx, access.login, func(ctx context.Context, client *api.Client) error { return client.Devices().Delete(ctx, id) })
		})
		if err == nil {
			n.log.Info("the device is deleted", zap.String("id", id))
			return true
		}
	}
	if err != nil {
		n.log.Warn("the API did not delete the device; logging out instead", zap.String("error", n.secrets.redact(err.Error())))
	}
	return false
}

// runCopy gives tsnet a copy of the state. A logout that fails would otherwise
// leave the node marked as logged out, and control none the wiser.
func (n *Node) runCopy(original *state, stored *ipn.Prefs, use func(*local.Client) error) error {
	if original.file != nil {
		original.makeRoomForTsnet()
	}
	working := &state{dir: original.dir, store: &overlay{under: original.store}}
	server, client, err := n.start(working, stored, "", nil)
	if err != nil {
		return err
	}
	return errors.Join(use(client), server.Close())
}

func (n *Node) logOut(ctx context.Context, client *local.Client) error {
	if n.cfg.SpareName != "" { // a device that is logged out keeps its name
		_ = n.awaitSpareName(ctx, client) // one that control has lost cannot be renamed, and must still be removed
	}
	err := client.Logout(ctx)
	if err == nil || strings.Contains(err.Error(), "node not found") {
		n.log.Info("the node is logged out")
		return nil
	}
	return err
}

// awaitSpareName returns once control's own record of the node has that name.
func (n *Node) awaitSpareName(ctx context.Context, client *local.Client) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	for retry.Sleep(ctx, 20*time.Millisecond, nil) {
		status, err := client.StatusWithoutPeers(ctx)
		if err != nil || len(status.TailscaleIPs) == 0 {
			continue
		}
		self, err := client.WhoIs(ctx, status.TailscaleIPs[0].String())
		if err == nil && self.Node.Hostinfo.Valid() && self.Node.Hostinfo.Hostname() == n.cfg.SpareName {
			return nil
		}
	}
	return errors.New("control has not confirmed the node's new name; its key may have expired, so remove its device by hand")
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
