package node

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

func TestEndpointsFollowTheirNamesAndThePublicAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var answer []netip.Addr
		finder := endpointFinder{lookup: func(context.Context, string, string) ([]netip.Addr, error) {
			if answer == nil {
				return nil, errors.New("no such host")
			}
			return answer, nil
		}}
		wanted := []exposure.Endpoint{
			exposure.EndpointAt(netip.MustParseAddrPort("192.0.2.1:1")), {Host: exposure.Host{Name: "lb.example.com"}, Port: 2}, {Port: 3},
		}
		var public netip.Addr
		expect := func(want string, wantProblems int) {
			t.Helper()
			found, problems := finder.find(t.Context(), wanted, upstream.NATReport{Public: public})
			if fmt.Sprint(found) != want || len(problems) != wantProblems {
				t.Errorf("found %v, with the Problems %v; want %s, with %d", found, problems, want, wantProblems)
			}
		}
		expect("[192.0.2.1:1]", 1)
		answer, public = []netip.Addr{netip.MustParseAddr("::ffff:192.0.2.2")}, netip.MustParseAddr("192.0.2.3")
		expect("[192.0.2.1:1 192.0.2.3:3]", 1)
		time.Sleep(nameInterval)
		expect("[192.0.2.1:1 192.0.2.2:2 192.0.2.3:3]", 0)
		answer = nil
		time.Sleep(nameInterval)
		expect("[192.0.2.1:1 192.0.2.2:2 192.0.2.3:3]", 1)
	})
}

func TestThePublicEndpointWhenSTUNFails(t *testing.T) {
	var finder endpointFinder
	for _, step := range []struct {
		nat      upstream.NATReport
		want     string
		problems int
	}{
		{upstream.NATReport{}, "[]", 0},
		{upstream.NATReport{Tried: true}, "[]", 1},
		{upstream.NATReport{Tried: true, Public: netip.MustParseAddr("192.0.2.3")}, "[192.0.2.3:3]", 0},
		{upstream.NATReport{Tried: true}, "[192.0.2.3:3]", 0},
	} {
		found, problems := finder.find(t.Context(), []exposure.Endpoint{{Port: 3}}, step.nat)
		if fmt.Sprint(found) != step.want || len(problems) != step.problems {
			t.Errorf("%+v: found %v, with the Problems %v", step, found, problems)
		}
	}
}
