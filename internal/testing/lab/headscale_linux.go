package lab

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// headscaleConfig leaves the tuning, and so the time that a failover takes, at
// its defaults. Its verbs are the address to listen on, and two directories: for state, and for these files.
const headscaleConfig = `
server_url: http://%[1]s
listen_addr: %[1]s
metrics_listen_addr: 127.0.0.1:9090
unix_socket: %[2]s/headscale.sock
noise: {private_key_path: %[2]s/noise.key}
database: {type: sqlite, sqlite: {path: %[2]s/db.sqlite}}
prefixes: {v4: 100.64.0.0/10, v6: "fd7a:115c:a1e0::/48"}
derp: {urls: [], paths: [%[3]s/derp.yaml], auto_update_enabled: false}
dns: {base_domain: headscale.test, override_local_dns: false}
policy: {path: %[3]s/policy.json}
disable_check_updates: true
logtail: {enabled: false}
`

// Headscale is a lab whose control server is the real headscale, which has
// access rules and elects a router for each route.
type Headscale struct {
	lab     *Lab
	server  *Container
	process *Process
}

// HeadscaleProgram returns the directory that holds headscale, built once per run.
func HeadscaleProgram(t testing.TB) string {
	t.Helper()
	dir, err := headscaleDir()
	Must(t, "build headscale", err)
	return dir
}

// HeadscaleFiles returns config.yaml and what it names, by their paths under dir. The relays are those of network.
func HeadscaleFiles(t testing.TB, addr netip.AddrPort, stateDir, dir string, network *tailnet.Tailnet, policy string) map[string]string {
	t.Helper()
	relays, err := yaml.Marshal(network.Control.DERPMap)
	Must(t, "encode the relays", err)
	return map[string]string{
		dir + "/config.yaml": fmt.Sprintf(headscaleConfig, addr, stateDir, dir), dir + "/derp.yaml": string(relays), dir + "/policy.json": policy,
	}
}

// NewHeadscale starts a lab under the given policy. Of the embedded tailnet,
// its nodes use only the relay and STUN.
func NewHeadscale(t testing.TB, policy string) *Headscale {
	t.Helper()
	return newHeadscale(t, HeadscaleProgram(t), policy, "")
}

// NewHeadscaleWithRecords is NewHeadscale that follows the extra records in records.json, in a directory of the machine's.
func NewHeadscaleWithRecords(t testing.TB, policy, dir string) *Headscale {
	t.Helper()
	return newHeadscale(t, HeadscaleProgram(t), policy, dir)
}

// NewHeadscale29 is NewHeadscale with version 0.29, which has grants, in place of 0.28.
func NewHeadscale29(t testing.TB, policy string) *Headscale {
	t.Helper()
	dir, err := headscale29Dir()
	Must(t, "build headscale 0.29", err)
	return newHeadscale(t, dir, policy, "")
}

func newHeadscale(t testing.TB, program, policy, recordsDir string) *Headscale {
	t.Helper()
	l := New(t, tailnet.Options{})
	c := NewContainer(t, l.newHost(t, "headscale", l.wan), program, Nobody)
	addr := netip.AddrPortFrom(c.IPv4, 8080)
	c.Env = []string{"HEADSCALE_CONFIG=/config.yaml"}
	if recordsDir != "" {
		c.Install(t, recordsDir, "/records")
		c.Env = append(c.Env, "HEADSCALE_DNS_EXTRA_RECORDS_PATH=/records/records.json")
	}
	for name, text := range HeadscaleFiles(t, addr, StateDir, "", l.Tailnet, policy) {
		c.WriteFile(t, name, text)
	}
	process := c.Exec(t, "headscale", "serve")

	l.controlURL = "http://" + addr.String()
	WaitFor(t, "headscale to start", func() error {
		if process.Exited() {
			t.Fatalf("headscale exited with %d", process.Wait(t))
		}
		code, body, err := c.Get(t.Context(), l.controlURL+"/health")
		if err == nil && code != http.StatusOK {
			err = fmt.Errorf("%d %s", code, body)
		}
		return err
	})
	return &Headscale{lab: l, server: c, process: process}
}

// Lab returns the one whose nodes it controls.
func (h *Headscale) Lab() *Lab { return h.lab }

// StopTelling drops all that it sends to a client from now on.
func (h *Headscale) StopTelling(t testing.TB, c *Client) {
	t.Helper()
	h.server.Mute(t, c.IPv4)
}

// URL returns that of the control server.
func (h *Headscale) URL() string { return h.lab.controlURL }

// RepeatRules sends every node its access rules again. headscale forgets to, if a node
// joins while another's update is under way, and a stock client never asks.
func (h *Headscale) RepeatRules(t testing.TB) {
	t.Helper()
	h.process.Signal(t, syscall.SIGHUP)
}

// Pod returns a new pod whose node will have tag.
func (h *Headscale) Pod(t testing.TB, tag string) *Pod {
	t.Helper()
	p := h.lab.Pod(t)
	p.Env = append(p.Env, "TS_AUTHKEY="+h.AuthKey(t, tag))
	return p
}

// Client joins a new client that has tag.
func (h *Headscale) Client(t testing.TB, tag string) *Client {
	t.Helper()
	return h.lab.Client(t, "--auth-key", h.AuthKey(t, tag))
}

// Backend returns a new host on the LAN.
func (h *Headscale) Backend(t testing.TB) *Host {
	t.Helper()
	return h.lab.Backend(t)
}

// DeleteNode deletes a node. They are numbered from 1, in the order of their joining.
func (h *Headscale) DeleteNode(t testing.TB, id int) {
	t.Helper()
	h.server.Exec(t, "headscale", "nodes", "delete", "--force", "--identifier", fmt.Sprint(id)).WantExit(t, 0)
}

// AuthKey returns a key that one node can use, and that gives it tag. With --reusable, any number can.
func (h *Headscale) AuthKey(t testing.TB, tag string, flags ...string) string {
	t.Helper()
	return h.Run(t, append([]string{"preauthkeys", "create", "--tags", tag}, flags...)...)
}

// Run runs headscale's command line, and returns its output.
func (h *Headscale) Run(t testing.TB, args ...string) string {
	t.Helper()
	p := h.server.Exec(t, "headscale", args...)
	p.WantExit(t, 0)
	return strings.TrimSpace(p.Stdout.String())
}
