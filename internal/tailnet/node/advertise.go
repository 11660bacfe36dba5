package node

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"
	"tailscale.com/client/local"
	"tailscale.com/ipn"
	"tailscale.com/tailcfg"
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
	if n.want != nil && !slices.Equal(n.want.Tags, a.Tags) {
		retry.Wake(n.tagsChanged)
	}
	n.want = &a
	n.noteTagsLocked()
	retry.Wake(n.advertsChanged)
}

func (n *Node) adverts() *Adverts {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.want
}

func (n *Node) keepAdvertised(ctx context.Context, client *local.Client, store ipn.StateStore) {
	backoff := retry.Backoff{Min: time.Second, Max: 30 * time.Second}
	for woken(ctx, n.advertsChanged) {
		want := n.adverts()
		running := n.latest().running()
		err := n.tell(ctx, client, store, want, running)
		if ctx.Err() != nil {
			return
		}
		n.mu.Lock()
		n.advertErr = ""
		if err != nil {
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
// A Service is never active without its entry there, which gives it its ports.
func (n *Node) tell(ctx context.Context, client *local.Client, store ipn.StateStore, want *Adverts, running bool) error {
	prefs := &ipn.MaskedPrefs{
		HostnameSet: want.Hostname != "", AdvertiseRoutesSet: true, AdvertiseServicesSet: true,
		RouteAllSet: true, ShieldsUpSet: true, ExitNodeIDSet: true, ExitNodeAllowLANAccessSet: true,
		Prefs: ipn.Prefs{
			Hostname: want.Hostname, AdvertiseRoutes: want.Routes,
			RouteAll: want.AcceptRoutes, ShieldsUp: want.ShieldsUp, ExitNodeID: tailcfg.StableNodeID(want.ExitNode),
			ExitNodeAllowLANAccess: want.ExitNode != "", // or tsnet lists the host's subnets among the tailnet's routes
		},
	}
	if auto, isAuto := ipn.ParseAutoExitNodeString(want.ExitNode); isAuto {
		prefs.AutoExitNode, prefs.AutoExitNodeSet, prefs.ExitNodeIDSet = auto, true, false
	}
	if !running {
		_, err := client.EditPrefs(ctx, prefs)
		return err
	}
	current, err := client.GetServeConfig(ctx)
	if err != nil {
		return err
	}
	current = cmp.Or(current, new(ipn.ServeConfig))
	if want.ShieldsUp && current.IsFunnelOn() { // tsnet raises no shields while the stored config has Funnel
		if err := n.backUpStockConfig(store, current); err != nil {
			return err
		}
		current = new(ipn.ServeConfig)
		if err := client.SetServeConfig(ctx, current); err != nil {
			return err
		}
	}
	var later []string
	for _, name := range want.Active {
		if entry := current.Services[tailcfg.ServiceName(name)]; entry != nil && entry.Tun {
			prefs.AdvertiseServices = append(prefs.AdvertiseServices, string(name))
		} else {
			later = append(later, string(name))
		}
	}
	if _, err = client.EditPrefs(ctx, prefs); err == nil {
		err = n.backUpStockConfig(store, current)
	}
	if err == nil {
		err = replaceServeConfig(ctx, client, current, want)
	}
	if err == nil && len(later) > 0 {
		prefs.AdvertiseServices = slices.Sorted(slices.Values(append(prefs.AdvertiseServices, later...)))
		_, err = client.EditPrefs(ctx, prefs)
	}
	return err
}

const stockConfigKey ipn.StateKey = "stock-serve-config"

// backUpStockConfig keeps a copy of what `tailscale serve` stored, which may exist nowhere else.
func (n *Node) backUpStockConfig(store ipn.StateStore, config *ipn.ServeConfig) error {
	stock := len(config.TCP) > 0 || len(config.Web) > 0
	for _, entry := range config.Services {
		stock = stock || entry != nil && !entry.Tun
	}
	if !stock {
		return nil
	}
	if !n.cfg.HasServeConfig {
		n.log.Warn("the serve config that tailscaled stored is not served; give it as TS_SERVE_CONFIG, or as flags",
			zap.String("savedInStateAs", string(stockConfigKey)))
	}
	data, err := json.Marshal(config)
	if err != nil {
		return err
	}
	return store.WriteState(stockConfigKey, data)
}

// replaceServeConfig keeps nothing of the current one. One left by stock tailscaled
// would take its ports before the device saw them.
func replaceServeConfig(ctx context.Context, client *local.Client, current *ipn.ServeConfig, want *Adverts) error {
	config := new(ipn.ServeConfig)
	for _, name := range want.Funnel {
		mak.Set(&config.AllowFunnel, ipn.HostPort(name), true)
	}
	for _, name := range want.Hosted {
		mak.Set(&config.Services, tailcfg.ServiceName(name), &ipn.ServiceConfig{Tun: true})
	}
	current.ETag = ""
	if reflect.DeepEqual(current, config) {
		return nil
	}
	for _, entry := range current.Services {
		if entry != nil && !entry.Tun { // tsnet will not change its kind in one step
			return errors.Join(client.SetServeConfig(ctx, new(ipn.ServeConfig)), client.SetServeConfig(ctx, config))
		}
	}
	return client.SetServeConfig(ctx, config)
}
