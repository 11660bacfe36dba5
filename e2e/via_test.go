//go:build linux

package e2e

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// No rule lets a router reach its own routes, so headscale lists them for neither.
func TestHeadscaleViaGrantReachesARouterThatIsNotPrimary(t *testing.T) {
	t.Parallel()
	h := lab.NewHeadscale29(t, fmt.Sprintf(`{
		"tagOwners": {"tag:east": [], "tag:west": [], "tag:eastern": [], "tag:western": []},
		"grants": [
			{"src": ["tag:eastern"], "dst": ["%[1]s/32", "%[2]s"], "ip": ["%[3]d"], "via": ["tag:east"]},
			{"src": ["tag:western"], "dst": ["%[1]s/32", "%[2]s"], "ip": ["%[3]d"], "via": ["tag:west"]}
		]
	}`, vip4, lab.LAN, namePort))
	shared := h.Backend(t)
	serveName(t, shared, namePort, "shared")
	serveName(t, shared, guestPort, "closed")
	approve := func(id int, routes ...netip.Prefix) {
		args := []string{"nodes", "approve-routes", "--identifier", fmt.Sprint(id), "--routes="}
		for _, route := range routes {
			args = append(args, "--routes="+route.String())
		}
		h.Run(t, args...)
	}
	var routers []*lab.Appliance
	for i, tag := range []string{"tag:east", "tag:west"} {
		pod, backend := h.Pod(t, tag), h.Backend(t)
		serveName(t, backend, namePort, tag)
		a := pod.Run(t, "--vip", vip4.String(), "--tcp", fmt.Sprintf("%d=%s", namePort, at(backend.IPv4, namePort)), "--route", lab.LAN.String())
		a.WaitProblem(t, exposure.VIPNotApproved)
		a.WaitProblem(t, exposure.RouteNotApproved)
		approve(i+1, append(hostRoutes(vip4), lab.LAN)...)
		routers = append(routers, a)
	}
	for clientTag, routerTag := range map[string]string{"tag:eastern": "tag:east", "tag:western": "tag:west"} {
		client := h.Client(t, clientTag)
		waitName(t, client, at(vip4, namePort), routerTag)
		waitName(t, client, at(shared.IPv4, namePort), "shared")
		if routerTag == "tag:west" {
			wantDropped(t, client, at(shared.IPv4, guestPort))
		}
	}
	west := routers[1]
	waitSettled(t, west)

	approve(2, lab.LAN)
	west.WaitProblem(t, exposure.VIPNotApproved)
	if problems := west.Status(t).Problems; len(problems) != 1 {
		t.Errorf("the problems are %v, want only the VIP's", problems)
	}
}
