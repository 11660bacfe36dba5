//go:build linux

package kube

import (
	"fmt"
	"net/http"
	"strconv"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// newDatabaseSite is a site that exposes one Service, db, on port 5432.
func newDatabaseSite(t *testing.T) *site {
	t.Helper()
	s := newSite(t, watching("service/db"))
	s.addService(t, "db", 5432, ourBalancer)
	return s
}

func TestStateSecretHasTheOperatorsKeys(t *testing.T) {
	s := newDatabaseSite(t)
	// This pod has only what the kubelet gives it.
	pod := s.barePod(t)
	s.mountToken(t, pod.Container, release)
	pod.Env = append(pod.Env, "TS_KUBE_SECRET="+stateSecret)
	a := pod.Run(t, "--hostname", "db")

	// Ready means that the identity has been saved.
	state := s.state(t)
	for _, key := range []string{"_machinekey", "_profiles", "_current-profile", state["_current-profile"]} {
		if state[key] == "" {
			t.Errorf("the Secret has no %q", key)
		}
	}
	for key, want := range map[string]string{
		"device_id":        string(s.Tailnet.Node("db").StableID),
		"device_fqdn":      "db." + tailnet.Domain + ".",
		"device_ips":       fmt.Sprintf("[%q,%q]", a.Node4, a.Node6),
		"tailscale_capver": strconv.Itoa(int(tailcfg.CurrentCapabilityVersion)),
		"pod_uid":          uidOf(pod),
		"https_endpoint":   "no-https",
	} {
		s.waitState(t, key, want)
	}

	a.Stop(t)
	next := s.run(t, "--hostname", "db")
	s.call(a.Node4, 5432).want(t, "db")
	s.waitState(t, "pod_uid", uidOf(next.Pod))
}

func TestStateDirTakesThePlaceOfTheSecret(t *testing.T) {
	s := newDatabaseSite(t)
	pod := s.newPodWithDir(t)
	pod.Env = append(pod.Env, "TS_KUBE_SECRET="+stateSecret)
	pod.Run(t)
	s.waitService(t, "db")
	lab.Must(t, "the requests for Secrets", differs(s.asked(t, func(r request) bool { return r.ObjectRef.Resource == "secrets" }), nil))
}

func TestOrderedCertificateIsKeptInTheSecret(t *testing.T) {
	const fqdn = "shop." + tailnet.Domain
	s := newSiteWith(t, sharedCluster, tailnet.Options{}, watching("ingress/web"))
	s.addService(t, "app", 8080, plain)
	s.apply(t, ingress("web", "", "app", "tls: [{hosts: [shop]}]"))
	pebble := s.Pebble(t, 90*24*time.Hour)
	for range 2 {
		pod := s.newPod(t)
		pebble.Serve(t, pod)
		a := s.reach(t, pod.Start(t))
		s.waitState(t, "https_endpoint", fqdn)
		s.waitIngress(t, "web", a, 443)
		s.call(a.Node4, 443).named(fqdn).trusting(pebble.Roots).want(t, "app")
		a.Stop(t)
	}
	lab.Must(t, "the orders of two pods", differs(pebble.Orders(), 1))
	state := s.state(t)
	wantText(t, "the stored certificate", state[fqdn+".crt"], "CERTIFICATE")
	wantText(t, "its key", state[fqdn+".key"], "PRIVATE KEY")
	wantText(t, "the account's key", state["acme-account.key.pem"], "PRIVATE KEY")

	// With the certificate gone and no issuer, what the last pod wrote is untrue.
	s.patch(t, secrets, stateSecret, fmt.Sprintf("data: {%s.crt: null, %[1]s.key: null}", fqdn))
	pod := s.newPod(t)
	pod.Env = append(pod.Env, "TS_DEBUG_ACME_DIRECTORY_URL=https://127.0.0.1:1/dir")
	waitJoined(t, pod.Start(t))
	if got := s.state(t)["https_endpoint"]; got == fqdn {
		t.Errorf("https_endpoint is still %s", got)
	}
	s.waitNoAddress(t, "web")
}

func TestKillDuringTheFirstLoginLeavesStateThatStarts(t *testing.T) {
	const moments = 10
	s := newDatabaseSite(t)
	pod := s.newPod(t)
	start := time.Now()
	a := pod.Run(t)
	login := time.Since(start)
	a.Kill(t)

	for i := 1; i <= moments; i++ {
		s.delete(t, secrets, stateSecret)
		victim := launch(t, pod, "run")
		time.Sleep(login * time.Duration(i) / moments)
		victim.Kill(t)
		s.wantStart(t, pod)
	}
}

// A kill by the clock can miss a short-lived state. This test starts from every one.
func TestEveryVersionOfTheSecretStarts(t *testing.T) {
	s := newDatabaseSite(t)
	changes, err := s.resource(secrets).Watch(t.Context(), metav1.ListOptions{ResourceVersion: "0"})
	lab.Must(t, "watch Secrets", err)
	defer changes.Stop()
	pod := s.newPod(t)
	pod.Run(t).Stop(t)
	last := get[corev1.Secret](t, s.scope, secrets, stateSecret).ResourceVersion

	for _, version := range versionsUpTo(t, changes, last) {
		s.delete(t, secrets, stateSecret)
		version.SetResourceVersion("")
		_, err := s.resource(secrets).Create(t.Context(), version, metav1.CreateOptions{})
		lab.Must(t, "restore the Secret", err)
		s.wantStart(t, pod)
	}
}

func versionsUpTo(t *testing.T, changes watch.Interface, last string) (versions []*unstructured.Unstructured) {
	t.Helper()
	for change := range changes.ResultChan() {
		o, ok := change.Object.(*unstructured.Unstructured)
		if !ok {
			t.Fatalf("the watch reports %v", change.Object)
		}
		if versions = append(versions, o); o.GetResourceVersion() == last {
			return versions
		}
	}
	t.Fatalf("the watch ended before version %s", last)
	return nil
}

// wantStart expects the appliance to get ready, at the address in the Secret if there is one.
func (s *site) wantStart(t *testing.T, pod *lab.Pod) {
	t.Helper()
	var recorded string
	if o, err := s.resource(secrets).Get(t.Context(), stateSecret, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		lab.Must(t, "get the Secret", err)
		recorded = string(convert[corev1.Secret](t, o).Data["device_ips"])
	}
	a := pod.Run(t)
	if recorded != "" {
		wantText(t, "device_ips before the start", recorded, strconv.Quote(a.Node4.String()))
	}
	a.Kill(t)
}

func TestDisplacedPodStops(t *testing.T) {
	s := newDatabaseSite(t)
	first := s.newPod(t).Run(t)
	second := s.newPod(t).Run(t)
	first.WantExit(t, 1)
	wantText(t, "the displaced pod's log", first.Stderr.String(), "another pod")

	// The kubelet restarts its container.
	launch(t, first.Pod, "run").WantExit(t, 1)
	lab.Must(t, "pod_uid", differs(s.state(t)["pod_uid"], uidOf(second.Pod)))
	s.reach(t, second)
	s.call(first.Node4, 5432).want(t, "db")
}

func TestDeletedSecretIsRestored(t *testing.T) {
	s := newDatabaseSite(t)
	a := s.newPod(t).Run(t)
	s.delete(t, secrets, stateSecret)
	lab.WaitFor(t, "the Secret to be back", func() error {
		_, err := s.resource(secrets).Get(t.Context(), stateSecret, metav1.GetOptions{})
		return err
	})
	s.waitState(t, "pod_uid", uidOf(a.Pod))
	a.Kill(t)
	lab.Must(t, "the next pod's address", differs(s.newPod(t).Run(t).Node4.String(), a.Node4.String()))
}

func TestSecretThatCannotBeWrittenIsReported(t *testing.T) {
	s := newDatabaseSite(t)
	s.apply(t, "{apiVersion: v1, kind: Secret, metadata: {name: "+stateSecret+"}, immutable: true}")
	a := s.newPod(t).Start(t)
	a.WaitProblem(t, exposure.StateNotSaved)
	wantReadyz(t, a, http.StatusServiceUnavailable, string(exposure.StateNotSaved))
	lab.Must(t, "the nodes that joined with nowhere to keep a key", differs(s.Tailnet.Control.NumNodes(), 0))

	s.delete(t, secrets, stateSecret)
	a.WaitReady(t)
	s.waitState(t, "pod_uid", uidOf(a.Pod))
}
