package exposure

import (
	"fmt"
	"strings"
	"testing"
)

func TestWeeklyLimitCountsOnlyTheTailnetsCertificates(t *testing.T) {
	supplied := webSite
	supplied.Certificates = []Certificate{{Host: "shop.example.com", Pair: KeyPair{Cert: "own"}}}
	for name, add := range map[string]func(*Spec, string, Site){
		"nodes": func(spec *Spec, name string, site Site) {
			spec.Objects = append(spec.Objects, Object{Origin: Origin{Object: name}, Name: Name{Label: name}, Site: site})
		},
		"Services": func(spec *Spec, name string, site Site) { spec.Expose(site, VIP{Service: ServiceName("svc:" + name)}) },
	} {
		spec := Spec{Pools: onePool}
		add(&spec, "tcp", port80)
		add(&spec, "supplied", supplied)
		for i := range WeeklyCertificates {
			add(&spec, fmt.Sprint("web", i), webSite)
		}
		if got := WeeklyLimit(Placement{NodePerObject: true, MaxNodes: 100}.Assign(spec)); got != nil {
			t.Errorf("%s at the limit: %v", name, got)
		}
		add(&spec, "last", webSite)
		if got := WeeklyLimit(Placement{NodePerObject: true, MaxNodes: 100}.Assign(spec)); len(got) != 1 || !got[0].Warning || !strings.HasPrefix(got[0].Message, "51 ") {
			t.Errorf("%s past the limit: %v", name, got)
		}
	}
}
