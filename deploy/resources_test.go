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
		many + ", resources: {requests: {memory: 1Gi}}": "1Gi",
		many + ", resources: {limits: {memory: 256Mi}}": "64Mi",
	} {
		pod := render(t, "tsappliance", "{watch: [ingress], "+values+"}")["StatefulSet/tsappliance"].pod()
		if !slices.Contains(pod, "containers.resources.requests.memory="+want) {
			t.Errorf("%s: the request is not %s: %v", values, want, pod)
		}
	}
}
