package manifest

import (
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestNodeIsKeptWhileTheOperatorHoldsItsObject(t *testing.T) {
	objects, err := Decode("app.yaml", []byte(`{apiVersion: networking.k8s.io/v1, kind: Ingress,
metadata: {name: app, finalizers: [tailscale.com/finalizer]}, spec: {ingressClassName: tailscale}}`))
	must(t, err)
	for _, class := range []string{"tailscale", "tsappliance"} {
		opts := Options{Classes: []string{class}, InCluster: true, Placement: exposure.Placement{NodePerObject: true}}
		spec, _ := Translate(objects, opts)
		fleet := opts.Assign(spec)
		if len(fleet.Nodes) != 1 || !fleet.Nodes[0].Refused {
			t.Errorf("with the class %s, the nodes are %+v; want one that is kept and does not run", class, fleet.Nodes)
		}
	}
}
