package bench

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// writeApps gives a pod count objects: a Connector that is named after the pod, and Ingresses. It returns the flags that serve them.
func writeApps(b *testing.B, controlURL string, pod *lab.Pod, backend netip.Addr, count int) []string {
	objects := []string{
		fmt.Sprintf("{apiVersion: tsappliance.io/v1alpha1, kind: Connector, metadata: {name: busy}, spec: {hostname: %s, dnat: [%s]}}", pod.Name, backend),
		fmt.Sprintf("{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {clusterIP: %s, ports: [{port: %d}]}}", backend, rawWebPort),
	}
	for i := 1; i < count; i++ {
		objects = append(objects, fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %s-%d},
spec: {defaultBackend: {service: {name: web, port: {number: %d}}}}}`, pod.Name, i, rawWebPort))
	}
	pod.WriteFile(b, "/apps.yaml", strings.Join(objects, "\n---\n"))
	return []string{"--control-url", controlURL, "--state-dir", lab.StateDir, "--node-per-object", "-f", "/apps.yaml"}
}

func (p *proxy) perObjectArgs(b *testing.B) []string {
	return writeApps(b, p.Tailnet.URL, p.pod, p.backend.IPv4, p.nodes)
}

// appsApart lets the clients reach the apps, which do not see each other.
const appsApart = `{"tagOwners": {"tag:app": [], "tag:member": []}, "acls": [{"action": "accept", "src": ["tag:member"], "dst": ["tag:app:*"]}]}`

// nodesCost is that of one process.
type nodesCost struct {
	restart       time.Duration
	megabytes     float64
	percentOfCore float64
}

// BenchmarkNodes runs on headscale, whose access rules let only the client reach the nodes.
func BenchmarkNodes(b *testing.B) {
	if !matches(*onlyRows, "nodes") {
		b.Skip("-rows does not match nodes")
	}
	docsSection := findSection(b, "nodes")
	out := newTable("Idle nodes", "Resident, MB", "CPU, % of a core", "All serve after a restart, s")
	var goals targets
	for _, count := range []int{1, 100} {
		var megabytes, percents, restarts []float64
		for round := range roundsOr(3) {
			b.Run(fmt.Sprint(count, "/round", round+1), func(b *testing.B) {
				cost := measureNodes(b, count)
				megabytes, percents = append(megabytes, cost.megabytes), append(percents, cost.percentOfCore)
				restarts = append(restarts, cost.restart.Seconds())
			})
		}
		out.add(fmt.Sprint(count), withRange(megabytes), withRange(percents), withRange(restarts))
		goals.atMost(fmt.Sprint(count, " nodes: restart"), median(restarts), 10, " s")
		goals.atMost(fmt.Sprint(count, " nodes: idle CPU"), median(percents), 5, "%")
	}
	docsSection.publish(b, out.String())
	goals.print()
}

func measureNodes(b *testing.B, count int) (cost nodesCost) {
	h := lab.NewHeadscale(b, appsApart)
	backend, pod := h.Backend(b), h.Pod(b, "tag:app")
	server := &httptest.Server{Listener: backend.ListenTCP(b, rawWebPort), Config: &http.Server{Handler: http.NotFoundHandler()}}
	server.Start()
	b.Cleanup(server.Close)
	pod.Env[len(pod.Env)-1] = "TS_AUTHKEY=" + h.AuthKey(b, "tag:app", "--reusable")
	pod.Flags = writeApps(b, h.URL(), pod, backend.IPv4, count)
	a := pod.Start(b)
	var urls []string
	lab.WaitWithin(b, 5*time.Minute, "every node", func() error {
		urls = nil
		for _, node := range a.Status(b).Nodes {
			if node.Ready && node.Hostname == pod.Name {
				urls = append(urls, "http://"+netip.AddrPortFrom(node.Addresses[0], rawWebPort).String())
			} else if node.Ready {
				urls = append(urls, "http://"+node.Addresses[0].String())
			}
		}
		if len(urls) < count {
			return fmt.Errorf("%d are ready", len(urls))
		}
		return nil
	})
	client := h.Client(b, "tag:member") // headscale stops telling a stock client that falls behind while they join
	reachAll(b, client, urls)
	a.Stop(b)

	began := time.Now()
	a = pod.Start(b)
	reachAll(b, client, urls)
	cost.restart = time.Since(began)

	const settle, watch = 20 * time.Second, time.Minute
	time.Sleep(settle)
	p := &proxy{process: a.Process}
	used := p.cpuTime(b)
	for range watch / time.Second {
		time.Sleep(time.Second)
		cost.megabytes = max(cost.megabytes, p.memory(b, "VmRSS"))
	}
	cost.percentOfCore = 100 * float64(p.cpuTime(b)-used) / float64(watch)
	return cost
}

// reachAll returns when the backend has answered through every URL.
func reachAll(b *testing.B, client *lab.Client, urls []string) {
	var askers sync.WaitGroup
	for _, url := range urls {
		askers.Go(func() {
			for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
				ctx, cancel := context.WithTimeout(b.Context(), 2*time.Second)
				_, body, _ := client.Get(ctx, url)
				cancel()
				if strings.HasPrefix(body, "404 page not found") {
					return
				}
			}
			b.Errorf("%s does not answer", url)
		})
	}
	askers.Wait()
}

// BenchmarkBusyNode compares one node among 25 with a node that is alone.
func BenchmarkBusyNode(b *testing.B) {
	alone := contender{name: "alone", title: "Alone", nodes: 1}
	among := contender{name: "among", title: "Among 25", nodes: 25}
	rows := []work{works[0], works[2], {"small", "HTTP over TCP forwarding, 1 KiB", requests, true, wrk{arguments: "http://PROXY:8080/small"}.run}}
	o := series[work, sample]{
		rows: rows, contenders: []contender{alone, among}, rounds: 3,
		prepare: func(b *testing.B, r *rig) { r.startNginx(b) },
		measure: func(b *testing.B, p *proxy, w work) sample { return p.measure(b, w) },
	}.run(b)
	out := newTable("Gb/s, or requests a second", alone.title, among.title, "Ratio")
	for _, w := range o.rows {
		out.add(w.title, withRange(o.column(w, alone, rate)), withRange(o.column(w, among, rate)), number(ratio(o.column(w, among, rate), o.column(w, alone, rate))))
	}
	o.section.publish(b, out.String())
}
