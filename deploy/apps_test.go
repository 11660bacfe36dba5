package deploy

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// apps has a node for each Ingress.
const apps = `
watch: [ingress]
nodePerObject: true
cleanup: {enabled: true}
`

func TestPodsThatShareAppsHaveNoIdentity(t *testing.T) {
	const limits = " --max-nodes=200 --forget-after=24h --handover-delay=20s --drain-timeout=25s"
	for _, test := range []struct{ values, shared, own string }{
		// The Secret is the one that the StatefulSet's pod had.
		{"", "--lease=tsappliance --state-secret=tsappliance-0", ""},
		{"replicas: 3", "--lease=tsappliance --state-secret=tsappliance-0", ""},
		{"replicas: 3\nstateSecret: s", "--lease=tsappliance --state-secret=s", ""},
		{"replicas: 3\nproxyGroup: edge\nhostname: home", "--proxy-group=edge --lease=edge --state-secret=tsappliance-0", " --hostname=home"},
	} {
		objects, shared := render(t, "tsappliance", apps+test.values), " --watch=ingress --node-per-object "+test.shared
		if diff := cmp.Diff("run"+shared+test.own+limits, objects["Deployment/tsappliance"].args()); diff != "" {
			t.Errorf("the arguments with %q (-want +got):\n%s", test.values, diff)
		}
		if slices.Contains(objects["Deployment/tsappliance"].pod(), "containers.env.name=POD_ORDINAL") {
			t.Errorf("with %q the pod has an ordinal", test.values)
		}
		const pods = "app.kubernetes.io/component=appliance,app.kubernetes.io/instance=tsappliance,app.kubernetes.io/name=tsappliance"
		hook := objects["Job/tsappliance-cleanup"]
		hook.wantSpec(t, map[string]string{"completions": ""})
		if diff := cmp.Diff("cleanup"+shared+" --wait-for-pod="+pods, hook.args()); diff != "" {
			t.Errorf("the hook's arguments with %q (-want +got):\n%s", test.values, diff)
		}
	}
}

func TestARolloutOfAppsStartsTheNewPodFirst(t *testing.T) {
	for _, test := range []struct{ values, unavailable, grace, budget string }{
		{"", "0", "55", ""},
		{"replicas: 3", "0", "55", "1"},
		{"handoverSeconds: 40\ndrainSeconds: 1", "0", "51", ""},
		{"handoverSeconds: null", "0", "55", ""},
		{"direct: {via: hostNetwork}", "1", "55", ""},
	} {
		objects := render(t, "tsappliance", apps+"priorityClassName: high\n"+test.values)
		workload := objects["Deployment/tsappliance"]
		workload.wantSpec(t, map[string]string{"minReadySeconds": "5", "updateStrategy": ""})
		strategy := workload.Spec.Rest["strategy"]
		wantLines(t, "with "+test.values+" the Deployment", append(flatten("", &strategy), workload.pod()...),
			"type=RollingUpdate", "rollingUpdate.maxSurge=1", "rollingUpdate.maxUnavailable="+test.unavailable,
			"terminationGracePeriodSeconds="+test.grace, "priorityClassName=high",
			"containers.ports.name=replica", "containers.ports.containerPort=9003", "containers.env.name=POD_IP",
			"affinity.podAntiAffinity.preferredDuringSchedulingIgnoredDuringExecution.podAffinityTerm.topologyKey=kubernetes.io/hostname",
			"topologySpreadConstraints.topologyKey=topology.kubernetes.io/zone")
		objects["PodDisruptionBudget/tsappliance"].wantSpec(t, map[string]string{"maxUnavailable": test.budget})
	}
}

// So kubectl scale is as good as an upgrade, and neither replaces the first pod.
func TestASecondPodForAppsChangesNeitherPodNorRole(t *testing.T) {
	one, two := render(t, "tsappliance", apps), render(t, "tsappliance", apps+"replicas: 2")
	if diff := cmp.Diff(one["Deployment/tsappliance"].pod(), two["Deployment/tsappliance"].pod()); diff != "" {
		t.Errorf("the pod (-one +two):\n%s", diff)
	}
	for _, role := range []string{"Role/tsappliance", "Role/tsappliance-cleanup"} {
		if diff := cmp.Diff(one[role].rules(), two[role].rules()); diff != "" {
			t.Errorf("%s (-one +two):\n%s", role, diff)
		}
	}
}

func TestTheRightsToShareApps(t *testing.T) {
	const (
		leases  = "[coordination.k8s.io] [leases] [] [get list watch create update delete]"
		secrets = "[] [secrets] [] [get patch create delete]"
	)
	withGroup := func(name string) []string {
		return []string{
			leases, "[coordination.k8s.io] [leases] [" + name + "] [get list watch patch create]", secrets,
			"[] [secrets] [tsappliance-0 " + name + "-placement " + sharedSecrets(name) + "] [get list watch patch create]",
		}
	}
	for _, test := range []struct {
		values, role string
		want         []string
	}{
		{"", "Role/tsappliance", []string{leases, secrets, "[] [secrets] [tsappliance-0 tsappliance-placement] [get list watch patch create]"}},
		{"stateSecret: s", "Role/tsappliance-cleanup", []string{
			"[] [pods] [] [list]", leases, secrets, "[] [secrets] [s tsappliance-placement] [get list watch patch create delete]",
		}},
		{"proxyGroup: edge", "Role/tsappliance", withGroup("edge")},
		{"extraArgs: [--proxy-group=edge]", "Role/tsappliance", withGroup("tsappliance")},
		{"namespaces: [blog]", "Role/shop:tsappliance", []string{}},
	} {
		got := slices.DeleteFunc(render(t, "tsappliance", apps+test.values)[test.role].rules(), func(rule string) bool {
			return !slices.Contains([]string{"[leases]", "[secrets]", "[pods]"}, strings.Fields(rule)[1])
		})
		if diff := cmp.Diff(test.want, got); diff != "" {
			t.Errorf("%s with %q (-want +got):\n%s", test.role, test.values, diff)
		}
	}
}

func TestAppsThatCannotMoveKeepASinglePod(t *testing.T) {
	for values, kind := range map[string]string{
		"watch: [ingress], ephemeral: true":                      "Deployment",
		"watch: [ingress, egress]":                               "StatefulSet",
		"watch: [ingress], extraArgs: [--watch, egress]":         "StatefulSet",
		"watch: [ingress], extraArgs: ['--egress=1=db:1']":       "StatefulSet",
		"watch: [ingress], extraArgs: [--egress-udp, '1=db:1']":  "StatefulSet",
		"watch: [ingress], extraArgs: [--egress-dns=53]":         "StatefulSet",
		"watch: [ingress], extraArgs: [--socks5, '1080']":        "StatefulSet",
		"watch: [ingress], extraArgs: [--http-proxy=1080]":       "StatefulSet",
		"watch: [ingress], extraArgs: [--funnel, --socket=/tmp]": "StatefulSet",
	} {
		workload := render(t, "tsappliance", "{nodePerObject: true, "+values+"}")[kind+"/tsappliance"]
		workload.wantSpec(t, map[string]string{"replicas": "1", "minReadySeconds": ""})
		if strings.Contains(workload.args(), "--lease") {
			t.Errorf("with %s the pod runs %s", values, workload.args())
		}
	}
	// These only begin like one of those flags.
	workload := render(t, "tsappliance", apps+"extraArgs: ['--http=80=http://web', --watch=ingress/egress]")["Deployment/tsappliance"]
	workload.wantSpec(t, map[string]string{"minReadySeconds": "5"})
}

func TestThePodOfALostMachineIsSoonReplaced(t *testing.T) {
	const (
		unreachable = "effect=NoExecute key=node.kubernetes.io/unreachable operator=Exists tolerationSeconds=30"
		notReady    = "effect=NoExecute key=node.kubernetes.io/not-ready operator=Exists tolerationSeconds=30"
	)
	tolerations := func(o object) string {
		var fields []string
		for _, line := range flatten("", &o.Spec.Template.Spec) {
			if field, ok := strings.CutPrefix(line, "tolerations."); ok {
				fields = append(fields, field)
			}
		}
		return strings.Join(fields, " ")
	}
	for _, test := range []struct{ values, own, added string }{
		{"null", "", unreachable + " " + notReady},
		{"[{key: edge}]", "key=edge", unreachable + " " + notReady},
		{"[{effect: NoSchedule, operator: Exists}]", "effect=NoSchedule operator=Exists", unreachable + " " + notReady},
		{"[{key: node.kubernetes.io/unreachable, tolerationSeconds: 5}]", "key=node.kubernetes.io/unreachable tolerationSeconds=5", notReady},
		{"[{operator: Exists}]", "operator=Exists", ""},
	} {
		objects := render(t, "tsappliance", apps+"tolerations: "+test.values)
		if got, want := tolerations(objects["Deployment/tsappliance"]), strings.TrimSpace(test.own+" "+test.added); got != want {
			t.Errorf("with %s the pod tolerates %q, want %q", test.values, got, want)
		}
		if got := tolerations(objects["Job/tsappliance-cleanup"]); got != test.own {
			t.Errorf("with %s the hook tolerates %q, want %q", test.values, got, test.own)
		}
	}
}
