//go:build linux

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

// app is an Ingress as the operator's users write it. It also serves plain HTTP.
func app(name, annotations string) string {
	return ingress{
		name: name, tls: "{hosts: [" + name + "]}", paths: []string{"/" + name},
		annotations: "tailscale.com/http-endpoint: enabled, " + annotations,
	}.yaml()
}

// startNodes runs the manifests with a node for each object.
func (s *webSite) startNodes(t *testing.T, args ...string) *lab.Appliance {
	t.Helper()
	if i := slices.Index(s.pod.Flags, "--hostname"); i >= 0 {
		s.pod.Flags = slices.Delete(s.pod.Flags, i, i+2)
	}
	return s.pod.Start(t, append([]string{"--node-per-object", "-f", manifestDir, "--drain-timeout=1s"}, args...)...)
}

func (s *webSite) waitApps(t *testing.T, addrs map[string]netip.Addr) {
	t.Helper()
	for name, addr := range addrs {
		lab.WaitFor(t, "a reply from "+name, func() error { return s.client.Ping(addr, 56, time.Second) })
		s.browserAt(t, addr, http1).waitGet(t, "http://"+name+"/"+name, http.StatusOK)
	}
}

func (s *webSite) nodeDir(name string) string {
	return s.pod.Path(lab.StateDir + "/nodes/" + nodeset.Name("ingress/default/"+name))
}

func wantSameNodes(t *testing.T, got, want map[string]netip.Addr) {
	t.Helper()
	if !maps.Equal(got, want) {
		t.Fatalf("the nodes are %v, want %v as before", got, want)
	}
}

func TestEachObjectHasItsOwnNodeAndCertificate(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	pebble := s.usePebble(t, longLife)
	const database = `{apiVersion: v1, kind: Service, metadata: {name: db, namespace: shop, annotations: {tailscale.com/expose: "true"}},
spec: {clusterIP: BACKEND, ports: [{port: 7}]}}`
	serveName(t, s.backend, namePort, "db")
	s.write(t, app("wiki", `tailscale.com/funnel: "true"`), app("photos", ""), database,
		"{apiVersion: tsappliance.io/v1alpha1, kind: Connector, metadata: {name: lan}, spec: {dnat: [BACKEND]}}")
	a := s.startNodes(t)
	names := []string{"wiki", "photos", "shop-db", "lan-connector"}
	addrs := a.WaitNodes(t, names...)
	waitSettled(t, a)
	a.WaitReady(t)

	waitName(t, s.client, at(addrs["shop-db"], namePort), "db")
	waitName(t, s.client, at(addrs["lan-connector"], namePort), "db")
	wantRefused(t, s.client, "tcp", at(addrs["shop-db"], 80))
	for name, other := range map[string]string{"wiki": "photos", "photos": "wiki"} {
		b, fqdn := s.browserAt(t, addrs[name], http1), name+"."+tailnet.Domain
		b.waitGet(t, "https://"+fqdn+"/"+name, http.StatusOK)
		if login := b.seen(t, "https://"+fqdn+"/"+name).Header.Get("Tailscale-User-Login"); login == "" {
			t.Errorf("%s was not told who is calling", name)
		}
		b.get(t, "http://"+other+"/"+other, http.StatusNotFound)
		if _, err := b.tryGet(t, "https://"+other+"."+tailnet.Domain+"/"+other, http.StatusNotFound); err == nil {
			t.Errorf("%s has the certificate of %s", name, other)
		}
		wantRefused(t, s.client, "tcp", at(addrs[name], namePort))
	}
	funnel := func(name string) dialFunc {
		return s.funnelTo(addrs[name], name)
	}
	newBrowser(t, funnel("wiki"), s.roots, http1).waitGet(t, "https://wiki."+tailnet.Domain+"/wiki", http.StatusOK)
	if _, err := funnel("photos")(patiently(t), "tcp", ""); !errors.Is(err, errNoFunnel) {
		t.Errorf("Funnel to a node that has not asked for it: %v", err)
	}
	a.WaitMetric(t, 4, "tsappliance_node_ready")
	if sent := a.Metric(t, "tailscaled_outbound_bytes_total", "node=ingress/default/wiki"); sent == 0 {
		t.Error("the metrics of tsnet do not name the node")
	}

	status := s.pod.Exec(t, "tsappliance", "status")
	status.WantExit(t, 0)
	if out := status.Stdout.String(); strings.Count(out, "serving\n") != 4 || strings.Count(out, "\n") != 7 {
		t.Errorf("status prints\n%s\nwant a line for each node, and little else", out)
	}

	a.Kill(t)
	a = s.startNodes(t)
	wantSameNodes(t, a.WaitNodes(t, names...), addrs)
	waitSettled(t, a)
	if accounts := pebble.Accounts(); accounts != 1 {
		t.Errorf("%d ACME accounts were made, want 1", accounts)
	}
	lab.Must(t, "order once for each Ingress", checkOrders(pebble, 2))
}

func TestNodesComeAndGo(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.write(t, app("stays", ""), app("goes", ""))
	a := s.startNodes(t)
	addrs := a.WaitNodes(t, "stays", "goes")
	s.waitApps(t, addrs)
	kept := s.browserAt(t, addrs["stays"], http1).openWebSocket(t, "http://stays/stays")
	cut := s.browserAt(t, addrs["goes"], http1).openWebSocket(t, "http://goes/goes")

	s.write(t, app("stays", ""), app("comes", ""))
	cut.wantCut(t)
	s.waitApps(t, a.WaitNodes(t, "stays", "comes"))
	kept.echo(t, "undisturbed")

	s.write(t, app("stays", ""), app("goes", ""))
	wantSameNodes(t, a.WaitNodes(t, "stays", "goes"), addrs)
	s.waitApps(t, addrs)
	kept.echo(t, "undisturbed")

	// The time since an object went counts across restarts, and a refused object has not gone.
	s.write(t, app("stays", ""), app("goes", "nginx.ingress.kubernetes.io/server-snippet: deny"))
	a.WaitNodes(t, "stays")
	a.Stop(t)
	a = s.startNodes(t, "--forget-after=1ms")
	a.WaitStatus(t, "one node to be forgotten", func(st exposure.Status) bool {
		_, err := os.Stat(s.nodeDir("comes"))
		return len(st.Nodes) == 1 && st.Nodes[0].Ready && errors.Is(err, fs.ErrNotExist)
	})
	s.write(t, app("stays", ""), app("goes", ""))
	wantSameNodes(t, a.WaitNodes(t, "stays", "goes"), addrs)

	a.Stop(t)
	cleanup := s.pod.Exec(t, "tsappliance", append([]string{"cleanup", "--node-per-object"}, s.pod.Flags...)...)
	cleanup.WantExit(t, 0)
	left, err := os.ReadDir(s.pod.Path(lab.StateDir + "/nodes"))
	if loggedOut := strings.Count(cleanup.Stderr.String(), "the node is logged out"); err != nil || len(left) > 0 || loggedOut != 2 {
		t.Errorf("cleanup logged %d nodes out and left %v (%v)", loggedOut, left, err)
	}
}

func TestANodeThatFailsDisturbsNoOther(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	api := tsapi.New(s.Tailnet)
	api.RefuseTag("tag:secret")
	server := &httptest.Server{Listener: s.pod.ListenTCP(t, 8443), Config: &http.Server{Handler: api.Handler("pod")}}
	server.Start()
	t.Cleanup(server.Close)
	s.pod.Env = append(s.pod.Env, "TS_CLIENT_ID="+tsapi.ClientID, "TS_CLIENT_SECRET="+tsapi.ClientSecret+"?baseURL=http://127.0.0.1:8443")
	s.write(t, app("damaged", ""))
	a := s.startNodes(t)
	first := a.WaitNodes(t, "damaged")["damaged"]
	a.Stop(t)
	state := s.nodeDir("damaged") + "/tailscaled.state"
	good, err := os.ReadFile(state)
	lab.Must(t, "read the state", err)
	lab.Must(t, "damage the state", os.WriteFile(state, good[:len(good)/2], 0o600))

	s.write(t, app("damaged", ""), app("refused", "tailscale.com/tags: tag:secret"), app("well", ""), app("excess", ""))
	a = s.startNodes(t, "--max-nodes=3", "--forget-after=0")
	a.WaitReady(t)
	s.waitApps(t, a.WaitNodes(t, "well"))
	for reason, name := range map[exposure.Reason]string{exposure.NodeFailed: "damaged", exposure.LoginFailed: "refused", exposure.NodeLimit: "excess"} {
		if p := a.WaitProblem(t, reason); p.Object != "ingress/default/"+name {
			t.Errorf("%s is not about %s", p, name)
		}
	}

	lab.Must(t, "restore the state", os.WriteFile(state, good, 0o600))
	s.write(t, app("damaged", ""), app("refused", "tailscale.com/tags: tag:web"), app("excess", ""))
	if addrs := a.WaitNodes(t, "damaged", "refused", "excess"); addrs["damaged"] != first {
		t.Errorf("the restored node is at %s, want %s", addrs["damaged"], first)
	}
	lab.WaitFor(t, "the device of the deleted object to be deleted", func() error {
		deletions := api.Requests(func(r tsapi.Request) bool { return r.Method == http.MethodDelete })
		if len(deletions) != 1 || !strings.HasSuffix(deletions[0].Path, "/"+string(s.stableID("well"))) {
			return fmt.Errorf("the deletions are %v", deletions)
		}
		return nil
	})
}

func (s *webSite) stableID(hostname string) tailcfg.StableNodeID {
	return s.Tailnet.Node(hostname).StableID
}

// headscale gives a node the tags of its key, whatever it asks for.
func TestHeadscaleNodeWaitsForItsTags(t *testing.T) {
	t.Parallel()
	h := lab.NewHeadscale(t, `{
		"tagOwners": {"tag:app": [], "tag:private": [], "tag:member": [], "tag:admin": []},
		"acls": [
			{"action": "accept", "src": ["tag:member"], "dst": ["tag:app:*"]},
			{"action": "accept", "src": ["tag:admin"], "dst": ["tag:app:*", "tag:private:*"]}
		]
	}`)
	s := &webSite{site: &site{pod: h.Pod(t, "tag:app"), backend: h.Backend(t), client: h.Client(t, "tag:member")}}
	s.pod.Env[len(s.pod.Env)-1] = "TS_AUTHKEY=" + h.AuthKey(t, "tag:app", "--reusable")
	serveWebApp(t, s.backend)
	s.write(t, app("wiki", ""), app("vault", "tailscale.com/tags: tag:private"))
	a := s.startNodes(t)
	s.waitApps(t, a.WaitNodes(t, "wiki"))
	if p := a.WaitProblem(t, exposure.TagsDiffer); p.Warning {
		t.Errorf("%s is only a warning", p)
	}
	a.Stop(t)
	a = s.startNodes(t)
	s.waitApps(t, a.WaitNodes(t, "wiki"))
	a.WaitProblem(t, exposure.TagsDiffer)
	vault := a.Status(t).Nodes[0].Addresses[0]
	lab.WaitFor(t, "a reply from the node", func() error { return s.client.Ping(vault, 56, time.Second) })
	wantRefused(t, s.client, "tcp", at(vault, 80))

	var nodes []struct {
		ID   int
		Name string
	}
	lab.Must(t, "list the nodes", json.Unmarshal([]byte(h.Run(t, "nodes", "list", "--output=json")), &nodes))
	for _, node := range nodes {
		if node.Name == "vault" {
			h.Run(t, "nodes", "tag", "--identifier", fmt.Sprint(node.ID), "--tags", "tag:private")
		}
	}
	addrs := a.WaitNodes(t, "wiki", "vault")
	wantShutOut(t, s.client, at(vault, 80))
	s.client = h.Client(t, "tag:admin")
	s.waitApps(t, addrs)
}

func TestOneAppsStreamKeepsNoOtherDownAtAStop(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.write(t, app("wiki", ""), app("shop", ""))
	a := s.startNodes(t, "--drain-timeout", forever)
	addrs := a.WaitNodes(t, "wiki", "shop")
	s.waitApps(t, addrs)
	stream := s.browserAt(t, addrs["wiki"], http1).openEvents(t, s.app, "http://wiki/wiki")

	a.Signal(t, syscall.SIGHUP)
	lab.WaitFor(t, "the reload in the log", func() error {
		if !strings.Contains(a.Stderr.String(), "reloading") {
			return errors.New("it is not there")
		}
		return nil
	})
	wantAdmin(t, a, "/readyz", http.StatusOK)

	a.Signal(t, syscall.SIGTERM)
	a.WaitProblem(t, exposure.Draining)
	for range 20 {
		stream.pass(t, "while draining")
		for name, addr := range addrs {
			s.browserAt(t, addr, http1).get(t, "http://"+name+"/"+name, http.StatusOK)
		}
	}
	stream.finish(t)
	a.WantExit(t, 0)
}
