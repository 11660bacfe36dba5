package dataplane

import (
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/metric"
)

// refusal is the reason for which a flow or a packet was turned away.
type refusal string

const (
	admitted                refusal = ""
	refusedNotExposed       refusal = "not_exposed"
	refusedForbidden        refusal = "forbidden"
	refusedNotApproved      refusal = "not_approved"
	refusedDraining         refusal = "draining"
	refusedHandover         refusal = "handover"
	refusedNoBackend        refusal = "no_backend"
	refusedByBackend        refusal = "backend_refused"
	refusedUnreachable      refusal = "backend_unreachable"
	refusedNoSocket         refusal = "no_socket"
	refusedHandshake        refusal = "handshake_failed"
	refusedFlowLimit        refusal = "flow_limit"
	refusedPeerFlowLimit    refusal = "peer_flow_limit"
	refusedDialLimit        refusal = "dial_limit"
	refusedPeerDialLimit    refusal = "peer_dial_limit"
	refusedSessionLimit     refusal = "session_limit"
	refusedPeerSessionLimit refusal = "peer_session_limit"
	refusedMemory           refusal = "memory_limit"
	refusedGaveWay          refusal = "gave_way"
	refusedSendFailed       refusal = "send_failed"
	refusedUnsolicited      refusal = "unsolicited"
	refusedMalformed        refusal = "malformed"
	refusedDenied           refusal = "egress_denied"
	refusedNoRoute          refusal = "egress_no_route"
)

// silent reports whether the client is left to retry instead of being told no.
// A full dial table is a full listen backlog: it empties within moments.
func (r refusal) silent() bool {
	return r == refusedNotApproved || r == refusedHandover || r == refusedDialLimit || r == refusedPeerDialLimit
}

type protocolLabel string

const (
	labelTCP   protocolLabel = "tcp"
	labelUDP   protocolLabel = "udp"
	labelICMP  protocolLabel = "icmp"
	labelOther protocolLabel = "other"
)

type metrics struct {
	refused  *prometheus.CounterVec
	pending  prometheus.Gauge
	tcp, udp protocolMetrics
}

// protocolMetrics has its labels looked up in advance, for the packet path.
type protocolMetrics struct {
	open                       prometheus.Gauge
	total, toBackend, toClient prometheus.Counter
}

// reversed is for a flow that the node has opened, whose backend is the peer.
func (m protocolMetrics) reversed() *protocolMetrics {
	m.toBackend, m.toClient = m.toClient, m.toBackend
	return &m
}

func newMetrics(reg prometheus.Registerer) *metrics {
	open := metric.Shared(reg, prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "tsappliance_flows", Help: "Open TCP connections and UDP sessions.",
	}, []string{"protocol"}))
	total := metric.Shared(reg, prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "tsappliance_flows_total", Help: "TCP connections and UDP sessions that were established.",
	}, []string{"protocol"}))
	bytes := metric.Shared(reg, prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "tsappliance_bytes_total", Help: "Payload bytes carried.",
	}, []string{"protocol", "direction"}))
	of := func(label protocolLabel) protocolMetrics {
		p := string(label)
		return protocolMetrics{
			open.WithLabelValues(p), total.WithLabelValues(p),
			bytes.WithLabelValues(p, "to_backend"), bytes.WithLabelValues(p, "to_client"),
		}
	}
	m := &metrics{
		refused: metric.Shared(reg, prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "tsappliance_refused_total", Help: "Connection attempts and packets that were turned away.",
		}, []string{"protocol", "reason"})),
		pending: metric.Shared(reg, prometheus.NewGauge(prometheus.GaugeOpts{
			Name: "tsappliance_pending_dials", Help: "TCP connections that wait for a backend or for the client's handshake.",
		})),
		tcp: of(labelTCP), udp: of(labelUDP),
	}
	// A series that first appears at 1 shows no increase, so alerts would miss it.
	for _, why := range []refusal{
		refusedNotExposed, refusedNoBackend, refusedByBackend, refusedUnreachable, refusedNoSocket,
		refusedFlowLimit, refusedPeerFlowLimit, refusedDialLimit, refusedPeerDialLimit, refusedMemory, refusedGaveWay,
	} {
		m.refused.WithLabelValues(string(labelTCP), string(why))
	}
	for _, why := range []refusal{refusedSessionLimit, refusedPeerSessionLimit, refusedMemory, refusedGaveWay} {
		m.refused.WithLabelValues(string(labelUDP), string(why))
	}
	return m
}

// refuse counts a refusal. err may be nil.
func (e *Engine) refuse(proto protocolLabel, t tuple, why refusal, err error) {
	e.metrics.refused.WithLabelValues(string(proto), string(why)).Inc()
	if e.tally != nil && why != refusedNotExposed && t.dst.IsValid() {
		e.tally.Refuse(e.plan.Load().Lookup(exposure.Protocol(proto), t.flow()).Stream.App(), string(why))
	}
	if why == refusedNotApproved && e.onHeld != nil {
		e.onHeld()
	}
	if entry := e.log.Check(zap.DebugLevel, "refused"); entry != nil {
		entry.Write(zap.String("protocol", string(proto)), zap.Stringer("client", t.src), zap.Stringer("frontend", t.dst),
			zap.String("reason", string(why)), zap.Error(err))
	}
}
