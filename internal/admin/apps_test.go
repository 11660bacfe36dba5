package admin

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tally"
)

func TestACanaryHasItsOwnStateAndEachAppNamesItsNode(t *testing.T) {
	stable, canary := netip.MustParseAddrPort("10.0.0.1:80"), netip.MustParseAddrPort("10.0.0.2:80")
	var spec exposure.Spec
	to := exposure.Proxy{Backends: []exposure.Backend{
		{Pool: spec.Pools.Add(exposure.EndpointAt(stable))},
		{Pool: spec.Pools.Add(exposure.EndpointAt(canary)), Canary: &exposure.Canary{Object: "ingress/a/next"}},
	}}
	rule := exposure.Rule{Origin: exposure.Origin{Object: "ingress/a/main"}, Match: exposure.Match{Kind: exposure.Prefix, Path: "/"}, Action: to}
	spec.Expose(exposure.Site{Listeners: []exposure.Listener{{Port: 80, Kind: exposure.KindHTTP, Rules: []exposure.Rule{rule}}}})
	for want, news := range map[string]exposure.EndpointNews{
		"[ingress/a/main not-called ingress/a/next not-called]": {},
		"[ingress/a/next not-called ingress/a/main serving]":    {Answered: map[netip.AddrPort]bool{stable: true}},
		"[ingress/a/next backend-down ingress/a/main degraded]": {Down: map[netip.AddrPort]string{canary: "refused"}},
	} {
		plan := exposure.Compile(spec, exposure.Facts{Down: news.Down, Grants: exposure.Grants{Addrs: []netip.Addr{netip.MustParseAddr("100.64.0.1")}}})
		server := Server{opts: Options{Book: new(tally.Book)}}
		var got []string
		for _, app := range server.apps(Snapshot{Nodes: []Node{{Object: "gateway/a/edge", Plan: plan}}, EndpointNews: news}) {
			got = append(got, app.App, string(app.State))
			if app.Node != "gateway/a/edge" {
				t.Errorf("%s is on the node %q", app.App, app.Node)
			}
		}
		if fmt.Sprint(got) != want {
			t.Errorf("got %v, want %s", got, want)
		}
	}
}

func TestAStandbyKeepsNoOldVerdict(t *testing.T) {
	facts := appFacts{states: []exposure.State{exposure.Standby}}
	if got := facts.state(exposure.EndpointCounts{Down: 1}, exposure.Hanging); got != exposure.Standby {
		t.Errorf("it is %s", got)
	}
}

func TestOnlyTheWorstAppsHaveSeries(t *testing.T) {
	apps := []exposure.AppStatus{{App: "last by name", State: exposure.Down}}
	for i := range 2 * mostApps {
		apps = append(apps, exposure.AppStatus{App: fmt.Sprint("app", i), State: exposure.Serving})
	}
	slices.SortFunc(apps, compareApps)
	collector := unchecked(func(out chan<- prometheus.Metric) { collectApps(out, apps, Snapshot{}) })
	if count := testutil.CollectAndCount(collector, "tsappliance_app_ready"); count != mostApps || apps[0].State != exposure.Down {
		t.Errorf("%d apps have series, and the first is %v", count, apps[0])
	}
}
