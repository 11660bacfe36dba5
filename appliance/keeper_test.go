package appliance

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

type groupInMemory struct{ missing map[string]time.Duration }

func (*groupInMemory) CertifiedServices() []exposure.ServiceName {
	return []exposure.ServiceName{"svc:served", "svc:certified"}
}

func (g *groupInMemory) Missing() map[string]time.Duration { return g.missing }

func (g *groupInMemory) ShareMissing(times map[string]time.Duration, _ []exposure.ServiceName) {
	g.missing = times
}

func TestLeadersAddUpTheTimeThatAServiceIsMissing(t *testing.T) {
	clean := exposure.Spec{
		Services:  []exposure.Service{{Name: "svc:served"}},
		Inventory: exposure.Inventory{Held: map[string]string{"svc:typo": "its object is there"}},
	}
	partial := clean
	partial.Inventory.Doubt = "some objects cannot be read"
	group, now := new(groupInMemory), time.Now()
	for i, term := range []struct {
		spec exposure.Spec
		due  []exposure.ServiceName
		says string
	}{
		{clean, nil, "svc:gone is kept: no object asks for it"},
		{partial, nil, "svc:gone is kept: some objects cannot be read"},
		{clean, []exposure.ServiceName{"svc:certified", "svc:gone"}, "svc:typo is kept: its object is there"},
	} {
		leader := &keeper{group: group, forgetAfter: 24 * time.Hour}
		now = now.Add(48 * time.Hour)
		due, kept := leader.review(now, term.spec, nil, false)
		for range 13 * 60 {
			now = now.Add(time.Minute)
			due, kept = leader.review(now, term.spec, []exposure.ServiceName{"svc:gone", "svc:typo"}, true)
		}
		says := slices.ContainsFunc(kept, func(p exposure.Problem) bool { return strings.HasPrefix(p.Message, term.says) })
		if !slices.Equal(due, term.due) || !says {
			t.Errorf("under leader %d, %v are due, with %v; want %v and %q", i, due, kept, term.due, term.says)
		}
	}
}
