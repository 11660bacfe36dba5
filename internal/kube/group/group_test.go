package group

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/pki"
)

var testVIP = exposure.VIP{Addr: netip.MustParseAddr("10.99.0.1")}

// newIdleGroup returns a Group that does not run, so what it posts stays posted.
func newIdleGroup(t *testing.T) *Group {
	t.Helper()
	client, err := kube.NewClient(new(rest.Config), []string{"shop"}, kube.Pod{Name: "web-0"})
	if err != nil {
		t.Fatal(err)
	}
	g, err := New(client, "edge", zap.NewNop())
	if err != nil {
		t.Fatal(err)
	}
	return g
}

// show does what the watch would.
func (s *sharedSecret) show(data map[string][]byte) {
	fields, _ := runtime.DefaultUnstructuredConverter.ToUnstructured(&corev1.Secret{Data: data})
	_ = s.Feed.Replace([]any{&unstructured.Unstructured{Object: fields}}, "")
}

func servesAt(t *testing.T, at time.Time) []byte {
	t.Helper()
	text, err := json.Marshal(serves{at, map[exposure.VIP][]netip.Addr{testVIP: {testVIP.Addr}}})
	if err != nil {
		t.Fatal(err)
	}
	return text
}

func servingReport(vip exposure.VIP) exposure.Report {
	plan := &exposure.Plan{VIPs: make([]exposure.PlannedSite, 1)}
	plan.VIPs[0].VIP, plan.VIPs[0].Addrs, plan.VIPs[0].State = vip, []netip.Addr{vip.Addr}, exposure.VIPTaking
	return exposure.Report{Plan: plan}
}

func TestAnotherReplicasClockDoesNotMatter(t *testing.T) {
	const other = keyServes + "web-1"
	for _, skew := range []time.Duration{-time.Hour, 0, time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			g := newIdleGroup(t)
			want := func(when string, alive bool) {
				t.Helper()
				_, served := g.Shared().Served[testVIP]
				g.state(servingReport(exposure.VIP{Addr: testVIP.Addr.Next()}))
				if _, removed := g.shared.posted[other]; served != alive || removed == alive {
					t.Fatalf("with a skew of %v, %s: served is %t and removed is %t", skew, when, served, removed)
				}
			}
			for range 10 {
				g.shared.show(map[string][]byte{other: servesAt(t, time.Now().Add(skew))})
				want("while it repeats itself", true)
				time.Sleep(restateAfter)
			}
			time.Sleep(forgetAfter)
			want("once it is silent", false)
		})
	}
}

// A pod keeps its name when it moves to a node with another clock.
func TestAnEarlierPodsClockDoesNotMatter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newIdleGroup(t)
		g.shared.show(map[string][]byte{g.self: servesAt(t, time.Now().Add(time.Hour))})
		g.state(servingReport(testVIP))
		time.Sleep(restateAfter)
		g.state(servingReport(testVIP))
		if g.shared.posted[g.self] == nil {
			t.Error("the replica does not repeat what it serves, so the others would forget it")
		}
	})
}

func TestLeaderWithAFastClockKeepsWantedCertificates(t *testing.T) {
	const name = "shop.example.ts.net"
	ca, err := pki.NewAuthority("test")
	if err != nil {
		t.Fatal(err)
	}
	cert, err := ca.Issue(time.Now().AddDate(0, 0, -2), name)
	if err != nil {
		t.Fatal(err)
	}
	g := newIdleGroup(t)
	g.lease.candidate, g.lease.renewed = true, time.Now()
	g.shard(name).show(map[string][]byte{name + ".crt": cert.CertPEM, name + ".key": cert.KeyPEM})
	for _, test := range []struct {
		wanted  []string
		due     []exposure.ServiceName
		removed int
	}{{[]string{name}, []exposure.ServiceName{"svc:shop"}, 0}, {nil, nil, 0}, {nil, []exposure.ServiceName{"svc:shop"}, 2}} {
		g.ShareMissing(nil, test.due)
		g.Certificates()
		g.prune(test.wanted)
		if got := len(g.shard(name).posted); got != test.removed {
			t.Errorf("with %v wanted, %d keys are removed, want %d", test.wanted, got, test.removed)
		}
	}
}

func TestAGroupPrintsNoKey(t *testing.T) {
	g := newIdleGroup(t)
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%d"} {
		if got := fmt.Sprintf(verb, g); got != "[group of replicas]" {
			t.Errorf("%s gives %s", verb, got)
		}
	}
}
