package cluster

import (
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// These follow from testdata/replicas.yaml.
const (
	pairName = "pair"
	pairSet  = pairName + "-tsappliance"
	pairVIP  = "10.99.0.1"
	minReady = 5 * time.Second
)

func (r *release) installReplicas(t *testing.T) {
	r.kubectl(t, "apply", "--filename="+abs(t, "testdata/cache.yaml"))
	r.Run(t, r.programs["helm"], "install", pairName, abs(t, root+"/deploy/chart"), "--wait", "--timeout="+patience.String(),
		"--values="+abs(t, "testdata/replicas.yaml"), "--set=controlURL="+r.tailnet.URL, "--set=auth.authKey="+authKey)
	r.awaitKubectl(t, "wait", "--for=jsonpath={.status.currentHealthy}=2", "poddisruptionbudget/"+pairSet)

	for _, ordinal := range []string{"0", "1"} {
		fqdn := r.kubectl(t, "get", "secret/"+pairSet+"-"+ordinal, "--output=go-template={{.data.device_fqdn | base64decode}}")
		if want := "twin-" + ordinal + "."; !strings.HasPrefix(fqdn, want) {
			t.Errorf("the state Secret of replica %s is that of %q, want a name that begins %q", ordinal, fqdn, want)
		}
	}
	r.checkVIP(t)
}

func (r *release) checkVIP(t *testing.T) {
	t.Helper()
	r.awaitKubectl(t, "wait", "--for=jsonpath={.status.loadBalancer.ingress[0].ip}="+pairVIP, "service/cache")
	if body := r.fetch(t, "http://cache:6379", pairVIP, "--socks5", socks); body != anonymous {
		t.Errorf("the VIP answered %q, want %q", body, anonymous)
	}
}

func (r *release) restartReplicas(t *testing.T) {
	nodes := r.tailnet.Control.NumNodes()
	r.kubectl(t, "rollout", "restart", "statefulset/"+pairSet)
	r.kubectl(t, "rollout", "status", "statefulset/"+pairSet)

	// The highest ordinal goes first.
	ready := r.podTime(t, pairSet+"-1", `{.status.conditions[?(@.type=="Ready")].lastTransitionTime}`)
	if gap := r.podTime(t, pairSet+"-0", "{.metadata.creationTimestamp}").Sub(ready); gap < minReady {
		t.Errorf("replica 0 was replaced %v after replica 1 was ready again, want at least %v", gap, minReady)
	}
	if now := r.tailnet.Control.NumNodes(); now != nodes {
		t.Errorf("the tailnet has %d nodes, want %d as before", now, nodes)
	}
	r.checkVIP(t)
}

func (r *release) podTime(t *testing.T, name, path string) time.Time {
	t.Helper()
	at, err := time.Parse(time.RFC3339, r.kubectl(t, "get", "pod/"+name, "--output=jsonpath="+path))
	lab.Must(t, "read "+path, err)
	return at
}

func (r *release) uninstallReplicas(t *testing.T) {
	r.kubectl(t, "get", "lease/"+pairSet)
	r.Run(t, r.programs["helm"], "uninstall", pairName, "--timeout="+patience.String())
	r.awaitGone(t, pairName)
	if status, err := r.loadBalancer("service/cache"); err != nil || len(status.Ingress) > 0 {
		t.Errorf("the status of service/cache = %+v (error: %v), want none", status, err)
	}
}
