package deploy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// everything turns on each optional object.
const everything = `
watch: [ingress, service/db, connector, connector.tailscale.com/office]
auth: {clientID: id, clientSecret: secret}
inCluster: {enabled: true}
cleanup: {enabled: true}
podMonitor: {enabled: true, interval: 30s}
`

// object has the fields that the tests look at, of any kind.
type object struct {
	Kind     string
	Metadata metadata
	Rules    []struct {
		APIGroups     []string `yaml:"apiGroups"`
		Resources     []string
		ResourceNames []string `yaml:"resourceNames"`
		Verbs         []string
	}
	RoleRef  metadata `yaml:"roleRef"`
	Subjects []metadata
	Spec     struct {
		Rest     map[string]yaml.Node `yaml:",inline"`
		Template struct {
			Metadata metadata
			Spec     yaml.Node
		}
	}
}

type metadata struct {
	Name, Namespace     string
	Labels, Annotations map[string]string
}

// rules returns a role's rules, one to a line.
func (o object) rules() (lines []string) {
	for _, r := range o.Rules {
		lines = append(lines, fmt.Sprint(r.APIGroups, r.Resources, r.ResourceNames, r.Verbs))
	}
	return lines
}

// pod returns a workload's pod spec as sorted lines of the form PATH=VALUE.
func (o object) pod() []string {
	return slices.Sorted(slices.Values(flatten("", &o.Spec.Template.Spec)))
}

func flatten(path string, node *yaml.Node) (lines []string) {
	switch node.Kind {
	case yaml.MappingNode:
		for pair := range slices.Chunk(node.Content, 2) {
			lines = append(lines, flatten(path+"."+pair[0].Value, pair[1])...)
		}
	case yaml.SequenceNode:
		for _, item := range node.Content {
			lines = append(lines, flatten(path, item)...)
		}
	default:
		lines = []string{strings.TrimPrefix(path, ".") + "=" + node.Value}
	}
	return lines
}

func helm(t *testing.T, values string, args ...string) ([]byte, error) {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), box.KubeProgram(t, "helm"), append(args, "--values=-")...)
	cmd.Env = []string{"HOME=" + t.TempDir()} // away from the user's clusters and plugins
	cmd.Stdin, cmd.Stderr = strings.NewReader(values), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%w\n%s%s", err, out, &stderr)
	}
	return out, err
}

// render returns a release's objects by KIND/NAME.
func render(t *testing.T, release, values string) map[string]object {
	t.Helper()
	out, err := helm(t, values, "template", release, "./chart", "--namespace=shop")
	lab.Must(t, "helm template", err)
	return parse(t, out)
}

func parse(t *testing.T, text []byte) map[string]object {
	t.Helper()
	objects := map[string]object{}
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var o object
		err := decoder.Decode(&o)
		if errors.Is(err, io.EOF) {
			return objects
		}
		lab.Must(t, "parse the manifests", err)
		objects[o.Kind+"/"+o.Metadata.Name] = o
	}
}

func TestLint(t *testing.T) {
	for _, values := range []string{everything, everything + group, apps + "replicas: 2", "{watch: [egress], egress: {dns: {enabled: true}}}"} {
		_, err := helm(t, values, "lint", "--strict", "./chart")
		lab.Must(t, "helm lint", err)
	}
}

func TestRefusals(t *testing.T) {
	for values, want := range map[string]string{
		`watch: []`:                                               "watch is empty",
		`watch: [pod/web]`:                                        "watch",
		`watch: [ingress/]`:                                       "watch",
		`watch: [connector.tailscale.com]`:                        "watch",
		`watch: [ingress], auth: {key: k}`:                        "key",
		`watch: [ingress], tags: [k8s]`:                           "tags",
		`watch: [ingress], hostname: a.b`:                         "hostname",
		`watch: [ingress], tlsSecrets: [""]`:                      "tlsSecrets",
		`watch: [ingress], controlURL: example.test`:              "controlURL",
		`watch: [ingress], auth: {clientID: id}`:                  "together",
		`watch: [ingress], auth: {authKey: k, existingSecret: s}`: "only one of",
		`watch: [ingress], ephemeral: true, stateSecret: s`:       "keeps no state",

		`watch: [ingress], auth: {audience: a}`:                                "together",
		`watch: [ingress], auth: {clientID: id, clientSecret: s, audience: a}`: "only one of",

		`kubeAPIProxy: {mode: auth}, egress: {acceptRoutes: true}`:      "no objects and no egress",
		`kubeAPIProxy: {mode: auth}, replicas: 2, annotatedVIPs: true`:  "no objects and no egress",
		`watch: [ingress], direct: {port: 5000}`:                        "direct.port has no effect",
		`kubeAPIProxy: {mode: "true"}`:                                  "mode",
		`kubeAPIProxy: {mode: auth}, watch: [ingress]`:                  "serves nothing else",
		`kubeAPIProxy: {mode: auth}, vips: [10.0.0.1]`:                  "set kubeAPIProxy.tlsSecret",
		`kubeAPIProxy: {mode: auth}, auth: {clientID: id, audience: a}`: "set tags",
		`watch: [ingress], kubeAPIProxy: {tlsSecret: s}`:                "set kubeAPIProxy.mode",

		`watch: [ingress], direct: {via: nodeport}`:                       "via",
		`watch: [ingress], direct: {nodePort: 30000}`:                     "are for a Service",
		`watch: [ingress], direct: {via: NodePort, loadBalancerClass: a}`: "is for a load balancer",
		`watch: [ingress], direct: {endpoints: [203.0.113.7]}`:            "endpoints",
		`watch: [egress], direct: {via: hostNetwork}`:                     "the node's own network",
		`watch: [ingress], nodePerObject: true, direct: {via: NodePort}`:  "a port of its own",

		`watch: [ingress], engine: ebpf`:                   "engine",
		`watch: [ingress], engine: kernel, firewall: pf`:   "firewall",
		`watch: [ingress], firewall: iptables`:             "set engine=kernel",
		`watch: [ingress], kernel: {privileged: true}`:     "set engine=kernel",
		`watch: [ingress], kernel: {ipv6Forwarding: true}`: "set engine=kernel",

		`watch: [ingress], nodePerObject: true, service: "svc:a"`:     "an address of its own",
		`watch: [ingress], nodePerObject: true, hostname: a`:          "for a single node",
		`watch: [ingress], nodePerObject: true, forgetAfter: 1d`:      "forgetAfter",
		`watch: [ingress], servicePerObject: true`:                    "set proxyGroup",
		`watch: [ingress/web], allNamespaces: true`:                   "a whole kind",
		`watch: [ingress], allNamespaces: true, namespaces: [a]`:      "has no effect",
		`watch: [ingress], ingressClass: {create: true, name: nginx}`: "add it to classes",

		`watch: [ingress], nodePerObject: true, replicas: 2, ephemeral: true`:             "unset ephemeral, or set replicas=1",
		`watch: [ingress, egress], nodePerObject: true, replicas: 2`:                      "egress in watch needs a node in every pod",
		`watch: [ingress], nodePerObject: true, replicas: 2, extraArgs: [-v, --socks5=1]`: "replicas: --socks5 in extraArgs needs",

		`watch: [egress], inCluster: {enabled: true}`:             "could take them",
		`watch: [egress, ingress], replicas: 2`:                   "need a shared address",
		`watch: [ingress], egress: {dns: {enabled: true}}`:        "add egress to watch",
		`watch: [egress], proxyGroup: a, egress: {proxyGroup: b}`: "one release for each",
		`watch: [egress], namespaceSelector: "team in (a)"`:       "say here who may call",

		`watch: [ingress], replicas: 2`:                                     "set vips, service or proxyGroup, or annotatedVIPs",
		`proxyGroup: g, replicas: 0`:                                        "replicas",
		`proxyGroup: g, replicas: 2, stateSecret: s`:                        "unset stateSecret",
		`proxyGroup: g, replicas: 11, hostname: ` + strings.Repeat("a", 61): "shorten it",
		`proxyGroup: a.b`:                                                   "proxyGroup",
		`proxyGroup: g, namespaces: [Blog]`:                                 "namespaces",
		`proxyGroup: g, podDisruptionBudget: {maxUnavailable: one}`:         "maxUnavailable",
		`watch: [ingress/web], namespaces: [blog]`:                          "watch a whole kind",
		`watch: [ingress], vips: [10.0.0.1/32]`:                             "vips",
		`watch: [ingress], service: "svc:web", vips: [10.0.0.1]`:            "exclude each other",
		`watch: [ingress], service: web`:                                    "service",
	} {
		if _, err := helm(t, "{"+values+"}", "template", "./chart"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: error = %v, want %q in it", values, err, want)
		}
	}
}

func TestLeastRole(t *testing.T) {
	const events, endpoints = "[] [events] [] [create patch]", "[discovery.k8s.io] [endpointslices] [] [list watch]"
	for _, test := range []struct {
		values, role string
		want         []string
	}{
		{`{watch: [connector/a, connector/b], stateSecret: adopted}`, "Role/tsappliance", []string{
			"[tsappliance.io] [connectors] [a b] [list watch]",
			"[tsappliance.io] [connectors/status] [a b] [patch]",
			events,
			"[] [secrets] [adopted] [get list watch patch create]",
		}},
		{`{watch: [service/db, service], ephemeral: true}`, "Role/tsappliance", []string{
			"[] [services] [] [list watch]",
			"[] [services/status] [] [patch]",
			endpoints, events,
		}},
		{`{watch: [ingress/web], tlsSecrets: [tls], ephemeral: true}`, "Role/tsappliance", []string{
			"[networking.k8s.io] [ingresses] [web] [list watch]",
			"[networking.k8s.io] [ingresses/status] [web] [patch]",
			"[] [services] [] [list watch]",
			endpoints,
			"[] [secrets] [tls] [list watch]",
			events,
		}},
		{`{watch: [ingress/web], tlsSecrets: [tls], cleanup: {enabled: true}}`, "Role/tsappliance-cleanup", []string{
			"[networking.k8s.io] [ingresses] [web] [list watch]",
			"[networking.k8s.io] [ingresses/status] [web] [patch]",
			"[] [pods] [tsappliance-0] [list]",
			"[] [secrets] [tsappliance-0] [get list watch patch create delete]",
		}},
		{`{watch: [connector], namespaces: [blog], cleanup: {enabled: true}}`, "Role/shop:tsappliance-cleanup", []string{
			"[tsappliance.io] [connectors] [] [list watch]",
			"[tsappliance.io] [connectors/status] [] [patch]",
			"[rbac.authorization.k8s.io] [roles] [shop:tsappliance-cleanup] [patch delete]",
			"[rbac.authorization.k8s.io] [rolebindings] [shop:tsappliance-cleanup] [get delete]",
		}},
		{`{watch: [connector/a], vips: [10.99.0.1], replicas: 2}`, "Role/tsappliance", []string{
			"[tsappliance.io] [connectors] [a] [list watch]",
			"[tsappliance.io] [connectors/status] [a] [patch]",
			events,
			"[coordination.k8s.io] [leases] [tsappliance] [get list watch patch create]",
			"[] [secrets] [tsappliance-0 tsappliance-1 " + sharedSecrets("tsappliance") + "] [get list watch patch create]",
		}},
		{group + "watch: [ingress/web]\nephemeral: true\ncleanup: {enabled: true}", "Role/tsappliance-cleanup", []string{
			"[networking.k8s.io] [ingresses] [] [list watch]",
			"[networking.k8s.io] [ingresses/status] [] [patch]",
			"[] [services] [] [list watch]",
			"[] [services/status] [] [patch]",
			"[] [pods] [tsappliance-0 tsappliance-1 tsappliance-2] [list]",
			"[coordination.k8s.io] [leases] [edge] [get list watch patch create delete]",
			"[] [secrets] [" + sharedSecrets("edge") + "] [get list watch patch create delete]",
		}},
		// A further namespace has neither the named objects nor the pods' own.
		{`{watch: [service, ingress/web], annotatedVIPs: true, namespaces: [blog]}`, "Role/shop:tsappliance", []string{
			"[] [services] [] [list watch]",
			"[] [services/status] [] [patch]",
			endpoints, events,
		}},
		{`{kubeAPIProxy: {mode: auth}}`, "ClusterRole/shop:tsappliance", []string{"[] [users groups] [] [impersonate]"}},
		{`{kubeAPIProxy: {mode: auth}, cleanup: {enabled: true}}`, "ClusterRole/shop:tsappliance-cleanup", nil},
		{`{kubeAPIProxy: {mode: noauth}}`, "ClusterRole/shop:tsappliance", nil},
		{`{kubeAPIProxy: {mode: noauth}, ephemeral: true, direct: {via: NodePort}}`, "Role/tsappliance", []string{
			events, "[] [services] [tsappliance-0-udp] [list watch]",
		}},
		{everything, "ClusterRole/shop:tsappliance", []string{
			"[tailscale.com] [connectors] [office] [list watch]",
			"[tailscale.com] [connectors/status] [office] [patch]",
		}},
	} {
		if diff := cmp.Diff(test.want, render(t, "tsappliance", test.values)[test.role].rules()); diff != "" {
			t.Errorf("%s with %s (-want +got):\n%s", test.role, test.values, diff)
		}
	}
}

func TestPodSettings(t *testing.T) {
	objects := render(t, "tsappliance", everything+`
hostname: edge
tags: ["tag:a", "tag:b"]
ignoreObjectTags: true
classes: [private]
drainSeconds: 60
extraArgs: [--access-log]
extraEnv: [{name: HTTPS_PROXY, value: proxy}]
podLabels: {team: shop, app.kubernetes.io/name: other}
priorityClassName: high
tolerations: [{key: edge}]
affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1}]}}
`)
	both := []string{
		"containers.args=--class=private", "containers.args=--state-secret=tsappliance-0",
		"containers.env.name=HTTPS_PROXY", "containers.env.name=TS_CLIENT_SECRET",
		"priorityClassName=high", "tolerations.key=edge",
		"affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution.weight=1",
	}
	for name, own := range map[string][]string{
		"StatefulSet/tsappliance": {
			"containers.args=--hostname=edge", "containers.args=--tags=tag:a,tag:b", "containers.args=--access-log",
			"containers.args=--ignore-object-tags",
			"containers.args=--drain-timeout=60s", "terminationGracePeriodSeconds=65",
			"securityContext.sysctls.name=net.ipv4.ip_unprivileged_port_start",
			"volumes.secret.secretName=tsappliance-auth",
		},
		"Job/tsappliance-cleanup": {"volumes.secret.secretName=tsappliance-cleanup-auth"},
	} {
		pod := objects[name].pod()
		for _, want := range slices.Concat(both, own) {
			if !slices.Contains(pod, want) {
				t.Errorf("the pod of %s lacks %s", name, want)
			}
		}
		if slices.Contains(pod, "containers.env.name=TS_AUTHKEY") {
			t.Errorf("the pod of %s has two kinds of credentials", name)
		}
		if labels := objects[name].Spec.Template.Metadata.Labels; labels["team"] != "shop" || labels["app.kubernetes.io/name"] != "tsappliance" {
			t.Errorf("the pod of %s has labels %v, want the user's, with the selector's winning", name, labels)
		}
	}
}

func TestEgressAdmitsOnlyTheWatchedNamespaces(t *testing.T) {
	const notAnAppliance = "from.podSelector.matchExpressions.operator=NotIn"
	for values, want := range map[string][]string{
		"namespaces: [blog]":            {"from.namespaceSelector.matchExpressions.values=shop", "from.namespaceSelector.matchExpressions.values=blog", notAnAppliance},
		"namespaceSelector: tailnet=on": {"from.namespaceSelector.matchLabels.tailnet=on", notAnAppliance},
		"egress: {networkPolicy: {from: [{podSelector: {matchLabels: {app: web}}}]}}": {"from.podSelector.matchLabels.app=web"},
	} {
		rules := render(t, "tsappliance", "watch: [egress]\n"+values)["NetworkPolicy/tsappliance"].Spec.Rest["ingress"]
		got := flatten("", &rules)
		for _, line := range append(want, "ports.port=9002") {
			if !slices.Contains(got, line) {
				t.Errorf("with %s the policy lacks %s:\n%s", values, line, strings.Join(got, "\n"))
			}
		}
	}
}

// The hook runs when the release's own objects are gone.
func TestCleanupHasItsOwnObjects(t *testing.T) {
	objects := render(t, "tsappliance", everything)
	for _, name := range []string{
		"Job/tsappliance-cleanup", "Secret/tsappliance-cleanup-auth", "ServiceAccount/tsappliance-cleanup",
		"Role/tsappliance-cleanup", "RoleBinding/tsappliance-cleanup",
		"ClusterRole/shop:tsappliance-cleanup", "ClusterRoleBinding/shop:tsappliance-cleanup",
	} {
		if hook := objects[name].Metadata.Annotations["helm.sh/hook"]; hook != "post-delete" {
			t.Errorf("the hook of %s = %q, want post-delete", name, hook)
		}
	}
}

// Some clusters, such as GKE Autopilot, refuse it.
func TestCleanupHasNoAntiAffinity(t *testing.T) {
	for _, line := range render(t, "tsappliance", everything+group)["Job/tsappliance-cleanup"].pod() {
		if strings.Contains(line, "podAntiAffinity") {
			t.Errorf("the hook's pod has %s", line)
		}
	}
}

func TestEverythingIsLabelled(t *testing.T) {
	for name, o := range render(t, "tsappliance", everything+group) {
		if o.Kind != "" && o.Metadata.Labels["app.kubernetes.io/instance"] != "tsappliance" {
			t.Errorf("%s has the labels %v", name, o.Metadata.Labels)
		}
	}
}

// A renderer that has no cluster to ask must not take every namespace for deleted.
func TestUpgradeRendersWithoutACluster(t *testing.T) {
	out, err := helm(t, group, "template", "tsappliance", "./chart", "--namespace=shop", "--is-upgrade")
	lab.Must(t, "helm template", err)
	if got := parse(t, out)["Role/shop:tsappliance"].Metadata.Namespace; got != "blog" {
		t.Errorf("the further Role is in %q, want blog", got)
	}
}

// Otherwise the hook would look for the default state Secret, and be refused.
func TestCleanupKnowsOfEphemeral(t *testing.T) {
	pod := render(t, "tsappliance", everything+"ephemeral: true")["Job/tsappliance-cleanup"].pod()
	if !slices.Contains(pod, "containers.args=--ephemeral") {
		t.Errorf("the hook's pod lacks --ephemeral:\n%s", strings.Join(pod, "\n"))
	}
}

// Two releases with one name would share a state Secret, and so a node key.
func TestLongNamesStayDistinct(t *testing.T) {
	first := render(t, strings.Repeat("a", 52)+"1", everything)
	for name, o := range render(t, strings.Repeat("a", 52)+"2", everything) {
		if _, ok := first[name]; ok {
			t.Errorf("both releases have %s", name)
		}
		if o.Kind == "StatefulSet" && len(o.Metadata.Name) > 52 {
			t.Errorf("%s has too long a name to label its pods", name)
		}
	}
}

func TestExamplesMatchTheChart(t *testing.T) {
	for _, test := range []struct{ file, kind, release, values string }{
		{"statefulset.yaml", "StatefulSet", "web-tsappliance", "watch: [ingress/web]"},
		{"deployment.yaml", "Deployment", "db-tsappliance", "watch: [service/db]\nephemeral: true"},
	} {
		text, err := os.ReadFile("examples/" + test.file)
		lab.Must(t, "read the example", err)
		example, chart := parse(t, text), render(t, test.release, test.values+"\nauth: {existingSecret: tailscale}")
		role, workload := "Role/"+test.release, test.kind+"/"+test.release
		if diff := cmp.Diff(chart[role].rules(), example[role].rules()); diff != "" {
			t.Errorf("the Role in %s (-chart +example):\n%s", test.file, diff)
		}
		// The examples leave out what Kubernetes defaults to.
		pod := append(example[workload].pod(), "containers.imagePullPolicy=IfNotPresent", "terminationGracePeriodSeconds=30")
		slices.Sort(pod)
		if diff := cmp.Diff(chart[workload].pod(), pod); diff != "" {
			t.Errorf("the pod in %s (-chart +example):\n%s", test.file, diff)
		}
	}
}
