package cluster

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	movesName = "moves"
	movesSet  = movesName + "-tsappliance"
	// clientWaits is how long a request may take while its app moves.
	clientWaits = 10 * time.Second
)

// moves is a release with a node for each of three apps.
type moves struct {
	*release
	// pod is the one that runs between the steps.
	pod string
	// addrs are the apps', by name, and nodes is the size of the tailnet. Neither may change.
	addrs map[string]string
	nodes int
}

func (r *release) moveApps(t *testing.T) {
	m := &moves{release: r, addrs: map[string]string{}}
	m.install(t)
	if !t.Run("an upgrade from a StatefulSet keeps every identity", m.leaveStatefulSet) ||
		!t.Run("an upgrade fails no request", m.underLoad(m.rollOut)) ||
		!t.Run("a scale to two and back fails no request", m.underLoad(m.scale)) {
		return
	}
	r.Run(t, r.programs["helm"], "uninstall", movesName, "--timeout="+patience.String())
	r.awaitGone(t, movesSet)
	r.kubectl(t, "delete", "ingress", "--all")
	r.kubectl(t, "delete", "deployment/mover", "service/mover")
}

// install has egress in watch, for which the chart makes a StatefulSet whose pod has no Lease.
func (m *moves) install(t *testing.T) {
	names := []string{"north", "east", "west"}
	objects := []string{backendObjects("mover", "shop", 1)}
	for _, name := range names {
		objects = append(objects, teamIngress(name, "tailscale.com/hostname: "+name, "defaultBackend: {service: {name: mover, port: {number: 80}}}"))
	}
	m.apply(t, namespace, objects...)
	// Only the uninstall leaves a pod with nobody to hand over to, and it would wait out handoverSeconds.
	m.Run(t, m.programs["helm"], "install", movesName, abs(t, root+"/deploy/chart"),
		"--set=watch={ingress,egress},nodePerObject=true,cleanup.enabled=true,handoverSeconds=2,image.tag=test,image.pullPolicy=Never",
		"--set=controlURL="+m.tailnet.URL, "--set=auth.authKey="+authKey, `--set-json=extraEnv=[{"name":"TS_DISABLE_PORTMAPPER","value":"true"}]`)
	m.kubectl(t, "get", "statefulset/"+movesSet)
	m.pod = movesSet + "-0"
	for _, name := range names {
		m.addrs[name] = m.addrOf(t, namespace, "ingress/"+name)
	}
	m.nodes = m.tailnet.Control.NumNodes()
	m.checkIdentities(t)
}

func (m *moves) checkIdentities(t *testing.T) {
	now := map[string]string{}
	for name, addr := range m.addrs {
		m.fetch(t, "http://"+name, addr, "--socks5", socks)
		now[name] = m.addrOf(t, namespace, "ingress/"+name)
	}
	if nodes := m.tailnet.Control.NumNodes(); !maps.Equal(now, m.addrs) || nodes != m.nodes {
		t.Errorf("the apps have the addresses %v and the tailnet %d nodes; before, %v and %d", now, nodes, m.addrs, m.nodes)
	}
}

// upgrade returns when the old pod has gone. Helm would not wait for that.
func (m *moves) upgrade(t *testing.T, setting string) {
	m.Run(t, m.programs["helm"], "upgrade", movesName, abs(t, root+"/deploy/chart"), "--reuse-values", "--set="+setting)
	m.pod = m.awaitPod(t, movesName, m.pod)
}

func (m *moves) leaveStatefulSet(t *testing.T) {
	m.upgrade(t, "watch={ingress}")
	m.kubectl(t, "get", "deployment/"+movesSet)
	m.checkIdentities(t)
}

// underLoad runs a step while the stock client calls every app.
func (m *moves) underLoad(step func(*testing.T)) func(*testing.T) {
	return func(t *testing.T) {
		var loads []*load
		for name, addr := range m.addrs {
			loads = append(loads, m.startLoad(t, name, addr, clientWaits))
		}
		step(t)
		for _, l := range loads {
			l.check(t)
		}
		m.checkIdentities(t)
	}
}

func (m *moves) rollOut(t *testing.T) { m.upgrade(t, "podAnnotations.edition=second") }

func (m *moves) scale(t *testing.T) {
	// Kubernetes would otherwise remove the second pod, which may have been given no app.
	m.kubectl(t, "annotate", "pod/"+m.pod, "controller.kubernetes.io/pod-deletion-cost=-1")
	m.kubectl(t, "scale", "deployment/"+movesSet, "--replicas=2")
	// The controller goes by readiness before cost, so it must have seen that both are ready.
	m.awaitKubectl(t, "wait", "--for=jsonpath={.status.readyReplicas}=2", "deployment/"+movesSet)
	m.kubectl(t, "scale", "deployment/"+movesSet, "--replicas=1")
	m.pod = m.awaitPod(t, movesName, m.pod)
}

// awaitPod waits until a release has one pod, which is ready and none of the old ones, and returns its name.
func (c *cluster) awaitPod(t *testing.T, release string, old ...string) (name string) {
	t.Helper()
	await(t, "one ready pod of "+release, func() error {
		out, err := c.tryKubectl("get", "pods", "--selector=app.kubernetes.io/component=appliance,app.kubernetes.io/instance="+release,
			`--output=jsonpath={range .items[*]}{.metadata.name}={.status.conditions[?(@.type=="Ready")].status} {end}`)
		var isReady bool
		name, isReady = strings.CutSuffix(strings.TrimSpace(out), "=True")
		if err == nil && (len(strings.Fields(out)) != 1 || !isReady || slices.Contains(old, name)) {
			err = fmt.Errorf("the pods and their readiness are %q", out)
		}
		return err
	})
	return name
}
