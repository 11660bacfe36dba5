//go:build linux

package kube

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/tsappliance/tsappliance/internal/exposure"
	state "github.com/tsappliance/tsappliance/internal/kube/secrets"
	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

var deployments = schema.GroupVersionResource{Group: "apps", Version: "v1", Resource: "deployments"}

// operatorSite has the real operator in the namespace tailscale. The test plays the kubelet for its proxies.
type operatorSite struct {
	*site
	home   *site
	pebble *lab.Pebble
}

// startOperator applies the operator's own manifests, and runs it with their rights.
func (s *operatorSite) startOperator(t *testing.T) *lab.Process {
	for _, o := range parse(t, box.OperatorManifests(t)) {
		lab.Must(t, "apply "+o.GetName(), scope{s.cluster, o.GetNamespace()}.put(t.Context(), o))
	}
	lab.WaitFor(t, "the operator's CRDs", func() error {
		_, err := s.global().resource(operatorConnectors).List(t.Context(), metav1.ListOptions{})
		return err
	})
	pod := s.barePod(t)
	// The operator takes one URL for both the API and control.
	server := tsapi.New(s.Tailnet).ServeWithControl(t, s.Hub(), "operator")
	hub := netip.MustParseAddrPort(strings.TrimPrefix(server, "http://")).Addr()
	pod.AddRoute(t, netip.MustParsePrefix("0.0.0.0/0"), hub) // it binds its sockets to the default route's link
	c := s.asPodOf(t, pod, lab.Operator(t), "operator")
	c.WriteFile(t, "/id", tsapi.ClientID)
	c.WriteFile(t, "/secret", tsapi.ClientSecret)
	c.Env = append(c.Env, "OPERATOR_NAMESPACE=tailscale", "OPERATOR_SECRET=operator", "OPERATOR_LOGIN_SERVER="+server,
		"CLIENT_ID_FILE=/id", "CLIENT_SECRET_FILE=/secret")
	return c.Exec(t, "k8s-operator")
}

// asPodOf returns a container with an account of the operator's namespace, that calls nobody outside the lab.
func (s *operatorSite) asPodOf(t *testing.T, pod *lab.Pod, programs, account string) *lab.Container {
	pod.Container = lab.NewContainer(t, pod.Host, programs, lab.Nobody)
	s.home.mountToken(t, pod.Container, account)
	s.pebble.Serve(t, pod)
	pod.Env = append(pod.Env, "TS_DISABLE_PORTMAPPER=1", "TS_NO_LOGS_NO_SUPPORT=true", "HOME="+lab.StateDir, "TS_LOGS_DIR="+lab.StateDir,
		"TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV=true")
	return pod.Container
}

// runProxy runs tailscaled on the Secret and the config that the operator made for an object, until it has logged in.
func (s *operatorSite) runProxy(t *testing.T, name string, withCertificate bool) (statefulSet string) {
	var secret corev1.Secret
	lab.WaitFor(t, "the operator to make a proxy for "+name, func() error {
		options := metav1.ListOptions{LabelSelector: "tailscale.com/parent-resource=" + name}
		list, err := s.home.resource(secrets).List(t.Context(), options)
		if err != nil || len(list.Items) == 0 {
			return errors.Join(err, errors.New("it has no Secret"))
		}
		secret = convert[corev1.Secret](t, &list.Items[0])
		statefulSet = strings.TrimSuffix(secret.Name, "-0")
		_, err = s.home.resource(statefulSets).Get(t.Context(), statefulSet, metav1.GetOptions{})
		return err
	})
	const socket = lab.StateDir + "/tailscaled.sock"
	c := s.asPodOf(t, s.barePod(t), lab.Stock(t), "proxies")
	c.WriteFile(t, "/config.hujson", string(secret.Data["cap-107.hujson"]))
	proxy := c.Exec(t, "tailscaled", "--no-logs-no-support", "--tun=userspace-networking", "--socket", socket, "--statedir", lab.StateDir,
		"--state", "kube:"+secret.Name, "--config", "/config.hujson")
	lab.WaitFor(t, name+"'s proxy to log in", func() error {
		saved := get[corev1.Secret](t, s.home.scope, secrets, secret.Name)
		return differs(state.HasIdentity(&saved), true)
	})
	if withCertificate {
		c.Exec(t, "tailscale", "--socket", socket, "wait").WantExit(t, 0)
		c.Exec(t, "tailscale", "--socket", socket, "cert", "--cert-file=/state/crt", "--key-file=/state/key", name+"."+tailnet.Domain).WantExit(t, 0)
	}
	proxy.Signal(t, syscall.SIGTERM)
	proxy.WantExit(t, 0)
	return statefulSet
}

// migrate runs as an administrator, and returns what it prints.
func (s *operatorSite) migrate(t *testing.T, code int, args ...string) string {
	t.Helper()
	pod := s.barePod(t)
	s.mountToken(t, pod.Container, "admin")
	p := pod.Exec(t, "tsappliance", append([]string{"migrate", "--namespace", s.namespace, "--state-secret", stateSecret}, args...)...)
	p.WantExit(t, code)
	return p.Stdout.String()
}

func TestMigrateFromTheOperator(t *testing.T) {
	lab.Operator(t)
	v := values{Watch: []string{"ingress", "service", "connector.tailscale.com/office"}, NodePerObject: true, AllNamespaces: true}
	s := &operatorSite{site: newSiteWith(t, privateCluster, lab.Approving(tailnet.Options{}), v)}
	s.watch, s.home, s.pebble, s.client = nil, &site{scope: scope{s.cluster, "tailscale"}}, s.Pebble(t, 24*time.Hour), s.Client(t)
	s.apply(t, "{apiVersion: v1, kind: ServiceAccount, metadata: {name: admin}}")
	s.global().apply(t, `{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: migrate},
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}, subjects: [{kind: ServiceAccount, name: admin, namespace: `+s.namespace+`}]}`)
	operator := s.startOperator(t)

	shop := s.sibling(t, "shop", "")
	shop.addService(t, "web", 8080, plain)
	shop.addService(t, "db", 5432, "type: LoadBalancer, loadBalancerClass: tailscale, allocateLoadBalancerNodePorts: false")
	shop.apply(t, ingress("web", "", "web", "ingressClassName: tailscale, tls: [{hosts: [web]}]"),
		"{apiVersion: v1, kind: Service, metadata: {name: out, annotations: {tailscale.com/tailnet-ip: 100.64.9.9}}, spec: {type: ExternalName, externalName: unset}}")
	s.global().apply(t, "{apiVersion: tailscale.com/v1alpha1, kind: Connector, metadata: {name: office}, spec: {subnetRouter: {advertiseRoutes: [10.7.0.0/24]}}}")
	proxies := []string{s.runProxy(t, "web", true), s.runProxy(t, "db", false), s.runProxy(t, "office", false)}
	s.runProxy(t, "out", false)
	names, before := []string{"web", shop.namespace + "-db", "office-connector"}, map[string]netip.Addr{}
	for _, name := range names {
		before[name] = s.Tailnet.Node(name).Addresses[0].Addr()
	}
	nodes := s.Tailnet.Control.NumNodes()

	pod := s.chartPod(t, s.install(t, v)["Deployment"], 0)
	s.pebble.Serve(t, pod)
	a := pod.Start(t, "--forget-after=0")
	a.WaitProblem(t, exposure.ManagedByOperator)
	wantText(t, "the refusal", s.migrate(t, 1, "--apply"), "Nothing was changed", "deployment/operator", "statefulset/"+proxies[0])
	operator.Kill(t)
	s.home.patch(t, deployments, "operator", "spec: {replicas: 0}")
	for _, name := range proxies {
		s.home.patch(t, statefulSets, name, "spec: {replicas: 0}")
	}
	s.home.apply(t, fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: draining, labels: %s}, spec: {serviceAccountName: proxies, containers: [{name: main, image: none}]}}`,
		labelsOf(t, get[workload](t, s.home.scope, statefulSets, proxies[1]))))
	wantText(t, "the refusal", s.migrate(t, 1, "--apply"), "still run: pod/draining\n")
	s.home.endPodObject(t, "draining")

	theirs := s.home.secretNames(t)
	wantText(t, "the plan", s.migrate(t, 0), "ingress/"+shop.namespace+"/web", "would move", "service/"+shop.namespace+"/out stays with the operator")
	lab.Must(t, "the Secrets after a dry run", differs(s.secretNames(t), []string{stateSecret, release + "-placement"}))
	lab.Must(t, "the finalizers after a dry run", differs(len(get[networkingv1.Ingress](t, shop.scope, ingresses, "web").Finalizers), 1))

	lab.Must(t, "the objects that moved", differs(strings.Count(s.migrate(t, 0, "--apply"), "has moved\n"), 3))
	lab.Must(t, "the nodes", differs(fmt.Sprint(a.WaitNodes(t, names...)), fmt.Sprint(before)))
	s.call(before["web"], 443).named("web."+tailnet.Domain).trusting(s.pebble.Roots).wait(t, "web")
	s.call(before[names[1]], 5432).wait(t, "db")
	shop.waitShows(t, "web", before["web"])
	lab.Must(t, "the objects that had moved", differs(strings.Count(s.migrate(t, 0, "--apply"), "has moved already\n"), 3))
	lab.Must(t, "the devices, the orders and the operator's Secrets",
		differs([]int{s.Tailnet.Control.NumNodes(), s.pebble.Orders(), len(s.home.secretNames(t))}, []int{nodes, 1, len(theirs)}))
}

func labelsOf(t *testing.T, w workload) []byte {
	text, err := json.Marshal(w.Spec.Template.Labels)
	lab.Must(t, "encode the labels", err)
	return text
}
