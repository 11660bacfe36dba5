package tsapi

import (
	"context"
	"errors"
	"fmt"
	"net/http/httptest"
	"net/url"
	"slices"
	"testing"

	api "tailscale.com/client/tailscale/v2"
	"tailscale.com/ipn"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// Tailscale's own API client and node are the judges of the stand-ins.
func TestServiceReachesItsHost(t *testing.T) {
	const name = "svc:web"
	upstream.Isolate()
	ctx, cancel := context.WithTimeout(t.Context(), 2*lab.Patience)
	defer cancel()
	tn, err := tailnet.Start(lab.Approving(tailnet.Options{}))
	lab.Must(t, "start the tailnet", err)
	t.Cleanup(func() { lab.Must(t, "close the tailnet", tn.Close()) })
	server := httptest.NewServer(New(tn).Handler("test"))
	t.Cleanup(server.Close)
	base, err := url.Parse(server.URL)
	lab.Must(t, "parse the URL", err)
	services := (&api.Client{BaseURL: base, Tailnet: "-", Auth: &api.OAuth{ClientID: ClientID, ClientSecret: ClientSecret}}).Services()

	host, err := tn.Join(ctx, "host")
	lab.Must(t, "join", err)
	t.Cleanup(func() { lab.Must(t, "leave", host.Close()) })
	local, err := host.Server.LocalClient()
	lab.Must(t, "get the local client", err)
	waitHost := func(known, routed bool) {
		t.Helper()
		lab.WaitFor(t, "the host's view", func() error {
			status, err := local.Status(ctx)
			if err != nil {
				return err
			}
			got := []bool{status.Self.HasCap(tailcfg.NodeAttrServiceHost), slices.Contains(status.CertDomains, "web."+tailnet.Domain), status.Self.AllowedIPs.Len() > 2}
			if want := []bool{known, known, routed}; !slices.Equal(got, want) {
				return fmt.Errorf("capability, domain and route are %v, want %v", got, want)
			}
			return nil
		})
	}

	lab.Must(t, "report", local.SetServeConfig(ctx, &ipn.ServeConfig{Services: map[tailcfg.ServiceName]*ipn.ServiceConfig{name: {Tun: true}}}))
	lab.Must(t, "create", services.CreateOrUpdate(ctx, api.Service{Name: name}))
	waitHost(true, false)
	_, err = local.EditPrefs(ctx, &ipn.MaskedPrefs{AdvertiseServicesSet: true, Prefs: ipn.Prefs{AdvertiseServices: []string{name}}})
	lab.Must(t, "advertise", err)
	waitHost(true, true)

	listed, listErr := services.List(ctx)
	got, err := services.Get(ctx, name)
	lab.Must(t, "read", errors.Join(listErr, err))
	if len(listed) != 1 || len(got.Addrs) != 2 || !slices.Equal(listed[0].Addrs, got.Addrs) {
		t.Fatalf("listed %v and got %v, want one Service with two addresses", listed, got)
	}
	lab.Must(t, "delete", services.Delete(ctx, name))
	waitHost(false, false)
	if err := services.Delete(ctx, name); !api.IsNotFound(err) {
		t.Errorf("delete again: %v, want a 404", err)
	}
}
