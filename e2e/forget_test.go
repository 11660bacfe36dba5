//go:build linux

package e2e

import (
	"errors"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestAnUncleanViewCostsNoIdentity(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.write(t, app("web", ""))
	a := s.startNodes(t)
	addrs := a.WaitNodes(t, "web")
	file := s.pod.Path(manifestDir + "/all.yaml")
	for _, typo := range []struct {
		says string
		make func()
	}{
		{"is empty", func() { lab.Must(t, "empty the file", os.Truncate(file, 0)) }},
		{"has no manifest", func() { lab.Must(t, "remove the file", os.Remove(file)) }},
		{"is still there", func() { s.write(t, strings.Replace(app("web", ""), "Name: tailscale", "Name: tailscal", 1)) }},
	} {
		a.Stop(t)
		typo.make()
		a = s.startNodes(t, "--forget-after=0")
		a.WaitStatus(t, "why the node is kept", func(st exposure.Status) bool {
			return len(st.Nodes) == 1 && strings.Contains(st.Nodes[0].Kept, typo.says)
		})
	}
	status := s.pod.Exec(t, "tsappliance", "status")
	if status.Wait(t); !strings.Contains(status.Stdout.String(), "kept: ingress/default/web is still there") {
		t.Errorf("status prints\n%s", &status.Stdout)
	}
	s.write(t, app("web", ""))
	wantSameNodes(t, a.WaitNodes(t, "web"), addrs)

	a.Stop(t)
	s.write(t)
	began := time.Now()
	s.startNodes(t, "--forget-after=1s")
	lab.WaitFor(t, "the deleted object's node to go", func() error {
		if _, err := os.Stat(s.nodeDir("web")); !errors.Is(err, fs.ErrNotExist) {
			return errors.New("its directory is there")
		}
		return nil
	})
	if took := time.Since(began); took < time.Second {
		t.Errorf("it went after %v", took)
	}
}

func TestCleanupRemovesOnlyItsOwnNode(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	a := s.pod.Run(t, "--https", s.toApp(443))
	waitSettled(t, a)
	a.Stop(t)
	dir := s.pod.Path(lab.StateDir)
	theirs := []string{"certs/example.com.crt", "certs/other." + tailnet.Domain + ".key", "notes.txt", "tailscaled.state.tmp.bak"}
	for _, name := range theirs {
		s.pod.WriteFile(t, lab.StateDir+"/"+name, "the user's")
	}
	files := func() (names []string) {
		lab.Must(t, "list the state", fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				names = append(names, name)
			}
			return err
		}))
		return names
	}
	before := files()
	cleanup := func(flags ...string) *lab.Process {
		return s.pod.Exec(t, "tsappliance", slices.Concat([]string{"cleanup", "--timeout=5s"}, s.pod.Flags, flags)...)
	}
	wantKept := func(p *lab.Process) {
		t.Helper()
		if p.WantExit(t, 1); strings.Contains(p.Stderr.String(), "logged out") || !slices.Equal(files(), before) {
			t.Fatalf("cleanup left %v of %v, and said %s", files(), before, &p.Stderr)
		}
	}
	server := &httptest.Server{Listener: s.pod.ListenTCP(t, 8443), Config: &http.Server{Handler: http.NotFoundHandler()}}
	server.Start()
	t.Cleanup(server.Close)
	wantKept(cleanup("--control-url=http://127.0.0.1:8443"))
	wantKept(cleanup("--control-url=http://127.0.0.1:9"))

	state := filepath.Join(dir, "tailscaled.state")
	good, err := os.ReadFile(state)
	lab.Must(t, "read the state", err)
	lab.Must(t, "damage the state", os.WriteFile(state, []byte(strings.Replace(string(good), `"profile-`, `"lost-`, 1)), 0o600))
	wantKept(cleanup())
	lab.Must(t, "restore the state", os.WriteFile(state, good, 0o600))

	cleanup().WantExit(t, 0)
	if left := files(); !slices.Equal(left, theirs) {
		t.Errorf("cleanup left %v, want %v", left, theirs)
	}
}

func TestHeadscaleCleanupOfADeletedNode(t *testing.T) {
	t.Parallel()
	h := lab.NewHeadscale(t, `{"tagOwners": {"tag:app": []}, "acls": []}`)
	pod := h.Pod(t, "tag:app")
	pod.Run(t, "--dnat", lab.Silent.String()).Stop(t)
	h.DeleteNode(t, 1)
	pod.Exec(t, "tsappliance", append([]string{"cleanup"}, pod.Flags...)...).WantExit(t, 0)
}

func TestNodesStartOnABadVolume(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	pebble := s.usePebble(t, longLife)
	volume := s.pod.Volume(t)
	s.write(t, app("one", ""), app("two", ""))
	a := s.startNodes(t)
	addrs := a.WaitNodes(t, "one", "two")
	waitSettled(t, a)
	restart := func(harm func(), reasons ...exposure.Reason) {
		t.Helper()
		a.Stop(t)
		harm()
		a = s.startNodes(t)
		wantSameNodes(t, a.WaitNodes(t, "one", "two"), addrs)
		a.WaitReady(t)
		for _, reason := range reasons {
			a.WaitProblem(t, reason)
		}
	}
	ofOne := "nodes/" + nodeset.Name("ingress/default/one")
	restart(func() {
		lab.Must(t, "empty a file", os.Truncate(volume.Path(ofOne+"/tailscaled.log.conf"), 0))
		volume.SetFull(t, true)
		s.write(t, app("one", ""), app("two", ""), app("new", ""))
	}, exposure.StateNotSaved, exposure.NodeFailed)
	restart(func() {
		volume.SetFull(t, false)
		volume.SetReadOnly(t, true)
	}, exposure.StateNotSaved, exposure.NodeFailed)
	restart(func() {
		volume.SetReadOnly(t, false)
		s.write(t, app("one", ""), app("two", ""))
		lab.Must(t, "cut the list of nodes", os.Truncate(volume.Path("tailscaled.state"), 20))
	}, exposure.StateNotSaved)
	s.waitApps(t, addrs)
	lab.Must(t, "order once for each Ingress", checkOrders(pebble, 2))
}

func TestOneNodeStartsOnABadVolume(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	pebble := s.usePebble(t, longLife)
	volume := s.pod.Volume(t)
	first := s.pod.Run(t, "--https", s.toApp(443))
	waitSettled(t, first)
	first.Stop(t)
	for _, harm := range []func(){
		func() { lab.Must(t, "empty a file", os.Truncate(volume.Path("tailscaled.log.conf"), 0)) },
		func() { lab.Must(t, "give a file away", os.Chown(volume.Path("tailscaled.log1.txt"), 0, 0)) },
		func() { volume.SetReadOnly(t, true) },
	} {
		harm()
		a := s.pod.Run(t, "--https", s.toApp(443))
		a.WaitStatus(t, "the certificate", func(st exposure.Status) bool {
			return !slices.ContainsFunc(st.Problems, func(p exposure.Problem) bool { return p.Reason != exposure.StateNotSaved })
		})
		if a.Stop(t); a.Node4 != first.Node4 {
			t.Errorf("the node is at %s, want %s", a.Node4, first.Node4)
		}
	}
	lab.Must(t, "order once", checkOrders(pebble, 1))
}
