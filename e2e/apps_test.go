//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// givenNames returns the names that headscale has given, by address.
func givenNames(t *testing.T, h *lab.Headscale) map[netip.Addr]string {
	var nodes []struct {
		Name      string       `json:"given_name"`
		Addresses []netip.Addr `json:"ip_addresses"`
	}
	lab.Must(t, "list the nodes", json.Unmarshal([]byte(h.Run(t, "nodes", "list", "--output=json")), &nodes))
	names := map[netip.Addr]string{}
	for _, node := range nodes {
		names[node.Addresses[0]] = node.Name
	}
	return names
}

// waitHolder waits until an object is the holder of a node that serves under a name, and returns its address.
func waitHolder(t *testing.T, a *lab.Appliance, object, name string) (addr netip.Addr) {
	t.Helper()
	a.WaitStatus(t, object+" to be served as "+name, func(status exposure.Status) bool {
		i := slices.IndexFunc(status.Nodes, func(n exposure.NodeStatus) bool {
			return n.Ready && n.Object == object && strings.HasPrefix(n.FQDN, name+".")
		})
		if i >= 0 {
			addr = status.Nodes[i].Addresses[0]
		}
		return i >= 0
	})
	return addr
}

func TestHeadscaleAnAppKeepsItsName(t *testing.T) {
	t.Parallel()
	h := lab.NewHeadscale(t, `{
		"tagOwners": {"tag:app": [], "tag:member": []},
		"acls": [{"action": "accept", "src": ["tag:member"], "dst": ["tag:app:*"]}]
	}`)
	s := &webSite{site: &site{pod: h.Pod(t, "tag:app"), backend: h.Backend(t), client: h.Client(t, "tag:member")}}
	s.pod.Env[len(s.pod.Env)-1] = "TS_AUTHKEY=" + h.AuthKey(t, "tag:app", "--reusable")
	serveWebApp(t, s.backend)
	serveName(t, s.backend, namePort, "ssh")
	service := func(metadata, annotations string) string {
		return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {%s, annotations: {tailscale.com/expose: "true", tailscale.com/hostname: shop, %s}},
spec: {clusterIP: BACKEND, ports: [{port: %d}]}}`, metadata, annotations, namePort)
	}
	const challenge = "/.well-known/acme-challenge/token"
	web := ingress{name: "web", annotations: "tailscale.com/hostname: shop", host: "shop.example.com", paths: []string{"/shop"}}
	s.write(t, web.yaml(), ingress{name: "solver", host: "shop.example.com", paths: []string{challenge}}.yaml(), service("name: ssh", ""))
	a := s.startNodes(t)
	shop := a.WaitNodes(t, "shop")["shop"]
	waitName(t, s.client, at(shop, namePort), "ssh")
	for _, path := range []string{"/shop", challenge} {
		s.browserAt(t, shop, http1).get(t, "http://shop.example.com"+path, http.StatusOK)
	}

	// The name keeps its node when all its objects are replaced by one of another namespace, while nothing runs.
	a.Stop(t)
	s.write(t, service("name: moved, namespace: other", ""))
	a = s.startNodes(t)
	if moved := waitHolder(t, a, "service/other/moved", "shop"); moved != shop {
		t.Fatalf("shop is at %s, and was at %s", moved, shop)
	}
	busy := s.pod.Exec(t, "tsappliance", "forget", "shop")
	busy.WantExit(t, 1)
	lab.Must(t, "say why not", contains(busy.Stderr.String(), "is serving service/other/moved"))

	// An object under other tags gets the name, and not the node.
	s.write(t, service("name: tagged", "tailscale.com/tags: 'tag:app'"))
	tagged := waitHolder(t, a, "service/default/tagged", "shop")
	if names := givenNames(t, h); tagged == shop || !strings.HasPrefix(names[shop], "retired-") {
		t.Fatalf("the new shop is at %s, among %v", tagged, names)
	}

	// A node that is forgotten leaves its name free too.
	s.write(t)
	a.WaitNodes(t)
	for _, name := range []string{"shop", "service/other/moved"} {
		s.pod.Exec(t, "tsappliance", "forget", name).WantExit(t, 0)
	}
	a.WaitStatus(t, "no node to be stored", func(status exposure.Status) bool { return len(status.Nodes) == 0 })
	if names := slices.Collect(maps.Values(givenNames(t, h))); slices.Contains(names, "shop") {
		t.Errorf("a device still has the name: %v", names)
	}

	// A name that some other device has is a Problem.
	web.annotations = "tailscale.com/hostname: " + s.client.Name
	s.write(t, web.yaml())
	a.WaitProblem(t, exposure.NameDiffers)
}
