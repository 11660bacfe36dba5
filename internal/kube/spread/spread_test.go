package spread

import (
	"errors"
	"strings"
	"testing"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/testing/kubestub"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestOnlyOneOfTwoWritesOfTheTableIsMade(t *testing.T) {
	server := kubestub.Start(t)
	first, second := New(server.Client("a", "shop"), "apps", zap.NewNop()), New(server.Client("b", "shop"), "apps", zap.NewNop())
	_, version, err := first.Read(t.Context())
	must(t, err)
	_, _, err = second.Read(t.Context())
	must(t, err)
	next, err := first.Write(t.Context(), placement.Table{ID: "first"}, version)
	must(t, err)
	if _, err := second.Write(t.Context(), placement.Table{ID: "second"}, version); !errors.Is(err, placement.ErrChanged) {
		t.Fatalf("the second write: %v", err)
	}
	table, version, err := second.Read(t.Context())
	if err != nil || table.ID != "first" || version != next || string(second.certificate) != string(first.certificate) {
		t.Errorf("the loser reads %v at %s, %v, or keeps a certificate of its own", table, version, err)
	}

	must(t, first.Dissolve(t.Context()))
	if server.Get(first.ref, new(corev1.Secret)) {
		t.Error("the Secret outlasts the clean-up")
	}
}

func TestARefusalNamesTheMissingRight(t *testing.T) {
	server := kubestub.Start(t)
	server.Admit(kubestub.Request.Forbidden)
	s := New(server.Client("a", "shop"), "apps", zap.NewNop())
	problems := s.Problems(s.Renew(t.Context(), placement.Member{Contact: placement.Contact{Pod: "a.1"}}))
	if len(problems) != 1 || problems[0].Reason != exposure.MissingPermission || !strings.Contains(problems[0].Cure, "resources: [leases]") {
		t.Errorf("the Problems are %v", problems)
	}
}

func TestAPodKeepsItsIDOnlyWithItsUID(t *testing.T) {
	s := New(kubestub.Start(t).Client("a", "shop"), strings.Repeat("n", 63), zap.NewNop())
	for _, name := range []string{"", "apps-0", "a.b", strings.Repeat("a-", 126) + "a"} {
		pod := kube.Pod{Name: name, UID: "one"}
		id := IDOf(pod)
		if problems := validation.IsDNS1123Subdomain(s.leaseOf(id).Name); len(problems) > 0 || len(name) < 64 && name != "" && id.Name() != name {
			t.Errorf("%q has the ID %q: %v", name, id, problems)
		}
		unknown := IDOf(kube.Pod{Name: name})
		if id != IDOf(pod) || id == IDOf(kube.Pod{Name: name, UID: "two"}) || unknown == IDOf(kube.Pod{Name: name}) {
			t.Errorf("%q: the ID does not follow the UID", name)
		}
	}
}
