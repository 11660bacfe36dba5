package serve

import (
	"strconv"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tsappliance/tsappliance/internal/metric"
	"github.com/tsappliance/tsappliance/internal/tally"
)

// No label comes from a request: resources are those of the Plan, and codes are classes.
type metrics struct {
	requests *prometheus.CounterVec
	latency  *prometheus.HistogramVec
	refused  *prometheus.CounterVec
	failures prometheus.Counter
	slow     prometheus.Counter
	inFlight prometheus.Gauge
	unrouted *resourceMetrics
	book     *tally.Book
}

// resourceMetrics has no series until open is called.
type resourceMetrics struct {
	of        *metrics
	label     string
	opening   sync.Once
	byClass   [5]prometheus.Counter
	abandoned prometheus.Counter
	latency   prometheus.Observer
	tally     *tally.App
}

func newMetrics(reg prometheus.Registerer) *metrics {
	m := &metrics{
		requests: metric.Shared(reg, prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "tsappliance_http_requests_total", Help: "HTTP requests that have ended.",
		}, []string{"resource", "code"})),
		latency: metric.Shared(reg, prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "tsappliance_http_response_seconds", Help: "Time from a request's headers to its response's.",
			Buckets: []float64{.001, .005, .025, .1, .25, 1, 2.5, 10},
		}, []string{"resource"})),
		refused: metric.Shared(reg, prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "tsappliance_http_refused_total", Help: "HTTP requests and Funnel connections that reached no backend.",
		}, []string{"reason"})),
		failures: metric.Shared(reg, prometheus.NewCounter(prometheus.CounterOpts{
			Name: "tsappliance_http_backend_failures_total", Help: "HTTP requests that were answered 502.",
		})),
		slow: metric.Shared(reg, prometheus.NewCounter(prometheus.CounterOpts{
			Name: "tsappliance_http_header_timeouts_total", Help: "Connections that were too slow over a TLS handshake or a request's headers.",
		})),
		inFlight: metric.Shared(reg, prometheus.NewGauge(prometheus.GaugeOpts{
			Name: "tsappliance_http_requests_in_flight", Help: "HTTP requests that are with a backend.",
		})),
	}
	m.unrouted = m.forResource("none")
	m.unrouted.open()
	m.refused.WithLabelValues(refusedNoBackend.reason)
	m.refused.WithLabelValues(refusedGaveWay.reason)
	return m
}

// abandonedCode stands in place of a class for a request whose client left before an answer.
const abandonedCode = "abandoned"

func (m *metrics) forResource(label string) *resourceMetrics {
	return &resourceMetrics{of: m, label: label}
}

func (r *resourceMetrics) open() {
	r.opening.Do(func() {
		r.latency, r.abandoned = r.of.latency.WithLabelValues(r.label), r.of.requests.WithLabelValues(r.label, abandonedCode)
		r.tally = r.of.book.Of(r.label)
		for i := range r.byClass {
			r.byClass[i] = r.of.requests.WithLabelValues(r.label, strconv.Itoa(i+1)+"xx")
		}
	})
}

// forget removes the series for good, even if a request has yet to end.
func (r *resourceMetrics) forget() {
	r.opening.Do(func() {})
	r.of.latency.DeleteLabelValues(r.label)
	r.of.requests.DeleteLabelValues(r.label, abandonedCode)
	for i := range r.byClass {
		r.of.requests.DeleteLabelValues(r.label, strconv.Itoa(i+1)+"xx")
	}
}

func (m *metrics) refuse(why refusal) { m.refused.WithLabelValues(why.reason).Inc() }

// app returns nil for requests that have no route.
func (r *resourceMetrics) app() *tally.App {
	r.open()
	return r.tally
}

func (r *resourceMetrics) observe(out *recorder) {
	r.open()
	if r.latency == nil {
		return // it was forgotten before its first request
	}
	if out.isAbandoned {
		r.abandoned.Inc()
	} else {
		r.byClass[min(out.status()/100, len(r.byClass))-1].Inc()
	}
	if out.latency > 0 {
		r.latency.Observe(out.latency.Seconds())
	}
}
