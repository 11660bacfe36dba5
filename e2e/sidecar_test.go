//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"tailscale.com/ipn"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/util/dnsname"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const useStateDir = "TS_STATE_DIR=" + lab.StateDir

// sidecar starts the appliance with variables alone, and waits until the client can reach it.
func (s *site) sidecar(t *testing.T, env ...string) *lab.Appliance {
	t.Helper()
	a := s.Sidecar(t, s.pod, env...)
	s.client.Reach(t, a)
	return a
}

// waitCommandSaysReady is WaitReady for a sidecar whose admin port is absent or elsewhere.
func waitCommandSaysReady(t *testing.T, a *lab.Appliance) (status exposure.Status) {
	t.Helper()
	lab.WaitFor(t, "ready in the log", func() error { return contains(a.Stderr.String(), `"msg":"ready"`) })
	if out, code := runStatus(t, a, "-o", "json"); code != 0 || json.Unmarshal([]byte(out), &status) != nil {
		t.Fatalf("status exited with %d:\n%s", code, out)
	}
	a.Node4, a.Node6 = status.Addresses[0], status.Addresses[1]
	return status
}

// listeners returns the addresses on which anything in the pod listens for TCP, as the kernel spells them.
func listeners(t *testing.T, a *lab.Appliance) (addrs []string) {
	t.Helper()
	for _, table := range []string{"tcp", "tcp6"} {
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", a.PID(), table))
		lab.Must(t, "list the pod's sockets", err)
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); fields[3] == "0A" {
				addrs = append(addrs, fields[1])
			}
		}
	}
	return addrs
}

func TestSidecarWithOnlyALogin(t *testing.T) {
	s := newSiteWith(t, lab.Approving(tailnet.Options{Configure: func(c *testcontrol.Server) { c.RequireAuthKey = authKey }}), "--auth-key", authKey)
	s.pod.WriteFile(t, "/secrets/key", authKey+"\n")
	login := "TS_EXTRA_ARGS=--login-server=" + s.Tailnet.URL
	a := s.pod.ExecSidecar(t, login, "TS_AUTHKEY=file:/secrets/key", "TS_HOSTNAME=My_App")
	if status := waitCommandSaysReady(t, a); status.FQDN != "my-app."+tailnet.Domain || len(status.Problems) > 0 {
		t.Errorf("the node is %s, with the problems %v", status.FQDN, status.Problems)
	}
	if taken := listeners(t, a); len(taken) > 0 {
		t.Errorf("it listens on %v, unasked", taken)
	}

	// The usual admin port is the pod's to use, and does not mislead status.
	s.pod.ServeTCP(t, at(loopback, 9002), say("pod"))
	s.pod.ServeUDP(t, 53, func([]byte) []byte { return []byte("pod") })
	waitCommandSaysReady(t, a)
	s.client.Reach(t, a)
	for _, node := range []netip.Addr{a.Node4, a.Node6} {
		wantName(t, s.client, "tcp", at(node, 9002), "pod")
		wantName(t, s.client, "udp", at(node, 53), "pod")
		wantRefused(t, s.client, "tcp", at(node, 9003))
	}

	// With no state the node is a new one each time, named after the container.
	a.Stop(t)
	wantNothingWritten(t, s.pod.Container)
	second := s.pod.ExecSidecar(t, login, "TS_AUTH_KEY="+authKey)
	own, err := os.Hostname()
	lab.Must(t, "find the host's name", err)
	if status := waitCommandSaysReady(t, second); second.Node4 == a.Node4 || status.Hostname != dnsname.SanitizeHostname(own) {
		t.Errorf("came back as %s at %s; want a new address, and a name like %s", status.Hostname, second.Node4, own)
	}
}

func TestSidecarAdoptsStockStateAndItsRoutes(t *testing.T) {
	const file = lab.StateDir + "/tailscaled.state"
	s := newSite(t)
	serveName(t, s.backend, 80, "backend")
	stock, _ := s.StockSidecar(t, s.pod.StockPod(t), "--hostname", s.pod.Name, "--advertise-routes", lab.LAN.String())
	old := s.Tailnet.Node(s.pod.Name)
	stock.Stop(t)
	state, err := os.ReadFile(stock.Path(file))
	lab.Must(t, "read stock's state", err)
	s.pod.WriteFile(t, file, string(state))

	for _, step := range []struct {
		setting string
		want    []string
	}{
		{"TS_AUTH_ONCE=true", []string{lab.LAN.String()}},
		{"TS_ROUTES=" + lab.LAN6.String() + ", " + lab.LAN.String(), []string{lab.LAN.String(), lab.LAN6.String()}},
		{"TS_ROUTES=", nil},
		{"TS_ROUTES=0.0.0.0/0,::/0," + lab.LAN.String(), []string{"0.0.0.0/0", lab.LAN.String(), "::/0"}},
		{"TS_EXTRA_ARGS=--reset --advertise-exit-node", []string{"0.0.0.0/0", "::/0"}},
		{"TS_EXTRA_ARGS=", nil},
	} {
		a := s.Sidecar(t, s.pod, useStateDir, step.setting)
		lab.WaitFor(t, fmt.Sprint("the routes ", step.want, " with ", step.setting), func() error {
			var got []string
			for _, route := range s.Tailnet.Node(s.pod.Name).Hostinfo.RoutableIPs().All() {
				got = append(got, route.String())
			}
			if slices.Sort(got); !slices.Equal(got, step.want) {
				return fmt.Errorf("they are %v", got)
			}
			return nil
		})
		if now := s.Tailnet.Node(s.pod.Name); now.StableID != old.StableID || now.Key != old.Key || a.Node4 != stock.Node4 {
			t.Fatalf("the node is %v at %s, want %v", now, a.Node4, old)
		}
		if step.setting == "TS_AUTH_ONCE=true" { // a kept route is also served
			s.client.Reach(t, a)
			waitName(t, s.client, at(s.backend.IPv4, 80), "backend")
		}
		waitSettled(t, a)
		a.Stop(t)
	}
}

func TestSidecarDestination(t *testing.T) {
	t.Parallel()
	for _, e := range []lab.Engine{lab.Userspace, lab.NFTables, lab.IPTablesNFT} {
		t.Run(string(e), func(t *testing.T) {
			s := newSiteFor(t, e)
			serveName(t, s.backend, 80, "backend")
			serveEcho(t, s.backend, 7)
			serveName(t, s.pod.Host, 80, "pod")
			s.DNS.Set("db.test", s.backend.IPv4)
			for _, destination := range []string{"TS_DEST_IP=" + s.backend.IPv4.String(), "TS_EXPERIMENTAL_DEST_DNS_NAME=db.test"} {
				a := s.sidecar(t, destination, fmt.Sprint("TS_USERSPACE=", e == lab.Userspace), "TS_DEBUG_FIREWALL_MODE="+e.Firewall())
				wantName(t, s.client, "tcp", at(a.Node4, 80), "backend")
				wantName(t, s.client, "udp", at(a.Node4, 80), "backend")
				if got := a.Status(t).Firewall; got != e.Firewall() {
					t.Errorf("the firewall is %q, want %q", got, e.Firewall())
				}
				if e != lab.Userspace {
					s.waitKernelCarries(t, at(a.Node4, 7))
				}
				a.Stop(t)
			}
		})
	}
}

func TestSidecarWithoutUserspaceSparesLoopback(t *testing.T) {
	t.Parallel()
	// Only a route calls for the kernel engine, and so for privilege.
	for e, routes := range map[lab.Engine]string{lab.Userspace: "", lab.NFTables: lab.LAN6.String()} {
		t.Run(string(e), func(t *testing.T) {
			s := newSiteFor(t, e)
			serveName(t, s.pod.Host, 7000, "open")
			s.pod.ServeTCP(t, at(loopback, 7001), say("private"))
			s.writeServeConfig(t, `{"TCP": {"80": {"TCPForward": "127.0.0.1:7001"}}}`)
			a := s.sidecar(t, "TS_USERSPACE=false", "TS_ROUTES="+routes, useServeConfig)
			if got := a.Status(t).Firewall; got != e.Firewall() {
				t.Errorf("the firewall is %q, want %q", got, e.Firewall())
			}
			for _, node := range []netip.Addr{a.Node4, a.Node6} {
				wantName(t, s.client, "tcp", at(node, 7000), "open")
				wantName(t, s.client, "udp", at(node, 7000), "open")
				wantName(t, s.client, "tcp", at(node, 80), "private")
				wantRefused(t, s.client, "tcp", at(node, 7001))
				wantRefusedAs(t, a, "forbidden", s.client, "tcp", at(node, a.Admin.Port()))
			}
		})
	}
}

func TestSidecarProbes(t *testing.T) {
	s := newSite(t)
	for _, c := range []struct {
		env     []string
		port    uint16
		metrics int
	}{
		{[]string{"TS_ENABLE_HEALTH_CHECK=true"}, 9002, http.StatusForbidden},
		{[]string{"TS_ENABLE_METRICS=true", "TS_LOCAL_ADDR_PORT=0.0.0.0:9100"}, 9100, http.StatusOK},
		{[]string{"TS_HEALTHCHECK_ADDR_PORT=:9200"}, 9200, http.StatusForbidden},
	} {
		a := s.pod.ExecSidecar(t, append(c.env, "TS_CONTROL_URL="+s.Tailnet.URL)...)
		waitCommandSaysReady(t, a)
		for path, want := range map[string]int{"/healthz": http.StatusOK, "/metrics": c.metrics, "/status": http.StatusForbidden} {
			code, body, err := s.backend.Get(t.Context(), "http://"+at(s.pod.IPv4, c.port).String()+path)
			if err != nil || code != want {
				t.Errorf("with %v, %s gives a neighbour %d, %v; want %d", c.env, path, code, err, want)
			} else if path == "/metrics" && code == http.StatusOK {
				lab.Must(t, "serve stock's metrics", contains(body, "tailscaled_inbound_bytes_total"))
			}
		}
		if taken := listeners(t, a); len(taken) != 1 {
			t.Errorf("with %v it listens on %v, want one port", c.env, taken)
		}
		s.client.Reach(t, a)
		wantRefused(t, s.client, "tcp", at(a.Node4, c.port))
		a.Stop(t)
	}
}

func TestSidecarFlags(t *testing.T) {
	s := newSiteWith(t, lab.Approving(tailnet.Options{Configure: func(c *testcontrol.Server) { c.RequireAuthKey = authKey }}), "--auth-key", authKey)
	serveName(t, s.pod.Host, 80, "pod")
	a := s.sidecar(t, "TS_TAILSCALED_EXTRA_ARGS=--port=41999 --verbose=1", "TSAPPLIANCE_ARGS=--log-level debug",
		"TS_EXTRA_ARGS=--auth-key "+authKey+" -hostname=billing --advertise-tags=tag:db,tag:prod --advertise-routes "+lab.LAN.String()+
			" --ssh --accept-routes --accept-dns=true --advertise-connector --snat-subnet-routes=false --stateful-filtering=false --id-token="+keySecret,
		"TS_SOCKS5_SERVER=localhost:1055", "TS_OUTBOUND_HTTP_PROXY_LISTEN=:1056", "TS_ACCEPT_DNS=true", "TS_SOCKET=/tmp/tailscaled.sock",
		"TS_ENABLE_METRICS=yes", "TS_AUTHKY="+authKey, "TS_EXPERIMENTAL_ENABLE_FORWARDING_OPTIMIZATIONS=false")

	node := s.Tailnet.Node("billing")
	if node == nil || !slices.Equal(node.Tags, []string{"tag:db", "tag:prod"}) || node.Endpoints[0].Port() != 41999 {
		t.Fatalf("control knows billing as %v, want two tags and port 41999", node)
	}
	waitName(t, s.client, at(s.pod.IPv4, 80), "pod")

	want := []string{
		"--advertise-connector", "--id-token", "--snat-subnet-routes", "--ssh", "--verbose", "TS_AUTHKY", "TS_ENABLE_METRICS",
	}
	atStart, _, _ := strings.Cut(a.Stderr.String(), `"msg":"ready"`)
	lab.Must(t, "name each at start, among debug lines", contains(atStart, append(want, `"level":"debug"`)...))
	var named []string
	for _, p := range a.Status(t).Problems {
		named = append(named, p.Origin.String())
	}
	if slices.Sort(named); !slices.Equal(named, want) {
		t.Errorf("the status names %v, want %v", named, want)
	}
	stopAndCheckSecrecy(t, a)

	a = s.Sidecar(t, s.pod, "TS_AUTHKEY="+authKey, "TS_EXTRA_ARGS=--shields-up", "TSAPPLIANCE_ARGS=--hostname shielded", "PORT=41998")
	s.client.Reach(t, a)
	wantRefused(t, s.client, "tcp", at(a.Node4, 80))
	if got := a.Status(t).Hostname; got != "shielded" {
		t.Errorf("the node is named %s, want the name in TSAPPLIANCE_ARGS", got)
	} else if port := s.Tailnet.Node(got).Endpoints[0].Port(); port != 41998 {
		t.Errorf("WireGuard is on port %d, want the one in PORT", port)
	}
}

func TestSidecarStopsBeforeDockerKillsIt(t *testing.T) {
	s := newSite(t)
	serveEcho(t, s.pod.Host, 7)
	a := s.sidecar(t)
	idle := openEcho(t, s.client, "tcp", at(a.Node4, 7))
	pass(t, idle, idle, "then silence")
	signalled := time.Now()
	a.Stop(t)
	if took := time.Since(signalled); took >= 10*time.Second {
		t.Errorf("it took %v to stop", took)
	}
	lab.Must(t, "end the drain itself", contains(a.Stderr.String(), "the drain was cut short"))

	a = s.Sidecar(t, s.pod, "TSAPPLIANCE_ARGS=--drain-timeout=25s")
	a.Stop(t)
	lab.Must(t, "keep a timeout that is given", contains(a.Stderr.String(), `"timeout":"25s"`))
}

func TestSidecarMissesAStoredServeConfigOnlyIfItHasNone(t *testing.T) {
	const file = lab.StateDir + "/tailscaled.state"
	s := newSite(t)
	stock, api := s.StockSidecar(t, s.pod.StockPod(t), "--hostname", s.pod.Name)
	config := &ipn.ServeConfig{TCP: map[uint16]*ipn.TCPPortHandler{80: {TCPForward: "127.0.0.1:9"}}}
	lab.Must(t, "store a serve config", api.SetServeConfig(t.Context(), config))
	stock.Stop(t)
	state, err := os.ReadFile(stock.Path(file))
	lab.Must(t, "read stock's state", err)
	s.writeServeConfig(t, `{"TCP": {"80": {"TCPForward": "127.0.0.1:9"}}}`)

	for setting, want := range map[string]bool{useServeConfig: false, "TS_SERVE_CONFIG=": true} {
		s.pod.WriteFile(t, file, string(state))
		a := s.Sidecar(t, s.pod, useStateDir, setting)
		lab.WaitFor(t, "the stored config to be set aside", func() error {
			now, _ := os.ReadFile(a.Path(file)) // a failure is tried again
			return contains(string(now), "stock-serve-config")
		})
		a.Stop(t)
		if got := strings.Contains(a.Stderr.String(), "tailscaled stored is not served"); got != want {
			t.Errorf("with %s, warned is %t, want %t", setting, got, want)
		}
	}
}
