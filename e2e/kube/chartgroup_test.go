//go:build linux

package kube

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// groupObjects are an Ingress and a Service on plain VIPs, which get a status, and
// an Ingress of the group, which gets an Event since control lacks its Tailscale Service.
const groupObjects = `
apiVersion: v1
kind: Service
metadata: {name: db, annotations: {tailscale.com/expose-via-vip: 10.99.%[1]d.1}}
spec: {ports: [{port: 5432}], ` + ourBalancer + `}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: web, annotations: {tailscale.com/expose-via-vip: 10.99.%[1]d.2}}
spec: {ingressClassName: tsappliance, defaultBackend: {service: {name: db, port: {number: 5432}}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: wiki, annotations: {tailscale.com/proxy-group: edge}}
spec: {defaultBackend: {service: {name: db, port: {number: 5432}}}}`

// chartPod returns a pod with a workload's account and flags, expanded as the kubelet would.
func (s *site) chartPod(t *testing.T, spec corev1.PodSpec, ordinal int) *lab.Pod {
	t.Helper()
	p := s.barePod(t)
	s.mountToken(t, p.Container, spec.ServiceAccountName)
	p.Env = append(p.Env, "POD_NAMESPACE="+s.namespace)
	for _, variable := range spec.Containers[0].Env {
		if variable.Value != "" {
			p.Env = append(p.Env, variable.Name+"="+variable.Value)
		}
	}
	expand := strings.NewReplacer("$(POD_ORDINAL)", fmt.Sprint(ordinal), "$(JOB_COMPLETION_INDEX)", fmt.Sprint(ordinal))
	for _, arg := range spec.Containers[0].Args[1:] {
		p.Flags = append(p.Flags, expand.Replace(arg))
	}
	return p
}

// shownIPs returns the addresses in the status of service/db and ingress/web.
func (s scope) shownIPs(t *testing.T) (ips []string) {
	t.Helper()
	for _, entry := range get[corev1.Service](t, s, services, "db").Status.LoadBalancer.Ingress {
		ips = append(ips, entry.IP)
	}
	for _, entry := range get[networkingv1.Ingress](t, s, ingresses, "web").Status.LoadBalancer.Ingress {
		ips = append(ips, entry.IP)
	}
	return ips
}

func TestChartAllowsAGroupInTwoNamespaces(t *testing.T) {
	s := newSite(t, values{ProxyGroup: "edge"})
	further := scope{s.cluster, s.namespace + "-b"}
	s.global().apply(t, "{apiVersion: v1, kind: Namespace, metadata: {name: "+further.namespace+"}}")
	workloads := s.install(t, values{
		ProxyGroup: "edge", Watch: []string{"ingress", "service"},
		Replicas: 2, Namespaces: []string{further.namespace}, Cleanup: toggle{true},
	})
	scopes := []scope{s.scope, further}
	for i, in := range scopes {
		in.apply(t, fmt.Sprintf(groupObjects, i))
	}
	leases := coordinationv1.SchemeGroupVersion.WithResource("leases")

	pods := []*lab.Pod{s.chartPod(t, workloads["StatefulSet"], 0), s.chartPod(t, workloads["StatefulSet"], 1)}
	replicas := []*lab.Appliance{pods[0].Start(t), pods[1].Start(t)}
	for i, in := range scopes {
		lab.WaitFor(t, "the status in "+in.namespace, func() error {
			return differs(in.shownIPs(t), []string{fmt.Sprintf("10.99.%d.1", i), fmt.Sprintf("10.99.%d.2", i)})
		})
		lab.WaitFor(t, "an Event in "+in.namespace, func() error {
			return differs(len((&site{scope: in}).eventsOf(t, "wiki", exposure.ServiceNotApproved)) > 0, true)
		})
	}
	for i, a := range replicas {
		a.WaitProblem(t, exposure.ServiceNotApproved)
		lab.Must(t, "the hostname", differs(a.Status(t).Hostname, fmt.Sprint(release, "-", i)))
	}
	// Each leads in turn, as the other stops.
	for len(pods) > 0 {
		var leader int
		lab.WaitFor(t, "a running replica to lead", func() error {
			holder := get[coordinationv1.Lease](t, s.scope, leases, "edge").Spec.HolderIdentity
			leader = slices.IndexFunc(pods, func(p *lab.Pod) bool { return holder != nil && *holder == p.Name+"_"+uidOf(p) })
			return differs(leader >= 0, true)
		})
		for _, problem := range replicas[leader].Status(t).Problems {
			if problem.Reason == exposure.MissingPermission {
				t.Errorf("%s has the Problem %v", pods[leader].Name, problem)
			}
		}
		replicas[leader].Stop(t)
		pods, replicas = slices.Delete(pods, leader, leader+1), slices.Delete(replicas, leader, leader+1)
	}

	hooks := []*lab.Pod{s.chartPod(t, workloads["Job"], 0), s.chartPod(t, workloads["Job"], 1)}
	// Once one has given up the rights in the further namespace, the other is rightly refused there.
	last := slices.Clone(hooks[0].Flags)
	for _, hook := range hooks {
		hook.Flags = slices.DeleteFunc(hook.Flags, func(flag string) bool { return strings.HasPrefix(flag, "--delete-role=") })
	}
	for _, hook := range []*lab.Process{launch(t, hooks[0], "cleanup"), launch(t, hooks[1], "cleanup")} {
		hook.WantExit(t, 0)
	}
	hooks[0].Flags = last
	launch(t, hooks[0], "cleanup").WantExit(t, 0)
	for _, in := range scopes {
		lab.Must(t, "the status in "+in.namespace, differs(in.shownIPs(t), nil))
		for _, kind := range []schema.GroupVersionResource{secrets, leases} {
			left, err := in.resource(kind).List(t.Context(), metav1.ListOptions{})
			lab.Must(t, "list "+kind.Resource, err)
			for _, o := range left.Items {
				t.Errorf("cleanup has left %s/%s", kind.Resource, o.GetName())
			}
		}
	}
	for _, account := range []string{release, cleanupAccount} {
		refused := s.requests(t, s.user(account), func(r request) bool { return r.ResponseStatus.Code == http.StatusForbidden })
		lab.Must(t, "the requests that "+account+" was refused", differs(refused, nil))
	}
}
