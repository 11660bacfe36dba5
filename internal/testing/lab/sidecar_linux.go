package lab

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"tailscale.com/client/local"
)

// ExecSidecar starts the product with no arguments, and with env added to the pod's
// variables for this process only. It waits for nothing.
func (p *Pod) ExecSidecar(t testing.TB, env ...string) *Appliance {
	t.Helper()
	usual := p.Env
	defer func() { p.Env = usual }()
	p.Env = slices.Concat(usual, []string{"TMPDIR=" + StateDir}, env)
	return &Appliance{Pod: p, Process: p.Exec(t, "tsappliance")}
}

// Sidecar is ExecSidecar with the lab's control server, the pod's name and the health
// check, which gives the Appliance its admin port. It waits until that says ready.
func (l *Lab) Sidecar(t testing.TB, p *Pod, env ...string) *Appliance {
	t.Helper()
	a := p.ExecSidecar(t, append([]string{"TS_CONTROL_URL=" + l.controlURL, "TS_HOSTNAME=" + p.Name, "TS_ENABLE_HEALTH_CHECK=true"}, env...)...)
	a.Admin = netip.MustParseAddrPort("127.0.0.1:9002")
	a.WaitReady(t)
	return a
}

// StockPod returns a second container on the pod's network, with the pod's variables.
// As in the tailscale/tailscale image, it has stock Tailscale and runs as root.
func (p *Pod) StockPod(t testing.TB) *Pod {
	t.Helper()
	stock := &Pod{Container: NewContainer(t, p.Host, Stock(t), 0)}
	stock.Env = append(slices.Clone(p.Env), "TS_LOGS_DIR="+StateDir)
	return stock
}

// Containerboot is Sidecar for a StockPod.
func (l *Lab) Containerboot(t testing.TB, p *Pod, env ...string) *Appliance {
	t.Helper()
	usual := p.Env
	defer func() { p.Env = usual }()
	p.Env = slices.Concat(usual, []string{
		"TS_HOSTNAME=" + p.Name, "TS_ENABLE_HEALTH_CHECK=true", "TS_SOCKET=" + clientSocket, "TS_TAILSCALED_EXTRA_ARGS=--no-logs-no-support",
	}, env)
	upArgs := "TS_EXTRA_ARGS="
	if i := slices.IndexFunc(env, func(v string) bool { return strings.HasPrefix(v, upArgs) }); i >= 0 {
		upArgs = env[i]
	}
	p.Env = append(p.Env, upArgs+" --login-server="+l.controlURL)
	a := &Appliance{Pod: p, Process: p.Exec(t, "containerboot")}
	t.Cleanup(func() { // a kill would leave its tailscaled behind
		a.Signal(t, syscall.SIGTERM)
		a.Wait(t)
	})
	api := &local.Client{Socket: p.Path(clientSocket), UseSocketOnly: true}
	a.waitFor(t, "containerboot to start", func() error {
		if !strings.Contains(a.Stderr.String(), "Startup complete") {
			return errors.New("it has not said so")
		}
		return nil
	})
	status, err := api.StatusWithoutPeers(t.Context())
	Must(t, "ask tailscaled for its status", err)
	a.Node4, a.Node6 = byFamily(t, status.TailscaleIPs)
	return a
}

// StockSidecar runs tailscaled in a StockPod as containerboot does by default. Args go
// to `tailscale up`. The Appliance has no admin port.
func (l *Lab) StockSidecar(t testing.TB, p *Pod, args ...string) (*Appliance, *local.Client) {
	t.Helper()
	a := &Appliance{Pod: p, Process: p.Exec(t, "tailscaled", "--no-logs-no-support", "--tun=userspace-networking", "--statedir", StateDir, "--socket", clientSocket)}
	api := &local.Client{Socket: p.Path(clientSocket), UseSocketOnly: true}
	a.waitFor(t, "tailscaled to start", func() error {
		_, err := api.StatusWithoutPeers(t.Context())
		return err
	})
	p.Exec(t, "tailscale", append([]string{"--socket", clientSocket, "up", "--login-server", l.controlURL, "--accept-dns=false"}, args...)...).WantExit(t, 0)
	status, err := api.StatusWithoutPeers(t.Context())
	Must(t, "ask tailscaled for its status", err)
	a.Node4, a.Node6 = byFamily(t, status.TailscaleIPs)
	return a, api
}
