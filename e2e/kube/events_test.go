//go:build linux

package kube

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func TestAnObjectWithManyProblemsGetsFewEvents(t *testing.T) {
	s := newSite(t, watching("ingress/web"))
	s.addService(t, "app", 8080, plain)
	var hosts []string
	for i := range 100 {
		hosts = append(hosts, fmt.Sprintf("h%d.example.com", i))
	}
	s.apply(t, ingress("web", "", "app", "tls: [{hosts: ["+strings.Join(hosts, ", ")+"]}]"))
	s.newPod(t).Start(t)
	hasFifty := func() error {
		list, err := s.resource(events).List(t.Context(), metav1.ListOptions{FieldSelector: "involvedObject.name=web"})
		if err != nil {
			return err
		}
		return differs(len(list.Items), 50)
	}
	lab.WaitFor(t, "fifty Events", hasFifty)
	s.waitQuiet(t)
	lab.Must(t, "the Events in the end", hasFifty())
}
