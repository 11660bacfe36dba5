package tsapi

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	api "tailscale.com/client/tailscale/v2"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
	standin "github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

func newStandIn(t *testing.T) (*standin.Server, CallFunc) {
	network, err := tailnet.Start(tailnet.Options{})
	if err != nil {
		t.Fatal(err)
	}
	server := standin.New(network)
	listener := httptest.NewServer(server.Handler("test"))
	t.Cleanup(func() {
		listener.Close()
		if err := network.Close(); err != nil {
			t.Error(err)
		}
	})
	base, _ := url.Parse(listener.URL) // it has just made that
	client := &api.Client{
		Tailnet: "-", BaseURL: base, HTTP: HTTPClient(), Auth: &api.OAuth{ClientID: standin.ClientID, ClientSecret: standin.ClientSecret},
	}
	return server, func(ctx context.Context, call func(context.Context, *api.Client) error) error {
		return call(ctx, client)
	}
}

func TestAPassTouchesOnlyTheGroupsServices(t *testing.T) {
	server, call := newStandIn(t)
	server.Put(api.Service{Name: "svc:by-hand"})
	wanted := func(name exposure.ServiceName) exposure.Service {
		return exposure.Service{Name: name, Tags: []string{"tag:k8s"}}
	}
	for _, step := range []struct {
		name         string
		goal         []exposure.Service
		exist, owned string
	}{
		{"create", []exposure.Service{wanted("svc:a"), wanted("svc:b"), wanted("svc:by-hand")}, "a b by-hand", "a b"},
		{"a refused object keeps its Service", []exposure.Service{{Name: "svc:a", Refused: true}, wanted("svc:b")}, "a b by-hand", "a b"},
		{"an unreadable name may be any", []exposure.Service{{Refused: true}}, "a b by-hand", ""},
		{"one that is missing is kept", []exposure.Service{wanted("svc:b")}, "a b by-hand", "b"},
		{"delete", []exposure.Service{wanted("svc:b")}, "b by-hand", "b"},
	} {
		p := &pass{call: call, Goal: Goal{Owner: "us", Services: step.goal}, outdated: func() bool { return false }}
		if step.name == "delete" {
			p.Release = []exposure.ServiceName{"svc:a", "svc:b", "svc:by-hand"}
		}
		if err := p.run(t.Context()); err != nil || len(p.problems) > 0 {
			t.Fatalf("%s: %v, %v", step.name, err, p.problems)
		}
		var exist, owned []string
		for _, s := range server.Services() {
			name := exposure.ServiceName(s.Name)
			exist = append(exist, name.Label())
			if p.owned[name] {
				owned = append(owned, name.Label())
			}
		}
		if !slices.Equal(asSet(exist), strings.Fields(step.exist)) || !slices.Equal(asSet(owned), strings.Fields(step.owned)) {
			t.Errorf("%s: %v exist, and the group owns %v", step.name, exist, owned)
		}
	}
	if err := Release(t.Context(), call, "us"); err != nil || len(server.Services()) != 1 {
		t.Errorf("after a release: %v, %v", server.Services(), err)
	}
}

func TestAnAnswerThatSaysNothingIsNoSuccess(t *testing.T) {
	server, call := newStandIn(t)
	for _, fault := range []standin.Fault{
		{Code: http.StatusOK, Body: "<html>"}, {Code: http.StatusBadGateway, Body: "down"},
		{Code: http.StatusTooManyRequests, RetryAfter: time.Minute},
	} {
		server.Inject(func(r standin.Request) *standin.Fault {
			if r.AboutServices() {
				return &fault
			}
			return nil
		})
		down, ok := errors.AsType[unavailableError](Release(t.Context(), call, "us"))
		if !ok || down.status != fault.Code || down.retryAfter != fault.RetryAfter {
			t.Errorf("%+v is taken as %+v", fault, down)
		}
	}
}
