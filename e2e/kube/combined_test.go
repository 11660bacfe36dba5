//go:build linux

package kube

import (
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// fileService is a Service for a file, which leads a port to the backend's own address.
func (s *site) fileService(name string, port uint16) string {
	return fmt.Sprintf("{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {%s, clusterIP: %s, ports: [{port: %d}]}}\n",
		name, ourBalancer, s.backend.IPv4, port)
}

func TestOneNodeServesAClusterFilesAndFlags(t *testing.T) {
	s := newSite(t, watching("ingress"))
	serveName(t, s.backend, at(s.backend.IPv4, 7001), "flag")
	serveName(t, s.backend, at(s.backend.IPv4, 7002), "file")
	s.addService(t, "web", 8080, plain)
	s.apply(t, ingress("web", "", "web", "ingressClassName: tsappliance"))
	byFlag := fmt.Sprintf("--tcp=7001=%s:7001", s.backend.IPv4)
	workloads := s.install(t, values{Watch: s.watch, Hostname: "mixed", ExtraArgs: []string{byFlag, "--file=/db.yaml"}})
	s.watch = nil
	pod := s.chartPod(t, workloads["StatefulSet"], 0)
	pod.WriteFile(t, "/db.yaml", s.fileService("db", 7002))
	a := s.reach(t, pod.Start(t))
	s.call(a.Node4, 80).wait(t, "web")
	s.call(a.Node4, 7001).want(t, "flag")
	s.call(a.Node4, 7002).want(t, "file")
	s.waitIngress(t, "web", a, 80)

	// A fault or a removal in one source leaves the others alone, and a flag keeps its port.
	pod.WriteFile(t, "/db.yaml", "{kind: [")
	a.WaitProblem(t, exposure.ReloadFailed)
	s.delete(t, ingresses, "web")
	s.call(a.Node4, 80).waitNoAnswer(t)
	s.call(a.Node4, 7002).want(t, "file")
	pod.WriteFile(t, "/db.yaml", s.fileService("db", 7001))
	a.WaitProblem(t, exposure.PortConflict)
	s.call(a.Node4, 7001).want(t, "flag")
	s.call(a.Node4, 7002).wantNoAnswer(t)
}

func throughProxy(t *testing.T, from *lab.Host, scheme string, proxy, to netip.AddrPort) (string, error) {
	transport := &http.Transport{DialContext: from.DialContext, DisableKeepAlives: true, Proxy: http.ProxyURL(&url.URL{Scheme: scheme, Host: proxy.String()})}
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+to.String(), nil)
	lab.Must(t, "make a request", err)
	return bodyOf(&http.Client{Transport: transport, Timeout: lab.Patience}, req)
}

func TestNodePerObjectBesideEgressTheProxiesAndAVIP(t *testing.T) {
	const vip = "10.99.7.1"
	s := &egressSite{site: newSite(t, watching("ingress/none"))}
	s.watch, s.client = nil, s.Client(t)
	serveName(t, s.client.Host, at(s.client.Node4, 443), "peer")
	serveName(t, s.backend, at(s.backend.IPv4, 7001), "flag")
	workloads := s.install(t, values{
		Watch: []string{"ingress", "egress"}, NodePerObject: true, Hostname: "home", VIPs: []string{vip}, Cleanup: toggle{true},
		ExtraArgs: []string{"--socks5=127.0.0.1:1055", "--http-proxy=127.0.0.1:1055", fmt.Sprintf("--tcp=7001=%s:7001", s.backend.IPv4)},
	})
	web := s.addApp(t, "tsappliance", "web")
	s.apply(t, s.placeholder("db", ""))

	var first map[string]netip.Addr
	for range 2 { // the second pod is the same nodes
		s.a = s.chartPod(t, workloads["StatefulSet"], 0).Start(t, "--handover-delay=0s", briefDrain)
		addrs := s.a.WaitNodes(t, "home", web)
		if first == nil {
			first = addrs
		}
		lab.Must(t, "the nodes", differs(fmt.Sprint(addrs), fmt.Sprint(first)))
		s.waitShows(t, "web", addrs[web])
		s.call(addrs[web], 80).wait(t, "web")
		s.call(netip.MustParseAddr(vip), 7001).wait(t, "flag")
		s.call(addrs[web], 7001).wantNoAnswer(t)
		s.call(addrs["home"], 80).wantNoAnswer(t)

		proxy := s.proxyOf(t, "db")
		s.markReady(t, proxy)
		s.waitCondition(t, "db", "TailscaleProxyReady", "ProxyCreated")
		s.wantCarried(t, proxy)
		for _, scheme := range []string{"socks5", "http"} {
			got, err := throughProxy(t, s.a.Host, scheme, netip.MustParseAddrPort("127.0.0.1:1055"), at(s.client.Node4, 443))
			lab.Must(t, "call through "+scheme, err)
			lab.Must(t, "the answer through "+scheme, differs(got, "peer"))
		}
		s.a.Stop(t)
	}
	launch(t, s.chartPod(t, workloads["Job"], 0), "cleanup").WantExit(t, 0)
	lab.Must(t, "the Secrets", differs(s.secretNames(t), nil))
	left, err := s.resource(services).List(t.Context(), metav1.ListOptions{LabelSelector: "tsappliance.io/egress-of"})
	lab.Must(t, "list the proxy Services", err)
	lab.Must(t, "the proxy Services", differs(len(left.Items), 0))
}

func TestAnObjectsNodeLeadsToNoProxyOfTheHomeNode(t *testing.T) {
	s := newSite(t, values{Watch: []string{"service"}, NodePerObject: true})
	s.client = s.Client(t)
	pod := s.newPod(t)
	pod.WriteFile(t, "/loop.yaml", fmt.Sprintf(
		"{apiVersion: v1, kind: Service, metadata: {name: loop}, spec: {%s, clusterIP: %s, ports: [{port: 1055}]}}\n", ourBalancer, pod.IPv4))
	serveName(t, s.client.Host, at(s.client.Node4, 443), "peer")
	s.addService(t, "db", 5432, ourBalancer)
	a := pod.Start(t, "--node-per-object", "--hostname=home", "--http-proxy=:1055", "--file=/loop.yaml")
	db := s.namespace + "-db"
	addrs := a.WaitNodes(t, "home", db, "default-loop")
	s.call(addrs[db], 5432).wait(t, "db")
	peer := at(s.client.Node4, 443)
	lab.WaitFor(t, "the proxy to serve a pod", func() error {
		_, err := throughProxy(t, s.backend, "http", at(pod.IPv4, 1055), peer)
		return err
	})
	if got, err := throughProxy(t, s.client.Host, "http", at(addrs["default-loop"], 1055), peer); err == nil {
		t.Errorf("a peer has used the home node's proxy, and got %q", got)
	}
}

func TestNodePerObjectBesideAProxyGroup(t *testing.T) {
	g := newGroup(t)
	workloads := g.install(t, values{Watch: []string{"ingress"}, NodePerObject: true, ProxyGroup: groupName, Hostname: "home"})
	own, service := g.addApp(t, "tsappliance", "own"), g.addDB(t, "db")
	pod := g.chartPod(t, workloads["Deployment"], 0)
	g.giveAPI(t, pod, release)
	a := pod.Start(t, briefDrain, briefHandover)
	g.callService(t, service, 5432).wait(t, "db")
	addrs := a.WaitNodes(t, "home", own)
	g.waitShows(t, "own", addrs[own])
	waitShown(t, g.shownOnService, "db", g.entry(t, service))
	g.call(addrs[own], 80).wait(t, "own")
	g.call(addrs[own], 5432).wantNoAnswer(t)

	// The home node moves like an app, and its Services with it.
	pod = g.chartPod(t, workloads["Deployment"], 0)
	g.giveAPI(t, pod, release)
	next := pod.Run(t)
	a.Stop(t)
	lab.Must(t, "the nodes", differs(fmt.Sprint(next.WaitNodes(t, "home", own)), fmt.Sprint(addrs)))
	g.callService(t, service, 5432).wait(t, "db")
	g.call(addrs[own], 80).wait(t, "own")
	later := g.addDB(t, "later")
	g.callService(t, later, 5432).wait(t, "later")
	waitShown(t, g.shownOnService, "later", g.entry(t, later))
}
