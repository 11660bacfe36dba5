package appliance

import (
	"bytes"
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

var (
	readyDesc      = prometheus.NewDesc("tsappliance_ready", "1 while the appliance serves its Plan.", nil, nil)
	problemsDesc   = prometheus.NewDesc("tsappliance_problems", "Present problems.", []string{"reason"}, nil)
	resourcesDesc  = prometheus.NewDesc("tsappliance_resources", "Objects that are meant to be exposed.", []string{"kind"}, nil)
	routersDesc    = prometheus.NewDesc("tsappliance_subnet_routers", "Objects and flags that route subnets.", nil, nil)
	exitsDesc      = prometheus.NewDesc("tsappliance_exit_nodes", "Objects and flags that make the node an exit node.", nil, nil)
	dnatsDesc      = prometheus.NewDesc("tsappliance_dnats", "Objects and flags that forward every port.", nil, nil)
	leaderDesc     = prometheus.NewDesc("tsappliance_leader", "1 unless another replica leads, or none does.", nil, nil)
	vipsDesc       = prometheus.NewDesc("tsappliance_vips", "Plain VIPs and Tailscale Services.", []string{"state"}, nil)
	budgetDesc     = prometheus.NewDesc("tsappliance_memory_budget_bytes", "Memory that flows and their buffers may hold.", nil, nil)
	budgetUsedDesc = prometheus.NewDesc("tsappliance_memory_budget_used_bytes", "How much of that is held or promised.", nil, nil)
	buildDesc      = prometheus.NewDesc("tsappliance_build_info", "Always 1.", []string{"version"}, nil)

	endpointsDesc = prometheus.NewDesc("tsappliance_backend_endpoints", "Addresses of backends, by whether they answer.", []string{"state"}, nil)
	keyExpiryDesc = prometheus.NewDesc("tsappliance_node_key_expiry_timestamp_seconds",
		"When the node's key expires, or 0 if it does not.", nil, nil)
	certificateExpiryDesc = prometheus.NewDesc("tsappliance_certificate_expiry_timestamp_seconds",
		"When the first of the served certificates expires, or 0 if there are none.", []string{"source"}, nil)
)

func (a *Appliance) registerMetrics() {
	a.registry.MustRegister(
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		prometheus.CollectorFunc(a.collect),
	)
}

func (a *Appliance) collect(out chan<- prometheus.Metric) {
	v := a.readiness()
	for desc, is := range map[*prometheus.Desc]bool{readyDesc: v.ready, leaderDesc: v.leading} {
		value := 0.0
		if is {
			value = 1
		}
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value)
	}
	states := map[exposure.State]float64{exposure.Serving: 0}
	for _, vip := range v.plan.VIPStatuses() {
		states[vip.State]++
	}
	for state, count := range states {
		out <- prometheus.MustNewConstMetric(vipsDesc, prometheus.GaugeValue, count, string(state))
	}
	out <- prometheus.MustNewConstMetric(buildDesc, prometheus.GaugeValue, 1, a.cfg.Version)
	out <- prometheus.MustNewConstMetric(budgetDesc, prometheus.GaugeValue, float64(a.memory.Size()))
	out <- prometheus.MustNewConstMetric(budgetUsedDesc, prometheus.GaugeValue, float64(a.memory.Used()))
	counts := map[exposure.Reason]float64{}
	for _, p := range v.problems {
		counts[p.Reason]++
	}
	for reason, count := range counts {
		out <- prometheus.MustNewConstMetric(problemsDesc, prometheus.GaugeValue, count, string(reason))
	}
	kinds := map[string]float64{"ingress": 0, "service": 0, "connector": 0}
	for _, r := range v.resources {
		kinds[r.Kind]++
	}
	for kind, count := range kinds {
		out <- prometheus.MustNewConstMetric(resourcesDesc, prometheus.GaugeValue, count, kind)
	}
	collectRoles(out, v.plan)
	collectEndpoints(out, v.plan, *a.down.Load())
	out <- timestamp(keyExpiryDesc, v.expiries.key)
	out <- timestamp(certificateExpiryDesc, v.expiries.tailnet, "tailnet")
	out <- timestamp(certificateExpiryDesc, v.expiries.own, "own")
}

func timestamp(desc *prometheus.Desc, t time.Time, labels ...string) prometheus.Metric {
	var seconds float64
	if !t.IsZero() {
		seconds = float64(t.Unix())
	}
	return prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, seconds, labels...)
}

func collectEndpoints(out chan<- prometheus.Metric, plan *exposure.Plan, down map[netip.AddrPort]string) {
	counts := map[string]float64{"up": 0, "down": 0}
	for _, pool := range plan.Pools {
		for _, addr := range pool.Addrs {
			if down[addr] == "" {
				counts["up"]++
			} else {
				counts["down"]++
			}
		}
	}
	for state, count := range counts {
		out <- prometheus.MustNewConstMetric(endpointsDesc, prometheus.GaugeValue, count, state)
	}
}

func collectRoles(out chan<- prometheus.Metric, plan *exposure.Plan) {
	roles := map[*prometheus.Desc]map[exposure.Origin]bool{routersDesc: {}, exitsDesc: {}, dnatsDesc: {}}
	for _, r := range plan.Routes {
		role := routersDesc
		if r.Prefix.Bits() == 0 {
			role = exitsDesc
		}
		roles[role][r.Origin.Whole()] = true
	}
	for _, site := range plan.Sites() {
		for _, f := range site.Streams {
			if f.Port == 0 {
				roles[dnatsDesc][f.Origin.Whole()] = true
			}
		}
	}
	for role, origins := range roles {
		out <- prometheus.MustNewConstMetric(role, prometheus.GaugeValue, float64(len(origins)))
	}
}

// gatherNode reads tsnet's metrics, which it offers only as text.
func (a *Appliance) gatherNode() ([]*dto.MetricFamily, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	text, err := a.node.Metrics(ctx)
	if err != nil {
		return nil, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	return slices.Collect(maps.Values(families)), err
}
