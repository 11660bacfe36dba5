package lifecycle

import (
	"slices"
	"testing"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/kube/secrets"
	"github.com/tsappliance/tsappliance/internal/testing/kubestub"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func named(kind kube.Kind, namespace, name string) kube.Ref {
	return kube.Ref{Kind: kind, Namespace: namespace, Name: name}
}

func TestWhichPodsAreWaitedFor(t *testing.T) {
	t.Parallel()
	const deleted = `"deletionTimestamp": "2020-01-01T00:00:00Z", "deletionGracePeriodSeconds": 0`
	for name, c := range map[string]struct {
		selector, pod string
		fails         bool
	}{
		"running":               {"web-0", `{}`, true},
		"running, by its label": {"app=web", `{"metadata": {"labels": {"app": "web"}}}`, true},
		"another name":          {"web-1", `{}`, false},
		"another label":         {"app=web", `{"metadata": {"labels": {"app": "db"}}}`, false},
		"ended":                 {"web-0", `{"status": {"phase": "Failed"}}`, false},
		"past its grace period": {"web-0", `{"metadata": {` + deleted + `}}`, false},
	} {
		api := kubestub.Start(t)
		api.Put(named(kube.KindPod, "shop", "web-0"), c.pod)
		selector, err := ParsePodSelector(c.selector)
		must(t, err)
		err = AwaitPods(t.Context(), api.Client("cleanup", "shop"), []PodSelector{selector}, 0, zap.NewNop())
		if (err != nil) != c.fails {
			t.Errorf("%s: got %v", name, err)
		}
	}
	for _, text := range []string{"", "!app", "Web 0"} {
		if _, err := ParsePodSelector(text); err == nil {
			t.Errorf("%q selects pods", text)
		}
	}
}

func TestARoleIsLeftToFollowItsBinding(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	for _, namespace := range []string{"home", "shop"} {
		api.Put(named(kube.KindRole, namespace, "edge"), `{}`)
		api.Put(named(kube.KindRoleBinding, namespace, "edge"), `{}`)
	}
	var binding, role metav1.PartialObjectMetadata
	api.Admit(func(r kubestub.Request) error { // the binding is what allows it
		if !api.Get(named(kube.KindRoleBinding, r.Namespace, "edge"), new(metav1.PartialObjectMetadata)) {
			return r.Forbidden()
		}
		return nil
	})
	api.Get(named(kube.KindRoleBinding, "shop", "edge"), &binding)
	must(t, DeleteRole(t.Context(), api.Client("cleanup", "home", "gone", "shop"), "edge"))
	api.Get(named(kube.KindRole, "shop", "edge"), &role)
	if owners := role.OwnerReferences; len(owners) != 1 || owners[0].UID != binding.UID {
		t.Errorf("the Role's owners are %v", owners)
	}
	if api.Get(named(kube.KindRoleBinding, "shop", "edge"), &binding) || !api.Get(named(kube.KindRoleBinding, "home", "edge"), &binding) {
		t.Error("the wrong binding is left")
	}
}

func TestAProxysIdentityIsCopiedBeforeItsObjectIsReleased(t *testing.T) {
	t.Parallel()
	api, service := kubestub.Start(t), named(kube.KindService, "shop", "db")
	api.Put(service, `{
		"metadata": {"finalizers": ["example.com/other", "tailscale.com/finalizer"], "annotations": {"tailscale.com/expose": "true"}},
		"spec": {"clusterIP": "10.0.0.7", "ports": [{"port": 5432}]}}`)
	const metadata = `"metadata": {"labels": {"tailscale.com/managed": "true", "tailscale.com/parent-resource": "db",
		"tailscale.com/parent-resource-ns": "shop", "tailscale.com/parent-resource-type": "svc"}}`
	api.Put(named(kube.KindSecret, "tailscale", "ts-db-0"), `{`+metadata+`,
		"data": {"_machinekey": "eA==", "_current-profile": "cHJvZmlsZS0x", "profile-1": "eA==", "authkey": "eA=="}}`)
	api.Put(named(kube.KindStatefulSet, "tailscale", "ts-db"), `{`+metadata+`}`)
	api.Put(named(kube.KindPod, "tailscale", "operator-1"), `{"metadata": {"labels": {"app": "operator"}}}`)
	client := api.Client("migrate", "edge")
	opts := MigrateOptions{OperatorNamespace: "tailscale", State: secrets.NewState(client, "state", zap.NewNop()), Classes: []string{"tailscale"}}

	survey, err := SurveyOperator(t.Context(), client, opts)
	must(t, err)
	if len(survey.Steps) != 1 || survey.Steps[0].Stays != "" || survey.Steps[0].Done || api.Count("patch") > 0 {
		t.Fatalf("the survey has the steps %v, after %d writes", survey.Steps, api.Count("patch"))
	}
	if want := []string{"statefulset/ts-db", "pod/operator-1"}; !slices.Equal(survey.Running, want) {
		t.Errorf("%v must stop first, want %v", survey.Running, want)
	}
	finalizers := func() []string {
		var object metav1.PartialObjectMetadata
		api.Get(service, &object)
		return object.Finalizers
	}
	step := survey.Steps[0]
	api.Admit(func(r kubestub.Request) error {
		if r.Kind == kube.KindSecret {
			return r.Forbidden()
		}
		return nil
	})
	if err := step.Apply(t.Context(), client); err == nil || len(finalizers()) != 2 {
		t.Errorf("with no copy made, the finalizers are %v: %v", finalizers(), err)
	}
	api.Admit(nil)
	must(t, step.Apply(t.Context(), client))
	var copied corev1.Secret
	api.Get(step.To, &copied)
	if !secrets.HasIdentity(&copied) || copied.Data["authkey"] != nil || !slices.Equal(finalizers(), []string{"example.com/other"}) {
		t.Errorf("the copy has %q, and the finalizers are %v", copied.Data, finalizers())
	}
}
