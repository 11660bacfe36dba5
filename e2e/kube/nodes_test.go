//go:build linux

package kube

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// sibling returns another namespace, with these labels, whose Services the same backend answers for.
func (s *site) sibling(t *testing.T, suffix, labels string) *site {
	t.Helper()
	other := &site{scope: scope{s.cluster, s.namespace + "-" + suffix}, Lab: s.Lab, backend: s.backend, client: s.client, stalls: s.stalls}
	s.global().apply(t, fmt.Sprintf("{apiVersion: v1, kind: Namespace, metadata: {name: %s, labels: {%s}}}", other.namespace, labels))
	return other
}

// newWideSite has a class of its own, named after its namespace, so that it takes no other test's objects.
func newWideSite(t *testing.T, v values) (*site, map[string]corev1.PodSpec) {
	t.Helper()
	s := newSite(t, watching("ingress/none"))
	s.watch, s.client = nil, s.Client(t)
	v.Classes = []string{s.namespace}
	v.NamespaceSelector = strings.ReplaceAll(v.NamespaceSelector, "SITE", s.namespace)
	t.Cleanup(func() {
		lab.Must(t, "the requests that were forbidden", differs(s.asked(t, func(r request) bool { return r.ResponseStatus.Code == http.StatusForbidden }), nil))
	})
	return s, s.install(t, v)
}

// addApp returns the hostname that the operator would give it.
func (s *site) addApp(t *testing.T, class, name string) string {
	t.Helper()
	s.addService(t, name, 8080, plain)
	s.apply(t, ingress(name, "", name, "ingressClassName: "+class))
	return s.namespace + "-" + name + "-ingress"
}

// waitShows waits until an Ingress shows addr, and after it an IPv6 address of the tailnet.
func (s *site) waitShows(t *testing.T, name string, addr netip.Addr) {
	t.Helper()
	lab.WaitFor(t, "the status of ingress/"+name, func() error {
		var shown []string
		for _, entry := range s.ingressStatus(t, name) {
			shown = append(shown, entry.IP)
		}
		if len(shown) != 2 || !strings.HasPrefix(shown[1], "fd7a:") {
			return fmt.Errorf("it shows %v", shown)
		}
		return differs(shown[0], addr.String())
	})
}

func (s *site) secretNames(t *testing.T) (names []string) {
	t.Helper()
	list, err := s.resource(secrets).List(t.Context(), metav1.ListOptions{})
	lab.Must(t, "list the Secrets", err)
	for _, secret := range list.Items {
		names = append(names, secret.GetName())
	}
	return names
}

// alone makes a pod share its nodes with no other.
func alone(p *lab.Pod) *lab.Pod {
	p.Flags = slices.DeleteFunc(p.Flags, func(flag string) bool { return strings.HasPrefix(flag, "--lease=") })
	return p
}

func TestNodePerObjectAcrossNamespaces(t *testing.T) {
	s, workloads := newWideSite(t, values{Watch: []string{"ingress"}, NodePerObject: true, NamespaceSelector: "site=SITE", Cleanup: toggle{true}})
	selected := "site: " + s.namespace
	shop, outside := s.sibling(t, "shop", selected), s.sibling(t, "out", "")
	web := shop.addApp(t, s.namespace, "web")
	hidden := outside.addApp(t, s.namespace, "hidden")
	a := alone(s.chartPod(t, workloads["Deployment"], 0)).Run(t)
	a.WaitNodes(t, web)

	// Neither a new namespace nor a new label needs a restart.
	blog := s.sibling(t, "blog", selected)
	wiki := blog.addApp(t, s.namespace, "wiki")
	s.sibling(t, "out", selected)
	addrs := a.WaitNodes(t, web, wiki, hidden)
	for name, in := range map[string]*site{"web": shop, "wiki": blog, "hidden": outside} {
		addr := addrs[in.namespace+"-"+name+"-ingress"]
		in.waitShows(t, name, addr)
		s.call(addr, 80).wait(t, name)
	}
	blog.patch(t, ingresses, "wiki", "metadata: {annotations: {tailscale.com/tags: tag:other}}")
	blog.waitEvent(t, "wiki", exposure.TagsDiffer)
	blog.waitNoAddress(t, "wiki")
	blog.patch(t, ingresses, "wiki", "metadata: {annotations: {tailscale.com/tags: null}}")
	blog.waitShows(t, "wiki", addrs[wiki])

	s.sibling(t, "out", "")
	outside.waitNoAddress(t, "hidden")
	s.call(addrs[hidden], 80).waitNoAnswer(t)
	delete(addrs, hidden)

	// A new pod is the same nodes, and takes them from one that still runs.
	shop.delete(t, ingresses, "web")
	a.WaitNodes(t, wiki)
	next := alone(s.chartPod(t, workloads["Deployment"], 0)).Run(t, "--drain-timeout=0")
	a.WantExit(t, 1)
	shop.apply(t, ingress("web", "", "web", "ingressClassName: "+s.namespace))
	lab.Must(t, "the nodes", differs(fmt.Sprint(next.WaitNodes(t, web, wiki)), fmt.Sprint(addrs)))
	shop.waitShows(t, "web", addrs[web])
	lab.Must(t, "the number of Secrets", differs(len(s.secretNames(t)), 4))

	next.Stop(t)
	next = s.chartPod(t, workloads["Deployment"], 0).Run(t, "--drain-timeout=0", "--handover-delay=0", "--forget-after=1ms")
	lab.WaitFor(t, "the unselected object's Secret to go", func() error {
		_, err := s.resource(secrets).Get(t.Context(), stateSecret+"-"+nodeset.Name("ingress/"+outside.namespace+"/hidden"), metav1.GetOptions{})
		return differs(apierrors.IsNotFound(err), true)
	})
	next.Stop(t)
	launch(t, s.chartPod(t, workloads["Job"], 0), "cleanup").WantExit(t, 0)
	lab.Must(t, "the Secrets", differs(s.secretNames(t), nil))
	lab.Must(t, "the status", differs(shop.ingressStatus(t, "web"), nil))
}

func TestOneNodeTakesOverFromNginx(t *testing.T) {
	s, workloads := newWideSite(t, values{Watch: []string{"ingress"}, AllNamespaces: true, AnyTLSSecret: true, DefaultTLSSecret: "cert", HTTPRedirect: true})
	shop := s.sibling(t, "shop", "")
	shop.addService(t, "web", 8080, plain)
	class := "ingressClassName: " + s.namespace
	shop.apply(t, ingress("web", ownHost, "web", class+", tls: [{hosts: ["+ownHost+"]}]"))
	byDefault := s.putCertificate(t)
	a := s.reach(t, s.chartPod(t, workloads["StatefulSet"], 0).Start(t))
	web := s.call(a.Node4, 443).named(ownHost)
	web.trusting(byDefault).wait(t, "web")
	s.client.Dial(t, "tcp", at(a.Node4, 80))

	shop.apply(t, ingress("web", ownHost, "web", class+", tls: [{hosts: ["+ownHost+"], secretName: cert}]"))
	a.WaitProblem(t, exposure.CertificateMissing)
	web.trusting(byDefault).want(t, "web")
	web.trusting(shop.putCertificate(t)).wait(t, "web")
	web.trusting(shop.putCertificate(t)).wait(t, "web") // a renewal

	listings := s.asked(t, func(r request) bool {
		return r.ObjectRef.Resource == "secrets" && (r.Verb == "list" || r.Verb == "watch") && r.ObjectRef.Name != stateSecret
	})
	lab.Must(t, "the lists and watches of Secrets", differs(listings, nil))
}

func TestServicePerObjectNeedsNoAnnotation(t *testing.T) {
	g := newGroup(t)
	g.flags = append(g.flags, "--service-per-object")
	g.addApp(t, "tsappliance", "web")
	g.addApp(t, "nginx", "foreign")
	g.startPair(t)
	var addr netip.Addr
	lab.WaitFor(t, "the address of the Service", func() (err error) {
		status := g.ingressStatus(t, "web")
		if len(status) == 0 || !strings.HasPrefix(status[0].Hostname, g.namespace+"-web-ingress.") {
			return fmt.Errorf("the status is %v", status)
		}
		addr, err = netip.ParseAddr(status[0].IP)
		return err
	})
	g.call(addr, 80).wait(t, "web")
	lab.Must(t, "the status of another class's Ingress", differs(g.ingressStatus(t, "foreign"), nil))
}
