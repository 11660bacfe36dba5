package tsapi

import (
	"slices"
	"strings"
	"testing"

	api "tailscale.com/client/tailscale/v2"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestOnlyASoleOwnerChangesThePorts(t *testing.T) {
	for title, c := range map[string]struct {
		owners, have    string
		want            []uint16
		ports, unlisted string
	}{
		"alone, one more":              {"us", "tcp:443", []uint16{443, 80}, "tcp:443 tcp:80", ""},
		"alone, one fewer":             {"us", "tcp:443 tcp:80", []uint16{443}, "tcp:443", ""},
		"joining with one more":        {"them", "tcp:443", []uint16{443, 80}, "tcp:443", "tcp:80"},
		"second, with one more":        {"them us", "tcp:443", []uint16{443, 80}, "tcp:443", "tcp:80"},
		"first, with one more":         {"us them", "tcp:443", []uint16{443, 80}, "tcp:443", "tcp:80"},
		"joining with one fewer":       {"them", "tcp:443 tcp:80", []uint16{443}, "tcp:443 tcp:80", ""},
		"joining with any port":        {"them", "tcp:443", nil, "tcp:443", ""},
		"joining one that checks none": {"them", anyPort, []uint16{443}, anyPort, ""},
	} {
		var refs []string
		for owner := range strings.FieldsSeq(c.owners) {
			refs = append(refs, `{"operatorID":"`+owner+`"}`)
		}
		service := &api.Service{
			Name: "svc:web", Ports: strings.Fields(c.have),
			Annotations: map[string]string{annotationOwners: `{"ownerRefs":[` + strings.Join(refs, ",") + `]}`},
		}
		want := &exposure.Service{Name: "svc:web", Ports: c.want}
		s := decide(service, want, "us")
		if s.put != nil {
			service = s.put
		}
		if !s.owned || !slices.Equal(service.Ports, strings.Fields(c.ports)) || !slices.Equal(s.unlisted, strings.Fields(c.unlisted)) {
			t.Errorf("%s: owned %t, with the ports %v and without %v", title, s.owned, service.Ports, s.unlisted)
		}
		if decide(service, want, "us").writes() {
			t.Errorf("%s: the Service is written again", title)
		}
	}
}
