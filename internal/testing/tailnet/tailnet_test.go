package tailnet_test

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"tailscale.com/client/local"
	"tailscale.com/ipn"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func join(t *testing.T, opts tailnet.Options) (*tailnet.Tailnet, *local.Client) {
	t.Helper()
	upstream.Isolate()
	network, err := tailnet.Start(opts)
	lab.Must(t, "start the tailnet", err)
	t.Cleanup(func() { lab.Must(t, "close the tailnet", network.Close()) })
	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	defer cancel()
	host, err := network.Join(ctx, "host")
	lab.Must(t, "join", err)
	t.Cleanup(func() { lab.Must(t, "leave", host.Close()) })
	client, err := host.Server.LocalClient()
	lab.Must(t, "get the local client", err)
	return network, client
}

func offer(t *testing.T, client *local.Client, routes []netip.Prefix, services ...string) {
	t.Helper()
	_, err := client.EditPrefs(t.Context(), &ipn.MaskedPrefs{
		AdvertiseRoutesSet: true, AdvertiseServicesSet: true,
		Prefs: ipn.Prefs{AdvertiseRoutes: routes, AdvertiseServices: services},
	})
	lab.Must(t, "advertise", err)
}

// waitSelf waits until the node's own entry in its map satisfies ok, and returns that entry.
func waitSelf(t *testing.T, client *local.Client, what string, ok func(tailcfg.NodeView) bool) (self tailcfg.NodeView) {
	t.Helper()
	lab.WaitFor(t, what, func() error {
		watcher, err := client.WatchIPNBus(t.Context(), ipn.NotifyInitialNetMap)
		if err != nil {
			return err
		}
		defer watcher.Close()
		notify, err := watcher.Next()
		if err != nil {
			return err
		}
		self = notify.SelfChange.View()
		if !self.Valid() || !ok(self) {
			return fmt.Errorf("the node is %+v", notify.SelfChange)
		}
		return nil
	})
	return self
}

var routes = []netip.Prefix{netip.MustParsePrefix("10.99.0.1/32")}

func TestNothingIsApprovedOrRepeatedUnasked(t *testing.T) {
	const name = "svc:web"
	network, client := join(t, tailnet.Options{MoveDelay: time.Nanosecond})
	network.DefineService(name)
	offer(t, client, nil, name)
	lab.WaitFor(t, "the advert", func() error {
		if got := network.Adverts("host"); !slices.Contains(got, name) {
			return fmt.Errorf("they are %v", got)
		}
		return nil
	})
	offer(t, client, routes, name)
	self := waitSelf(t, client, "a map that follows both adverts", func(self tailcfg.NodeView) bool {
		return self.Hostinfo().Valid() && self.Hostinfo().RoutableIPs().Len() == 1
	})
	if self.AllowedIPs().Len() != 2 || self.HasCap(tailcfg.NodeAttrServiceHost) || self.HomeDERP() != 0 {
		t.Errorf("the node is %+v", self.AsStruct())
	}
	if network.ApproveHost(name, "host") == nil {
		t.Error("a node without tags was approved as a host")
	}
	network.Approve(network.Node("host"), routes...)
	waitSelf(t, client, "the route", func(self tailcfg.NodeView) bool { return self.AllowedIPs().Len() == 3 })
}

func TestWithdrawnRouteGoesLate(t *testing.T) {
	const delay = 500 * time.Millisecond
	_, client := join(t, tailnet.Options{AutoApprove: true, MoveDelay: delay})
	offer(t, client, routes)
	waitSelf(t, client, "the route", func(self tailcfg.NodeView) bool { return self.AllowedIPs().Len() == 3 })
	withdrawn := time.Now()
	offer(t, client, nil)
	waitSelf(t, client, "the route to go", func(self tailcfg.NodeView) bool { return self.AllowedIPs().Len() == 2 })
	if took := time.Since(withdrawn); took < delay {
		t.Errorf("the route went after %v", took)
	}
}
