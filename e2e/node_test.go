//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const (
	keySecret = "s3cr3tOfThisTest"
	authKey   = "tskey-auth-lab-" + keySecret
)

func TestAuthKey(t *testing.T) {
	requireKey := func(c *testcontrol.Server) { c.RequireAuthKey = authKey }
	s := newSiteWith(t, tailnet.Options{Configure: requireKey}, "--auth-key", authKey)
	serveName(t, s.backend, 80, "backend")
	start := func(t *testing.T, value string) *lab.Appliance {
		pod := s.Pod(t)
		pod.WriteFile(t, "/secrets/key", authKey+"\n")
		pod.Env = append(pod.Env, "TS_AUTHKEY="+value)
		return pod.Start(t, "--dnat", s.backend.IPv4.String(), "--log-level", "debug")
	}
	for name, value := range map[string]string{"in the environment": authKey, "in a file": "file:/secrets/key"} {
		t.Run(name, func(t *testing.T) {
			a := start(t, value)
			a.WaitReady(t)
			s.client.Reach(t, a)
			wantName(t, s.client, "tcp", at(a.Node4, 80), "backend")
			stopAndCheckSecrecy(t, a)
		})
	}
	t.Run("rejected", func(t *testing.T) {
		a := start(t, authKey+"-revoked")
		a.WaitProblem(t, exposure.LoginFailed)
		wantAdmin(t, a, "/readyz", http.StatusServiceUnavailable, string(exposure.LoginFailed))
		stopAndCheckSecrecy(t, a)
	})
}

func stopAndCheckSecrecy(t *testing.T, a *lab.Appliance) {
	t.Helper()
	shown := map[string]string{}
	for _, path := range []string{"/status", "/metrics", "/readyz"} {
		_, shown[path] = a.GetAdmin(t, path)
	}
	a.Stop(t)
	shown["the log"] = a.Stdout.String() + a.Stderr.String()
	for where, text := range shown {
		if strings.Contains(text, keySecret) {
			t.Errorf("%s shows the key", where)
		}
	}
}

func TestWaitsAtTheLoginURL(t *testing.T) {
	t.Parallel()
	l := lab.New(t, tailnet.Options{Configure: func(c *testcontrol.Server) { c.RequireAuth = true }})
	pod, args := l.Pod(t), []string{"--dnat", l.Backend(t).IPv4.String()}
	a := pod.Start(t, args...)
	pattern := regexp.MustCompile(regexp.QuoteMeta(l.Tailnet.URL) + `/auth/\w+`)
	var url string
	a.WaitStatus(t, "the login URL", func(st exposure.Status) bool {
		return slices.ContainsFunc(st.Problems, func(p exposure.Problem) bool {
			url = pattern.FindString(p.String())
			return p.Reason == exposure.NeedsLogin && url != ""
		})
	})
	lab.WaitFor(t, "the login URL in the log", func() error { return contains(a.Stderr.String(), url) })

	wantAdmin(t, a, "/livez", http.StatusOK)
	wantAdmin(t, a, "/healthz", http.StatusServiceUnavailable)
	wantAdmin(t, a, "/readyz", http.StatusServiceUnavailable, string(exposure.NeedsLogin))
	a.WaitMetric(t, 0, "tsappliance_ready")
	if out, code := runStatus(t, a); code == 0 || !strings.Contains(out, url) {
		t.Errorf("status exited with %d, want a failure and the login URL:\n%s", code, out)
	}
	// Whoever opens the URL owns the node.
	_, body, err := l.Backend(t).Get(t.Context(), "http://"+at(pod.IPv4, a.Admin.Port()).String()+"/readyz")
	if err != nil || strings.Contains(body, url) {
		t.Errorf("/readyz from another host: %q, %v; want no login URL", body, err)
	}

	if !l.Tailnet.Control.CompleteAuth(url) {
		t.Fatalf("control does not know %s", url)
	}
	a.WaitReady(t)
	a.Stop(t)
	pod.Run(t, args...) // needs no second login
}

func TestRestartKeepsTheNode(t *testing.T) {
	s := newSite(t)
	serveName(t, s.backend, 80, "backend")
	s.pod.WriteFile(t, "/secrets/key", authKey)
	s.pod.Env = append(s.pod.Env, "TS_AUTHKEY=file:/secrets/key")
	first := s.dnat(t)
	nodes := s.Tailnet.Control.NumNodes()
	lab.Must(t, "remove the key", os.Remove(s.pod.Path("/secrets/key")))

	restart := func() *lab.Appliance {
		a := s.dnat(t)
		if now := s.Tailnet.Control.NumNodes(); now != nodes || a.Node4 != first.Node4 || a.Node6 != first.Node6 {
			t.Fatalf("came back as %s among %d nodes, want %s among %d", a.Node4, now, first.Node4, nodes)
		}
		wantName(t, s.client, "tcp", at(a.Node4, 80), "backend")
		return a
	}
	// The kill comes first: the state must be safe without ever a clean exit.
	first.Kill(t)
	restart().Stop(t)
	restart()
}

func TestSecondProcessOnAStateDirectoryExits(t *testing.T) {
	s := newSite(t)
	serveName(t, s.backend, 80, "backend")
	a := s.dnat(t)
	second := s.pod.Exec(t, "tsappliance",
		slices.Concat([]string{"run", "--admin-addr", "127.0.0.1:0", "--dnat", s.backend.IPv4.String()}, s.pod.Flags)...)
	second.WantExit(t, 1)
	lab.Must(t, "name the directory", contains(second.Stderr.String(), lab.StateDir))
	wantName(t, s.client, "tcp", at(a.Node4, 80), "backend")
}

func TestNodeFlags(t *testing.T) {
	s := newSite(t)
	s.pod.Flags = []string{"--control-url", s.Tailnet.URL, "--state-dir", lab.StateDir}
	a := s.dnat(t, "--hostname", "billing", "--tags", "tag:db,tag:prod", "--wireguard-port", "41999", "--engine", "userspace")

	node := s.Tailnet.Node("billing")
	if node == nil {
		t.Fatal("control knows no node named billing")
	}
	if want := []string{"tag:db", "tag:prod"}; !slices.Equal(node.Tags, want) {
		t.Errorf("the tags are %v, want %v", node.Tags, want)
	}
	if len(node.Endpoints) == 0 || slices.ContainsFunc(node.Endpoints, func(e netip.AddrPort) bool { return e.Port() != 41999 }) {
		t.Errorf("the endpoints are %v, want all on port 41999", node.Endpoints)
	}
	if !node.Hostinfo.NoLogsNoSupport() {
		t.Error("the node tells control that it uploads logs")
	}
	if st := a.Status(t); st.FQDN != "billing."+tailnet.Domain || st.Engine != "userspace" {
		t.Errorf("the status has name %q and engine %q", st.FQDN, st.Engine)
	}
}

func TestEphemeral(t *testing.T) {
	t.Parallel()
	// The control server keeps no record of this, but prints each registration
	// to the standard logger when it is verbose. No other test makes it so.
	var registrations lab.Output
	log.SetOutput(&registrations)
	t.Cleanup(func() { log.SetOutput(os.Stderr) })
	l := lab.New(t, tailnet.Options{Configure: func(c *testcontrol.Server) { c.Verbose = true }})
	const mark = `"Ephemeral": true`
	backend := l.Backend(t).IPv4.String()

	l.Pod(t).Run(t, "--dnat", backend)
	if strings.Contains(registrations.String(), mark) {
		t.Fatal("a node is ephemeral without the flag")
	}

	pod := l.Pod(t)
	pod.Flags = append(pod.Flags, "--ephemeral", "--dnat", backend)
	first := pod.Run(t)
	lab.Must(t, "register as ephemeral", contains(registrations.String(), mark))
	first.Stop(t)
	wantNothingWritten(t, pod.Container)
	if second := pod.Run(t); second.Node4 == first.Node4 {
		t.Errorf("came back as the same node, %s", first.Node4)
	}
}

// contains reports the parts that text lacks.
func contains(text string, parts ...string) error {
	var errs []error
	for _, part := range parts {
		if !strings.Contains(text, part) {
			errs = append(errs, fmt.Errorf("no %q in %q", part, text))
		}
	}
	return errors.Join(errs...)
}
