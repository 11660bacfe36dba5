package manifest

import "testing"

func TestNodeIsKeptWhileTheOperatorHoldsItsObject(t *testing.T) {
	objects, err := Decode("app.yaml", []byte(`{apiVersion: networking.k8s.io/v1, kind: Ingress,
metadata: {name: app, finalizers: [tailscale.com/finalizer]}, spec: {ingressClassName: tailscale}}`))
	must(t, err)
	for _, class := range []string{"tailscale", "tsappliance"} {
		spec, _ := Translate(objects, Options{Classes: []string{class}, InCluster: true, NodePerObject: true})
		if len(spec.Nodes) != 1 || !spec.Nodes[0].Refused {
			t.Errorf("with the class %s, the nodes are %+v; want one that is kept and does not run", class, spec.Nodes)
		}
	}
}
