package exposure

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func hasHost(host string) func(*Object) {
	return func(o *Object) { o.Site.Hosts = []NamedHost{{Origin: o.Origin, Host: host}} }
}

func wantsTags(tags ...string) func(*Object) {
	return func(o *Object) { o.Tags = []AskedTags{{Origin: o.Origin, Tags: tags}} }
}

func sharesWith(namespaces ...string) func(*Object) {
	return func(o *Object) { o.SharesWith = namespaces }
}

func mostApps(n int) func(*Object) { return func(o *Object) { o.MostApps = n } }
func broken(o *Object)             { o.Name, o.Site = Name{}, Site{} }

func forbidden(o *Object) {
	broken(o)
	o.Forbidden = true
}

// named returns an object that is written NAMESPACE/NAME, and asks for label unless that is empty.
func named(name, label string, changes ...func(*Object)) Object {
	o := asking("kind/"+name, wantsName(label))
	o.Name.Default = strings.ReplaceAll(name, "/", "-")
	for _, change := range changes {
		change(&o)
	}
	return o
}

// describeApps gives each running node as HOSTNAME=ID[OBJECTS], and then the Problems.
func describeApps(f Fleet) string {
	var words []string
	problems := f.Shared.Problems
	for n := range f.Running {
		words = append(words, fmt.Sprintf("%s=%s%v", n.Hostname, n.ID, n.Objects))
		problems = append(problems, n.Problems...)
	}
	for _, p := range problems {
		words = append(words, "!"+string(p.Reason)+":"+p.Object)
	}
	return strings.ReplaceAll(strings.Join(words, " "), "kind/", "")
}

func TestAppsThroughEdits(t *testing.T) {
	type step struct {
		objects []Object
		want    string
	}
	objects := func(all ...Object) []Object { return all }
	shop, mine := named("a/web", "shop"), named("b/old", "mine")
	for name, c := range map[string]struct {
		stored map[string]StoredNode
		shared bool
		steps  []step
	}{
		"one name is one app, and the nameless join by host": {steps: []step{
			{objects(named("a/solver", "", hasHost("x.test")), named("a/web", "git", hasHost("x.test")), named("a/ssh", "git")), "git=a/web[a/web a/ssh a/solver]"},
			{objects(named("a/ssh", "git"), named("b/solver", "", hasHost("git"))), "git=a/web[a/ssh] b-solver=b/solver[b/solver]"},
		}},
		"a name keeps its node when its object is renamed or moved": {steps: []step{
			{objects(shop), "shop=a/web[a/web]"},
			{objects(named("a/new", "shop")), "shop=a/web[a/new]"},
			{objects(named("a/new", "shop"), named("b/web", "shop")), "shop=a/web[a/new] !IdentityConflict:b/web"},
			{nil, ""},
			{objects(named("b/web", "shop"), named("a/web", "other")), "shop=a/web[b/web] other=a/web#2[a/web]"},
		}},
		"an object keeps its node when it changes its name": {steps: []step{
			{objects(shop, named("b/web", "shop")), "shop=a/web[a/web] !IdentityConflict:b/web"},
			{objects(named("a/web", "store"), named("b/web", "shop")), "store=a/web[a/web] shop=b/web[b/web]"},
		}},
		"a node under other tags is not inherited": {steps: []step{
			{objects(named("a/web", "shop", wantsTags("tag:prod"))), "shop=a/web[a/web]"},
			{objects(named("b/web", "shop")), "shop=b/web[b/web]"},
		}},
		"an older object takes no name": {steps: []step{
			{objects(mine, shop), "mine=b/old[b/old] shop=a/web[a/web]"},
			{objects(named("b/old", "shop"), shop), "shop=a/web[a/web] !IdentityConflict:b/old"},
			{objects(named("b/old", "shop"), named("a/web", "", broken)), "!IdentityConflict:b/old"},
			{objects(named("b/old", "shop"), shop), "shop=a/web[a/web] !IdentityConflict:b/old"},
			{objects(named("b/old", "shop"), named("a/web", "", forbidden)), "shop=b/old[b/old]"},
		}},
		"an older object takes no place": {steps: []step{
			{objects(named("b/old", "", broken), shop, named("a/db", "db")), "shop=a/web[a/web] db=a/db[a/db]"},
			{objects(mine, named("a/web", "store"), named("a/db", "", broken)), "store=a/web[a/web] !NodeLimit:b/old"},
			{objects(mine, shop), "shop=a/web[a/web] mine=b/old[b/old]"},
		}},
		"a namespace has its number of apps": {steps: []step{
			{objects(named("a/web", "shop", mostApps(1)), named("a/ssh", "shop", mostApps(1))), "shop=a/web[a/web a/ssh]"},
			{objects(named("a/db", "db", mostApps(1)), named("a/web", "shop", mostApps(1)), mine), "shop=a/web[a/web] mine=b/old[b/old] !NodeLimit:a/db"},
		}},
		"a holder may share its name, and stop": {steps: []step{
			{objects(named("a/web", "shop", sharesWith("b"))), "shop=a/web[a/web]"},
			{objects(named("b/old", "shop"), named("a/web", "shop", sharesWith("b")), named("c/web", "shop", sharesWith("c"))),
				"shop=a/web[a/web b/old] !IdentityConflict:c/web"},
			{objects(named("b/old", "shop"), shop), "shop=a/web[a/web] !IdentityConflict:b/old"},
		}},
		"format 2: the node that has the name stands": {
			stored: map[string]StoredNode{"kind/a/ssh": {FQDN: "git-2hwrkp3d.ts.net"}, "kind/a/web": {FQDN: "git.ts.net"}},
			steps:  []step{{objects(named("a/ssh", "git"), named("a/web", "git")), "git=a/web[a/web a/ssh]"}},
		},
		"format 2: another namespace's node keeps its suffix": {
			stored: map[string]StoredNode{"kind/b/old": {FQDN: "shop-1.ts.net"}, "kind/a/web": {FQDN: "shop.ts.net"}},
			steps: []step{
				{objects(named("b/old", "shop"), shop), "shop-1=b/old[b/old] shop=a/web[a/web]"},
				{objects(named("b/old", "shop")), "shop-1=b/old[b/old]"},
			},
		},
		"format 2: a nameless object under other tags keeps its node": {
			stored: map[string]StoredNode{"kind/a/admin": {FQDN: "a-admin.ts.net"}},
			steps: []step{
				{objects(shop, named("a/admin", "", hasHost("shop"), wantsTags("tag:secret"))), "shop=a/web[a/web] a-admin=a/admin[a/admin]"},
			},
		},
		"an older object takes no Service": {shared: true, steps: []step{
			{objects(named("b/old", "", wantsService("svc:b")), named("a/old", "", wantsService("svc:a")), named("a/web", "", wantsService("svc:x"))), "=[]"},
			{objects(named("b/old", "", wantsService("svc:x")), named("a/old", "", wantsService("svc:x")), named("a/web", "", wantsService("svc:x"))),
				"=[] !IdentityConflict:b/old !IdentityConflict:a/old"},
		}},
		"a newcomer renames no shared node, and takes no port": {shared: true, steps: []step{
			{objects(named("a/web", "")), "=[]"},
			{objects(mine, named("a/web", "")), "=[] !PortConflict:b/old !IdentityConflict:b/old"},
			{objects(mine), "mine=[]"},
		}},
	} {
		a := Assigner{Placement: Placement{NodePerObject: !c.shared, MaxNodes: 2}, Stored: Stored{Nodes: map[string]StoredNode{}}}
		maps.Copy(a.Stored.Nodes, c.stored)
		for i, s := range c.steps {
			for range 2 { // the second follows a restart
				fleet := a.Assign(Spec{Objects: s.objects})
				if got := describeApps(fleet); got != s.want {
					t.Errorf("%s, step %d:\n got %s\nwant %s", name, i, got, s.want)
				}
				for n := range fleet.Running {
					if n.ID != Home {
						a.Stored.Nodes[n.ID] = n.Stored(StoredNode{}).Joined(n.Hostname+".ts.net", n.Tags)
					}
				}
				a.Reconsider()
			}
		}
	}
}

func TestAFloodOfHostsCostsOnlyItsOwnNamespaceItsRecord(t *testing.T) {
	var holders Holders
	random := rand.New(rand.NewPCG(1, 2))
	for range 30_000 {
		holders.Holdings = append(holders.Holdings, Holding{Asset: Asset{Kind: assetHost, Name: fmt.Sprint(random.Uint64())}, Object: "ingress/flood/a"})
	}
	small := Holding{Asset: Asset{Kind: assetHost, At: VIP{Service: "svc:a"}, Name: "shop.test"}, Object: "ingress/shop/web"}
	holders.Holdings = append(holders.Holdings, small)
	encoded, isWhole := holders.Encode()
	decoded, err := DecodeHolders(encoded)
	if err != nil || isWhole || len(encoded) > maxEncoded || !slices.Contains(decoded.Holdings, small) || decoded.Holdings[0] != holders.Holdings[0] {
		t.Errorf("%d bytes hold %d Holdings; whole: %t; %v", len(encoded), len(decoded.Holdings), isWhole, err)
	}
}

// The order of the nodes decides which get memory after a restart.
func TestAnAppThatHasStoppedComesAfterThoseThatRan(t *testing.T) {
	a := Assigner{Placement: Placement{NodePerObject: true, MaxNodes: 2}}
	rival, shop := named("b/old", "mine"), named("a/web", "shop")
	a.Assign(Spec{Objects: []Object{rival}})
	a.Assign(Spec{Objects: []Object{named("b/old", "", broken), shop}})
	got := describeApps(a.Assign(Spec{Objects: []Object{named("c/old", "third"), rival, shop}}))
	if want := "shop=a/web[a/web] mine=b/old[b/old] !NodeLimit:c/old"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestANameThatControlGaveIsHeld(t *testing.T) {
	for _, rival := range []string{"b/old", "a/old"} {
		a := Assigner{Placement: Placement{NodePerObject: true, MaxNodes: 2}}
		a.Stored.Nodes = map[string]StoredNode{"kind/a/web": {Name: "shop", FQDN: "shop-1.ts.net"}}
		got := describeApps(a.Assign(Spec{Objects: []Object{named(rival, "shop-1"), named("a/web", "shop")}}))
		if want := "shop=a/web[a/web] !IdentityConflict:" + rival; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestTheHomeNodesNamesAreHeld(t *testing.T) {
	const refused, served = "!IdentityConflict:a/web", "shop=a/web[a/web]"
	for name, c := range map[string]struct {
		stored      Stored
		label, want string
	}{
		"its default":          {Stored{}, DefaultHostname, refused},
		"the one that it has":  {Stored{Holders: Holders{HomeNames: []string{"edge", "edge-1.tail.ts.net"}}}, "edge-1", refused},
		"an app has it too":    {Stored{Holders{HomeNames: []string{"shop"}}, map[string]StoredNode{"kind/a/web": {Name: "shop"}}}, "shop", served},
		"the app had named it": {Stored{Holders: Holders{[]Holding{{Asset: Asset{Kind: assetHomeName}, Object: "kind/a/web"}}, []string{"shop"}}}, "shop", served},
	} {
		a := Assigner{Placement: Placement{NodePerObject: true, MaxNodes: 2}, Stored: c.stored}
		if got := describeApps(a.Assign(Spec{Objects: []Object{named("a/web", c.label)}})); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestOneNamespaceDoesNotFillTheListOfNodes(t *testing.T) {
	long := strings.Repeat("x", 240)
	for name, c := range map[string]struct {
		rounds, apps, members, mostApps, mostStored int
	}{
		"one app of many objects": {1, 1, 3500, 0, 1},
		"apps that come and go":   {20, 100, 4, 0, 1000},
		"the same, with maxApps":  {20, 5, 1, 5, 20},
	} {
		a := Assigner{Placement: Placement{NodePerObject: true, MaxNodes: 200}, Stored: Stored{Nodes: map[string]StoredNode{}}}
		for round := range c.rounds {
			var objects []Object
			for i := range c.apps * c.members {
				objects = append(objects, named(fmt.Sprintf("b/%s-%d-%d", long, round, i), fmt.Sprintf("app-%d-%d", round, i%c.apps), mostApps(c.mostApps)))
			}
			for n := range a.Assign(Spec{Objects: objects}).Running {
				a.Stored.Nodes[n.ID] = n.Stored(StoredNode{FQDN: n.Hostname + ".ts.net"})
			}
		}
		if list, _ := json.Marshal(a.Stored.Nodes); len(list) > 512<<10 || len(a.Stored.Nodes) > c.mostStored {
			t.Errorf("%s: %d nodes are stored, in %d bytes", name, len(a.Stored.Nodes), len(list))
		}
		again := named(fmt.Sprintf("b/%s-0-0", long), "app-0-0", mostApps(c.mostApps))
		if fleet := a.Assign(Spec{Objects: []Object{again, named("a/web", "shop")}}); len(fleet.Shared.Problems) > 0 {
			t.Errorf("%s: a stored node or another namespace is refused: %v", name, fleet.Shared.Problems)
		}
	}
}
