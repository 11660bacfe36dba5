package appliance

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// TestMonitoringNamesWhatExists holds the alerts and the dashboard to what a running
// appliance exports, and their reasons to those that the manual explains.
func TestMonitoringNamesWhatExists(t *testing.T) {
	cfg := configFor(t, startTailnet(t, tailnet.Options{}))
	app := exposure.Origin{Object: "ingress/a/b"}
	cfg.Sources = []Source{Fixed(exposure.Spec{
		Resources: []exposure.Resource{{Object: app.Object}}, Problems: []exposure.Problem{exposure.NewProblem(app, exposure.InvalidIngress, "", "")},
	})}
	r := start(t, cfg)
	eventually(t, "the node runs", func() bool { return r.fleet.snapshot().Nodes[0].Live != nil })
	r.fleet.book.Of(app.Object).Refuse("denied")
	eventually(t, "it has the app", func() bool { return len(r.fleet.snapshot().Resources) > 0 })
	families, err := r.fleet.registry.Gather()
	must(t, err)
	labels := map[string]map[string]bool{}
	for _, f := range families {
		own := map[string]bool{"job": true, "instance": true}
		for _, pair := range f.GetMetric()[0].GetLabel() {
			own[pair.GetName()] = true
		}
		if labels[f.GetName()] = own; f.GetMetric()[0].GetHistogram() != nil {
			labels[f.GetName()+"_bucket"] = own
		}
	}
	manual, err := os.ReadFile("../docs/troubleshooting.md")
	must(t, err)
	selector := regexp.MustCompile(`\b((?:tsappliance|process|go|tailscaled)_\w+)(?:\{([^}]*)\})?`)
	matcher := regexp.MustCompile(`(\w+)[=!]+~?\\?"([^"\\]*)`)
	for _, file := range []string{"alerts.yaml", "dashboard.json"} {
		text, err := os.ReadFile("../deploy/monitoring/" + file)
		must(t, err)
		uses := selector.FindAllStringSubmatch(string(text), -1)
		if len(uses) == 0 {
			t.Errorf("%s names no metric", file)
		}
		for _, use := range uses {
			if labels[use[1]] == nil {
				t.Errorf("%s: there is no metric %s", file, use[1])
			}
			for _, m := range matcher.FindAllStringSubmatch(use[2], -1) {
				if !labels[use[1]][m[1]] {
					t.Errorf("%s: %s has no label %s", file, use[1], m[1])
				}
				for value := range strings.SplitSeq(m[2], "|") {
					if m[1] == "reason" && !strings.Contains(string(manual), "`"+value+"`") {
						t.Errorf("%s: there is no reason %s", file, value)
					}
				}
			}
		}
	}
}
