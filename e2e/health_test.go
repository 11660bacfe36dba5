//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestDamagedStatePrintsNoKey(t *testing.T) {
	t.Parallel()
	pod := lab.New(t, tailnet.Options{}).Pod(t)
	pod.Flags = append(pod.Flags, "--dnat", lab.Silent.String())
	pod.Run(t).Stop(t)
	file := pod.Path(lab.StateDir + "/tailscaled.state")
	text, err := os.ReadFile(file)
	lab.Must(t, "read the state", err)
	var state map[string][]byte
	lab.Must(t, "decode the state", json.Unmarshal(text, &state))
	state["_machinekey"] = state["_machinekey"][:len(state["_machinekey"])-1]
	text, err = json.Marshal(state)
	lab.Must(t, "encode the state", err)
	lab.Must(t, "damage the state", os.WriteFile(file, text, 0o600))

	p := pod.Exec(t, "tsappliance", append([]string{"run", "--log-level", "debug"}, pod.Flags...)...)
	p.WantExit(t, 1)
	said, key := p.Stderr.String(), state["_machinekey"][8:]
	if strings.Contains(said, string(key)) || strings.Contains(said, strings.Trim(fmt.Sprintf("%d", key), "[]")) {
		t.Fatal("it printed the machine key")
	}
	lab.Must(t, "give the cure", contains(said, "_machinekey", "restore the file"))

	lab.Must(t, "empty the state", os.WriteFile(file, nil, 0o600))
	lab.Must(t, "say that the node is new", contains(pod.Run(t).Stderr.String(), "joins as a new node"))
}

func TestTailnetLock(t *testing.T) {
	s := newSite(t)
	serveName(t, s.backend, 80, "backend")
	a := s.dnat(t)
	admin := tailnet.NewAdmin(s.Tailnet)
	lab.Must(t, "enable the lock", admin.EnableLock())
	a.WaitMetric(t, 0, "tsappliance_ready")
	out, code := runStatus(t, a)
	if code == 0 {
		t.Errorf("status exited with 0:\n%s", out)
	}
	lab.Must(t, "sign the appliance", admin.Sign(out))
	lab.WaitFor(t, "the client to be signed", func() error {
		status := s.client.Tailscale(t, "lock", "status")
		status.Wait(t)
		return admin.Sign(status.Stdout.String())
	})
	a.WaitReady(t)
	waitName(t, s.client, at(a.Node4, 80), "backend")
}

func TestFlowLogs(t *testing.T) {
	t.Parallel()
	l := lab.New(t, tailnet.Options{})
	admin, backend := tailnet.NewAdmin(l.Tailnet), l.Backend(t)
	serveName(t, backend, 80, "backend")
	a := l.Pod(t).Run(t, "--dnat", backend.IPv4.String())
	admin.SetFlowLogs(true)
	a.WaitProblem(t, exposure.LogsRequired)
	wantAdmin(t, a, "/readyz", http.StatusServiceUnavailable, "--upload-logs")
	admin.SetFlowLogs(false)
	a.WaitReady(t)
	waitName(t, l.Client(t), at(a.Node4, 80), "backend") // an earlier client would have stopped too
}

func TestOwnCertificateExpiresWhileServed(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	expiry := time.Now().Add(10 * time.Minute).Truncate(time.Second)
	cert, err := s.useOwnAuthority(t).Issue(expiry, "shop.example.com") // an hour old already
	lab.Must(t, "issue a certificate", err)
	a := s.serve(t,
		ingress{name: "shop", tls: "{hosts: [shop.example.com], secretName: shop}", host: "shop.example.com", paths: []string{"/"}}.yaml(),
		fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: shop}, stringData: {tls.crt: %q, tls.key: %q}}", cert.CertPEM, cert.KeyPEM))
	lab.Must(t, "name the host", contains(a.WaitProblem(t, exposure.CertificateExpiring).String(), "shop.example.com", "ingress/"))
	a.WaitMetric(t, float64(expiry.Unix()), "tsappliance_certificate_expiry_timestamp_seconds", "source=own")
}

// Where any address can be bound, the peer API takes a real port, which the access rules do not cover.
func TestFunnelWhereAnyAddressCanBeBound(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.pod.Sysctl(t, "ipv4/ip_nonlocal_bind", "1")
	s.usePebble(t, longLife)
	args := []string{"--https", s.toApp(443), "--funnel"}
	a := s.run(t, args...)
	waitSettled(t, a)
	port := s.peerAPIPort(s.pod.Name)
	if port == exposure.PeerAPIPort {
		t.Fatal("the peer API is on its usual port")
	}
	newBrowser(t, s.funnel(a), s.roots, http1).waitGet(t, s.secure, http.StatusOK)

	a.Stop(t)
	a = s.pod.Run(t, append(args, "--tcp", fmt.Sprintf("%d=%s", port, at(s.backend.IPv4, appPort)))...)
	lab.Must(t, "name the port", contains(a.WaitProblem(t, exposure.PortReserved).Message, fmt.Sprint(port)))
}

func TestHeadscaleKeyBringsItsTags(t *testing.T) {
	t.Parallel()
	h := newHeadscale(t)
	for tags, differ := range map[string]bool{"tag:app": false, "tag:app,tag:guest": true} {
		pod := h.Pod(t, "tag:app") // its key works once
		pod.WriteFile(t, manifestDir+"/db.yaml", fmt.Sprintf(`
apiVersion: v1
kind: Service
metadata: {name: db, annotations: {tailscale.com/expose: "true", tailscale.com/tags: %q}}
spec: {clusterIP: %s, ports: [{port: 80}]}
`, tags, lab.Silent))
		for range 2 {
			a := pod.Start(t, "-f", manifestDir)
			problems := a.WaitStatus(t, "the node to settle", func(s exposure.Status) bool {
				return s.Ready || slices.ContainsFunc(s.Problems, func(p exposure.Problem) bool { return p.Reason == exposure.NothingServed })
			}).Problems
			reported := slices.ContainsFunc(problems, func(p exposure.Problem) bool { return p.Reason == exposure.TagsDiffer })
			a.Stop(t)
			if reported != differ || strings.Contains(a.Stderr.String(), "requested tags") {
				t.Errorf("with %s: the problems are %v, and the log:\n%s", tags, problems, &a.Stderr)
			}
		}
	}
}

func TestHeadscaleDeletedNodeLogsInAgain(t *testing.T) {
	t.Parallel()
	h := newHeadscale(t)
	pod, backend := h.Pod(t, "tag:app"), h.Backend(t)
	serveName(t, backend, namePort, "backend")
	pod.WriteFile(t, "/key", h.AuthKey(t, "tag:app"))
	pod.Env = append(pod.Env, "TS_AUTHKEY=file:/key")
	a := pod.Run(t, "--tags", "tag:app", "--dnat", backend.IPv4.String())
	client := h.Client(t, "tag:member")
	waitName(t, client, at(a.Node4, namePort), "backend") // by when it has nothing more to tell control

	h.DeleteNode(t, 1)
	deleted := time.Now()
	a.WaitMetric(t, 0, "tsappliance_ready")
	t.Logf("it noticed after %v", time.Since(deleted).Round(time.Second))
	a.WaitProblem(t, exposure.LoginFailed) // its key is spent
	pod.WriteFile(t, "/key", h.AuthKey(t, "tag:app"))
	a.WaitReady(t)
	waitName(t, client, at(a.Node4, namePort), "backend")
}
