//go:build linux

package e2e

import (
	"errors"
	"io"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// listenAsSystemd gives the pod a NOTIFY_SOCKET, and returns all that arrives on it.
func listenAsSystemd(t *testing.T, pod *lab.Pod) *lab.Output {
	t.Helper()
	conn, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: pod.Path("/notify")})
	lab.Must(t, "listen as systemd", err)
	lab.Must(t, "open the socket to all", os.Chmod(pod.Path("/notify"), 0o666))
	pod.Env = append(pod.Env, "NOTIFY_SOCKET=/notify")
	told := new(lab.Output)
	var reading sync.WaitGroup
	reading.Go(func() {
		message := make([]byte, 4096)
		for n, err := conn.Read(message); err == nil; n, err = conn.Read(message) {
			_, _ = io.WriteString(told, string(message[:n])+"\n") // an Output does not fail
		}
	})
	t.Cleanup(func() {
		lab.Must(t, "close the socket", conn.Close())
		reading.Wait()
	})
	return told
}

func waitTold(t *testing.T, told *lab.Output, text string) {
	t.Helper()
	lab.WaitFor(t, "a message to systemd", func() error { return contains(told.String(), text) })
}

// withoutFlags takes flags and their values out of those that the pod starts with.
func withoutFlags(pod *lab.Pod, names ...string) {
	for _, name := range names {
		i := slices.Index(pod.Flags, name)
		pod.Flags = slices.Delete(pod.Flags, i, i+2)
	}
}

func TestSystemdStartsReloadsAndStopsIt(t *testing.T) {
	s := newSiteWith(t, tailnet.Options{Configure: func(c *testcontrol.Server) { c.RequireAuthKey = authKey }}, "--auth-key", authKey)
	serveEcho(t, s.backend, 7)
	told := listenAsSystemd(t, s.pod)
	withoutFlags(s.pod, "--state-dir", "--hostname")
	for name, value := range map[string]string{"TS_AUTHKEY": authKey + "\n", "TS_HOSTNAME": "billing\n", "TS_CLIENT_SECRET": "", "PATH": "x"} {
		s.pod.WriteFile(t, "/credentials/"+name, value)
	}
	s.pod.Env = append(s.pod.Env, "CREDENTIALS_DIRECTORY=/credentials", "STATE_DIRECTORY="+lab.StateDir+":/other")
	a := s.pod.Start(t, "--dnat", s.backend.IPv4.String())
	waitTold(t, told, "READY=1")
	if status := a.Status(t); !status.Ready || status.Hostname != "billing" {
		t.Fatalf("systemd is told\n%s\nwhile the status is %+v", told, status)
	}
	waitTold(t, told, "READY=1\nSTATUS=Ready")
	_, err := os.Stat(s.pod.Path(lab.StateDir + "/tailscaled.state"))
	lab.Must(t, "keep the identity in STATE_DIRECTORY", err)

	a.WaitReady(t)
	s.client.Reach(t, a)
	open := openEcho(t, s.client, "tcp", at(a.Node4, 7))
	a.Signal(t, syscall.SIGHUP)
	lab.WaitFor(t, "the reload", func() error { return contains(a.Stderr.String(), "reloading") })
	a.Signal(t, syscall.SIGTERM)
	waitTold(t, told, "STOPPING=1")
	pass(t, open, open, "still draining")
	lab.Must(t, "close the connection", open.Close())
	a.WantExit(t, 0)
	if strings.Contains(told.String()+a.Stderr.String(), authKey) {
		t.Error("the key is shown")
	}
}

func TestSystemdIsToldOfAMissingLogin(t *testing.T) {
	t.Parallel()
	l := lab.New(t, tailnet.Options{Configure: func(c *testcontrol.Server) { c.RequireAuth = true }})
	pod := l.Pod(t)
	told := listenAsSystemd(t, pod)
	a := pod.Start(t, "--dnat", l.Backend(t).IPv4.String())
	waitTold(t, told, "READY=1\nSTATUS=Not ready. NeedsLogin")
	url := regexp.MustCompile(`http\S+/auth/\w+`).FindString(a.WaitProblem(t, exposure.NeedsLogin).Message)
	if !l.Tailnet.Control.CompleteAuth(url) {
		t.Fatalf("control does not know %q", url)
	}
	waitTold(t, told, "STATUS=Ready")
	if strings.Contains(told.String(), "/auth/") {
		t.Errorf("systemd is told the login URL:\n%s", told)
	}
}

func TestSystemdIsToldThatThereAreNoApps(t *testing.T) {
	t.Parallel()
	pod := lab.New(t, tailnet.Options{}).Pod(t)
	told := listenAsSystemd(t, pod)
	withoutFlags(pod, "--hostname")
	pod.WriteFile(t, "/apps/none.yaml", "apiVersion: v1\nkind: Namespace\nmetadata: {name: apps}\n")
	pod.Start(t, "--node-per-object", "-f", "/apps")
	waitTold(t, told, "READY=1")
	if !regexp.MustCompile(`nothing to serve|Nothing(Exposed|Served)`).MatchString(told.String()) {
		t.Errorf("systemd is told only:\n%s", told)
	}
}

func TestSystemdStateDirectoryKeepsAnEarlierIdentity(t *testing.T) {
	t.Parallel()
	l := lab.New(t, tailnet.Options{})
	pod, args := l.Pod(t), []string{"--dnat", l.Backend(t).IPv4.String()}
	withoutFlags(pod, "--state-dir")
	pod.Env = append(pod.Env, "HOME="+lab.StateDir)
	before := pod.Run(t, args...)
	before.Stop(t)

	const ofUnit = lab.StateDir + "/unit"
	pod.Env = append(pod.Env, "STATE_DIRECTORY="+ofUnit)
	after := pod.Run(t, args...)
	after.Stop(t)
	if _, err := os.Stat(pod.Path(ofUnit)); after.Node4 != before.Node4 || !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the node has moved from %s to %s, or written to STATE_DIRECTORY: %v", before.Node4, after.Node4, err)
	}

	pod.WriteFile(t, ofUnit+"/tailscaled.state", "{}")
	undecided := pod.Exec(t, "tsappliance", slices.Concat([]string{"run"}, pod.Flags, args)...)
	undecided.WantExit(t, 2)
	lab.Must(t, "name both, and the cure", contains(undecided.Stderr.String(), ofUnit, ".local/state/tsappliance", "--state-dir"))
}
