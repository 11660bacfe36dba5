//go:build linux

package kube

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const (
	chartDir = moduleRoot + "/deploy/chart"
	// release also names the ServiceAccount and the Role.
	release     = "tsappliance"
	stateSecret = "state"
)

// values are the chart's values that decide what the Roles allow.
type values struct {
	Watch         []string `json:"watch,omitempty"`
	Namespaces    []string `json:"namespaces,omitempty"`
	Replicas      int      `json:"replicas,omitempty"`
	VIPs          []string `json:"vips,omitempty"`
	Service       string   `json:"service,omitempty"`
	ProxyGroup    string   `json:"proxyGroup,omitempty"`
	AnnotatedVIPs bool     `json:"annotatedVIPs,omitempty"`
	TLSSecrets    []string `json:"tlsSecrets,omitempty"`
	StateSecret   string   `json:"stateSecret"`
	Ephemeral     bool     `json:"ephemeral,omitempty"`
	Cleanup       toggle   `json:"cleanup"`

	Classes           []string `json:"classes,omitempty"`
	NodePerObject     bool     `json:"nodePerObject,omitempty"`
	ForgetAfter       string   `json:"forgetAfter,omitempty"`
	AllNamespaces     bool     `json:"allNamespaces,omitempty"`
	NamespaceSelector string   `json:"namespaceSelector,omitempty"`
	AnyTLSSecret      bool     `json:"anyTLSSecret,omitempty"`
	DefaultTLSSecret  string   `json:"defaultTLSSecret,omitempty"`
	HTTPRedirect      bool     `json:"httpRedirect,omitempty"`

	NamespaceSettings json.RawMessage `json:"namespaceSettings,omitempty"`

	Hostname  string   `json:"hostname,omitempty"`
	ExtraArgs []string `json:"extraArgs,omitempty"`

	KubeAPIProxy apiProxyValues `json:"kubeAPIProxy,omitzero"`
}

type apiProxyValues struct {
	Mode string `json:"mode"`
}

// workload is what a StatefulSet, a Deployment and a Job have in common.
type workload struct {
	Spec struct{ Template corev1.PodTemplateSpec }
}

type toggle struct {
	Enabled bool `json:"enabled"`
}

func watching(selectors ...string) values { return values{Watch: selectors} }

// install applies the chart's accounts and rights. It returns its workloads, which nothing would run.
func (s scope) install(t *testing.T, v values) (workloads map[string]corev1.PodSpec) {
	t.Helper()
	if (v.Replicas <= 1 || v.NodePerObject) && !v.Ephemeral {
		v.StateSecret = cmp.Or(v.StateSecret, stateSecret)
	}
	input, err := json.Marshal(v)
	lab.Must(t, "encode the values", err)
	var stderr strings.Builder
	helm := exec.CommandContext(t.Context(), box.KubeProgram(t, "helm"), "template", release, chartDir, "--namespace", s.namespace, "--values", "-")
	helm.Env = []string{"HOME=" + t.TempDir()}
	helm.Stdin, helm.Stderr = strings.NewReader(string(input)), &stderr
	output, err := helm.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", helm, err, &stderr)
	}

	var roles []rbacv1.Role
	workloads = map[string]corev1.PodSpec{}
	for _, o := range parse(t, string(output)) {
		switch o.GetKind() {
		case "ServiceAccount", "Role", "RoleBinding":
			lab.Must(t, "apply "+o.GetName(), scope{s.cluster, o.GetNamespace()}.put(t.Context(), o))
		case "StatefulSet", "Deployment", "Job":
			workloads[o.GetKind()] = convert[workload](t, o).Spec.Template.Spec
		case "ClusterRole", "ClusterRoleBinding":
			lab.Must(t, "apply "+o.GetName(), s.global().put(t.Context(), o))
		}
		if strings.HasSuffix(o.GetKind(), "Role") {
			roles = append(roles, convert[rbacv1.Role](t, o))
		}
	}
	for _, role := range roles {
		// Each is named after its account; one outside the namespace also after that.
		user := s.user(strings.TrimSuffix(strings.TrimPrefix(role.Name, s.namespace+":"), ":default-tls"))
		scope{s.cluster, role.Namespace}.waitUserAllowed(t, user, role.Rules[0])
	}
	return workloads
}

// grant gives a ServiceAccount one more rule, which is written in YAML.
func (s scope) grant(t *testing.T, account, role, rule string) {
	t.Helper()
	text := fmt.Sprintf(`
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: %[2]s}, rules: [%[3]s]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: %[2]s}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: %[2]s}
subjects: [{kind: ServiceAccount, name: %[1]s}]`, account, role, rule)
	s.apply(t, text)
	s.waitAllowed(t, account, convert[rbacv1.Role](t, parse(t, text)[0]).Rules[0])
}

// waitAllowed waits for the authorizer, which learns of a Role a moment after it is written.
func (s scope) waitAllowed(t *testing.T, account string, rule rbacv1.PolicyRule) {
	t.Helper()
	s.waitUserAllowed(t, s.user(account), rule)
}

func (s scope) waitUserAllowed(t *testing.T, user string, rule rbacv1.PolicyRule) {
	t.Helper()
	resource, subresource, _ := strings.Cut(rule.Resources[0], "/")
	review := parse(t, fmt.Sprintf(`
apiVersion: authorization.k8s.io/v1
kind: SubjectAccessReview
spec:
  user: %q
  resourceAttributes: {namespace: %q, verb: %q, group: %q, resource: %q, subresource: %q, name: %q}`,
		user, s.namespace, rule.Verbs[0], rule.APIGroups[0], resource, subresource, slices.Concat(rule.ResourceNames, []string{""})[0]))[0]
	lab.WaitFor(t, "the Role to take effect", func() error {
		answer, err := s.admin.Resource(accessReviews).Create(t.Context(), review, metav1.CreateOptions{})
		if err != nil {
			return err
		}
		return differs(convert[authorizationv1.SubjectAccessReview](t, answer).Status.Allowed, true)
	})
}

func (s scope) user(account string) string {
	return "system:serviceaccount:" + s.namespace + ":" + account
}

func (s scope) token(t *testing.T, account string) string {
	t.Helper()
	request := parse(t, "{apiVersion: authentication.k8s.io/v1, kind: TokenRequest, metadata: {name: "+account+"}}")[0]
	answer, err := s.resource(serviceAccounts).Create(t.Context(), request, metav1.CreateOptions{}, "token")
	lab.Must(t, "get a token of "+account, err)
	return convert[authenticationv1.TokenRequest](t, answer).Status.Token
}
