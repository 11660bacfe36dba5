package box

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

// Tailnet stands in for all of Tailscale's service, in a box. It approves everything, and takes any auth key.
type Tailnet struct {
	*tailnet.Tailnet
	API *tsapi.Server
	// APIURL leads to both the API and control.
	APIURL string
	Pebble *lab.Pebble
	// TrustFile holds pebble's authorities.
	TrustFile string
}

// StartTailnet returns one that ends with the test.
func (b *Box) StartTailnet(t testing.TB) *Tailnet {
	t.Helper()
	host := lab.HostOf(t, "box", b.pid, Addr)
	dns := host.ServeDNS(t, Addr)
	n := &Tailnet{Pebble: host.ServePebble(t, dns, 90*24*time.Hour), TrustFile: filepath.Join(b.Dir, "pebble.pem")}
	lab.Must(t, "write pebble's authorities", os.WriteFile(n.TrustFile, []byte(n.Pebble.TrustPEM()), 0o644))
	lab.Must(t, "start the tailnet", b.Do(func() (err error) {
		n.Tailnet, err = tailnet.Start(lab.Approving(tailnet.Options{
			Addr: Addr, Configure: func(control *testcontrol.Server) { control.OnSetDNS = dns.Publish },
		}))
		return err
	}))
	t.Cleanup(func() { lab.Must(t, "stop the tailnet", n.Close()) })
	n.API = tsapi.New(n.Tailnet)
	n.APIURL = n.API.ServeWithControl(t, host, "box")
	return n
}

// Join runs stock tailscaled with a SOCKS proxy at the address proxy.
func (b *Box) Join(t testing.TB, name, proxy, controlURL, key string) {
	t.Helper()
	socket, bin := "--socket=/run/"+name+".sock", lab.Stock(t)
	b.Start(t, filepath.Join(bin, "tailscaled"), socket, "--socks5-server="+proxy,
		"--tun=userspace-networking", "--state=mem:", "--no-logs-no-support")
	lab.WaitWithin(t, 4*lab.Patience, name+" to log in", func() error {
		_, err := b.Output(filepath.Join(bin, "tailscale"), socket, "up",
			"--login-server="+controlURL, "--auth-key="+key, "--hostname="+name, "--accept-routes", "--timeout=20s")
		return err
	})
}
