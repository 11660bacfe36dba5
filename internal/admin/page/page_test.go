package page

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

var noon = time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)

func render(t testing.TB, s Snapshot) string {
	t.Helper()
	w := httptest.NewRecorder()
	if err := Serve(w, httptest.NewRequest(http.MethodGet, "/", nil), s); err != nil {
		t.Fatal(err)
	}
	return w.Body.String()
}

func TestEveryNameIsText(t *testing.T) {
	const name = `"><zz onload='x'>`
	origin := exposure.Origin{Object: name, Field: name}
	down := netip.MustParseAddrPort("10.0.0.7:80")
	page := render(t, Snapshot{
		Version: name, EndpointNews: exposure.EndpointNews{Down: map[netip.AddrPort]string{down: name}},
		Problems: []exposure.Problem{exposure.NewProblem(origin, exposure.BackendDown, name, name)},
		Apps:     []exposure.AppStatus{{App: name, State: exposure.Down, Pod: name, Refusals: map[string]int64{name: 1}}},
		Nodes: []Node{{
			NodeStatus: exposure.NodeStatus{FQDN: name, Object: name, Peers: []exposure.Peer{{Name: name, Via: name, Active: true}}},
			VIPs:       []exposure.VIPStatus{{FQDN: name}},
			Exposures: []exposure.Detail{{
				Exposure: exposure.Exposure{Origin: origin, App: name, Frontend: name, Funnel: []string{name}},
				Pools:    []*exposure.PlannedPool{{ID: name, Addrs: []netip.AddrPort{down}}},
			}},
		}},
	})
	if shown := strings.Count(page, "&lt;zz "); strings.Contains(page, "<zz") || shown < 20 {
		t.Errorf("the name is there as text %d times:\n%s", shown, page)
	}
}

// found returns the first group of each match.
func found(page, pattern string) (texts []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(page, -1) {
		texts = append(texts, match[1])
	}
	return texts
}

func TestTheWorstComesFirst(t *testing.T) {
	problem := func(object string, reason exposure.Reason) exposure.Problem {
		return exposure.NewProblem(exposure.Origin{Object: object}, reason, "message", "cure")
	}
	s := Snapshot{
		Problems: []exposure.Problem{
			problem("warned", exposure.AnnotationIgnored).AsWarning(), problem("broken", exposure.BackendDown), problem("", exposure.ControlUnreachable),
		},
		Apps: []exposure.AppStatus{
			{App: "broken", State: exposure.Down}, {App: "idle", State: exposure.NotCalled},
			{App: "calm", State: exposure.Serving}, {App: "warned", State: exposure.Serving},
		},
	}
	got := found(render(t, s), `(?:<strong>|id="app/)(\w+)`)
	if want := []string{"ControlUnreachable", "broken", "BackendDown", "warned", "AnnotationIgnored", "idle", "calm"}; !slices.Equal(got, want) {
		t.Errorf("the order is %v, want %v", got, want)
	}
}

func TestEveryBadgeFollowsTheWorstApp(t *testing.T) {
	node := Node{
		NodeStatus: exposure.NodeStatus{Hostname: "edge", Ready: true},
		VIPs:       []exposure.VIPStatus{{FQDN: "wiki", State: exposure.Serving}},
		Exposures:  []exposure.Detail{{Exposure: exposure.Exposure{App: "wiki", State: exposure.Serving}}},
	}
	for state, want := range map[exposure.State]struct{ badge, title string }{
		exposure.Failing:   {`bad">failing`, "🔴 failing: wiki - edge - tsappliance"},
		exposure.Degraded:  {`doubtful">degraded`, "🟡 degraded: wiki - edge - tsappliance"},
		exposure.NotCalled: {`neutral">not yet called`, "not yet called - edge - tsappliance"},
	} {
		page := render(t, Snapshot{Ready: true, Nodes: []Node{node}, Apps: []exposure.AppStatus{{App: "wiki", State: state}}})
		if title := found(page, `<title>(.*)</title>`)[0]; title != want.title {
			t.Errorf("%s: the title is %q, want %q", state, title, want.title)
		}
		if strings.Count(page, `"badge `+want.badge) != 3 || strings.Contains(page, "badge good") {
			t.Errorf("%s: want it in the header, the row and the node, and nothing green:\n%s", state, page)
		}
	}
}

func TestAHungAppSaysHowLongItHasWaited(t *testing.T) {
	page := render(t, Snapshot{Apps: []exposure.AppStatus{{App: "wiki", State: exposure.Hanging, InFlight: 2, WaitSeconds: 41, Abandoned: 3}}})
	want := []string{"2 in flight, the longest wait is 41.0 s, 3 abandoned by the client"}
	if got := found(page, `class="cause">([^<]*)`); !slices.Equal(got, want) {
		t.Errorf("the row says %q, want %q", got, want)
	}
}

func TestAFaultOfNoAppIsInTheHeader(t *testing.T) {
	s := Snapshot{Ready: true, Apps: []exposure.AppStatus{{App: "wiki", State: exposure.Serving}}}
	s.Problems = []exposure.Problem{exposure.NewProblem(exposure.Origin{}, exposure.APIUnreachable, "message", "cure")}
	if got := s.view().State; got != (note{"APIUnreachable", bad}) {
		t.Errorf("the header says %v", got)
	}
}

func TestThePageIsBoundedAndKeepsWhatIsBroken(t *testing.T) {
	s := Snapshot{Nodes: make([]Node, 1)}
	for i := range 5000 {
		s.Apps = append(s.Apps, exposure.AppStatus{App: fmt.Sprint("app", i), State: exposure.Serving})
		e := exposure.Exposure{App: "app4999", Frontend: fmt.Sprint("tcp/", i), State: exposure.Serving}
		s.Nodes[0].Exposures = append(s.Nodes[0].Exposures, exposure.Detail{Exposure: e})
	}
	s.Apps[4999].State = exposure.Down
	s.Nodes[0].Exposures[4999].State = exposure.Down
	page := render(t, s)
	more := found(page, `and (\d+) more`)
	if len(page) > 400<<10 || !strings.Contains(page, "tcp/4999") || !slices.Equal(more, []string{"4980", "4500"}) {
		t.Errorf("the page has %d bytes, leaves out %v, and begins:\n%.3000s", len(page), more, page)
	}
}

// fleet is the page of a pod that runs nothing, and has heard from others. Each of their apps has a node, which is busy.
func fleet(t testing.TB, pods, appsEach int) Snapshot {
	all := Snapshot{Ready: true, Taken: noon}
	traffic := make([]Sample, Samples)
	for i := range traffic {
		traffic[i] = Sample{Received: int64(i * 7919 % 50000), Sent: int64(i * 104729 % 90000)}
	}
	pool := &exposure.PlannedPool{ID: "10.0.0.7:80", Addrs: []netip.AddrPort{netip.MustParseAddrPort("10.0.0.7:80")}}
	for i := range pods {
		pod := fmt.Sprint("pod-", i)
		var s Snapshot
		for j := range appsEach {
			name := fmt.Sprintf("app-%d-%d", i, j)
			s.Apps = append(s.Apps, exposure.AppStatus{App: name, Pod: pod, State: exposure.Serving, Requests: 12, Errors: 1, LatencySeconds: 0.02})
			s.Nodes = append(s.Nodes, Node{
				NodeStatus: exposure.NodeStatus{Object: name, FQDN: name, Pod: pod, Ready: true}, Traffic: traffic,
				Exposures: []exposure.Detail{{Exposure: exposure.Exposure{App: name, Frontend: "https://" + name}, Pools: []*exposure.PlannedPool{pool}}},
			})
		}
		var heard Part
		text, err := json.Marshal(s.Part())
		if err := errors.Join(err, json.Unmarshal(text, &heard)); err != nil {
			t.Fatal(err)
		}
		all.Others = append(all.Others, heard)
		all.Apps = append(all.Apps, heard.Apps...)
	}
	return all
}

func TestAppsOfOtherPodsAreShownInFull(t *testing.T) {
	page := render(t, fleet(t, 4, 50))
	for _, text := range []string{"<b>12</b> requests", "<b>1</b> error", "<b>20 ms</b> latency", "1 not yet called", `class="node good"`} {
		if got := strings.Count(page, text); got != 200 {
			t.Errorf("%q is there %d times, want 200", text, got)
		}
	}
}

func BenchmarkPageOf200AppsOn4Pods(b *testing.B) {
	s := fleet(b, 4, 50)
	for _, encoding := range []string{"identity", "gzip"} {
		b.Run(encoding, func(b *testing.B) {
			r := httptest.NewRequest(http.MethodGet, "/", nil)
			r.Header.Set("Accept-Encoding", encoding)
			var w *httptest.ResponseRecorder
			for b.Loop() {
				w = httptest.NewRecorder()
				if err := Serve(w, r, s); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(float64(w.Body.Len()), "bytes/page")
		})
	}
}

func TestExpiry(t *testing.T) {
	for days, want := range map[int]note{
		-1: {"certificate expired on 2029-12-31", bad}, 3: {"certificate until 2030-01-04, 3 days left", doubtful}, 60: {"certificate until 2030-03-02", good},
	} {
		if got := (Snapshot{Taken: noon}).expiry("certificate", noon.AddDate(0, 0, days)); got != want {
			t.Errorf("in %d days: %v, want %v", days, got, want)
		}
	}
}

func TestThePlotEndsAtTheRightEdge(t *testing.T) {
	got := plotOf([]Sample{{Received: 2e6}, {Received: 1e6, Sent: 500}})
	if got.Received != "149,0 150,15 " || got.NowReceived != "500 kB/s" || got.NowSent != "250 B/s" || got.Peak != "1 MB/s" {
		t.Errorf("%+v", got)
	}
}

func TestAQuietLineHasTwoPoints(t *testing.T) {
	if got := plotOf(make([]Sample, Samples)).Sent; got != "1,30 150,30 " {
		t.Errorf("the points are %q", got)
	}
}
