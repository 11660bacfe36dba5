package nodeset

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

const (
	web, db     = "ingress/default/web", "service/default/db"
	forgetAfter = time.Hour

	dbText = `apiVersion: v1
kind: Service
metadata:
  name: db
  annotations:
    tailscale.com/expose: "true"
spec:
  clusterIP: 10.0.0.7
  ports:
    - port: 5432
`
	webText = `apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: web
spec:
  ingressClassName: tailscale
  defaultBackend:
    service:
      name: db
      port:
        number: 5432
`
	both = dbText + "---\n" + webText
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) *Set {
	t.Helper()
	set, err := Open(t.Context(), Config{ForgetAfter: forgetAfter}, node.Config{StateDir: dir}, func() {})
	must(t, err)
	t.Cleanup(func() { _ = set.Close() }) // a test may have closed it
	return set
}

func load(path string) *exposure.Fleet {
	opts := manifest.Options{Classes: manifest.DefaultClasses(), Placement: exposure.Placement{NodePerObject: true, MaxNodes: 10}}
	spec, _ := manifest.Files([]string{path}, nil, opts).Load()
	return new(opts.Assign(spec))
}

// run reviews a Fleet for as often as the Set asks, and returns the last Fates.
func run(t *testing.T, set *Set, fleet *exposure.Fleet, span time.Duration) (fates map[string]Fate) {
	t.Helper()
	for now, end := time.Now(), time.Now().Add(span); !now.After(end); {
		var next time.Duration
		var err error
		fates, next, err = set.Review(now, fleet)
		must(t, err)
		now = now.Add(next)
	}
	return fates
}

// dueAfter serves both objects, makes a change to their file, and returns which are due long after it.
func dueAfter(t *testing.T, change func(file string) error) string {
	t.Helper()
	set, err := Open(t.Context(), Config{ForgetAfter: time.Second}, node.Config{Ephemeral: true}, func() {})
	must(t, err)
	defer func() { must(t, set.Close()) }()
	dir := t.TempDir()
	file := filepath.Join(dir, "all.yaml")
	must(t, os.WriteFile(file, []byte(both), 0o600))
	set.Enter(web)
	set.Enter(db)
	if fates := run(t, set, load(dir), 0); len(fates) > 0 {
		t.Fatalf("the files lack %v", fates)
	}
	must(t, change(file))
	fates := run(t, set, load(dir), time.Minute)
	var due []string
	for _, object := range []string{web, db} {
		if fate, lacked := fates[object]; fate.Due {
			due = append(due, object)
		} else if lacked && fate.Kept == "" {
			t.Errorf("%s is kept, and nothing says why", object)
		}
	}
	return strings.Join(due, " ")
}

func write(text string) func(string) error {
	return func(file string) error { return os.WriteFile(file, []byte(text), 0o600) }
}

func edit(from, to string) func(string) error { return write(strings.Replace(both, from, to, 1)) }

func TestOnlyWhatIsPlainlyGoneIsForgotten(t *testing.T) {
	for name, test := range map[string]struct {
		change func(file string) error
		due    string
	}{
		"an empty directory":      {os.Remove, ""},
		"a missing directory":     {func(file string) error { return os.RemoveAll(filepath.Dir(file)) }, ""},
		"a link to nothing":       {func(file string) error { _ = os.Remove(file); return os.Symlink("gone", file) }, ""},
		"a file of zero bytes":    {write(""), ""},
		"a blank file":            {write("---\n \n"), ""},
		"a file of zeros":         {write("\x00\x00\x00\x00"), ""},
		"a typo in the class":     {edit("Name: tailscale", "Name: tailscal"), ""},
		"another class":           {edit("Name: tailscale", "Name: ts"), ""},
		"a typo in the kind":      {edit("kind: Ingress", "kind: Ingres"), ""},
		"another kind":            {edit("kind: Ingress", "kind: Entrance"), ""},
		"a typo in the version":   {edit("k8s.io/v1", "k8s.io/v2"), ""},
		"another group":           {edit("networking.k8s.io", "example.com"), ""},
		"a typo in an annotation": {edit("com/expose", "com/expse"), ""},
		"another annotation":      {edit("com/expose", "com/publish"), ""},
		"no domain":               {edit("tailscale.com/expose", "expose"), ""},
		"a label":                 {edit("annotations:", "labels:"), ""},
		"a typo in a field":       {edit("annotations:", "anotations:"), ""},
		"a typo in the namespace": {edit("  name: web\n", "  name: web\n  namspace: shop\n"), ""},

		"a deletion":             {write(dbText), web},
		"a comment for them all": {write("# nothing\n"), web + " " + db},
		"a new name":             {edit("name: web", "name: shop"), web},
		"expose is false":        {edit(`"true"`, `"false"`), db},
		"expose is taken away":   {edit("  annotations:\n    tailscale.com/expose: \"true\"\n", ""), db},
	} {
		if due := dueAfter(t, test.change); due != test.due {
			t.Errorf("after %s, %q are due, want %q", name, due, test.due)
		}
	}
}

// A cut at the end of a line may leave just what a deliberate edit would.
func TestAFileThatIsCutWithinALineLosesNothing(t *testing.T) {
	for length := 1; length < len(both); length++ {
		if both[length-1] == '\n' {
			continue
		}
		if due := dueAfter(t, write(both[:length])); due != "" {
			t.Errorf("%s are due once the file is cut to\n%s", due, both[:length])
		}
	}
}

func TestOnlyRunningTimeCountsAcrossRestarts(t *testing.T) {
	// An earlier release stored only a date.
	list := []byte(`{"` + web + `": {"fqdn": "web.example.ts.net", "goneSince": "2020-01-01T00:00:00Z"}}`)
	text, err := json.Marshal(map[string][]byte{string(listKey): list})
	must(t, err)
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "tailscaled.state"), text, 0o600))
	for i, due := range []bool{false, false, true} {
		set := open(t, dir)
		fate := run(t, set, new(exposure.Fleet), forgetAfter*2/5)[web]
		if fate.Due != due || set.Entries()[web].FQDN != "web.example.ts.net" {
			t.Errorf("after run %d the fate is %+v, and the entry %+v", i+1, fate, set.Entries()[web])
		}
		must(t, set.Close())
	}
}
