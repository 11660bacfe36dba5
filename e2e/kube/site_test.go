//go:build linux

package kube

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// site is one test's namespace and lab, with the chart installed.
type site struct {
	scope
	*lab.Lab
	watch []string
	// backend answers on every ClusterIP, which taken lists.
	backend *lab.Host
	taken   []netip.Addr
	// cutOff makes the pods' new connections to the API server fail.
	cutOff atomic.Bool
	// stalls has a switch for each pod, which makes all its connections to the API server go silent.
	stalls map[*lab.Pod]*atomic.Bool
	// controlURL, if set, takes the place of the lab's own.
	controlURL string

	client *lab.Client // nil until it is needed
}

// withoutHTTPS also keeps the appliance from ordering a certificate.
func withoutHTTPS(c *testcontrol.Server) { c.DNSConfig = nil }

// newSite lets the test run beside the others.
func newSite(t *testing.T, v values) *site {
	t.Helper()
	return newSiteWith(t, sharedCluster, lab.Approving(tailnet.Options{Configure: withoutHTTPS}), v)
}

func newSiteWith(t *testing.T, in func(*testing.T) *cluster, opts tailnet.Options, v values) *site {
	t.Helper()
	// Clusters start before the other tests run, which would slow them many times over.
	c := in(t)
	t.Parallel()
	return newSiteIn(t, c, lab.New(t, opts), v)
}

func newSiteIn(t *testing.T, c *cluster, l *lab.Lab, v values) *site {
	t.Helper()
	s := &site{scope: scope{c, "t" + strings.ToLower(rand.Text()[:8])}, Lab: l, watch: v.Watch, stalls: map[*lab.Pod]*atomic.Bool{}}
	s.backend = s.Backend(t)
	s.global().apply(t, "{apiVersion: v1, kind: Namespace, metadata: {name: "+s.namespace+"}}")
	s.install(t, v)
	return s
}

// barePod returns a pod with a way to the API server, and no credentials for it.
func (s *site) barePod(t *testing.T) *lab.Pod {
	t.Helper()
	p := s.Pod(t)
	p.AddRoute(t, clusterIPs, s.backend.IPv4)
	stall := new(atomic.Bool)
	s.stalls[p] = stall
	p.ServeTCP(t, apiAddr, func(conn net.Conn) { s.relay(t, stalling{conn, t.Context(), stall}) })
	p.Env = append(p.Env, "POD_NAME="+p.Name, "POD_UID="+uidOf(p), "POD_IP="+p.IPv4.String(), "TMPDIR="+lab.StateDir)
	p.Flags = []string{"--control-url", cmp.Or(s.controlURL, s.Tailnet.URL)}
	for _, selector := range s.watch {
		p.Flags = append(p.Flags, "--watch", selector)
	}
	return p
}

func uidOf(p *lab.Pod) string { return "uid-of-" + p.Name }

// stalling passes nothing on while its switch is set.
type stalling struct {
	net.Conn
	ctx       context.Context
	isStalled *atomic.Bool
}

func (c stalling) wait() {
	for c.isStalled.Load() && retry.Sleep(c.ctx, 10*time.Millisecond, nil) {
	}
}

func (c stalling) Read(p []byte) (int, error) {
	defer c.wait()
	return c.Conn.Read(p)
}

func (c stalling) Write(p []byte) (int, error) {
	c.wait()
	return c.Conn.Write(p)
}

// relay joins a pod to the API server's host, which is on no lab's network.
// Its errors reach the pod as a closed connection.
func (s *site) relay(t *testing.T, pod net.Conn) {
	if s.cutOff.Load() {
		return
	}
	server, err := s.host.DialContext(t.Context(), "tcp", apiAddr.String())
	if err != nil {
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		_, _ = io.Copy(server, pod)
		_ = server.Close()
	}()
	_, _ = io.Copy(pod, server)
	_ = pod.Close()
	<-done
}

// newPod returns a pod with a kubeconfig of the chart's ServiceAccount, whose
// state is in the Secret.
func (s *site) newPod(t *testing.T) *lab.Pod {
	t.Helper()
	return s.newPodAs(t, release)
}

func (s *site) newPodAs(t *testing.T, account string) *lab.Pod {
	t.Helper()
	p := s.barePod(t)
	p.WriteFile(t, "/kubeconfig", fmt.Sprintf(`
apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "https://%s", certificate-authority-data: %s}}]
users: [{name: pod, user: {token: %s}}]
contexts: [{name: lab, context: {cluster: lab, user: pod}}]
current-context: lab`, apiAddr, base64.StdEncoding.EncodeToString(s.ca.PEM()), s.token(t, account)))
	p.Flags = append(p.Flags, "--kubeconfig", "/kubeconfig", "--namespace", s.namespace, "--state-secret", stateSecret)
	return p
}

// newPodWithDir is newPod with the state in a directory.
func (s *site) newPodWithDir(t *testing.T) *lab.Pod {
	t.Helper()
	p := s.newPod(t)
	i := slices.Index(p.Flags, "--state-secret")
	p.Flags = slices.Replace(p.Flags, i, i+2, "--state-dir", lab.StateDir)
	return p
}

// mountToken gives a container what the kubelet would.
func (s *site) mountToken(t *testing.T, c *lab.Container, account string) {
	t.Helper()
	const dir = "/var/run/secrets/kubernetes.io/serviceaccount/"
	c.WriteFile(t, dir+"token", s.token(t, account))
	c.WriteFile(t, dir+"ca.crt", string(s.ca.PEM()))
	c.WriteFile(t, dir+"namespace", s.namespace)
	c.Env = append(c.Env, "KUBERNETES_SERVICE_HOST="+apiAddr.Addr().String(),
		fmt.Sprint("KUBERNETES_SERVICE_PORT=", apiAddr.Port()), fmt.Sprint("KUBERNETES_SERVICE_PORT_HTTPS=", apiAddr.Port()))
}

// run starts the appliance in a new pod and waits until the client can reach it.
func (s *site) run(t *testing.T, args ...string) *lab.Appliance {
	t.Helper()
	return s.reach(t, s.newPod(t).Start(t, args...))
}

// reach waits until a is ready and the client can reach it.
func (s *site) reach(t *testing.T, a *lab.Appliance) *lab.Appliance {
	t.Helper()
	a.WaitReady(t)
	if s.client == nil {
		s.client = s.Client(t)
	}
	s.client.Reach(t, a)
	return a
}

// launch starts a subcommand with the pod's flags, and waits for nothing.
func launch(t *testing.T, p *lab.Pod, command string) *lab.Process {
	t.Helper()
	return p.Exec(t, "tsappliance", append([]string{command}, p.Flags...)...)
}

// asked returns the appliance's requests so far that keep accepts.
func (s *site) asked(t *testing.T, keep func(request) bool) []request {
	t.Helper()
	return s.requests(t, s.user(release), keep)
}
