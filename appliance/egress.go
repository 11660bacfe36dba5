package appliance

import (
	"context"
	"time"

	"github.com/tailscale/wireguard-go/tun"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/egress"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/host/podnet"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/localapi"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

// hostReview is how often the host's network is compared with what it should be.
const hostReview = 2 * time.Second

func (n *nodeLoop) newEgress() *egress.Server {
	limits := n.cfg.Limits
	return egress.New(egress.Options{
		Stack: n.engine.Egress(), Tailnet: n.node, Guard: &n.closed, Memory: n.memory,
		Dialer:  &backend.Dialer{Timeout: limits.DialTimeout, PeerTimeout: limits.PeerTimeout, Shared: &n.health},
		Callers: n.quotas.Of(limit.Callers, limits.Flows, limits.FlowsPerPeer), PodAddr: n.cfg.PodAddr,
		HeaderTimeout: n.cfg.HeaderTimeout, UDPIdleTimeout: limits.UDPIdleTimeout, Changed: n.changed, Failed: n.fail, Logger: n.log,
	})
}

// device returns the one to hand to WireGuard. Call it once.
func (n *nodeLoop) device() tun.Device {
	if n.cfg.PodNetwork == nil {
		return n.engine.device()
	}
	return n.cfg.PodNetwork.Join(n.engine.device(), podnet.Parts{Stack: n.engine.Egress(), Guard: &n.closed, Resolver: n.egress.Resolver})
}

func (n *nodeLoop) applyToPod(plan *exposure.Plan, state node.State) []exposure.Problem {
	if n.cfg.PodNetwork == nil {
		return nil
	}
	return n.cfg.PodNetwork.Apply(plan, podnet.Tailnet{Routes: state.Routes, DNS: n.node.DNS(), Port: state.Port})
}

// reviewPod tries again what failed, and notices new DNS settings, which tsnet does not announce.
func (n *nodeLoop) reviewPod(ctx context.Context) error {
	for n.cfg.PodNetwork != nil && retry.Sleep(ctx, hostReview, nil) {
		n.changed()
	}
	return nil
}

// serveLocalAPI lets the appliance run without the socket.
func (n *nodeLoop) serveLocalAPI(ctx context.Context) error {
	if n.cfg.LocalAPI.Path == "" {
		return nil
	}
	ln, err := localapi.Listen(n.cfg.LocalAPI.Path)
	if err != nil {
		n.log.Warn("the tailscale command will not find this appliance; give its socket a directory that can be written", zap.Error(err))
		return nil
	}
	localapi.Serve(ctx, ln, n.cfg.LocalAPI, n.node.DialLocalAPI)
	return nil
}
