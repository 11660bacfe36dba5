//go:build linux

package e2e

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// It does not run beside other tests, which its dozens of nodes would starve.
func TestMoreAppsThanFitTheMemoryLimit(t *testing.T) {
	l := lab.New(t, tailnet.Options{})
	s := &webSite{site: &site{Lab: l, client: l.Client(t), pod: l.Pod(t), backend: l.Backend(t)}}
	serveEcho(t, s.backend, 7)
	writeApps := func(count int) {
		var docs []string
		for i := range count {
			docs = append(docs, fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: app%02d, annotations: {tailscale.com/expose: "true"}},
spec: {clusterIP: BACKEND, ports: [{port: 7}]}}`, i))
		}
		s.write(t, docs...)
	}
	writeApps(1)
	hostname := slices.Index(s.pod.Flags, "--hostname")
	s.pod.Flags = slices.Delete(s.pod.Flags, hostname, hostname+2)
	a := s.pod.RunLimited(t, podMemory, "--node-per-object", "-f", manifestDir)
	first := a.WaitNodes(t, "default-app00")["default-app00"]
	lab.WaitFor(t, "a reply from the first app", func() error { return s.client.Ping(first, 56, time.Second) })
	live := openEcho(t, s.client, "tcp", at(first, 7))

	writeApps(70)
	lab.WaitWithin(t, 3*lab.Patience, "the rest to be refused", func() error {
		status := a.Status(t)
		if !slices.ContainsFunc(status.Problems, func(p exposure.Problem) bool { return p.Reason == exposure.NotEnoughMemory }) {
			return fmt.Errorf("%d nodes run", len(status.Nodes))
		}
		return nil
	})
	lab.Must(t, "set a deadline", live.SetDeadline(time.Now().Add(lab.Patience)))
	pass(t, live, live, "still open")
	openEcho(t, s.client, "tcp", at(first, 7))
	if nodes, resident := len(a.Status(t).Nodes), a.ResidentMemory(t); nodes < 30 || resident > podMemory {
		t.Errorf("%d nodes run in %d MiB", nodes, resident>>20)
	}
}
