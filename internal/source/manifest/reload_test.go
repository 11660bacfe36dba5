package manifest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func connectorTo(backend string) string {
	return "apiVersion: tsappliance.io/v1alpha1\nkind: Connector\nmetadata: {name: c}\nspec:\n  dnat: [" + backend + "]\n"
}

// watch returns a function that checks the next Spec: its backend and its Problems.
func watch(t *testing.T, path string) func(backend, problem string) {
	specs := make(chan exposure.Spec, 16)
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		_ = Files([]string{path}, nil, Options{}).Watch(ctx, func(s exposure.Spec) { specs <- atHome(s) })
	})
	t.Cleanup(func() { cancel(); wg.Wait() })
	return func(backend, problem string) {
		t.Helper()
		select {
		case spec := <-specs:
			got, problems := "", fmt.Sprint(spec.Problems)
			for id := range spec.Pools {
				got += string(id)
			}
			if got != backend || !strings.Contains(problems, problem) || problem == "" && len(spec.Problems) > 0 {
				t.Fatalf("backend %q with %s; want %q with %q", got, problems, backend, problem)
			}
		case <-time.After(time.Minute):
			t.Fatal("no Spec was published")
		}
	}
}

func TestBrokenEditKeepsTheLastGoodSpec(t *testing.T) {
	path := filepath.Join(t.TempDir(), "app.yaml")
	write := func(text string) {
		must(t, os.WriteFile(path+".new", []byte(text), 0o600))
		must(t, os.Rename(path+".new", path))
	}
	write(connectorTo("first"))
	next := watch(t, path)
	next("first", "")
	for _, edit := range []struct{ text, problem string }{
		{connectorTo("[second"), "line 4: did not find expected"},
		{strings.Replace(connectorTo("second"), "dnat", "dnta", 1), "spec.dnta: line 5: there is no such field, so the last good version is still served"},
		{connectorTo("second") + "  dnat: [third]\n", "spec.dnat: line 6: the key is on line 5 already"},
		{"", "the file is empty"},
	} {
		write(edit.text)
		next("first", edit.problem)
	}
	must(t, os.Remove(path))
	next("first", "ReloadFailed: "+path+": no such file")
	write(connectorTo("second"))
	next("second", "")
	write("# nothing for now\n")
	next("", "NothingExposed")
}

// The kubelet links each file through ..data, and swaps that one link.
func TestConfigMapSwap(t *testing.T) {
	for _, watched := range []string{".", "app.yaml"} {
		dir := t.TempDir()
		publish := func(version string) {
			must(t, os.Mkdir(filepath.Join(dir, ".."+version), 0o700))
			must(t, os.WriteFile(filepath.Join(dir, ".."+version, "app.yaml"), []byte(connectorTo(version)), 0o600))
			must(t, os.Symlink(".."+version, filepath.Join(dir, "..data_tmp")))
			must(t, os.Rename(filepath.Join(dir, "..data_tmp"), filepath.Join(dir, "..data")))
		}
		publish("one")
		must(t, os.Symlink("..data/app.yaml", filepath.Join(dir, "app.yaml")))
		next := watch(t, filepath.Join(dir, watched))
		next("one", "")
		publish("two")
		next("two", "")
	}
}
