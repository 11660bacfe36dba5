package page

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// appView is one row.
type appView struct {
	exposure.AppStatus
	Exposed exposedView
	// Certificate is the first to expire.
	Certificate note
	problems    []problemView
}

// figure is a measure of an app, in the column that Class names.
type figure struct {
	Value, Unit, Class string
}

// appViews gives each app the exposures of the pod that its status comes from, or else those of any pod.
func (s Snapshot) appViews(parts []Part) map[string]*appView {
	views := map[string]*appView{}
	for _, app := range s.Apps {
		v := &appView{AppStatus: app}
		if !app.CertificateExpiry.IsZero() {
			v.Certificate = s.expiry("certificate", app.CertificateExpiry)
		}
		for _, part := range parts {
			if exposed, has := part.Exposed[app.App]; has {
				v.Exposed = exposed
				if exposed.Pod == app.Pod {
					break
				}
			}
		}
		views[app.App] = v
	}
	return views
}

// compareApps puts the worse first. One with a warning comes before all that have nothing to read.
func compareApps(a, b *appView) int {
	return cmp.Or(cmp.Compare(a.urgency(), b.urgency()), exposure.CompareStates(a.State, b.State), cmp.Compare(a.App, b.App))
}

func (v *appView) urgency() health {
	if len(v.problems) > 0 || v.ExpiresSoon() {
		return min(v.Badge().Health, doubtful)
	}
	return v.Badge().Health
}

// ID is the same on every pod and after a restart, so a link to the row can be kept.
func (v *appView) ID() string { return "app/" + strings.ReplaceAll(v.App, " ", "_") }

// Anchor is the link to the row.
func (v *appView) Anchor() string { return "#" + v.ID() }

// Badge is the app's state.
func (v *appView) Badge() note { return stateNote(v.State) }

// Problems has the worst first.
func (v *appView) Problems() list[problemView] { return firstOf(v.problems, mostAppProblems) }

// ExpiresSoon reports whether the certificate belongs in the row itself.
func (v *appView) ExpiresSoon() bool { return v.Certificate.Text != "" && v.Certificate.Health != good }

// IsHanging reports whether the Activity belongs in the row itself.
func (v *appView) IsHanging() bool { return v.State == exposure.Hanging }

// Figures come in threes, which are the columns.
func (v *appView) Figures() (figures []figure) {
	if v.Exposed.HasRules || v.Requests > 0 {
		errors := counted(v.Errors, "error", "errors")
		if v.Errors > 0 {
			errors.Class += " some"
		}
		var latency figure
		if v.LatencySeconds > 0 {
			latency = figure{duration(v.LatencySeconds), "latency", "latency"}
		}
		figures = append(figures, counted(v.Requests, "request", "requests"), errors, latency)
	}
	if v.Exposed.HasStreams || v.Flows > 0 {
		figures = append(figures, counted(v.Flows, "flow", "flows"),
			figure{size(float64(v.BytesToBackend)), "in", "bytes"}, figure{size(float64(v.BytesToClient)), "out", "bytes"})
	}
	return figures
}

// Activity lists the counts that have no column, where they are not zero.
func (v *appView) Activity() string {
	var parts []string
	if v.InFlight > 0 {
		parts = append(parts, fmt.Sprint(v.InFlight, " in flight"))
	}
	if v.WaitSeconds > 0 {
		parts = append(parts, "the longest wait is "+duration(v.WaitSeconds))
	}
	if v.Abandoned > 0 {
		parts = append(parts, fmt.Sprint(v.Abandoned, " abandoned by the client"))
	}
	if v.OpenFlows > 0 {
		parts = append(parts, count(int(v.OpenFlows), "open flow"))
	}
	for _, reason := range slices.Sorted(maps.Keys(v.Refusals)) {
		parts = append(parts, fmt.Sprintf("%d refused (%s)", v.Refusals[reason], reason))
	}
	return strings.Join(parts, ", ")
}

func counted(n int64, one, many string) figure {
	if n == 1 {
		return figure{"1", one, many}
	}
	return figure{strconv.FormatInt(n, 10), many, many}
}

func duration(seconds float64) string {
	switch {
	case seconds < 0.01:
		return fmt.Sprintf("%.1f ms", seconds*1000)
	case seconds < 1:
		return fmt.Sprintf("%.0f ms", seconds*1000)
	}
	return fmt.Sprintf("%.1f s", seconds)
}
