//go:build linux

package kube

import (
	"fmt"
	"hash/crc32"
	"net/http"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func TestSpoiledTLSSecretKeepsTheLastGoodPair(t *testing.T) {
	s := newSite(t, values{Watch: []string{"ingress/web"}, TLSSecrets: []string{"cert"}})
	s.addService(t, "app", 8080, plain)
	s.apply(t, secureIngress("web", "app"))
	s.putCertificate(t)
	otherKey := get[corev1.Secret](t, s.scope, secrets, "cert").Data["tls.key"]
	roots := s.putCertificate(t)
	a := s.run(t)
	web := s.call(a.Node4, 443).named(ownHost)

	for _, edit := range []string{"tls.crt: garbage", `tls.crt: "", tls.key: ""`, fmt.Sprintf("tls.key: %q", otherKey)} {
		s.patch(t, secrets, "cert", "stringData: {"+edit+"}")
		wantText(t, "the Problem", a.WaitProblem(t, exposure.ReloadFailed).String(), "spec.tls[0].secretName", `"cert"`, "last good pair")
		web.trusting(roots).want(t, "app")
		wantReadyz(t, a, http.StatusOK)
		s.waitIngress(t, "web", a, 443)
		lab.WaitFor(t, "an Event", func() error { return differs(len(s.eventsOf(t, "web", exposure.ReloadFailed)) > 0, true) })

		roots = s.putCertificate(t)
		waitCured(t, a, exposure.ReloadFailed)
		web.trusting(roots).wait(t, "app")
	}

	// Deleting the Secret is how a certificate is withdrawn.
	s.delete(t, secrets, "cert")
	a.WaitProblem(t, exposure.CertificateMissing)
	web.trusting(roots).wantNoAnswer(t)
}

func TestNextPodRenewsAnEvent(t *testing.T) {
	s := newSite(t, watching("ingress/broken"))
	s.apply(t, ingress("broken", "broken.example.com", "absent", ""))
	a := s.newPod(t).Start(t)
	event := s.waitEvent(t, "broken", exposure.InvalidIngressBackend)
	a.Stop(t)
	s.patch(t, events, event.Name, `lastTimestamp: "2020-01-01T00:00:00Z"`)

	s.newPod(t).Start(t)
	lab.WaitFor(t, "the Event to be renewed", func() error {
		return differs(s.waitEvent(t, "broken", exposure.InvalidIngressBackend).LastTimestamp.Time.Before(event.LastTimestamp.Time), false)
	})
}

func TestRoleThatMayOnlyCreateEventsIsEnough(t *testing.T) {
	s := newSite(t, watching("ingress/broken"))
	s.apply(t, ingress("broken", "broken.example.com", "absent", ""), "{apiVersion: v1, kind: ServiceAccount, metadata: {name: old}}")
	s.grant(t, "old", "old", `
  {apiGroups: [""], resources: [events], verbs: [create]},
  {apiGroups: ["", networking.k8s.io, discovery.k8s.io], resources: [secrets, services, endpointslices, ingresses, ingresses/status],
   verbs: [get, list, watch, create, patch]}`)
	a := s.newPodAs(t, "old").Start(t)
	s.waitEvent(t, "broken", exposure.InvalidIngressBackend)
	a.Stop(t)

	a = waitJoined(t, s.newPodAs(t, "old").Start(t))
	lab.WaitFor(t, "a renewal to be refused", func() error {
		refused := s.requests(t, s.user("old"), func(r request) bool { return r.ResponseStatus.Code == http.StatusForbidden })
		return differs(len(refused) > 0, true)
	})
	s.apply(t, ingress("broken", "broken.example.com", "missing", ""))
	lab.WaitFor(t, "the next Event", func() error { return differs(len(s.eventsOf(t, "broken", exposure.InvalidIngressBackend)), 2) })
	for _, p := range a.Status(t).Problems {
		if p.Reason == exposure.MissingPermission {
			t.Errorf("the pod has the Problem %v", p)
		}
	}
}

func TestLastCertificateOfASecretExpires(t *testing.T) {
	const host = "gone.example.ts.net"
	shard := fmt.Sprint(groupName, "-certs-", crc32.ChecksumIEEE([]byte(host))%8)
	g := newGroup(t)
	g.addDB(t, "db")
	leader, follower := g.startPair(t)
	ca, err := pki.NewAuthority("web")
	lab.Must(t, "make an authority", err)
	put := func(expiry time.Time) {
		t.Helper()
		cert, err := ca.Issue(expiry, host)
		lab.Must(t, "issue a certificate", err)
		g.apply(t, fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: %s}, stringData: {%s.crt: %q, %[2]s.key: %[4]q}}",
			shard, host, cert.CertPEM, cert.KeyPEM))
	}
	waitKeys := func(want int) {
		t.Helper()
		lab.WaitFor(t, "the keys of "+shard, func() error {
			secret, err := g.resource(secrets).Get(t.Context(), shard, metav1.GetOptions{})
			if err != nil {
				return err
			}
			return differs(len(convert[corev1.Secret](t, secret).Data), want)
		})
	}
	settle := func() (writes int) {
		t.Helper()
		since := time.Now()
		lab.WaitFor(t, "the writes to end", func() error {
			now := 0
			for _, r := range []*replica{leader, follower} {
				now += len(g.requests(t, g.user(r.account), func(r request) bool { return r.isWrite() && r.ObjectRef.Name == shard }))
			}
			if now != writes {
				writes, since = now, time.Now()
			}
			if time.Since(since) < time.Second {
				return fmt.Errorf("there have been %d", writes)
			}
			return nil
		})
		return writes
	}

	put(time.Now().AddDate(0, 0, -2))
	waitKeys(0)
	if writes := settle(); writes > 4 {
		t.Errorf("removing one certificate took %d writes", writes)
	}
	waitKeys(0)

	// What is lost in any other way is still put back.
	put(time.Now().AddDate(0, 0, 30))
	settle()
	g.delete(t, secrets, shard)
	waitKeys(2)
	g.patch(t, secrets, shard, "data: null")
	waitKeys(2)
}
