package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/tsappliance/tsappliance/internal/admin/page"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestThePageHasTheWorstAccountOfEachPodsApps(t *testing.T) {
	answering := func(context.Context, string) ([]byte, error) {
		return json.Marshal(page.Snapshot{Apps: []exposure.AppStatus{
			{App: "both", Pod: "second", State: exposure.Failing}, {App: "there", Pod: "second", State: exposure.Serving},
		}}.Part())
	}
	silent := func(context.Context, string) ([]byte, error) { return nil, errors.New("timeout") }
	shown := page.Snapshot{Apps: []exposure.AppStatus{{App: "both", Pod: "first", State: exposure.Serving}}}
	drawOtherPods(t.Context(), &shown, Snapshot{
		Pods: []Pod{
			{PodStatus: exposure.PodStatus{Name: "first"}},
			{PodStatus: exposure.PodStatus{Name: "second"}, Ask: answering},
			{PodStatus: exposure.PodStatus{Name: "third"}, Ask: silent},
		},
		PodOf: map[string]string{"there": "second", "lost": "third"},
	})
	var got []string
	for _, app := range shown.Apps {
		got = append(got, fmt.Sprint(app.App, " ", app.State))
	}
	if want := []string{"lost no-holder", "both failing", "there serving"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
