package node

import (
	"context"
	"reflect"
	"time"

	"tailscale.com/client/local"
	"tailscale.com/ipn"
	"tailscale.com/util/mak"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// Advertise sets what the node tells the tailnet. It returns at once; the
// change is made in the background, because it writes to the state store.
func (n *Node) Advertise(a Adverts) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if reflect.DeepEqual(n.want, &a) {
		return
	}
	n.want = &a
	retry.Wake(n.advertsChanged)
}

func (n *Node) adverts() *Adverts {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.want
}

func (n *Node) keepAdvertised(ctx context.Context, client *local.Client) {
	backoff := retry.Backoff{Min: time.Second, Max: 30 * time.Second}
	for {
		select {
		case <-n.advertsChanged:
		case <-ctx.Done():
			return
		}
		want := n.adverts()
		running := n.seen().running()
		err := tell(ctx, client, want, running)
		if ctx.Err() != nil {
			return
		}
		n.mu.Lock()
		if n.advertErr = ""; err != nil {
			n.advertErr = "advertise: " + err.Error()
		} else if running {
			n.told = want
		}
		n.mu.Unlock()
		n.hooks.Changed()
		if err == nil {
			backoff.Reset()
		} else if backoff.Wait(ctx) {
			retry.Wake(n.advertsChanged)
		}
	}
}

// tell needs a running node for the serve config, and is called again when it runs.
func tell(ctx context.Context, client *local.Client, want *Adverts, running bool) error {
	_, err := client.EditPrefs(ctx, &ipn.MaskedPrefs{
		HostnameSet: want.Hostname != "", AdvertiseRoutesSet: true,
		Prefs: ipn.Prefs{Hostname: want.Hostname, AdvertiseRoutes: want.Routes},
	})
	if err != nil || !running {
		return err
	}
	// The whole config is replaced. One left by stock tailscaled would take its
	// ports before the device saw them.
	config := new(ipn.ServeConfig)
	for _, name := range want.Funnel {
		mak.Set(&config.AllowFunnel, ipn.HostPort(name), true)
	}
	current, err := client.GetServeConfig(ctx)
	if err != nil {
		return err
	}
	if current != nil {
		if current.ETag = ""; reflect.DeepEqual(current, config) {
			return nil
		}
	}
	return client.SetServeConfig(ctx, config)
}
