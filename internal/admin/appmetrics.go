package admin

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// mostApps bounds those that have series of their own. The worst come first.
const mostApps = 1000

// appDesc names the app in the label resource, as the series of HTTP requests do.
func appDesc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(name, help, append([]string{"resource"}, labels...), nil)
}

var (
	appsDesc          = prometheus.NewDesc("tsappliance_apps", "Apps, with or without series of their own.", []string{"state"}, nil)
	appStateDesc      = appDesc("tsappliance_app_state", "1 for the state that an app is in.", "state")
	appReadyDesc      = appDesc("tsappliance_app_ready", "1 while an app is served, and not known to fail.")
	appProblemsDesc   = appDesc("tsappliance_app_problems", "An app's present problems.", "reason")
	appEndpointsDesc  = appDesc("tsappliance_app_endpoints", "The addresses of an app's backends, by what was last heard of them.", "state")
	appInFlightDesc   = appDesc("tsappliance_app_requests_in_flight", "An app's HTTP requests that are with a backend.")
	appWaitDesc       = appDesc("tsappliance_app_wait_seconds", "The longest that one of those has now waited for its answer.")
	appFlowsDesc      = appDesc("tsappliance_app_flows", "An app's open TCP connections and UDP sessions.")
	appFlowsTotalDesc = appDesc("tsappliance_app_flows_total", "Those that were established.")
	appBytesDesc      = appDesc("tsappliance_app_bytes_total", "Payload bytes of an app's flows and bodies.", "direction")
	appRefusedDesc    = appDesc("tsappliance_app_refused_total", "An app's requests, connections and datagrams that were turned away.", "reason")
	appExpiryDesc     = appDesc("tsappliance_app_certificate_expiry_timestamp_seconds", "When the first of an app's certificates expires.")
)

func collectApps(out chan<- prometheus.Metric, apps []exposure.AppStatus, now Snapshot) {
	states := map[exposure.State]float64{exposure.Serving: 0}
	for _, app := range apps {
		states[app.State]++
	}
	for state, count := range states {
		out <- prometheus.MustNewConstMetric(appsDesc, prometheus.GaugeValue, count, string(state))
	}
	problems := map[string]map[exposure.Reason]float64{}
	apps = apps[:min(len(apps), mostApps)]
	for _, app := range apps {
		problems[app.App] = map[exposure.Reason]float64{}
	}
	for _, p := range now.Problems {
		if counts := problems[p.App()]; counts != nil {
			counts[p.Reason]++
		}
	}
	hasNode := map[string]bool{}
	for _, n := range now.Nodes {
		for _, object := range n.Objects {
			hasNode[object] = true
		}
	}
	for _, app := range apps {
		collectApp(out, app, problems[app.App])
		kind, _, isObject := strings.Cut(app.App, "/")
		mayHoldNode := now.NodePerObject && isObject && !strings.HasSuffix(kind, "route")
		if mayHoldNode && !hasNode[app.App] && app.State == exposure.Refused {
			out <- flag(nodeReadyDesc, false, app.App)
		}
	}
}

func collectApp(out chan<- prometheus.Metric, app exposure.AppStatus, problems map[exposure.Reason]float64) {
	put := func(desc *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) {
		m, err := prometheus.NewConstMetric(desc, kind, value, append([]string{app.App}, labels...)...)
		if err == nil { // a name from a file may not be UTF-8
			out <- m
		}
	}
	const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue
	ready := 0.0
	if app.State.IsReady() {
		ready = 1
	}
	put(appReadyDesc, gauge, ready)
	put(appStateDesc, gauge, 1, string(app.State))
	put(appEndpointsDesc, gauge, float64(app.Endpoints.Up), "up")
	put(appEndpointsDesc, gauge, float64(app.Endpoints.Down), "down")
	put(appEndpointsDesc, gauge, float64(app.Endpoints.NotCalled), string(exposure.NotCalled))
	put(appInFlightDesc, gauge, float64(app.InFlight))
	put(appWaitDesc, gauge, app.WaitSeconds)
	put(appFlowsDesc, gauge, float64(app.OpenFlows))
	put(appFlowsTotalDesc, counter, float64(app.Flows))
	put(appBytesDesc, counter, float64(app.BytesToBackend), "to_backend")
	put(appBytesDesc, counter, float64(app.BytesToClient), "to_client")
	for reason, count := range problems {
		put(appProblemsDesc, gauge, count, string(reason))
	}
	for reason, count := range app.Refusals {
		put(appRefusedDesc, counter, float64(count), reason)
	}
	if !app.CertificateExpiry.IsZero() {
		put(appExpiryDesc, gauge, float64(app.CertificateExpiry.Unix()))
	}
}
