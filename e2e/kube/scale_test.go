//go:build linux

package kube

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

var scale = flag.Bool("scale", false, "run the measurements of cost at scale, which print their figures")

func measuring(t *testing.T) {
	if !*scale {
		t.Skip("a measurement; run it with -scale")
	}
}

// cpuTime sums over the threads, which the kernel counts in nanoseconds.
func cpuTime(t *testing.T, p *lab.Process) (total time.Duration) {
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", p.PID()))
	lab.Must(t, "list the threads", err)
	for _, path := range paths {
		var ran time.Duration
		text, err := os.ReadFile(path)
		if err == nil {
			_, err = fmt.Sscan(string(text), &ran)
		}
		lab.Must(t, "read "+path, err)
		total += ran
	}
	return total
}

func peakMB(t *testing.T, p *lab.Process) int {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	lab.Must(t, "read the process's status", err)
	_, rest, _ := strings.Cut(string(text), "VmHWM:")
	var kB int
	_, err = fmt.Sscan(rest, &kB)
	lab.Must(t, "read the peak", err)
	return kB * 1024 / 1e6
}

// putSlice writes the slice of a hundred endpoints with the given number, less the first few.
func (s *site) putSlice(t *testing.T, number, without int) {
	var endpoints []string
	for i := without; i < 100; i++ {
		endpoints = append(endpoints, fmt.Sprintf("{addresses: [10.200.%d.%d]}", number, i+1))
	}
	s.apply(t, fmt.Sprintf(`{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{name: main, port: 80}],
metadata: {name: big-%d, labels: {kubernetes.io/service-name: big}}, endpoints: [%s]}`, number, strings.Join(endpoints, ", ")))
}

func TestScaleOfEndpoints(t *testing.T) {
	measuring(t)
	s := newSite(t, watching("ingress"))
	s.apply(t, "{apiVersion: v1, kind: Service, metadata: {name: big}, spec: {clusterIP: None, ports: [{name: main, port: 80}]}}")
	for number := range 10 {
		s.putSlice(t, number, 0)
	}
	ingresses := 0
	for _, rules := range []int{1000, 5000} {
		for ; ingresses < rules/50; ingresses++ {
			var paths []string
			for i := range 50 {
				paths = append(paths, fmt.Sprintf("{path: /p%d, pathType: Prefix, backend: {service: {name: big, port: {name: main}}}}", i))
			}
			s.apply(t, fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: app-%d},
spec: {ingressClassName: tsappliance, rules: [{host: app-%[1]d.example.com, http: {paths: [%s]}}]}}`, ingresses, strings.Join(paths, ", ")))
		}
		a := s.newPod(t).Run(t)
		time.Sleep(5 * time.Second) // for the statuses to be written, and their own changes to pass
		const changes = 20
		cpu, logged := cpuTime(t, a.Process), len(a.Stderr.String())
		for i := range changes {
			s.putSlice(t, 0, 1-i%2)
			lab.WaitFor(t, "the change in the log", func() error {
				return differs(strings.Count(a.Stderr.String()[logged:], "\n"), i+1)
			})
		}
		peak, each := peakMB(t, a.Process), (cpuTime(t, a.Process)-cpu)/changes
		t.Logf("%d rules on 1,000 endpoints: a peak of %d MB; one endpoint's change takes %v of CPU and logs one line", rules, peak, each)
		if peak >= 150 || each >= 20*time.Millisecond {
			t.Error("the limits are 150 MB and 20 ms")
		}
		a.Stop(t)
	}
}

func TestScaleOfNamespaces(t *testing.T) {
	measuring(t)
	s, workloads := newWideSite(t, values{Watch: []string{"ingress"}, AllNamespaces: true, AnyTLSSecret: true})
	ca, err := pki.NewAuthority("apps")
	lab.Must(t, "make an authority", err)
	// add creates the Ingress last, as Helm does, and returns its host and when that began.
	add := func(in *site, name string) (host string, began time.Time) {
		host = name + "." + in.namespace + ".example.com"
		cert, err := ca.Issue(time.Now().AddDate(0, 3, 0), host)
		lab.Must(t, "issue a certificate", err)
		in.apply(t, fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: %s}, stringData: {tls.crt: %q, tls.key: %q}}", name, cert.CertPEM, cert.KeyPEM),
			fmt.Sprintf("{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {ports: [{name: main, port: 5432}]}}", name))
		in.setEndpoint(t, name, true)
		began = time.Now()
		in.apply(t, ingress(name, host, name, fmt.Sprintf("ingressClassName: %s, tls: [{hosts: [%s], secretName: %s}]", s.namespace, host, name)))
		return host, began
	}
	serveName(t, s.backend, at(s.backend.IPv4, 5432), "app")
	var teams []*site
	for i := range 200 {
		teams = append(teams, s.sibling(t, fmt.Sprint(i), ""))
		for j := range 5 {
			add(teams[i], fmt.Sprint("app", j))
		}
	}
	began := time.Now()
	a := s.reach(t, s.chartPod(t, workloads["StatefulSet"], 0).Start(t))
	ready := time.Since(began)
	for _, team := range teams { // they are not written in this order
		lab.WaitWithin(t, 5*time.Minute, "every status", func() error { return differs(len(team.ingressStatus(t, "app4")), 2) })
	}

	var took []time.Duration
	for i := range 20 {
		host, began := add(s.sibling(t, fmt.Sprint("new", i), ""), "app")
		for web := s.call(a.Node4, 443).named(host).trusting(ca.Pool()); web.answered(t) == nil && time.Since(began) < lab.Patience; {
			time.Sleep(5 * time.Millisecond)
		}
		took = append(took, time.Since(began).Round(time.Millisecond))
		time.Sleep(500 * time.Millisecond) // for its status to be written, and that change to pass
	}
	slices.Sort(took)
	watches := len(s.asked(t, func(r request) bool { return r.Verb == "watch" }))
	t.Logf("1,000 Ingresses with a Secret each, in 200 namespaces: ready after %v, with %d watches and a peak of %d MB; a new one serves after %v, and at most %v",
		ready.Round(100*time.Millisecond), watches, peakMB(t, a.Process), took[len(took)/2], took[len(took)-1])
	if problems := a.Status(t).Problems; len(problems) > 0 || took[len(took)-1] > 200*time.Millisecond {
		t.Errorf("the limit is 200 ms and no Problem; there are %d", len(problems))
	}
}
