package page

import (
	"fmt"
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

func render(t *testing.T, s Snapshot) string {
	t.Helper()
	w := httptest.NewRecorder()
	if err := Serve(w, s); err != nil {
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
		Nodes: []Node{{
			NodeStatus: exposure.NodeStatus{FQDN: name, Object: name, Peers: []exposure.Peer{{Name: name, Via: name, Active: true}}},
			VIPs:       []exposure.VIPStatus{{FQDN: name}},
			Exposures: []exposure.Detail{{
				Exposure: exposure.Exposure{Origin: origin, Frontend: name, Funnel: []string{name}},
				Pools:    []*exposure.PlannedPool{{ID: name, Addrs: []netip.AddrPort{down}}},
			}},
		}},
	})
	if shown := strings.Count(page, "&lt;zz "); strings.Contains(page, "<zz") || shown < 14 {
		t.Errorf("the name is there as text %d times:\n%s", shown, page)
	}
}

func TestTheWorstComesFirst(t *testing.T) {
	problem := func(object string, reason exposure.Reason) exposure.Problem {
		return exposure.NewProblem(exposure.Origin{Object: object}, reason, "message", "cure")
	}
	s := Snapshot{Problems: []exposure.Problem{
		problem("warned", exposure.AnnotationIgnored).AsWarning(), problem("broken", exposure.BackendDown), problem("", exposure.ControlUnreachable),
	}}
	for _, name := range []string{"well", "warned", "broken"} {
		s.Nodes = append(s.Nodes, Node{NodeStatus: exposure.NodeStatus{Object: name, Hostname: name, Ready: true}})
	}
	var got []string
	for _, match := range regexp.MustCompile(`<(?:strong|h2)>(\w+)`).FindAllStringSubmatch(render(t, s), -1) {
		got = append(got, match[1])
	}
	if want := []string{"ControlUnreachable", "BackendDown", "AnnotationIgnored", "broken", "warned", "well"}; !slices.Equal(got, want) {
		t.Errorf("the order is %v, want %v", got, want)
	}
}

func TestThePageIsBoundedAndKeepsWhatIsBroken(t *testing.T) {
	var node Node
	for i := range 5000 {
		node.Exposures = append(node.Exposures, exposure.Detail{Exposure: exposure.Exposure{Frontend: fmt.Sprint("tcp/", i), State: exposure.Serving}})
	}
	node.Exposures[4999].State = exposure.Down
	page := render(t, Snapshot{Nodes: []Node{node}})
	if len(page) > 200<<10 || !strings.Contains(page, "tcp/4999") || !strings.Contains(page, "and 4800 more") {
		t.Errorf("the page has %d bytes, and begins:\n%.3000s", len(page), page)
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
	if got.Received != "149,0.0 150,15.0 " || got.NowReceived != "500 kB/s" || got.NowSent != "250 B/s" || got.Peak != "1 MB/s" {
		t.Errorf("%+v", got)
	}
}
