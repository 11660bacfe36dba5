package embedded

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"testing"
	"time"

	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

func TestMain(m *testing.M) {
	upstream.Isolate()
	os.Exit(m.Run())
}

func TestARouteIsGrantedAsSoonAsItIsAskedFor(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	network, err := Start()
	if err != nil {
		t.Fatal(err)
	}
	defer network.Close()
	join := func(name string) *Client {
		client, err := network.Join(ctx, name)
		if err != nil {
			t.Fatal(err)
		}
		return client
	}
	router, client := join("router"), join("client")
	route := netip.MustParsePrefix("192.0.2.0/24")
	err = router.editPrefs(ctx, &ipn.MaskedPrefs{AdvertiseRoutesSet: true, Prefs: ipn.Prefs{AdvertiseRoutes: []netip.Prefix{route}}})
	if err := errors.Join(err, client.Await(ctx, route.Addr().Next()), client.Close(), router.Close()); err != nil {
		t.Fatal(err)
	}
}
