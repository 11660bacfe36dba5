package exposure

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"
)

// The states that only an app has. It may have those of its exposures too.
const (
	// NoHolder is for one that no pod runs.
	NoHolder State = "no-holder"
	// StillStarting is for one whose node is still starting.
	StillStarting State = "starting"
	// Hanging is for one that leaves its requests unanswered, and Failing for one whose last answer was an error.
	Hanging State = "hanging"
	Failing State = "failing"
	// Degraded is for one that is served, and has a fault or an endpoint that is down.
	Degraded State = "degraded"
	// NotCalled is for one that is served, and whose backends have yet to be asked anything.
	NotCalled State = "not-called"
)

var worstStatesFirst = []State{
	Refused, NoHolder, NoAddress, NotApproved, NoCertificate, NotListening, NoBackend, Down, Hanging, Failing, StillStarting,
	Degraded, NotCalled, Standby, Serving,
}

// CompareStates puts the worse first.
func CompareStates(a, b State) int {
	return cmp.Compare(slices.Index(worstStatesFirst, a), slices.Index(worstStatesFirst, b))
}

// IsReady reports whether an app in this state is served, and not known to fail.
func (s State) IsReady() bool { return CompareStates(s, Degraded) >= 0 }

// App names what is monitored as one: an object, or a flag.
func (o Origin) App() string { return cmp.Or(o.Object, o.Field) }

// App tells the ports of one flag apart. It is empty for a nil Stream.
func (s *PlannedStream) App() string {
	if s == nil {
		return ""
	}
	if s.Origin.Object == "" && s.Port != 0 && !s.InRange && (s.Origin.Field == "--tcp" || s.Origin.Field == "--udp") {
		return fmt.Sprint(s.Origin.Field, " ", s.Port)
	}
	return s.Origin.App()
}

// AppStatus is the one account of an app that status, the metrics and the page give. Its counts run from the start of the process.
type AppStatus struct {
	// App is as in Origin.App.
	App   string `json:"app"`
	State State  `json:"state"`
	// Pod has it, where several share the nodes.
	Pod       string         `json:"pod,omitempty"`
	Endpoints EndpointCounts `json:"endpoints"`
	// Errors are the Requests that got a 5xx, and Abandoned those whose client left before an answer.
	Requests  int64 `json:"requests"`
	Errors    int64 `json:"errors"`
	Abandoned int64 `json:"abandoned"`
	InFlight  int   `json:"inFlight"`
	// LatencySeconds is a moving average of the time to an answer's header. WaitSeconds is the longest that a request has now waited for one.
	LatencySeconds float64 `json:"latencySeconds"`
	WaitSeconds    float64 `json:"waitSeconds"`
	// OpenFlows and Flows count TCP connections and UDP sessions.
	OpenFlows int64 `json:"openFlows"`
	Flows     int64 `json:"flows"`
	// BytesToBackend and BytesToClient are payload.
	BytesToBackend int64 `json:"bytesToBackend"`
	BytesToClient  int64 `json:"bytesToClient"`
	// Refusals is by reason.
	Refusals map[string]int64 `json:"refusals,omitempty"`
	// CertificateExpiry is that of the first to expire.
	CertificateExpiry time.Time `json:"certificateExpiry,omitzero"`
}

// EndpointCounts divides a backend's addresses by what was last heard of each.
type EndpointCounts struct {
	Up        int `json:"up"`
	Down      int `json:"down"`
	NotCalled int `json:"notCalled"`
}

// EndpointNews is what has been heard of backends' addresses. It is never changed.
type EndpointNews struct {
	// Down has the cause for each whose last flow or request failed. Answered has those that have ever taken one.
	Down     map[netip.AddrPort]string
	Answered map[netip.AddrPort]bool
}

// Count counts each address once.
func (n EndpointNews) Count(pools ...*PlannedPool) (counts EndpointCounts) {
	seen := map[netip.AddrPort]bool{}
	for _, pool := range pools {
		for _, addr := range pool.Addrs {
			switch {
			case seen[addr]:
			case n.Down[addr] != "":
				counts.Down++
			case n.Answered[addr]:
				counts.Up++
			default:
				counts.NotCalled++
			}
			seen[addr] = true
		}
	}
	return counts
}
