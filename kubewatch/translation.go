package kubewatch

import (
	"maps"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// translation is a Spec, and what it was made from.
type translation struct {
	inputs *inputs
	spec   exposure.Spec
	result manifest.Result
	made   time.Time
}

// refresh takes in a change of backends, if that needs no new translation.
func (t *translation) refresh(feeds *feeds, publish func(exposure.Spec)) bool {
	if time.Since(t.made) >= reviewInterval || t.namesAChangedService(feeds) {
		return false
	}
	pools, changed, ok := t.result.Refresh(t.spec.Pools, feeds.objectsOf(kube.KindEndpointSlice))
	if changed {
		t.spec.Pools = pools
		publish(t.spec)
	}
	return ok
}

// namesAChangedService passes over the Services that nothing names, which in a cluster are most.
func (t *translation) namesAChangedService(feeds *feeds) bool {
	before, now := map[kube.Ref]metav1.Object{}, map[kube.Ref]metav1.Object{}
	matters := func(ref kube.Ref) bool { return t.result.Refs[ref] || t.result.DependsOnEveryService() }
	for _, o := range t.inputs.objects {
		if o.Kind == kube.KindService && matters(o.Ref) {
			before[o.Ref] = o.Value
		}
	}
	for _, service := range feeds.objectsOf(kube.KindService) {
		ref := kube.RefOf(kube.KindService, service)
		if matters(ref) && now[ref] == nil {
			now[ref] = service
		}
	}
	return !maps.Equal(before, now)
}
