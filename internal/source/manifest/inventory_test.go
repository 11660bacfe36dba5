package manifest

import "testing"

func TestATypoHoldsAGroupsService(t *testing.T) {
	for annotations, held := range map[string]bool{
		"tailscale.com/proxy-group: egde":                               true,
		"tailscale.com/proxy-group: ed":                                 true,
		"tailscale.com/proxy-group: edge-prod":                          true,
		"tailscale.com/proxy-group: ''":                                 true,
		"tailscale.com/proxygroup: edge":                                true,
		"tailscale.com/group: edge":                                     true,
		"proxy-group: edge":                                             true,
		"tailscale.com/proxy-group: another":                            false,
		"tailscale.com/proxy-group: edg, tailscale.com/expose: 'false'": false,
		"": false,
	} {
		text := "{apiVersion: v1, kind: Service, metadata: {name: db, namespace: shop, annotations: {" + annotations + "}}, spec: {ports: [{port: 1}]}}"
		objects, err := Decode("", []byte(text))
		must(t, err)
		spec, _ := Translate(objects, Options{Classes: DefaultClasses(), ProxyGroup: "edge", InCluster: true})
		if why := spec.Inventory.Held["svc:shop-db"]; (why != "") != held {
			t.Errorf("with {%s}, the reason to keep the Service is %q", annotations, why)
		}
	}
}
