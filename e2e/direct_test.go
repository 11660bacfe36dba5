//go:build linux

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func isMostlyRelayed(st exposure.Status) bool {
	return slices.ContainsFunc(st.Problems, func(p exposure.Problem) bool { return p.Reason == exposure.MostlyRelayed })
}

// Both ends are behind NAT, and the pod's router forwards one port, under another number.
func TestAnAdvertisedEndpointMakesARelayedPathDirect(t *testing.T) {
	const publicPort, wireGuardPort = 30641, 41641
	for _, c := range []struct {
		name, endpoint string
		want           exposure.Path
		// cause is a part of the warning, where there is one.
		cause string
	}{
		{"none", "", exposure.Relayed, "behind NAT"},
		{"a port that is not forwarded", "PUBLIC:30642", exposure.Relayed, "do not lead here"},
		{"an address", "PUBLIC:30641", exposure.Direct, ""},
		{"the address that STUN finds", ":30641", exposure.Direct, ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, tailnet.Options{})
			pod, router := l.PodBehindNAT(t)
			router.Forward(t, publicPort, wireGuardPort)
			client := l.ClientBehindNAT(t)
			serveEcho(t, pod.Host, 7)
			args := []string{"--tcp", "7=127.0.0.1:7", "--wireguard-port", fmt.Sprint(wireGuardPort)}
			if c.endpoint != "" {
				args = append(args, "--advertise-endpoint", strings.Replace(c.endpoint, "PUBLIC", router.Public.String(), 1))
			}
			a := pod.Run(t, args...)
			client.Reach(t, a)
			conn, load := openEcho(t, client, "tcp", at(a.Node4, 7)), strings.Repeat("x", 8<<10)
			a.WaitStatus(t, "a megabyte over a path that is "+string(c.want), func(st exposure.Status) bool {
				pass(t, conn, conn, load)
				carried := a.Metric(t, "tsappliance_tunnel_bytes_total", "path="+string(c.want))
				return carried > 1e6 && pathTo(st, client.Node4) == c.want && isMostlyRelayed(st) == (c.want == exposure.Relayed)
			})
			if c.want == exposure.Direct {
				return
			}
			out, code := runStatus(t, a)
			lab.Must(t, "the warning", contains(out, "Warning: MostlyRelayed", c.cause, fmt.Sprint("port ", wireGuardPort)))
			if direct := a.Metric(t, "tsappliance_tunnel_bytes_total", "path=direct"); code != 0 || direct > 0 {
				t.Errorf("status exited with %d, and %v bytes count as direct", code, direct)
			}
		})
	}
}
