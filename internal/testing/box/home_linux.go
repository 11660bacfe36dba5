package box

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// RecordsDir holds records.json, the file that a Home's headscale follows. Both are root's.
const RecordsDir = "/var/lib/tailnet-records"

// MagicDNS is the resolver of a tailnet's client.
const MagicDNS = "100.100.100.100"

// Home is a tailnet with a domain of the user's own. The box is on it
// through stock tailscaled with a TUN, and resolves every name there.
type Home struct {
	// Host is the box's network.
	*lab.Host
	Domain *lab.Domain
	// URL is control's, and Config is headscale's file.
	URL, Config string
	// TrustFile holds pebble's authorities.
	TrustFile string

	box *Box
}

// StartHome returns one on headscale, which ends with the test. It takes the ports of StartTailnet. settings are variables for headscale.
func (b *Box) StartHome(t testing.TB, policy string, settings ...string) *Home {
	t.Helper()
	h, relay := b.prepareHome(t)
	h.startHeadscale(t, relay, policy, settings)
	h.join(t, h.AuthKey(t, "tag:member"))
	return h
}

// StartHostedHome returns one on the stand-in for Tailscale's control, which needs no key and follows no records.
func (b *Box) StartHostedHome(t testing.TB) *Home {
	t.Helper()
	h, standIn := b.prepareHome(t)
	h.URL = standIn.URL
	h.join(t, "")
	return h
}

func (b *Box) prepareHome(t testing.TB) (h *Home, standIn *tailnet.Tailnet) {
	t.Helper()
	h = &Home{Host: lab.HostOf(t, "box", b.pid, Addr), TrustFile: filepath.Join(b.Dir, "pebble.pem"), box: b}
	h.Domain = h.ServeDomain(t, 90*24*time.Hour)
	lab.Must(t, "write pebble's authorities", os.WriteFile(h.TrustFile, []byte(h.Domain.TrustPEM()), 0o644))
	b.Run(t, "sh", "-c", `mkdir "$0" && echo '[]' >"$0/records.json"`, RecordsDir)
	lab.Must(t, "start the stand-in", b.Do(func() (err error) {
		standIn, err = tailnet.Start(tailnet.Options{Addr: Addr})
		return err
	}))
	t.Cleanup(func() { lab.Must(t, "stop the stand-in", standIn.Close()) })
	return h, standIn
}

func (h *Home) startHeadscale(t testing.TB, relay *tailnet.Tailnet, policy string, settings []string) {
	t.Helper()
	addr := netip.AddrPortFrom(Addr, 8085)
	h.URL, h.Config = "http://"+addr.String(), filepath.Join(h.box.Dir, "config.yaml")
	for path, text := range lab.HeadscaleFiles(t, addr, "/run", h.box.Dir, relay, policy) {
		lab.Must(t, "write "+path, os.WriteFile(path, []byte(text), 0o600))
	}
	command := []string{"HEADSCALE_DNS_EXTRA_RECORDS_PATH=" + RecordsDir + "/records.json", headscale(t), "--config", h.Config, "serve"}
	h.box.Start(t, "env", slices.Concat(settings, command)...)
	lab.WaitFor(t, "headscale to start", func() error {
		_, err := h.box.Output("curl", "--fail", "--max-time", "5", h.URL+"/health")
		return err
	})
}

func headscale(t testing.TB) string { return filepath.Join(lab.HeadscaleProgram(t), "headscale") }

// AuthKey returns a reusable key that gives tag.
func (h *Home) AuthKey(t testing.TB, tag string) string {
	t.Helper()
	return h.box.Run(t, headscale(t), "--config", h.Config, "preauthkeys", "create", "--reusable", "--tags", tag)
}

// join logs the box in. The client has a root of its own, since the box shares /etc with the machine.
func (h *Home) join(t testing.TB, key string) {
	t.Helper()
	const socket = "--socket=" + lab.StateDir + "/tailscaled.sock"
	c := lab.NewContainer(t, h.Host, lab.Stock(t), 0)
	c.Env = []string{"TS_DISABLE_PORTMAPPER=1", "TS_LOGS_DIR=" + lab.StateDir}
	c.WriteFile(t, "/etc/resolv.conf", "nameserver "+Addr.String()+"\n")
	c.Exec(t, "tailscaled", socket, "--no-logs-no-support", "--statedir", lab.StateDir)
	c.Exec(t, "tailscale", socket, "up", "--login-server", h.URL, "--auth-key="+key,
		"--hostname=laptop", "--netfilter-mode=off").WantExit(t, 0)
	// A container's link would get an address, on which the client drops its control connection.
	h.Sysctl(t, "ipv6/conf/default/disable_ipv6", "1")
	// init.sh has covered or replaced the machine's file.
	h.box.Run(t, "sh", "-c", `test -e /etc/resolv.conf && echo "nameserver $0" >/etc/resolv.conf`, MagicDNS)
}
