package admin

import (
	"bytes"
	"cmp"
	"context"
	"maps"
	"net/netip"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

var (
	readyDesc       = prometheus.NewDesc("tsappliance_ready", "1 while the appliance serves its Plan.", nil, nil)
	problemsDesc    = prometheus.NewDesc("tsappliance_problems", "Present problems.", []string{"reason"}, nil)
	resourcesDesc   = prometheus.NewDesc("tsappliance_resources", "Objects that are meant to be exposed.", []string{"kind"}, nil)
	routersDesc     = prometheus.NewDesc("tsappliance_subnet_routers", "Objects and flags that route subnets.", nil, nil)
	exitsDesc       = prometheus.NewDesc("tsappliance_exit_nodes", "Objects and flags that make the node an exit node.", nil, nil)
	dnatsDesc       = prometheus.NewDesc("tsappliance_dnats", "Objects and flags that forward every port.", nil, nil)
	leaderDesc      = prometheus.NewDesc("tsappliance_leader", "1 unless another replica leads, or none does.", nil, nil)
	vipsDesc        = prometheus.NewDesc("tsappliance_vips", "Plain VIPs and Tailscale Services.", []string{"state"}, nil)
	budgetDesc      = prometheus.NewDesc("tsappliance_memory_budget_bytes", "Memory that flows and their buffers may hold.", nil, nil)
	budgetUsedDesc  = prometheus.NewDesc("tsappliance_memory_budget_used_bytes", "How much of that is held or promised.", nil, nil)
	memoryLimitDesc = prometheus.NewDesc("tsappliance_memory_limit_bytes", "What the process may use, or 0 if nothing says.", nil, nil)
	buildDesc       = prometheus.NewDesc("tsappliance_build_info", "Always 1.", []string{"version"}, nil)

	nodeReadyDesc = prometheus.NewDesc("tsappliance_node_ready", "1 while the node of an object serves it.", []string{"node"}, nil)
	endpointsDesc = prometheus.NewDesc("tsappliance_backend_endpoints", "Addresses of backends, by whether they answer.", []string{"state"}, nil)
	keyExpiryDesc = prometheus.NewDesc("tsappliance_node_key_expiry_timestamp_seconds",
		"When the node's key expires, or 0 if it does not.", nil, nil)
	certificateExpiryDesc = prometheus.NewDesc("tsappliance_certificate_expiry_timestamp_seconds",
		"When the first of the served certificates expires, or 0 if there are none.", []string{"source"}, nil)
)

func (s *Server) registerMetrics() {
	s.opts.Registry.MustRegister(
		contain.Panics,
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		unchecked(s.collect),
	)
}

// unchecked describes no series in advance, since those of apps come and go.
type unchecked func(chan<- prometheus.Metric)

func (unchecked) Describe(chan<- *prometheus.Desc)       {}
func (u unchecked) Collect(out chan<- prometheus.Metric) { u(out) }

func (s *Server) collect(out chan<- prometheus.Metric) {
	now := s.now()
	collectApps(out, s.apps(now), now)
	out <- prometheus.MustNewConstMetric(memoryLimitDesc, prometheus.GaugeValue, float64(s.opts.MemoryLimit))
	out <- flag(readyDesc, now.Ready)
	out <- flag(leaderDesc, now.Leader == nil || *now.Leader)
	states := map[exposure.State]float64{exposure.Serving: 0}
	var plans []*exposure.Plan
	var first Expiries
	for _, node := range now.Nodes {
		plans = append(plans, node.Plan)
		first = first.orEarlier(node.Expiries)
		for _, vip := range node.Plan.VIPStatuses() {
			states[vip.State]++
		}
		if node.Object != exposure.Home {
			out <- flag(nodeReadyDesc, node.Ready, node.Object)
		}
	}
	for state, count := range states {
		out <- prometheus.MustNewConstMetric(vipsDesc, prometheus.GaugeValue, count, string(state))
	}
	out <- prometheus.MustNewConstMetric(buildDesc, prometheus.GaugeValue, 1, s.opts.Version)
	out <- prometheus.MustNewConstMetric(budgetDesc, prometheus.GaugeValue, float64(s.opts.Memory.Size()))
	out <- prometheus.MustNewConstMetric(budgetUsedDesc, prometheus.GaugeValue, float64(s.opts.Memory.Used()))
	counts := map[exposure.Reason]float64{}
	for _, p := range now.Problems {
		counts[p.Reason]++
	}
	for reason, count := range counts {
		out <- prometheus.MustNewConstMetric(problemsDesc, prometheus.GaugeValue, count, string(reason))
	}
	kinds := map[string]float64{"ingress": 0, "service": 0, "connector": 0}
	for _, r := range now.Resources {
		kinds[r.Kind]++
	}
	for kind, count := range kinds {
		out <- prometheus.MustNewConstMetric(resourcesDesc, prometheus.GaugeValue, count, kind)
	}
	collectRoles(out, plans)
	collectEndpoints(out, plans, now.Down)
	out <- timestamp(keyExpiryDesc, first.key)
	out <- timestamp(certificateExpiryDesc, first.tailnet, "tailnet")
	out <- timestamp(certificateExpiryDesc, first.own, "own")
}

func flag(desc *prometheus.Desc, is bool, labels ...string) prometheus.Metric {
	value := 0.0
	if is {
		value = 1
	}
	return prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
}

func timestamp(desc *prometheus.Desc, t time.Time, labels ...string) prometheus.Metric {
	var seconds float64
	if !t.IsZero() {
		seconds = float64(t.Unix())
	}
	return prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, seconds, labels...)
}

func collectEndpoints(out chan<- prometheus.Metric, plans []*exposure.Plan, down map[netip.AddrPort]string) {
	pools := map[exposure.PoolID]*exposure.PlannedPool{}
	for _, plan := range plans {
		maps.Copy(pools, plan.Pools)
	}
	counts := map[string]float64{"up": 0, "down": 0}
	for _, pool := range pools {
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

// roles holds the objects and flags that each gauge counts.
type roles map[*prometheus.Desc]map[exposure.Origin]bool

func collectRoles(out chan<- prometheus.Metric, plans []*exposure.Plan) {
	all := roles{routersDesc: {}, exitsDesc: {}, dnatsDesc: {}}
	for _, plan := range plans {
		all.add(plan)
	}
	for role, origins := range all {
		out <- prometheus.MustNewConstMetric(role, prometheus.GaugeValue, float64(len(origins)))
	}
}

func (all roles) add(plan *exposure.Plan) {
	for _, r := range plan.Routes {
		role := routersDesc
		if r.Prefix.Bits() == 0 {
			role = exitsDesc
		}
		all[role][r.Origin.Whole()] = true
	}
	for _, site := range plan.Sites() {
		for _, f := range site.Streams {
			if f.Port == 0 {
				all[dnatsDesc][f.Origin.Whole()] = true
			}
		}
	}
}

// gatherNodes reads tsnet's metrics. Those of an object's node get that object as the label node.
func (s *Server) gatherNodes() (all []*dto.MetricFamily, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), askTimeout)
	defer cancel()
	for _, node := range s.opts.Snapshot().Nodes {
		if node.Live == nil {
			continue
		}
		families, nodeErr := gather(ctx, node.Live)
		err = cmp.Or(err, nodeErr)
		for _, family := range families {
			if node.Object != exposure.Home {
				addLabel(family, "node", node.Object)
			}
			all = append(all, family)
		}
	}
	return all, err
}

// gather parses tsnet's metrics, which it offers only as text.
func gather(ctx context.Context, node Live) (map[string]*dto.MetricFamily, error) {
	text, err := node.Metrics(ctx)
	if err != nil {
		return nil, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	return parser.TextToMetricFamilies(bytes.NewReader(text))
}

func addLabel(family *dto.MetricFamily, name, value string) {
	for _, series := range family.GetMetric() {
		series.Label = append(series.Label, &dto.LabelPair{Name: &name, Value: &value})
	}
}
