package domain

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/domain/dnszone"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

var (
	here  = []netip.Addr{netip.MustParseAddr("100.64.0.1")}
	there = []netip.Addr{netip.MustParseAddr("100.64.0.2")}
)

func TestWhenARecordChanges(t *testing.T) {
	listed := map[string]string{"a": "app"}
	for name, c := range map[string]struct {
		goal Goal
		want string
	}{
		"at start":           {Goal{}, "map[]"},
		"gone":               {Goal{IsCertain: true}, "map[a:[]]"},
		"kept":               {Goal{IsCertain: true, Kept: map[string]bool{"app": true}}, "map[]"},
		"not joined":         {Goal{IsCertain: true, Hosts: map[string][]Host{"a": {{"app", nil}}}}, "map[]"},
		"moved":              {Goal{Hosts: map[string][]Host{"a": {{"other", there}}}}, "map[a:[100.64.0.2]]"},
		"wanted by a second": {Goal{Hosts: map[string][]Host{"a": {{"other", there}, {"app", here}}}}, "map[a:[100.64.0.1]]"},
	} {
		if got := fmt.Sprint(changesFor(c.goal, listed).addrs); got != c.want {
			t.Errorf("%s: the changes are %s, want %s", name, got, c.want)
		}
	}
}

func TestGoalHasOnlyWhatIsServedUnderTheDomain(t *testing.T) {
	object := func(name string, hosts ...string) exposure.Object {
		o := exposure.Object{Origin: exposure.Origin{Object: name}, Name: exposure.Name{Default: strings.ReplaceAll(name, "/", "-")}}
		o.Site.Listeners = []exposure.Listener{exposure.Forward(o.Origin, exposure.TCP, 22, "pool", "")}
		for _, host := range hosts {
			o.Site.Hosts = append(o.Site.Hosts, exposure.NamedHost{Origin: o.Origin, Host: host})
		}
		return o
	}
	idle := object("ingress/a/idle", "idle.example.test")
	idle.Site.Listeners = nil
	spec := exposure.Spec{Objects: []exposure.Object{
		object("ingress/a/git", "git.example.test", "*.example.test", "git.notexample.test"), object("ingress/b/rival", "git.example.test"), idle,
	}}
	spec.Expose(exposure.Site{Listeners: []exposure.Listener{exposure.Forward(exposure.Origin{Field: "--tcp"}, exposure.TCP, 80, "pool", "")}})
	fleet := exposure.Placement{NodePerObject: true, MaxNodes: 10}.Assign(spec)
	sites := map[exposure.SiteID]exposure.SiteAddress{{Node: exposure.Home}: {Addrs: here}, {Node: "ingress/a/git"}: {Addrs: there}}
	goal := GoalOf("example.test", &fleet, sites, "home")
	const want = "map[git.example.test:[{ingress/a/git [100.64.0.2]}] home.example.test:[{ [100.64.0.1]}]]"
	if got := fmt.Sprint(goal.Hosts); got != want || !goal.IsCertain {
		t.Errorf("the hosts are %s, want %s for certain", got, want)
	}
}

func TestZoneEditsTouchOnlyWhatIsMarked(t *testing.T) {
	ours := dnszone.Record{Name: "_tsappliance.a", Type: dnszone.TXT, Value: "owner=us"}
	theirs := dnszone.Record{Name: ours.Name, Type: dnszone.TXT, Value: "owner=them"}
	old, moved := addressRecord("a", here[0]), addressRecord("a", there[0])
	text, alias := dnszone.Record{Name: "a", Type: dnszone.TXT, Value: "spf"}, dnszone.Record{Name: "a", Type: dnszone.CNAME, Value: "b"}
	type records = []dnszone.Record
	for name, c := range map[string]struct {
		addrs              []netip.Addr
		found, add, remove records
	}{
		"new":              {there, records{text}, records{ours, moved}, nil},
		"moved":            {there, records{ours, old}, records{moved}, records{old}},
		"gone":             {nil, records{ours, old, text}, nil, records{old, ours}},
		"unmarked":         {there, records{old}, nil, nil},
		"unmarked, gone":   {nil, records{old}, nil, nil},
		"an alias":         {there, records{alias}, nil, nil},
		"marked by others": {there, records{theirs}, nil, nil},
	} {
		if add, remove, _ := zoneEdits("a", "us", c.addrs, c.found); !slices.Equal(add, c.add) || !slices.Equal(remove, c.remove) {
			t.Errorf("%s: it adds %v and removes %v, want %v and %v", name, add, remove, c.add, c.remove)
		}
	}
}

func TestRecordFileKeepsWhatIsNotOurs(t *testing.T) {
	file := recordFile{filepath.Join(t.TempDir(), "records.json")}
	apply := func(before string, names map[string][]netip.Addr) (after string, taken []string, err error) {
		if before != "" {
			if err := os.WriteFile(file.path, []byte(before), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		taken, err = file.apply(t.Context(), "us", names)
		text, _ := os.ReadFile(file.path) // a missing one is empty
		return strings.Join(strings.Fields(string(text)), ""), taken, err
	}
	if got, _, err := apply("", nil); got != "[]" {
		t.Errorf("a new file has %q, %v", got, err)
	}
	const foreign = `{"name":"Z.","note":1},{"name":"c","tsappliance":"them"}`
	ours := func(name string) string {
		return `{"name":"` + name + `","type":"A","value":"100.64.0.1","tsappliance":"us"}`
	}
	got, taken, err := apply("["+ours("gone")+","+ours("kept")+","+foreign+"]", map[string][]netip.Addr{"z": here, "c": here, "a": here, "gone": nil})
	if want := "[" + foreign + "," + ours("a") + "," + ours("kept") + "]"; got != want || !slices.Equal(taken, []string{"c", "z"}) {
		t.Errorf("the file has %s, and %v are taken (%v); want %s", got, taken, err, want)
	}
	if got, _, err := apply(`[{"name":`, map[string][]netip.Addr{"a": here}); err == nil || got != `[{"name":` {
		t.Errorf("a broken file becomes %s, with the error %v", got, err)
	}
}
