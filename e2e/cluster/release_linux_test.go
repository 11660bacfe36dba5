package cluster

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const (
	releaseName = "edge"
	fullName    = releaseName + "-tsappliance"
	pod         = fullName + "-0"
	nodeName    = "shop." + tailnet.Domain
	webHost     = "web.example.test"

	// What the backend answers, by whether the request named its caller.
	identified = "hello node=laptop"
	anonymous  = "hello node="
)

// TestChart follows a release of one pod, one of two, one with the kernel engine, one
// with many nodes, one whose apps move, one for egress and two for the API, from install to uninstall.
func TestChart(t *testing.T) {
	c := newCluster(t)
	c.buildImages(t)
	c.startControlPlane(t)
	c.startNode(t)
	r := &release{cluster: c, tailnet: startTailnet(t, c.Box)}
	r.tailnet.Control.RequireAuthKey = authKey
	r.headscale = r.startHeadscale(t, appsPolicy)
	c.giveNodeTheDefaultImage(t, r.tailnet)
	c.explainFailure(t)

	// Each step needs those before it.
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"install", r.install},
		{"examples", func(t *testing.T) { testExamples(t, c) }},
		{"Connector rules", func(t *testing.T) { testConnectorRules(t, c) }},
		{"status", r.checkStatus},
		{"from the tailnet", r.reachFromTailnet},
		{"from the cluster", r.reachFromCluster},
		{"a backend's rollout fails no request", r.rollOutBackend},
		{"a new pod is the same node", r.replacePod},
		{"uninstall", r.uninstall},
		{"install replicas", r.installReplicas},
		{"a rolling restart keeps the VIP", r.restartReplicas},
		{"uninstall replicas", r.uninstallReplicas},
		{"kernel engine", r.testKernelEngine},
		{"a node for each of 25 apps", r.serveManyApps},
		{"apps move between pods", r.moveApps},
		{"egress to PostgreSQL", r.carryEgress},
		{"the API behind a VIP on headscale", r.proxyAPIBehindVIP},
		{"the API behind a Service, with no secret", r.proxyAPIBehindService},
	} {
		if !t.Run(step.name, step.run) {
			return
		}
	}
}

// release is the chart with testdata/values.yaml, serving testdata/app.yaml.
type release struct {
	*cluster
	tailnet   *box.Tailnet
	headscale *headscale
	addr      string // the node's IPv4 address, as the control server gave it out
}

func (r *release) install(t *testing.T) {
	cert, key := r.issue(t, "web", webHost)
	r.kubectl(t, "create", "secret", "tls", "web-tls", "--cert="+cert, "--key="+key)
	r.kubectl(t, "apply", "--filename="+abs(t, "testdata/app.yaml"))
	r.Run(t, r.programs["helm"], "install", releaseName, abs(t, root+"/deploy/chart"), "--wait", "--timeout="+patience.String(),
		"--values="+abs(t, "testdata/values.yaml"), "--set=controlURL="+r.tailnet.URL, "--set=auth.authKey="+authKey)
	r.awaitKubectl(t, "wait", "--for=condition=Ready", "pod/"+pod, "pod/backend")

	node := r.tailnet.Node("shop")
	if node == nil {
		t.Fatal("the pod is ready, and the tailnet has no node named shop")
	}
	r.addr = node.Addresses[0].Addr().String()
}

func (r *release) checkStatus(t *testing.T) {
	for object, want := range map[string][]string{
		"ingress/web": {nodeName, r.addr, "port 80", "port 443"},
		"service/db":  {nodeName, r.addr, "mode Proxy"},
	} {
		await(t, "the status of "+object, func() error {
			status, err := r.loadBalancer(object)
			if err != nil {
				return err
			}
			var facts []string
			for _, entry := range status.Ingress {
				facts = append(facts, entry.Hostname, entry.IP, "mode "+entry.IPMode)
				for _, port := range entry.Ports {
					facts = append(facts, fmt.Sprint("port ", port.Port))
				}
			}
			for _, fact := range want {
				if !slices.Contains(facts, fact) {
					return fmt.Errorf("%+v lacks %s", status, fact)
				}
			}
			return nil
		})
	}
	fqdn := r.kubectl(t, "get", "secret/"+pod, "--output=go-template={{.data.device_fqdn | base64decode}}")
	if strings.TrimSuffix(fqdn, ".") != nodeName {
		t.Errorf("device_fqdn in the state Secret = %q, want %s", fqdn, nodeName)
	}
}

// fetch waits until url answers, with its host at addr, and returns the body.
func (r *release) fetch(t *testing.T, url, addr string, flags ...string) (body string) {
	t.Helper()
	args := append([]string{"--silent", "--show-error", "--fail", "--max-time", "5", "--cacert", r.caFile, "--connect-to", "::" + addr + ":", url}, flags...)
	await(t, url+" at "+addr, func() (err error) {
		body, err = r.Output("curl", args...)
		return err
	})
	return body
}

func (r *release) reachFromTailnet(t *testing.T) {
	for _, url := range []string{"http://" + webHost, "https://" + webHost} {
		if body := r.fetch(t, url, r.addr, "--socks5", socks); !strings.HasPrefix(body, identified) {
			t.Errorf("%s answered %q, want it to begin %q", url, body, identified)
		}
	}
	if body := r.fetch(t, "http://db:5432", r.addr, "--socks5", socks); body != anonymous {
		t.Errorf("the Service answered %q, want %q", body, anonymous)
	}
}

func (r *release) reachFromCluster(t *testing.T) {
	clusterIP := r.kubectl(t, "get", "service/"+fullName, "--output=jsonpath={.spec.clusterIP}")
	for _, url := range []string{"http://" + webHost, "https://" + webHost} {
		if body := r.fetch(t, url, clusterIP, "--header", "Tailscale-Node-Name: claimed"); body != anonymous {
			t.Errorf("%s answered %q, want %q", url, body, anonymous)
		}
	}
}

func (r *release) replacePod(t *testing.T) {
	r.checkNoRestarts(t)
	nodes := r.tailnet.Control.NumNodes()
	// The new pod must start without credentials. Unlike a real control server,
	// this one would demand the key even of a node that it knows.
	r.tailnet.Control.RequireAuthKey = ""
	r.kubectl(t, "delete", "secret/"+fullName+"-auth")
	r.kubectl(t, "delete", "pod/"+pod)
	r.awaitKubectl(t, "wait", "--for=condition=Ready", "pod/"+pod)

	if now := r.tailnet.Control.NumNodes(); now != nodes {
		t.Errorf("the tailnet has %d nodes, want %d as before", now, nodes)
	}
	r.checkStatus(t)
	r.reachFromTailnet(t)
	r.reachFromCluster(t)
	r.checkNoRestarts(t)
}

func (r *release) checkNoRestarts(t *testing.T) {
	t.Helper()
	if n := r.kubectl(t, "get", "pod/"+pod, "--output=jsonpath={.status.containerStatuses[0].restartCount}"); n != "0" {
		t.Errorf("the container has restarted %s times", n)
	}
}

// uninstall holds a flow open, so that the cleanup hook finds the pod draining.
func (r *release) uninstall(t *testing.T) {
	flow := dialTailnet(t, r.Box, r.addr+":5432")
	roundTrip(t, flow)
	done := make(chan error, 1)
	go func() {
		_, err := r.Output(r.programs["helm"], "uninstall", releaseName, "--timeout="+patience.String())
		done <- err
	}()
	await(t, "the hook to wait for the pod", func() error {
		log, err := r.tryKubectl("logs", "--selector=app.kubernetes.io/component=cleanup")
		if err == nil && !strings.Contains(log, "waiting for a pod to stop") {
			err = fmt.Errorf("its log is %q", log)
		}
		return err
	})
	r.kubectl(t, "get", "secret/"+pod)
	roundTrip(t, flow)
	lab.Must(t, "close the flow", flow.Close())
	lab.Must(t, "uninstall", <-done)

	r.awaitGone(t, releaseName)
	for _, object := range []string{"ingress/web", "service/db"} {
		if status, err := r.loadBalancer(object); err != nil || len(status.Ingress) > 0 {
			t.Errorf("the status of %s = %+v (error: %v), want none", object, status, err)
		}
	}
	// This waits for the objects to go, which a finalizer would prevent.
	r.kubectl(t, "delete", "ingress/web", "service/db", "secret/web-tls")
}

// awaitGone waits until no object of the namespace is named after a release.
func (r *release) awaitGone(t *testing.T, name string) {
	t.Helper()
	await(t, "the release's objects to go", func() error {
		names, err := r.tryKubectl("get", "--output=name",
			"statefulsets,deployments,jobs,pods,services,secrets,serviceaccounts,roles,rolebindings,leases,poddisruptionbudgets")
		if err == nil && strings.Contains(names, name) {
			err = fmt.Errorf("the namespace has:\n%s", names)
		}
		return err
	})
}

// roundTrip makes one request and leaves the connection open.
func roundTrip(t *testing.T, conn net.Conn) {
	t.Helper()
	lab.Must(t, "set a deadline", conn.SetDeadline(time.Now().Add(lab.Patience)))
	_, err := io.WriteString(conn, "GET / HTTP/1.1\r\nHost: db\r\n\r\n")
	lab.Must(t, "send a request", err)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	lab.Must(t, "read the response", err)
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); err != nil || string(body) != anonymous {
		t.Fatalf("the Service answered %q (error: %v), want %q", body, err, anonymous)
	}
}
