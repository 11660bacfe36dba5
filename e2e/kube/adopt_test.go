//go:build linux

package kube

import (
	"encoding/json"
	"os"
	"strings"
	"syscall"
	"testing"

	"tailscale.com/client/local"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const stockHostname = "legacy"

// joinStock logs stock tailscaled in, stops it, and returns the node that it made.
func (s *site) joinStock(t *testing.T, c *lab.Container, state string) *tailcfg.Node {
	t.Helper()
	const socket = lab.StateDir + "/tailscaled.sock"
	c.Env = append(c.Env, "TS_DISABLE_PORTMAPPER=1", "TS_LOGS_DIR="+lab.StateDir)
	stock := c.Exec(t, "tailscaled", "--no-logs-no-support", "--tun=userspace-networking", "--socket", socket, "--statedir", lab.StateDir, "--state", state)
	api := &local.Client{Socket: c.Path(socket), UseSocketOnly: true}
	lab.WaitFor(t, "tailscaled to start", func() error {
		_, err := api.StatusWithoutPeers(t.Context())
		return err
	})
	c.Exec(t, "tailscale", "--socket", socket, "up", "--login-server", s.Tailnet.URL,
		"--hostname", stockHostname, "--advertise-tags", "tag:k8s", "--accept-dns=false").WantExit(t, 0)
	// The operator's proxies have such a rule. If it survived, it would take the port.
	c.Exec(t, "tailscale", "--socket", socket, "serve", "--bg", "--tcp", "5432", "tcp://127.0.0.1:9").WantExit(t, 0)
	stock.Signal(t, syscall.SIGTERM)
	stock.WantExit(t, 0)
	return s.Tailnet.Node(stockHostname)
}

func (s *site) wantAdopted(t *testing.T, pod *lab.Pod, old *tailcfg.Node) {
	t.Helper()
	a := pod.Run(t, "--hostname", stockHostname)
	nodes := s.Tailnet.Control.AllNodes()
	if len(nodes) != 1 || nodes[0].StableID != old.StableID || nodes[0].Key != old.Key || a.Node4 != old.Addresses[0].Addr() {
		t.Fatalf("the appliance is at %s and the tailnet has %v, want only %v", a.Node4, nodes, old)
	}
	lab.Must(t, "the node's tags", differs(nodes[0].Tags, []string{"tag:k8s"}))
	s.reach(t, a)
	s.call(a.Node4, 5432).want(t, "db")
}

func TestStockStateDirectoryIsAdopted(t *testing.T) {
	const file = lab.StateDir + "/tailscaled.state"
	s := newDatabaseSite(t)
	pod := s.newPodWithDir(t)
	stock := lab.NewContainer(t, pod.Host, lab.Stock(t), lab.Nobody)
	old := s.joinStock(t, stock, file)
	entries, err := os.ReadDir(stock.Path(lab.StateDir))
	lab.Must(t, "list stock's state", err)
	for _, entry := range entries {
		name := lab.StateDir + "/" + entry.Name()
		lab.Must(t, "move "+name, os.Rename(stock.Path(name), pod.Path(name)))
	}
	s.wantAdopted(t, pod, old)
	data, err := os.ReadFile(pod.Path(file))
	lab.Must(t, "read the state", err)
	var state map[string][]byte
	lab.Must(t, "decode the state", json.Unmarshal(data, &state))
	if kept := string(state["stock-serve-config"]); !strings.Contains(kept, "127.0.0.1:9") {
		t.Errorf("stock's serve config was set aside as %q", kept)
	}
}

func TestStockSecretIsAdopted(t *testing.T) {
	s := newDatabaseSite(t)
	// As under the operator, the Secret is made in advance and holds more than state.
	s.apply(t, "{apiVersion: v1, kind: ServiceAccount, metadata: {name: proxies}}",
		"{apiVersion: v1, kind: Secret, metadata: {name: "+stateSecret+"}, stringData: {serve-config: '{}', pod_uid: operators-pod, https_endpoint: stale}}")
	s.grant(t, "proxies", "proxies", `{apiGroups: [""], resources: [secrets], verbs: [get, update, patch]}`)
	stock := lab.NewContainer(t, s.barePod(t).Host, lab.Stock(t), lab.Nobody)
	s.mountToken(t, stock, "proxies")
	stock.Env = append(stock.Env, "TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV=true")
	old := s.joinStock(t, stock, "kube:"+stateSecret)

	s.wantAdopted(t, s.newPod(t), old)
	s.waitState(t, "device_id", string(old.StableID))
	s.waitState(t, "https_endpoint", "no-https")
	lab.Must(t, "a key that is not ours", differs(s.state(t)["serve-config"], "{}"))
}
