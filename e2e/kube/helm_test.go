//go:build linux

package kube

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const (
	// helmRelease is installed by Helm itself, beside what a site applies.
	helmRelease = "edge"
	helmName    = helmRelease + "-tsappliance"
)

var (
	namespaces   = schema.GroupVersionResource{Version: "v1", Resource: "namespaces"}
	podObjects   = schema.GroupVersionResource{Version: "v1", Resource: "pods"}
	jobs         = schema.GroupVersionResource{Group: "batch", Version: "v1", Resource: "jobs"}
	statefulSets = schema.GroupVersionResource{Group: "apps", Version: "v1", Resource: "statefulsets"}
	roleObjects  = schema.GroupVersionResource{Group: "rbac.authorization.k8s.io", Version: "v1", Resource: "roles"}
	roleBindings = schema.GroupVersionResource{Group: "rbac.authorization.k8s.io", Version: "v1", Resource: "rolebindings"}
)

// startAsAdmin runs a Kubernetes program with the administrator's kubeconfig.
func (s scope) startAsAdmin(t *testing.T, program string, args ...string) *daemon {
	t.Helper()
	tokens, err := os.ReadFile(filepath.Join(s.dir, "tokens.csv"))
	lab.Must(t, "read the token", err)
	token, _, _ := strings.Cut(string(tokens), ",")
	dir := t.TempDir()
	lab.Must(t, "write the authority", os.WriteFile(filepath.Join(dir, "ca.crt"), s.ca.PEM(), 0o600))
	lab.Must(t, "write a kubeconfig", os.WriteFile(filepath.Join(dir, "kubeconfig"), fmt.Appendf(nil, `
apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "https://%s", certificate-authority: ca.crt}}]
users: [{name: admin, user: {token: %s}}]
contexts: [{name: lab, context: {cluster: lab, user: admin, namespace: %s}}]
current-context: lab`, apiAddr, token, s.namespace), 0o600))
	d := startDaemon(t, s.host, dir, box.KubeProgram(t, program), append(args, "--kubeconfig=kubeconfig")...)
	t.Cleanup(d.kill)
	return d
}

// wantSuccess waits for a program to end, and returns its output.
func (d *daemon) wantSuccess(t *testing.T, want bool) string {
	t.Helper()
	select {
	case <-d.done:
	case <-time.After(2 * lab.Patience):
		t.Fatalf("%s does not end:\n%s", d.cmd, &d.output)
	}
	if d.cmd.ProcessState.Success() != want {
		t.Fatalf("%s: %s\n%s", d.cmd, d.cmd.ProcessState, &d.output)
	}
	return d.output.String()
}

// addPodObject creates a pod that stays when it is deleted, as no kubelet confirms its end.
func (s scope) addPodObject(t *testing.T, name, labels string, graceSeconds int) {
	t.Helper()
	s.apply(t, fmt.Sprintf(`
apiVersion: v1
kind: Pod
metadata: {name: %s, labels: {%s}}
spec: {nodeName: node, serviceAccountName: %s, terminationGracePeriodSeconds: %d, containers: [{name: main, image: none}]}`,
		name, labels, release, graceSeconds))
}

func (s scope) endPodObject(t *testing.T, name string) {
	t.Helper()
	lab.Must(t, "end "+name, s.resource(podObjects).Delete(t.Context(), name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}))
}

// labelled returns the objects that have the Helm release's label.
func (s scope) labelled(t *testing.T, kinds ...schema.GroupVersionResource) (names []string) {
	t.Helper()
	for _, kind := range kinds {
		list, err := s.resource(kind).List(t.Context(), metav1.ListOptions{LabelSelector: "app.kubernetes.io/instance=" + helmRelease})
		lab.Must(t, "list "+kind.Resource, err)
		for _, o := range list.Items {
			names = append(names, kind.Resource+"/"+o.GetName())
		}
	}
	return names
}

func (s scope) deleteNamespaces(t *testing.T, names ...string) {
	t.Helper()
	for _, name := range names {
		s.global().delete(t, namespaces, name)
	}
	for _, name := range names {
		lab.WaitFor(t, name+" to go", func() error {
			_, err := s.global().resource(namespaces).Get(t.Context(), name, metav1.GetOptions{})
			return differs(apierrors.IsNotFound(err), true)
		})
	}
}

func waitForLog(t *testing.T, p *lab.Process, text string) {
	t.Helper()
	lab.WaitFor(t, "the log to say "+text, func() error { return differs(strings.Contains(p.Stderr.String(), text), true) })
}

// The test plays the kubelet and the Job controller.
func TestHelmOutlivesDeletedNamespaces(t *testing.T) {
	s := newSite(t, watching("ingress"))
	s.watch = nil
	s.startAsAdmin(t, "kube-controller-manager", "--controllers=namespace,garbagecollector", "--leader-elect=false", "--secure-port=0",
		"--kube-api-qps=200")
	// One is deleted before the upgrades, and one after them.
	kept, early, late := scope{s.cluster, s.namespace + "-kept"}, s.namespace+"-early", s.namespace+"-late"
	addNamespace := func(name string) {
		s.global().apply(t, "{apiVersion: v1, kind: Namespace, metadata: {name: "+name+"}}")
	}
	for _, name := range []string{kept.namespace, early, late} {
		addNamespace(name)
	}
	chart, err := filepath.Abs(chartDir)
	lab.Must(t, "find the chart", err)
	upgrade := func(want bool, more ...string) string {
		t.Helper()
		all := strings.Join(append(more, kept.namespace, early, late), ",")
		return s.startAsAdmin(t, "helm", "upgrade", "--install", helmRelease, chart, "--skip-crds",
			"--set=watch={ingress,service},annotatedVIPs=true,replicas=2,cleanup.enabled=true,namespaces={"+all+"}").wantSuccess(t, want)
	}
	podSpec := func() corev1.PodSpec { return get[workload](t, s.scope, statefulSets, helmName).Spec.Template.Spec }
	watches := func(name string) bool { return slices.Contains(podSpec().Containers[0].Args, "--namespace="+name) }
	upgrade(true)

	s.deleteNamespaces(t, early)
	for range 2 {
		wantText(t, "Helm's notes", upgrade(true), "no longer watched: "+early)
		lab.Must(t, "what is watched", differs([]bool{watches(kept.namespace), watches(early)}, []bool{true, false}))
	}
	wantText(t, "Helm's error", upgrade(false, "mistyped"), `"mistyped" not found`)
	addNamespace(early)
	upgrade(true)
	lab.Must(t, "watching a namespace that is back", differs(watches(early), true))

	// These are as an earlier version made them, without labels.
	s.apply(t, "{apiVersion: v1, kind: Secret, metadata: {name: "+helmName+"-1}, stringData: {_machinekey: 'privkey:"+strings.Repeat("1", 64)+"'}}",
		"{apiVersion: v1, kind: Secret, metadata: {name: "+helmName+"-certs-3}}")
	kept.apply(t, fmt.Sprintf(groupObjects, 0))
	replica := s.chartPod(t, podSpec(), 0).Start(t, "--drain-timeout=0")
	s.addPodObject(t, helmName+"-0", "", 60)
	lab.WaitFor(t, "the status", func() error { return differs(len(kept.shownIPs(t)), 2) })
	lab.WaitFor(t, "the labels", func() error {
		return differs(s.labelled(t, secrets, leases),
			[]string{"secrets/" + helmName + "-0", "secrets/" + helmName + "-certs-3", "secrets/" + helmName + "-shared", "leases/" + helmName})
	})
	s.deleteNamespaces(t, late)
	lab.WaitFor(t, "a labelled Event", func() error {
		kept.patch(t, services, "db", "spec: {ports: [{port: 1}]}")
		return differs(len(kept.labelled(t, events)) > 0, true)
	})
	replica.Stop(t)

	uninstall := s.startAsAdmin(t, "helm", "uninstall", helmRelease)
	job := helmName + "-cleanup"
	lab.WaitFor(t, "the hook", func() error {
		uninstall.wantRunning(t)
		return differs(s.labelled(t, jobs), []string{"jobs/" + job})
	})
	s.delete(t, podObjects, helmName+"-0")
	var hooks []*lab.Process
	for index := range 2 {
		hooks = append(hooks, launch(t, s.chartPod(t, get[workload](t, s.scope, jobs, job).Spec.Template.Spec, index), "cleanup"))
		waitForLog(t, hooks[index], "waiting for a pod to stop")
	}
	lab.Must(t, "the Secrets while a pod drains", differs(len(s.labelled(t, secrets)), 3))
	s.endPodObject(t, helmName+"-0")
	for _, hook := range hooks {
		hook.WantExit(t, 0)
	}
	s.patch(t, jobs, job, fmt.Sprintf(`
status: {startTime: %[1]q, completionTime: %[1]q, succeeded: 2, completedIndexes: 0-1,
  conditions: [{type: SuccessCriteriaMet, status: "True"}, {type: Complete, status: "True"}]}`, time.Now().Format(time.RFC3339)), "status")
	uninstall.wantSuccess(t, true)

	lab.Must(t, "the status", differs(kept.shownIPs(t), nil))
	for _, in := range []scope{s.scope, kept, {s.cluster, early}} {
		lab.WaitFor(t, "all to go from "+in.namespace, func() error {
			return differs(in.labelled(t, secrets, leases, roleObjects, roleBindings, serviceAccounts, jobs, statefulSets), nil)
		})
	}
	left, err := s.resource(secrets).List(t.Context(), metav1.ListOptions{})
	lab.Must(t, "list the Secrets", err)
	lab.Must(t, "the number of Secrets, with labels or not", differs(len(left.Items), 0))
}

func TestCleanupsWaitIsBounded(t *testing.T) {
	const labels = "app.kubernetes.io/name: tsappliance, app.kubernetes.io/instance: tsappliance, app.kubernetes.io/component: "
	s := newSite(t, watching("ingress"))
	s.watch = nil
	hook := s.install(t, values{Watch: []string{"ingress"}, Ephemeral: true, Cleanup: toggle{true}})["Job"]
	pod := s.chartPod(t, hook, 0)
	pod.Flags = append(pod.Flags, "--timeout=2s")
	s.addPodObject(t, "hook", labels+"cleanup", 1)
	s.addPodObject(t, "evicted", labels+"appliance", 1)
	s.patch(t, podObjects, "evicted", "status: {phase: Failed}", "status")
	s.addPodObject(t, "web", labels+"appliance", 2)

	p := launch(t, pod, "cleanup")
	p.WantExit(t, 1)
	wantText(t, "the log", p.Stderr.String(), "the pod web is running and is not being deleted")

	// Its node is lost, so it never goes.
	s.delete(t, podObjects, "web")
	began := time.Now()
	p = launch(t, pod, "cleanup")
	p.WantExit(t, 0)
	wantText(t, "the log", p.Stderr.String(), "outlasted its grace period")
	if took := time.Since(began); took < 4*time.Second {
		t.Errorf("cleanup waited %v, want the timeout and the pod's grace period", took)
	}
}

func TestCleanupGoesOnAfterAFailure(t *testing.T) {
	s, a := newServedSite(t, withoutHTTPS)
	a.Stop(t)
	pod := s.newPodAs(t, cleanupAccount)
	pod.Flags = append(pod.Flags, "--watch", "connector/forbidden")
	p := launch(t, pod, "cleanup")
	p.WantExit(t, 1)
	wantText(t, "the log", p.Stderr.String(), "resourceNames: [forbidden]", "the node is logged out")
	lab.Must(t, "the Ingress's status", differs(s.ingressStatus(t, "web"), nil))
	if _, err := s.resource(secrets).Get(t.Context(), stateSecret, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		t.Errorf("get the Secret: %v, want it gone", err)
	}
}
