package deploy

import (
	"slices"
	"testing"
)

func TestTheMemoryRequestFollowsTheNodes(t *testing.T) {
	const many = "nodePerObject: true, expected: {nodes: 25, peers: 1000}"
	for values, want := range map[string]string{
		"":                                    "64Mi",
		"expected: {peers: 6400}":             "164Mi",
		"nodePerObject: true":                 "113Mi",
		"nodePerObject: true, expected: null": "113Mi",
		many:                                  "564Mi",
		many + ", replicas: 2":                "564Mi",
		many + ", replicas: 3":                "324Mi", // 13 nodes, each of which sees 1,025 peers
		many + ", replicas: 26":               "84Mi",
		"vips: [10.0.0.1], replicas: 3":       "64Mi",
		many + ", resources: {requests: {memory: 1Gi}}": "1Gi",
		many + ", resources: {limits: {memory: 256Mi}}": "64Mi",
	} {
		objects := render(t, "tsappliance", "{watch: [ingress], "+values+"}")
		pod := slices.Concat(objects["StatefulSet/tsappliance"].pod(), objects["Deployment/tsappliance"].pod())
		if !slices.Contains(pod, "containers.resources.requests.memory="+want) {
			t.Errorf("%s: the request is not %s: %v", values, want, pod)
		}
	}
}
