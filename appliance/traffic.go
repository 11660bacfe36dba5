package appliance

import (
	"context"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tsappliance/tsappliance/internal/admin/page"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

const (
	// relayedWindow is how far back the traffic counts that makes a node mostly relayed.
	relayedWindow = time.Minute
	// leastRelayed is more than the handshakes and keep-alives of that time.
	leastRelayed = 4 << 10
	// relayedSamples must agree in a row. Every path begins at the relay, and takes a moment to leave it.
	relayedSamples = 3
)

// recentTraffic is what a node has carried lately. It is never changed.
type recentTraffic struct {
	// samples each cover page.SampleInterval, oldest first.
	samples  []page.Sample
	problems []exposure.Problem
}

func newTunnelBytes() *prometheus.CounterVec {
	counters := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "tsappliance_tunnel_bytes_total", Help: "Bytes of WireGuard in both directions, by whether they went through DERP.",
	}, []string{"path"})
	counters.WithLabelValues(string(exposure.Direct))
	counters.WithLabelValues(string(exposure.Relayed))
	return counters
}

// followTraffic keeps the samples, the metric and the warning of a node that is mostly relayed.
// It also notices peers that come and go, of which tsnet does not tell the loop.
func (n *nodeLoop) followTraffic(ctx context.Context) error {
	var before node.Traffic
	streak := 0
	for retry.Sleep(ctx, page.SampleInterval, nil) {
		now, last := n.node.Traffic(), n.traffic.Load()
		sample := page.Sample{Received: now.Received - before.Received, Sent: now.Sent - before.Sent, Relayed: now.Relayed - before.Relayed}
		before = now
		n.tunnelBytes.WithLabelValues(string(exposure.Direct)).Add(float64(sample.Received + sample.Sent - sample.Relayed))
		n.tunnelBytes.WithLabelValues(string(exposure.Relayed)).Add(float64(sample.Relayed))

		next := &recentTraffic{samples: append(slices.Clip(latest(last.samples, page.Samples-1)), sample)}
		streak++
		if !isMostlyRelayed(next.samples) || !n.node.HasRelayedPeer(ctx) {
			streak = 0
		}
		if streak >= relayedSamples {
			next.problems = []exposure.Problem{n.node.RelayedProblem(ctx)}
		}
		n.traffic.Store(next)
		if !slices.Equal(next.problems, last.problems) || n.node.PeerCount() != n.state.Load().peers {
			n.changed()
		}
	}
	return nil
}

func latest(samples []page.Sample, count int) []page.Sample {
	return samples[max(len(samples)-count, 0):]
}

func isMostlyRelayed(samples []page.Sample) bool {
	var all, relayed int64
	for _, s := range latest(samples, int(relayedWindow/page.SampleInterval)) {
		all += s.Received + s.Sent
		relayed += s.Relayed
	}
	return relayed >= leastRelayed && 2*relayed > all
}
