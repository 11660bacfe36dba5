package admin

import (
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/tally"
)

func nodeNamed(object, name string, addrs ...netip.Addr) Node {
	return Node{Object: object, Ready: true, Plan: &exposure.Plan{Hostname: name, PlannedSite: exposure.PlannedSite{FQDN: name + ".ts.net", Addrs: addrs}}}
}

func TestAnswersForEachShapeOfFleet(t *testing.T) {
	home := nodeNamed(exposure.Home, "home", netip.MustParseAddr("100.64.0.1"))
	wiki := nodeNamed("ingress/a/wiki", "wiki", netip.MustParseAddr("100.64.0.2"))
	for name, c := range map[string]struct {
		now        Snapshot
		path       string
		code       int
		has, lacks string
	}{
		"one node":           {Snapshot{Nodes: []Node{home}}, "/status", http.StatusOK, `"fqdn":"home.ts.net"`, `"nodes"`},
		"no object yet":      {Snapshot{NodePerObject: true}, "/status", http.StatusOK, `"nodes":[]`, "null"},
		"home beside others": {Snapshot{NodePerObject: true, Nodes: []Node{home, wiki}}, "/status", http.StatusOK, `"nodes":[{"object":"ingress/a/wiki"`, `"object":""`},
		"only objects' nodes are labelled": {
			Snapshot{NodePerObject: true, Nodes: []Node{home, wiki}}, "/metrics", http.StatusOK, `node_ready{node="ingress/a/wiki"} 1`, `node=""`,
		},
		"no node to give an address": {Snapshot{NodePerObject: true}, "/healthz", http.StatusOK, "ok", "address"},
		"a node without an address":  {Snapshot{Nodes: []Node{nodeNamed(exposure.Home, "home")}}, "/healthz", http.StatusServiceUnavailable, "address", "ok"},
	} {
		server, err := Listen(Options{
			Book: new(tally.Book), Answered: new(backend.Health).HaveAnswered,
			Logger: zap.NewNop(), AccessLog: new(atomic.Bool), Registry: prometheus.NewRegistry(), Memory: limit.Unlimited(),
			Snapshot: func() Snapshot { return c.now },
		})
		must(t, err)
		request, answer := httptest.NewRequest(http.MethodGet, "http://localhost"+c.path, nil), httptest.NewRecorder()
		request.RemoteAddr = "127.0.0.1:1"
		server.handler().ServeHTTP(answer, request)
		if body := answer.Body.String(); answer.Code != c.code || !strings.Contains(body, c.has) || strings.Contains(body, c.lacks) {
			t.Errorf("%s: %d %.400s; want %d with %s and without %s", name, answer.Code, body, c.code, c.has, c.lacks)
		}
	}
}
