//go:build linux

package kube

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func TestATypoInTheGroupKeepsItsService(t *testing.T) {
	g := newGroup(t)
	g.flags = append(g.flags, "--forget-after=2s")
	typo, gone := g.addDB(t, "typo"), g.addDB(t, "gone")
	r := g.start(t)
	g.waitAdverts(t, r, typo, gone)
	g.waitServices(t, typo, gone)

	g.annotateService(t, "typo", "tailscale.com/proxy-group: egde")
	r.WaitStatus(t, "why the Service is kept", func(s exposure.Status) bool {
		return slices.ContainsFunc(s.Problems, func(p exposure.Problem) bool {
			return p.Reason == exposure.ServiceKept && strings.Contains(p.Message, "typo is still there")
		})
	})
	began := time.Now()
	g.delete(t, services, "gone")
	g.waitServices(t, typo)
	if took := time.Since(began); took < 2*time.Second {
		t.Errorf("the deleted object's Service went after %v", took)
	}
	g.annotateService(t, "typo", inGroup)
	g.waitAdverts(t, r, typo)
	waitCured(t, r.Appliance, exposure.ServiceKept)
	lab.Must(t, "the writes to the Service that is kept", differs(len(g.writesTo(typo)), 1))
}

func TestCleanupLeavesWhatOnlyHasOurNames(t *testing.T) {
	g := newGroup(t)
	g.allowShared(t, "delete, get, list, watch, patch, create")
	theirs := []string{accounts[0], sharedSecret, groupName + "-certs-0"}
	versions := map[string]string{}
	for _, name := range theirs {
		g.apply(t, fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: %s}, stringData: {password: theirs, tls.crt: theirs}}", name))
		versions[name] = get[corev1.Secret](t, g.scope, secrets, name).ResourceVersion
	}
	g.apply(t, "{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: "+groupName+"}, spec: {holderIdentity: theirs}}")
	pod, _ := g.replicaPod(t)
	launch(t, pod, "cleanup").WantExit(t, 0)
	for name, version := range versions {
		lab.Must(t, "the version of "+name, differs(get[corev1.Secret](t, g.scope, secrets, name).ResourceVersion, version))
	}
	_, err := g.resource(leases).Get(t.Context(), groupName, metav1.GetOptions{})
	lab.Must(t, "get the Lease", err)

	// A replica adds its keys to the Secrets, and only those are taken out again.
	a := waitJoined(t, pod.Start(t, briefDrain, briefHandover))
	a.WaitReady(t)
	a.Stop(t)
	launch(t, pod, "cleanup").WantExit(t, 0)
	for _, name := range theirs {
		keys := slices.Sorted(maps.Keys(get[corev1.Secret](t, g.scope, secrets, name).Data))
		lab.Must(t, "the keys of "+name, differs(keys, []string{"password", "tls.crt"}))
	}
}
