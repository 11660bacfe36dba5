//go:build linux

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// waitState waits for it in status, and wants the metrics to agree.
func waitState(t *testing.T, a *lab.Appliance, app string, want exposure.State) {
	t.Helper()
	a.WaitStatus(t, app+" to be "+string(want), func(s exposure.Status) bool {
		return slices.ContainsFunc(s.Apps, func(got exposure.AppStatus) bool { return got.App == app && got.State == want })
	})
	a.WaitMetric(t, 1, "tsappliance_app_state", "resource="+app, "state="+string(want))
}

// serveMoods answers each request with the code in mood, or with 0 never.
func serveMoods(t *testing.T, h *lab.Host, port uint16, mood *atomic.Int32) {
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		for mood.Load() == 0 && t.Context().Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		w.WriteHeader(max(int(mood.Load()), http.StatusOK))
	})}
	ln := h.ListenTCP(t, port)
	go func() { _ = server.Serve(ln) }()
	t.Cleanup(func() { _ = server.Close() })
}

func TestAlertsNameTheAppThatIsUnwell(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	var mood atomic.Int32
	serveMoods(t, s.backend, 81, &mood)
	s.listApps(t, "well: {http: WEB}", "shop: {http: 'HOST:81'}", "db: {tcp: {5432: 'HOST:5432'}}", "typo: {htp: WEB}")
	a := s.startApps(t)
	prometheus := a.Prometheus(t, "..")
	addrs := a.WaitNodes(t, "well", "shop", "db")
	for _, app := range []string{"app/well", "app/shop", "app/db"} {
		waitState(t, a, app, exposure.NotCalled)
	}
	waitState(t, a, "app/typo", exposure.Refused)
	if _, metrics := a.GetAdmin(t, "/metrics"); !strings.Contains(metrics, `tsappliance_node_ready{node="app/typo"} 0`) ||
		!strings.Contains(metrics, `tsappliance_app_problems{reason="InvalidManifest",resource="app/typo"} 1`) {
		t.Errorf("the refused app is not in the metrics:\n%s", metrics)
	}
	s.browserAt(t, addrs["well"], http1).waitGet(t, "http://well/", http.StatusOK)
	waitState(t, a, "app/well", exposure.Serving)

	shop := s.browserAt(t, addrs["shop"], http1)
	waiting, leave := context.WithCancel(t.Context())
	defer leave()
	for range 3 {
		request := shop.request(t, http.MethodGet, "http://shop/", nil).WithContext(waiting)
		go func() { _, _ = shop.try(request) }()
	}
	a.WaitMetric(t, 3, "tsappliance_app_requests_in_flight", "resource=app/shop")
	wantRefused(t, s.client, "tcp", at(addrs["db"], 5432))
	prometheus.WaitAlert(t, "TsapplianceAppBackendDown app/db", true)
	prometheus.WaitAlert(t, "TsapplianceAppRefused app/typo", true)
	prometheus.WaitAlert(t, "TsapplianceAppHangs app/shop", true)
	leave()
	a.WaitMetric(t, 3, "tsappliance_http_requests_total", "resource=app/shop", "code=abandoned")
	a.WaitMetric(t, 0, "tsappliance_http_requests_total", "resource=app/shop", "code=4xx")
	waitState(t, a, "app/shop", exposure.Hanging)
	firing, err := prometheus.Firing(t)
	if all := strings.Join(firing, "\n"); err != nil || strings.Contains(all, "app/well") || strings.Contains(all, "Memory") {
		t.Errorf("these fire: %s, %v", all, err)
	}

	mood.Store(http.StatusInternalServerError)
	shop.get(t, "http://shop/", http.StatusInternalServerError)
	waitState(t, a, "app/shop", exposure.Failing)
	mood.Store(http.StatusOK)
	shop.get(t, "http://shop/", http.StatusOK)
	serveEcho(t, s.backend, 5432)
	openEcho(t, s.client, "tcp", at(addrs["db"], 5432))
	waitState(t, a, "app/db", exposure.Serving)
	a.WaitMetric(t, 1, "tsappliance_app_flows", "resource=app/db")
	a.WaitMetric(t, 1, "tsappliance_app_refused_total", "resource=app/db", "reason=backend_refused")
	prometheus.WaitAlert(t, "TsapplianceAppBackendDown app/db", false)
	prometheus.WaitAlert(t, "TsapplianceAppHangs app/shop", false)
}

func TestAnAlertForAPodNearItsMemory(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.pod.Env = append(s.pod.Env, "GOMEMLIMIT=40MiB")
	s.pod.Start(t, "--http", s.toApp(80)).Prometheus(t, "..").WaitAlert(t, "TsapplianceNearMemoryLimit", true)
}

// waitLine waits for a line of the log that has each of parts. It fails if that has a key twice.
func waitLine(t *testing.T, a *lab.Appliance, parts ...string) {
	t.Helper()
	lab.WaitFor(t, fmt.Sprint("a line with ", parts), func() error {
		for line := range strings.Lines(a.Stderr.String()) {
			if !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) }) {
				var fields map[string]json.RawMessage
				if err := json.Unmarshal([]byte(line), &fields); err != nil || len(fields) != strings.Count(line, `":`) {
					t.Errorf("a key is repeated in %s", line)
				}
				return nil
			}
		}
		return errors.New("there is none")
	})
}

func TestTheLogsAreFitForAnAudit(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	serveEcho(t, s.backend, 7)
	s.listApps(t, "db: {http: WEB, tcp: {7: 'HOST:7'}, udp: {7: 'HOST:7'}}")
	a := s.startApps(t, "--access-log", "--flow-log", "--udp-idle-timeout=1s")
	addr := a.WaitNodes(t, "db")["db"]
	const trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	b := s.browserAt(t, addr, http1)
	b.header.Set("Traceparent", trace)
	b.waitGet(t, "http://db/", http.StatusOK)
	told := b.seen(t, "http://db/").Header
	who := fmt.Sprintf(`"user":%q,"node":%q`, told.Get("Tailscale-User-Login"), told.Get("Tailscale-Node-Name"))
	waitLine(t, a, `"app":"app/db"`, who, `"requestID":"`+told.Get("X-Request-Id"), `"traceparent":"`+trace)
	for _, protocol := range []string{"tcp", "udp"} {
		conn, err := s.client.DialContext(patiently(t), protocol, at(addr, 7).String())
		lab.Must(t, "dial", err)
		pass(t, conn, conn, "12345")
		client := fmt.Sprintf(`"protocol":%q,"client":%q,"resource":"app/db","port":7`, protocol, conn.LocalAddr())
		waitLine(t, a, "flow opened", client, who)
		lab.Must(t, "close", conn.Close())
		waitLine(t, a, "flow closed", client, who, `"bytesToBackend":5,"bytesToClient":5`)
	}
}

func TestThePageIsOnTheTailnetForNamedCallers(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.listApps(t, "wiki: {http: WEB}")
	a := s.startApps(t, "--page-allow=tag:ops", "--hostname=ops")
	page := at(a.WaitStatus(t, "the home node", func(s exposure.Status) bool { return len(s.Addresses) > 0 && s.Ready }).Addresses[0], 9004)
	lab.WaitFor(t, "a reply", func() error { return s.client.Ping(page.Addr(), 56, time.Second) })
	wantRefused(t, s.client, "tcp", page)
	tailnet.NewAdmin(s.Tailnet).SetTags(s.Tailnet.Node(s.client.Name).Key, "tag:ops")
	b := s.browserAt(t, page.Addr(), http1)
	b.waitGet(t, "http://ops:9004/", http.StatusOK)
	if body := b.get(t, "http://ops."+tailnet.Domain+":9004/", http.StatusOK).body; !strings.Contains(string(body), "app/wiki") {
		t.Errorf("the page is %s", body)
	}
	b.get(t, "http://rebound.example.com:9004/", http.StatusMisdirectedRequest)
	for _, path := range []string{"status", "metrics", "debug/logging", "debug/pprof/"} {
		b.get(t, "http://ops:9004/"+path, http.StatusNotFound)
	}
}
