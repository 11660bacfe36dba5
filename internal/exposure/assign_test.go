package exposure

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

// asking returns an Object that serves a port, as changed.
func asking(name string, changes ...func(*Object)) Object {
	origin := Origin{Object: name}
	o := Object{Origin: origin, Name: Name{Default: name, Origin: origin}, Site: Site{Listeners: []Listener{Forward(origin, TCP, 80, "pool", "")}}}
	o.Address.Origin = origin
	for _, change := range changes {
		change(&o)
	}
	return o
}

func wantsName(label string) func(*Object) { return func(o *Object) { o.Name.Label = label } }

func wantsService(name ServiceName) func(*Object) {
	return func(o *Object) { o.Address.Service = &Service{Origin: o.Origin, Name: name} }
}

func exclusive(o *Object) { o.Address.Exclusive = true }
func staysHome(o *Object) { o.StaysHome = true }
func inAFile(o *Object)   { o.Origin.File = "apps.yaml" }

// describeFleet gives each running node as NODE(HOSTNAME), each object as OBJECT@VIP after its node, and then the Problems.
func describeFleet(f Fleet) string {
	var words []string
	problems := f.Shared.Problems
	for n := range f.Running {
		words = append(words, fmt.Sprintf("%s(%s)", n.ID, n.Hostname))
		for _, site := range n.Sites {
			for _, l := range site.Listeners {
				words = append(words, l.Streams[0].Origin.Object+"@"+site.VIP.String())
			}
		}
		problems = append(problems, n.Problems...)
	}
	for _, p := range problems {
		words = append(words, "!"+string(p.Reason)+":"+p.Object)
	}
	return strings.ReplaceAll(strings.Join(words, " "), "@"+VIP{}.String()+" ", " ")
}

func TestAssign(t *testing.T) {
	perObject := Placement{NodePerObject: true, MaxNodes: 2}
	withPool := Placement{NodePerObject: true, MaxNodes: 2, VIPPool: netip.MustParsePrefix("100.64.200.0/31")}
	for name, c := range map[string]struct {
		placement Placement
		objects   []Object
		want      string
	}{
		"the oldest names the node": {Placement{}, []Object{asking("a", wantsName("x")), asking("b", wantsName("y"))}, "(x) a b !IdentityConflict:b"},
		"the given name wins":       {Placement{Hostname: "y"}, []Object{asking("a", wantsName("x")), asking("b", wantsName("y"))}, "(y) a b !IdentityConflict:a"},
		"a node for each":           {perObject, []Object{asking("a"), asking("b", wantsName("y")), asking("c")}, "a(a) a b(y) b !NodeLimit:c"},
		"home beside them":          {perObject, []Object{asking("a"), asking("b", staysHome), asking("c", wantsService("svc:c"))}, "() b c@svc:c a(a) a"},
		"one Service for one object": {
			Placement{}, []Object{asking("a", wantsService("svc:x")), asking("b", wantsService("svc:x"))}, "() a@svc:x !IdentityConflict:b",
		},
		"one exclusive object at home": {Placement{}, []Object{asking("a", exclusive), asking("b", exclusive), asking("c")}, "() a c !InvalidGateway:b"},
		"the pool is hosted at home": {
			withPool, []Object{asking("a", exclusive), asking("b", exclusive), asking("c", exclusive), asking("d")},
			"() a@100.64.200.0 b@100.64.200.1 d(d) d !InvalidGateway:c",
		},
		"the file's copy wins": {perObject, []Object{asking("a", inAFile, wantsName("x")), asking("a", wantsName("y"))}, "a(x) a !IdentityConflict:a"},
	} {
		got := describeFleet(c.placement.Assign(Spec{Objects: c.objects}))
		if got = strings.TrimSuffix(got, "@"+VIP{}.String()); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestAnObjectKeepsItsAddressFromThePool(t *testing.T) {
	assigner := Assigner{Placement: Placement{VIPPool: netip.MustParsePrefix("100.64.200.0/24")}}
	recorded := func(o *Object) { o.Address.Recorded = netip.MustParseAddr("100.64.200.1") }
	assigner.Assign(Spec{Objects: []Object{asking("a", exclusive), asking("b", exclusive)}})
	got := describeFleet(assigner.Assign(Spec{Objects: []Object{asking("c", exclusive), asking("b", exclusive), asking("d", exclusive, recorded)}}))
	if want := "() c@100.64.200.3 b@100.64.200.2 d@100.64.200.1"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestNoObjectIsAssignedUntilEachSourceIsComplete(t *testing.T) {
	fleet := Placement{NodePerObject: true, MaxNodes: 1}.Assign(Spec{Objects: []Object{asking("a")}}, Spec{Incomplete: true})
	if len(fleet.Nodes) > 0 || !fleet.Shared.Incomplete || fleet.Shared.Inventory.Doubt == "" {
		t.Errorf("got %+v", fleet)
	}
}
