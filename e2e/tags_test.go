//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// sharingOneNode is an open Ingress, and an Ingress and a Service that ask for a tag.
func sharingOneNode(tag string) []string {
	return []string{
		ingress{name: "open", paths: []string{"/"}}.yaml(),
		ingress{name: "vault", annotations: "tailscale.com/tags: " + tag, paths: []string{"/vault"}}.yaml(),
		`{apiVersion: v1, kind: Service, metadata: {name: echo, annotations: {tailscale.com/expose: "true", tailscale.com/tags: "` + tag + `"}},
spec: {clusterIP: BACKEND, ports: [{port: 7}]}}`,
	}
}

// waitRefusedForTags waits until these objects, and no others, have the fault TagsDiffer.
func waitRefusedForTags(t *testing.T, a *lab.Appliance, objects ...string) {
	t.Helper()
	a.WaitStatus(t, fmt.Sprint("the refusal of ", objects), func(status exposure.Status) bool {
		var refused []string
		for _, p := range status.Problems {
			if p.Reason == exposure.TagsDiffer && !p.Warning {
				refused = append(refused, p.Object)
			}
		}
		return slices.Equal(refused, objects)
	})
}

// testTagsChangeInControl takes a node that has tag:secret, and setTags to give it others as an admin would.
func testTagsChangeInControl(t *testing.T, s *webSite, setTags func(...string), others ...[]string) *lab.Appliance {
	serveEcho(t, s.backend, 7)
	a := s.serve(t, sharingOneNode("tag:secret")...)
	b := s.browser(t, a, http1)
	open := b.openWebSocket(t, "http://node/")
	for _, tags := range others {
		socket, flow := b.openWebSocket(t, "http://node/vault"), openEcho(t, s.client, "tcp", at(a.Node4, 7))
		setTags(tags...)
		socket.wantCut(t)
		wantReadError(t, flow, syscall.ECONNRESET)
		waitRefusedForTags(t, a, "ingress/default/vault", "service/default/echo")
		b.get(t, "http://node/vault", http.StatusForbidden)
		wantRefused(t, s.client, "tcp", at(a.Node4, 7))
		open.echo(t, "undisturbed")

		setTags("tag:secret")
		waitRefusedForTags(t, a)
	}
	return a
}

func TestSharedNodeServesAnObjectOnlyUnderItsTags(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	admin := tailnet.NewAdmin(s.Tailnet)
	setTags := func(tags ...string) { admin.SetTags(s.Tailnet.Node(s.pod.Name).Key, tags...) }
	a := testTagsChangeInControl(t, s, setTags, []string{"tag:web"}, []string{"tag:secret", "tag:web"}, nil)

	// The objects' own tags change, and neither a restart nor --tags gives the node others.
	b := s.browser(t, a, http1)
	s.write(t, sharingOneNode("tag:other")...)
	b.waitGet(t, "http://node/vault", http.StatusForbidden)
	a.Kill(t)
	s.browser(t, s.run(t, "-f", manifestDir, "--tags", "tag:other"), http1).get(t, "http://node/vault", http.StatusForbidden)
}

func TestTheSwitchServesObjectsUnderTheNodesTags(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.write(t, sharingOneNode("tag:secret")...)
	a := s.run(t, "-f", manifestDir, "--tags", "tag:web")
	s.browser(t, a, http1).get(t, "http://node/vault", http.StatusForbidden)
	a.Kill(t)

	s.pod.Env = append(s.pod.Env, "TSAPPLIANCE_IGNORE_OBJECT_TAGS=true")
	again := s.run(t, "-f", manifestDir, "--tags", "tag:web")
	s.browser(t, again, http1).get(t, "http://node/vault", http.StatusOK)
	if again.Node4 != a.Node4 {
		t.Errorf("the node is at %s, want %s as before", again.Node4, a.Node4)
	}
}

func TestHeadscaleChangesTheTagsOfARunningNode(t *testing.T) {
	t.Parallel()
	h := lab.NewHeadscale(t, `{"tagOwners": {"tag:secret": [], "tag:web": [], "tag:member": []}, "acls": [{"action": "accept", "src": ["*"], "dst": ["*:*"]}]}`)
	s := &webSite{site: &site{pod: h.Pod(t, "tag:secret"), backend: h.Backend(t), client: h.Client(t, "tag:member")}}
	serveWebApp(t, s.backend)
	testTagsChangeInControl(t, s, func(tags ...string) {
		var nodes []struct {
			ID   int
			Name string
		}
		lab.Must(t, "list the nodes", json.Unmarshal([]byte(h.Run(t, "nodes", "list", "--output=json")), &nodes))
		for _, node := range nodes {
			if node.Name == s.pod.Name {
				h.Run(t, "nodes", "tag", "--identifier", fmt.Sprint(node.ID), "--tags", strings.Join(tags, ","))
			}
		}
	}, []string{"tag:web"}, []string{"tag:secret", "tag:web"})
}

func TestOwnNodeServesItsObjectOnlyUnderItsTags(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	admin := tailnet.NewAdmin(s.Tailnet)
	s.write(t, app("wiki", ""), app("vault", "tailscale.com/tags: tag:web"))
	a := s.startNodes(t, "--forget-after=0")
	addrs := a.WaitNodes(t, "wiki", "vault")
	s.waitApps(t, addrs)
	b := s.browserAt(t, addrs["vault"], http1)
	socket := b.openWebSocket(t, "http://vault/vault")

	s.write(t, app("wiki", ""), app("vault", "tailscale.com/tags: tag:secret"))
	socket.wantCut(t)
	a.WaitNodes(t, "wiki")
	waitRefusedForTags(t, a, "ingress/default/vault")
	b.get(t, "http://vault/vault", http.StatusForbidden)

	admin.SetTags(s.Tailnet.Node("vault").Key, "tag:secret")
	wantSameNodes(t, a.WaitNodes(t, "wiki", "vault"), addrs)
	s.waitApps(t, addrs)
}
