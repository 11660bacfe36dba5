//go:build linux

package kube

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const envoyGroup = "gateway.envoyproxy.io"

var (
	securityPolicies = schema.GroupVersionResource{Group: envoyGroup, Version: "v1alpha1", Resource: "securitypolicies"}
	definitions      = schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}
	rbacRoles        = rbacv1.SchemeGroupVersion.WithResource("roles")
)

// installPolicyCRD has no schema, so that it also takes a policy that cannot be read.
func (c *cluster) installPolicyCRD(t *testing.T, r schema.GroupVersionResource, kind string) {
	t.Helper()
	c.installCRD(t, fmt.Sprintf(`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: %s.%s},
spec: {group: %[2]s, scope: Namespaced, names: {plural: %[1]s, kind: %[3]s}, versions: [{name: %[4]s, served: true, storage: true,
  schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`, r.Resource, r.Group, kind, r.Version), r.Version)
}

func securityPolicy(spec string) string {
	return "{apiVersion: " + envoyGroup + "/v1alpha1, kind: SecurityPolicy, metadata: {name: login}, spec: {" + spec + "}}"
}

// waitForbidden fails at once if the backend answers while it must not.
func (c call) waitForbidden(t *testing.T, mayBeOpenFirst bool) {
	t.Helper()
	lab.WaitFor(t, "403 from "+c.String(), func() error {
		body, err := c.do(t.Context(), time.Second)
		if err == nil && !mayBeOpenFirst {
			t.Fatalf("%s is answered by %s", c, body)
		}
		return differs(strings.HasPrefix(fmt.Sprint(err), "403"), true)
	})
}

func (s *site) dropRightsTo(t *testing.T, group string) {
	t.Helper()
	var rules []string
	for _, r := range get[rbacv1.Role](t, s.scope, rbacRoles, release).Rules {
		if !slices.Contains(r.APIGroups, group) {
			list := func(items []string) string { return strings.ReplaceAll(fmt.Sprintf("%q", items), " ", ", ") }
			rules = append(rules, fmt.Sprintf("{apiGroups: %s, resources: %s, resourceNames: %s, verbs: %s}",
				list(r.APIGroups), list(r.Resources), list(r.ResourceNames), list(r.Verbs)))
		}
	}
	s.apply(t, fmt.Sprintf("{apiVersion: %s, kind: Role, metadata: {name: %s}, rules: [%s]}", rbacv1.SchemeGroupVersion, release, strings.Join(rules, ", ")))
}

func TestARouteThatAForeignPolicyRestrictsIsRefused(t *testing.T) {
	s := newGatewaySite(t, "gateway", "service")
	s.installGatewayCRDs(t)
	s.addGateway(t)
	s.addService(t, "db", 8080, ourBalancer)
	s.apply(t, httpRoute("web", ""))
	s.dropRightsTo(t, envoyGroup)
	pod := s.newPod(t)
	a := s.reach(t, pod.Start(t))
	web, admin := s.call(a.Node4, 80).named("web.example.com"), s.call(a.Node4, 80).named("admin.example.com")
	const refused = "tsappliance.io/gateway edge AccessControlNotEnforced"

	// A Role without the right is enough while the cluster lacks the kind.
	web.wait(t, "app")
	lab.Must(t, "the requests that were forbidden", differs(s.asked(t, func(r request) bool { return r.ResponseStatus.Code == http.StatusForbidden }), nil))

	s.installPolicyCRD(t, securityPolicies, "SecurityPolicy")
	web.waitForbidden(t, true)
	wantText(t, "the cure", a.WaitProblem(t, exposure.AccessControlNotEnforced).Cure, envoyGroup, "securitypolicies")
	s.waitParents(t, "web", refused)
	s.call(a.Node4, 8080).want(t, "db")
	s.install(t, values{Watch: s.watch})
	web.wait(t, "app")

	const onAdmin = "targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: admin}]"
	s.apply(t, securityPolicy("basicAuth: {users: {name: users}}, "+onAdmin), httpRoute("admin", ""))
	admin.waitForbidden(t, true)
	s.waitParents(t, "admin", refused)
	web.want(t, "app")

	a.Stop(t)
	a = s.reach(t, pod.Start(t))
	admin.waitForbidden(t, false)
	web.wait(t, "app")

	s.apply(t, securityPolicy("cors: {allowOrigins: ['*']}, "+onAdmin))
	admin.wait(t, "app")
	s.apply(t, securityPolicy("jwt: {}, targetRefs: 7"))
	web.waitForbidden(t, true)
	s.delete(t, securityPolicies, "login")
	web.wait(t, "app")

	// A kind that comes late, and at an older version, is known before its first object.
	s.installPolicyCRD(t, schema.GroupVersionResource{Group: "kuadrant.io", Version: "v1beta2", Resource: "authpolicies"}, "AuthPolicy")
	s.apply(t, "{apiVersion: kuadrant.io/v1beta2, kind: AuthPolicy, metadata: {name: late}, spec: {targetRef: {kind: HTTPRoute, name: late}}}")
	s.apply(t, httpRoute("late", ""))
	late := s.call(a.Node4, 80).named("late.example.com")
	late.waitForbidden(t, true)

	// An outage of the API server neither opens nor closes a route.
	s.server.kill()
	a.WaitProblem(t, exposure.APIUnreachable)
	web.want(t, "app")
	late.waitForbidden(t, false)
	s.startServer(t)
	for deadline := time.Now().Add(lab.Patience); slices.ContainsFunc(a.Status(t).Problems, isOutage) && time.Now().Before(deadline); {
		web.want(t, "app")
		late.waitForbidden(t, false)
	}
	waitCured(t, a, exposure.APIUnreachable)

	s.global().delete(t, definitions, "authpolicies.kuadrant.io")
	late.wait(t, "app")
}

func isOutage(p exposure.Problem) bool { return p.Reason == exposure.APIUnreachable }

func TestEgressServicesOnOnePortReachNoTarget(t *testing.T) {
	s := newEgressSite(t)
	service := func(name, target string, targetPort int) string {
		return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: %s, annotations: {tailscale.com/tailnet-ip: %s}},
  spec: {selector: %s, ports: [{port: 443, targetPort: %d}]}}`, name, target, ourPods, targetPort)
	}
	pod := call{from: s.backend, to: at(s.a.IPv4, 8443)}
	s.apply(t, service("production", s.client.Node4.String(), 8443))
	pod.wait(t, "peer")
	s.apply(t, service("staging", "100.64.9.9", 8443))
	pod.waitNoAnswer(t)
	s.waitEvent(t, "production", exposure.PortConflict)
	s.waitEvent(t, "staging", exposure.PortConflict)
	s.apply(t, service("staging", "100.64.9.9", 8444))
	pod.wait(t, "peer")
}
