//go:build linux

package kube

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// storedNodes is what a release wrote with a node for each object, and what it served with that.
// Its keys belong to no real tailnet.
type storedNodes struct {
	// Served is by hostname.
	Served map[string]servedNode
	// Devices are what the control server knew of the nodes.
	Devices []*tailcfg.Node
	// Stores holds the keys of each Secret, or the files of a directory.
	Stores map[string]map[string][]byte
}

type servedNode struct {
	NodeKey string
	Address netip.Addr
	// Serial is that of the certificate, if there is one.
	Serial string
}

// storedObjects are by hostname. The object "photos" was missing when the release stopped.
var storedObjects = map[string]string{
	"wiki":   ingress("wiki", "", "web", "tls: [{hosts: [wiki]}]"),
	"photos": ingress("photos", "", "web", "tls: [{hosts: [photos]}]"),
	"db": `{apiVersion: v1, kind: Service, metadata: {name: db, namespace: shop, annotations: {
tailscale.com/expose: "true", tailscale.com/hostname: db, tailscale.com/tags: "tag:db"}}, spec: {clusterIP: 127.0.0.1, ports: [{port: 9}]}}`,
}

// storedFleet runs storedObjects from a file.
type storedFleet struct {
	*site
	pod *lab.Pod
}

func (f storedFleet) write(t *testing.T, hostnames ...string) {
	docs := []string{"{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {clusterIP: 127.0.0.1, ports: [{name: main, port: 9}]}}"}
	for _, name := range hostnames {
		docs = append(docs, storedObjects[name])
	}
	f.pod.WriteFile(t, "/next", strings.Join(docs, "\n---\n"))
	lab.Must(t, "replace the manifests", os.Rename(f.pod.Path("/next"), f.pod.Path("/apps.yaml")))
}

// start forgets nothing, however long ago the state was written.
func (f storedFleet) start(t *testing.T, hostnames ...string) *lab.Appliance {
	f.write(t, hostnames...)
	return f.pod.Start(t, "--node-per-object", "-f", "/apps.yaml", "--forget-after=876000h", briefDrain)
}

func (f storedFleet) served(t *testing.T, a *lab.Appliance) map[string]servedNode {
	served := map[string]servedNode{}
	for name, addr := range a.WaitNodes(t, slices.Collect(maps.Keys(storedObjects))...) {
		node := servedNode{NodeKey: f.Tailnet.Node(name).Key.String(), Address: addr}
		if name != "db" {
			node.Serial = f.serialOf(t, addr, name)
		}
		served[name] = node
	}
	return served
}

func waitPhotosMissing(t *testing.T, a *lab.Appliance) {
	a.WaitNodes(t, "wiki", "db")
	a.WaitStatus(t, "the node of the missing object", func(s exposure.Status) bool {
		return slices.ContainsFunc(s.Nodes, func(n exposure.NodeStatus) bool {
			return n.Object == "ingress/default/photos" && strings.HasPrefix(n.FQDN, "photos.") && !n.ForgetAt.IsZero()
		})
	})
}

func (f storedFleet) record(t *testing.T, path string, read func() map[string]map[string][]byte) {
	f.authority(t).Serve(t, f.pod)
	a := f.start(t, "wiki", "db", "photos")
	got := storedNodes{Served: f.served(t, a)}
	f.write(t, "wiki", "db")
	waitPhotosMissing(t, a)
	a.Stop(t)
	for _, name := range slices.Sorted(maps.Keys(storedObjects)) {
		device := f.Tailnet.Node(name)
		device.Hostinfo, device.Endpoints = (&tailcfg.Hostinfo{Hostname: name}).View(), nil // the rest describes this host
		got.Devices = append(got.Devices, device)
	}
	got.Stores = read()
	text, err := json.MarshalIndent(got, "", " ")
	lab.Must(t, "encode the state", err)
	lab.Must(t, "write it", os.WriteFile(path, append(text, '\n'), 0o644))
}

// compareOrRecord has no certificate authority unless it records, so that no certificate can be ordered again.
func (f storedFleet) compareOrRecord(t *testing.T, restore func(map[string]map[string][]byte), read func() map[string]map[string][]byte) {
	if !*record {
		f.compare(t, t.Name(), restore)
		return
	}
	f.client = f.Client(t)
	f.record(t, storedNodesPath(t.Name()), read)
}

func storedNodesPath(test string) string { return filepath.Join("testdata", "format-2", test+".json") }

func (f storedFleet) compare(t *testing.T, recordedBy string, restore func(map[string]map[string][]byte)) {
	f.client = f.Client(t) // first, so that it has the one address that the stored nodes lack
	var want storedNodes
	text, err := os.ReadFile(storedNodesPath(recordedBy))
	lab.Must(t, "read what the release stored", err)
	lab.Must(t, "decode it", json.Unmarshal(text, &want))
	for _, device := range want.Devices {
		f.Tailnet.Control.UpdateNode(device)
	}
	restore(want.Stores)

	a := f.start(t, "wiki", "db")
	waitPhotosMissing(t, a)
	f.write(t, "wiki", "db", "photos")
	lab.Must(t, "find the same nodes and certificates", differs(fmt.Sprint(f.served(t, a)), fmt.Sprint(want.Served)))
	lab.Must(t, "the number of devices", differs(f.Tailnet.Control.NumNodes(), len(want.Devices)+1))
}

func TestReleasedNodesInADirectory(t *testing.T) {
	s := newSiteWithHTTPS(t)
	p := s.newPodWithDir(t)
	storedFleet{s, p}.compareOrRecord(t,
		func(stores map[string]map[string][]byte) { restoreDirectory(t, p, stores) },
		func() map[string]map[string][]byte { return readDirectory(t, p) })
}

func TestReleasedNodesInSecrets(t *testing.T) {
	s := newSiteWithHTTPS(t)
	s.install(t, values{Watch: []string{"ingress"}, NodePerObject: true})
	storedFleet{s, s.newPod(t)}.compareOrRecord(t,
		func(stores map[string]map[string][]byte) { s.restoreSecrets(t, stores) },
		func() map[string]map[string][]byte { return s.readSecrets(t) })
}

func TestReleasedNodesInPodsThatShareThem(t *testing.T) {
	s := newSiteWithHTTPS(t)
	s.install(t, values{Watch: []string{"ingress"}, NodePerObject: true})
	p := s.newPod(t)
	p.Flags = append(p.Flags, "--lease", release)
	storedFleet{s, p}.compare(t, "TestReleasedNodesInSecrets", func(stores map[string]map[string][]byte) { s.restoreSecrets(t, stores) })
}
