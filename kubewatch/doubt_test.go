package kubewatch

import (
	"testing"

	"go.uber.org/zap"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

func TestAFeedThatFailsProvesNothing(t *testing.T) {
	client, err := kube.NewClient(new(rest.Config), []string{"shop"}, kube.Pod{})
	if err != nil {
		t.Fatal(err)
	}
	for _, test := range []struct {
		reason   exposure.Reason
		selected map[string]bool
		doubted  bool
	}{
		{"", map[string]bool{"shop": true}, false},
		{"", nil, true},
		{exposure.APIUnreachable, map[string]bool{"shop": true}, true},
		{exposure.MissingPermission, map[string]bool{"shop": true}, true},
	} {
		w := NewWatcher(client, Members(), manifest.Options{NamespaceSelector: "tailnet=true"}, zap.NewNop())
		feeds := w.newFeeds()
		feeds.byRef[kube.Ref{Kind: kube.KindIngress, Namespace: "shop"}] = &feed{
			seen: kube.FeedState{Synced: true, Problem: exposure.Problem{Reason: test.reason}},
		}
		if doubt := w.doubt(feeds, test.selected); (doubt != "") != test.doubted {
			t.Errorf("with %+v, the doubt is %q", test, doubt)
		}
	}
}
