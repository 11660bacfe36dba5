package main

import (
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestTheTableOfNodesNamesPodsOnlyWhereTheyShare(t *testing.T) {
	status := exposure.Status{Ready: true, Nodes: []exposure.NodeStatus{{Object: "ingress/a/web", FQDN: "web.example", Pod: "one"}}}
	for want, pods := range map[string][]exposure.PodStatus{
		`Ready:  yes

NODE         ADDRESSES  OBJECT         STATE
web.example  -          ingress/a/web  serving
`: nil,
		`Ready:  yes

POD  READY
one  yes
two  no

NODE         ADDRESSES  OBJECT         POD  STATE
web.example  -          ingress/a/web  one  serving
`: {{Name: "one", Ready: true}, {Name: "two"}},
	} {
		var out strings.Builder
		status.Pods = pods
		if err := printNodes(&out, status); err != nil || out.String() != want {
			t.Errorf("got %v and\n%s\nwant\n%s", err, &out, want)
		}
	}
}
