package node

import (
	"context"
	"slices"
	"time"

	"tailscale.com/client/local"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// Advertise sets what the node tells the tailnet. It returns at once; the
// change is made in the background, because it writes to the state store.
func (n *Node) Advertise(a Adverts) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if w := n.want; w != nil && w.Hostname == a.Hostname && slices.Equal(w.Tags, a.Tags) && slices.Equal(w.Routes, a.Routes) {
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
		_, err := client.EditPrefs(ctx, &ipn.MaskedPrefs{
			HostnameSet: true, AdvertiseRoutesSet: true,
			Prefs: ipn.Prefs{Hostname: want.Hostname, AdvertiseRoutes: want.Routes},
		})
		if ctx.Err() != nil {
			return
		}
		n.mu.Lock()
		if n.advertErr = ""; err == nil {
			n.told = want
		} else {
			n.advertErr = "advertise routes: " + err.Error()
		}
		n.mu.Unlock()
		n.changed()
		if err == nil {
			backoff.Reset()
		} else if backoff.Wait(ctx) {
			retry.Wake(n.advertsChanged)
		}
	}
}
