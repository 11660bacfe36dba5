package deploy

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// group is a proxy group in two namespaces, of which shop is the release's.
const group = `
proxyGroup: edge
replicas: 3
namespaces: [blog, shop]
`

func sharedSecrets(lease string) string {
	names := lease + "-shared"
	for shard := range 8 {
		names += fmt.Sprintf(" %s-certs-%d", lease, shard)
	}
	return names
}

// args returns a workload's arguments in order, separated by spaces.
func (o object) args() string {
	var args []string
	for _, line := range flatten("", &o.Spec.Template.Spec) {
		if arg, ok := strings.CutPrefix(line, "containers.args="); ok {
			args = append(args, arg)
		}
	}
	return strings.Join(args, " ")
}

// wantSpec compares single fields of an object's spec. One that is absent reads as "".
func (o object) wantSpec(t *testing.T, want map[string]string) {
	t.Helper()
	for field, value := range want {
		if got := o.Spec.Rest[field].Value; got != value {
			t.Errorf("%s: spec.%s = %q, want %q", o.Kind, field, got, value)
		}
	}
}

func TestSharedAddressFlags(t *testing.T) {
	for values, want := range map[string]string{
		group: "--namespace=shop --namespace=blog --proxy-group=edge --lease=edge " +
			"--state-secret=tsappliance-$(POD_ORDINAL) --hostname=tsappliance-$(POD_ORDINAL) --handover-delay=20s",
		`{watch: [service], vips: [10.99.0.1, "fd00::1"], replicas: 2, hostname: db, ephemeral: true}`: "--watch=service " +
			"--vip=10.99.0.1 --vip=fd00::1 --lease=tsappliance --ephemeral --hostname=db-$(POD_ORDINAL)",
		`{watch: [service], service: "svc:db", hostname: db, stateSecret: s}`: "--watch=service " +
			"--service=svc:db --lease=tsappliance --state-secret=s --hostname=db --handover-delay=20s",
		`{watch: [service], annotatedVIPs: true}`: "--watch=service --lease=tsappliance --state-secret=tsappliance-0",
		`{watch: [service], namespaces: [shop]}`:  "--watch=service --state-secret=tsappliance-0",
	} {
		got := render(t, "tsappliance", values)["StatefulSet/tsappliance"].args()
		if diff := cmp.Diff("run "+want+" --drain-timeout=25s", got); diff != "" {
			t.Errorf("the arguments with %s (-want +got):\n%s", values, diff)
		}
	}
}

func TestReplicasAreReplacedOneAtATime(t *testing.T) {
	const plain = "watch: [service]\nreplicas: 3\nvips: [10.99.0.1]\n"
	for _, test := range []struct{ values, minReady, grace string }{
		{group, "20", "55"},
		{group + "ephemeral: true", "20", "55"},
		{group + "handoverSeconds: 40\ndrainSeconds: 1", "40", "51"},
		{group + "handoverSeconds: 0", "5", "35"},
		{group + "handoverSeconds: null", "20", "55"},
		{"{watch: [service], replicas: 3, service: 'svc:db'}", "20", "55"},
		{"{watch: [service], replicas: 3, annotatedVIPs: true, extraArgs: [--service, 'svc:db']}", "20", "55"},
		{plain, "5", "35"},
		{plain + "handoverSeconds: 40", "5", "35"},
	} {
		objects := render(t, "tsappliance", test.values)
		objects["StatefulSet/tsappliance"].wantSpec(t, map[string]string{"replicas": "3", "minReadySeconds": test.minReady})
		objects["PodDisruptionBudget/tsappliance"].wantSpec(t, map[string]string{"maxUnavailable": "1"})
		if !slices.Contains(objects["StatefulSet/tsappliance"].pod(), "terminationGracePeriodSeconds="+test.grace) {
			t.Errorf("with %s a replica does not get %s seconds to stop", test.values, test.grace)
		}
	}
}

// Scaling must change neither the kind nor a field that is immutable.
func TestOneReplicaCanBeScaledUp(t *testing.T) {
	for _, values := range []string{"{proxyGroup: edge, ephemeral: true}", "{proxyGroup: edge, ephemeral: true, replicas: 2}"} {
		render(t, "tsappliance", values)["StatefulSet/tsappliance"].wantSpec(t,
			map[string]string{"podManagementPolicy": "Parallel", "serviceName": "tsappliance"})
	}
}

func TestDisruptionBudget(t *testing.T) {
	for values, want := range map[string]string{
		"proxyGroup: edge": "", // it would protect nothing
		group + "podDisruptionBudget: {enabled: false}":      "",
		group + "podDisruptionBudget: {maxUnavailable: 50%}": "50%",
	} {
		render(t, "tsappliance", values)["PodDisruptionBudget/tsappliance"].wantSpec(t, map[string]string{"maxUnavailable": want})
	}
}

func TestSpreading(t *testing.T) {
	defaults := []string{"kubernetes.io/hostname", "topology.kubernetes.io/zone"}
	for values, want := range map[string][]string{
		"proxyGroup: edge": nil,
		group:              defaults,
		group + "affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1}]}}":           defaults,
		group + "affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: rack}]}}": {"rack"},
		group + "topologySpreadConstraints: [{topologyKey: rack}]":                                                     {"rack"},
	} {
		var keys []string
		for _, line := range render(t, "tsappliance", values)["StatefulSet/tsappliance"].pod() {
			if _, key, ok := strings.Cut(line, ".topologyKey="); ok {
				keys = append(keys, key)
			}
		}
		if !slices.Equal(keys, want) {
			t.Errorf("with %s the pods spread over %v, want %v", values, keys, want)
		}
	}
}

func TestFurtherNamespaceBindsTheHomeAccount(t *testing.T) {
	objects := render(t, "tsappliance", everything+group)
	for _, account := range []string{"tsappliance", "tsappliance-cleanup"} {
		role, binding := objects["Role/shop:"+account].Metadata, objects["RoleBinding/shop:"+account]
		if role.Namespace != "blog" || binding.Metadata.Namespace != "blog" || binding.RoleRef.Name != role.Name {
			t.Errorf("%+v binds %s, want both it and %+v in blog", binding.Metadata, binding.RoleRef.Name, role)
		}
		if diff := cmp.Diff([]metadata{{Name: account, Namespace: "shop"}}, binding.Subjects); diff != "" {
			t.Errorf("the subjects (-want +got):\n%s", diff)
		}
		// As a hook, it would stop the uninstall once its namespace is deleted.
		want := map[string]map[string]string{"tsappliance-cleanup": {"helm.sh/resource-policy": "keep"}}[account]
		for _, got := range []metadata{role, binding.Metadata} {
			if diff := cmp.Diff(want, got.Annotations); diff != "" {
				t.Errorf("the rights would not last as long as %s (-want +got):\n%s", account, diff)
			}
		}
	}
}

func TestCleanupCoversEveryReplica(t *testing.T) {
	for _, test := range []struct{ values, mode, completions, state string }{
		{"", "Indexed", "3", "--state-secret=tsappliance-$(JOB_COMPLETION_INDEX)"},
		{"ephemeral: true", "", "", "--ephemeral"},
	} {
		job := render(t, "tsappliance", group+"cleanup: {enabled: true}\n"+test.values)["Job/tsappliance-cleanup"]
		job.wantSpec(t, map[string]string{"completionMode": test.mode, "completions": test.completions})
		want := "cleanup --namespace=shop --namespace=blog --proxy-group=edge --lease=edge " + test.state +
			" --wait-for-pod=tsappliance-0 --wait-for-pod=tsappliance-1 --wait-for-pod=tsappliance-2 --delete-role=shop:tsappliance-cleanup"
		if got := job.args(); got != want {
			t.Errorf("the hook runs %q, want %q", got, want)
		}
	}
}
