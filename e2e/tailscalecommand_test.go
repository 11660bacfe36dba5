//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"tailscale.com/ipn"
	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const (
	asCompatImage = "TSAPPLIANCE_SIDECAR=true"
	stockSocket   = "/tmp/tailscaled.sock"
	ourCommand    = "/compat/tailscale"
	stockCommand  = "/stock/tailscale --socket " + stockSocket
)

// installCommands gives a container the compat image's link, and the stock command.
func installCommands(t *testing.T, c *lab.Container) {
	t.Helper()
	c.Install(t, lab.Stock(t), "/stock")
	lab.Must(t, "make a directory", os.Mkdir(c.Path("/compat"), 0o755))
	lab.Must(t, "make the link", os.Symlink("/bin/tsappliance", c.Path(ourCommand)))
}

// mountTmp returns the directory that the container now has as /tmp.
func mountTmp(t *testing.T, c *lab.Container) string {
	t.Helper()
	dir := t.TempDir()
	lab.Must(t, "open the directory to all", os.Chmod(dir, 0o777))
	c.Install(t, dir, "/tmp")
	return dir
}

type commandResult struct {
	stdout, stderr string
	code           int
}

func runLine(t *testing.T, c *lab.Container, line string) commandResult {
	t.Helper()
	p := c.Shell(t, line)
	code := p.Wait(t)
	return commandResult{p.Stdout.String(), p.Stderr.String(), code}
}

var pingTime = regexp.MustCompile(`(?m) in [0-9.]+m?s$`)

// wantAsStock compares the output, and whether a failure is explained. It tries again, since counters move.
func wantAsStock(t *testing.T, c *lab.Container, args string, code int, parts ...string) {
	t.Helper()
	lab.WaitFor(t, "`tailscale "+args+"` to agree with stock", func() error {
		ours, stock := runLine(t, c, ourCommand+" "+args), runLine(t, c, stockCommand+" "+args)
		sameOutput := pingTime.ReplaceAllString(ours.stdout, "") == pingTime.ReplaceAllString(stock.stdout, "")
		if !sameOutput || ours.code != code || stock.code != code || code != 0 && ours.stdout+ours.stderr == "" {
			return fmt.Errorf("ours gives\n%+v\nand stock\n%+v\nwant the same, and the code %d", ours, stock, code)
		}
		return contains(ours.stdout, parts...)
	})
}

func TestTailscaleCommandAgreesWithStock(t *testing.T) {
	s := newSite(t)
	c, peer := s.pod.Container, s.client.Name
	installCommands(t, c)
	mountTmp(t, c)
	a := s.sidecar(t, asCompatImage)
	for args, want := range map[string]string{
		"ping " + peer: "pong from " + peer, "ping -c 2 --until-direct=false " + s.client.Node4.String(): "pong",
		"ping --tsmp --timeout 3s " + peer: "via TSMP", "ping --icmp " + peer: "via ICMP",
		"ping " + s.pod.Name: "is local", "ping " + a.Node4.String(): "is local",
		"status": peer, "status --header": "Hostname", "status --peers=false": s.pod.Name, "status --self=false": peer,
		"status --active": s.pod.Name, "status --json": peer, "status --json --active": `"BackendState": "Running"`,
		"status --peers=false --json | grep -q 'Online.*true'": "",
		"ip": a.Node6.String(), "ip -4": a.Node4.String(), "ip -6": a.Node6.String(), "ip -1": a.Node4.String(),
		"ip -4 " + peer: s.client.Node4.String(), "ip " + s.client.Node4.String(): s.client.Node6.String(),
		"ip --assert " + a.Node4.String(): "", "serve status": "No serve config", "funnel status --json": "{}",
		"version | grep -o -m1 '^[0-9.]*'": "1.", "version --json | grep cap": "cap", "status -h": "",
	} {
		wantAsStock(t, c, args, 0, want)
	}
	for args, code := range map[string]int{
		"status extra": 1, "status --bogus": 2, "ip -4 -6": 1, "ip nobody": 1, "ip 100.64.9.9": 1, "ip --assert 100.64.9.9": 1,
		"ping": 1, "ping -c x " + peer: 2, "ping -c 1 --timeout 1s 100.64.9.9": 1, "bogus": 1,
	} {
		wantAsStock(t, c, args, code)
	}
	for socket, code := range map[string]int{stockSocket: 0, "/var/run/tailscale/tailscaled.sock": 0, "/state/none": 1} {
		if got := runLine(t, c, ourCommand+" --socket="+socket+" status"); got.code != code {
			t.Errorf("with the socket %s it gives %+v, want the code %d", socket, got, code)
		}
	}
	for args, cure := range map[string]string{
		"up": "TS_EXTRA_ARGS", "serve --bg 80": "TS_SERVE_CONFIG", "funnel reset": "TS_SERVE_CONFIG", "'\x1b[2J'": `\u001b[2J`,
		"ping --peerapi " + peer: "--tsmp",
	} {
		if got := runLine(t, c, ourCommand+" "+args); got.code != 1 || !strings.Contains(got.stderr, cure) {
			t.Errorf("tailscale %q gives %+v; want the code 1, and %s", args, got, cure)
		}
	}

	s.client.Tailscale(t, "down").WantExit(t, 0)
	wantAsStock(t, c, "ping -c 1 --timeout 200ms --tsmp "+peer, 1, "timed out")
	a.Stop(t)
	for _, args := range []string{"status --json", "ping " + peer} { // stock waits 5 seconds for each
		wantAsStock(t, c, args, 1)
	}
}

func TestTailscaleCommandWhileLoggedOut(t *testing.T) {
	t.Parallel()
	l := lab.New(t, tailnet.Options{Configure: func(c *testcontrol.Server) { c.RequireAuth = true }})
	pod := l.Pod(t)
	installCommands(t, pod.Container)
	mountTmp(t, pod.Container)
	pod.ExecSidecar(t, asCompatImage, "TS_CONTROL_URL="+l.Tailnet.URL)
	wantAsStock(t, pod.Container, "status", 1, "Logged out.\nLog in at: "+l.Tailnet.URL)
	wantAsStock(t, pod.Container, "status --json", 0, `"BackendState": "NeedsLogin"`)
	wantAsStock(t, pod.Container, "status --peers=false --json | grep -c 'Online.*true'", 1, "0")
	wantAsStock(t, pod.Container, "ping 100.64.0.1", 1, "Logged out.")
	wantAsStock(t, pod.Container, "ip -4", 1)
}

func TestTailscaleCommandShowsTheServeConfigInForce(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	c := s.pod.Container
	installCommands(t, c)
	mountTmp(t, c)
	const config = `{
		"TCP": {"80": {"HTTP": true}, "443": {"HTTPS": true}, "5432": {"TCPForward": "127.0.0.1:5433", "ProxyProtocol": 2}},
		"Web": {
			"${TS_CERT_DOMAIN}:80": {"Handlers": {"/": {"Redirect": "301:https://${HOST}${REQUEST_URI}"}}},
			"${TS_CERT_DOMAIN}:443": {"Handlers": {
				"/": {"Proxy": "http://127.0.0.1:3000"}, "/api/": {"Proxy": "https+insecure://127.0.0.1:8443/v1"},
				"/app": {"Proxy": "unix:/state/app.sock"}, "/files/": {"Path": "/config"}, "/greeting": {"Text": "a text that is too long to show"}
			}}
		},
		"AllowFunnel": {"${TS_CERT_DOMAIN}:443": true},
		"Services": {"svc:db": {"TCP": {"5432": {"TCPForward": "127.0.0.1:5433"}}}}
	}`
	wantInForce := func(text string) {
		t.Helper()
		var want ipn.ServeConfig
		lab.Must(t, "read the config", json.Unmarshal([]byte(strings.ReplaceAll(text, exposure.NodeName, s.fqdn)), &want))
		lab.WaitFor(t, "the config to be shown", func() error {
			var got ipn.ServeConfig
			shown := runLine(t, c, ourCommand+" serve status --json")
			if err := json.Unmarshal([]byte(shown.stdout), &got); err != nil || !reflect.DeepEqual(got, want) {
				return fmt.Errorf("it shows %+v", shown)
			}
			return nil
		})
	}
	s.writeServeConfig(t, config)
	a := s.pod.ExecSidecar(t, asCompatImage, useServeConfig, useStateDir,
		"TS_CONTROL_URL="+s.Tailnet.URL, "TS_HOSTNAME="+s.pod.Name, "TS_ENABLE_HEALTH_CHECK=true")
	a.Admin = at(loopback, 9002)
	wantInForce(config)
	for _, args := range []string{"serve status", "funnel status"} {
		wantAsStock(t, c, args, 0, s.secure+" (Funnel on)", "proxy http://127.0.0.1:3000", "(svc:db)")
	}
	wantAsStock(t, c, "serve status --json", 0, "TCPForward")
	wantAsStock(t, c, "status", 0, "# Funnel on:")

	s.writeServeConfig(t, config[:40])
	a.WaitProblem(t, exposure.ReloadFailed)
	wantInForce(config)
	const edited = `{"TCP": {"993": {"TCPForward": "127.0.0.1:143", "TerminateTLS": "${TS_CERT_DOMAIN}"}}}`
	s.writeServeConfig(t, edited)
	wantInForce(edited)
	wantAsStock(t, c, "serve status", 0, "TLS-terminated")
}

func TestTailscaleCommandFindsItsOwnSidecar(t *testing.T) {
	s := newSite(t)
	// All three share a network. Two share /tmp too, and the third can write nowhere but in its state.
	pods := map[string]*lab.Pod{}
	shared := mountTmp(t, s.pod.Container)
	for _, name := range []string{"first", "second", "read-only"} {
		pod := &lab.Pod{Container: lab.NewContainer(t, s.pod.Host, lab.Product(t), lab.Nobody)}
		pod.Env, pods[name] = s.pod.Env, pod
		installCommands(t, pod.Container)
		if name != "read-only" {
			pod.Install(t, shared, "/tmp")
		}
		a := pod.ExecSidecar(t, asCompatImage, "TS_CONTROL_URL="+s.Tailnet.URL, "TS_HOSTNAME="+name)
		lab.WaitFor(t, name+" to be ready", func() error { return contains(a.Stderr.String(), `"msg":"ready"`) })
		if strings.Contains(a.Stderr.String(), "the tailscale command will not find") {
			t.Errorf("%s warns of its socket", name)
		}
	}
	for name, pod := range pods {
		for _, command := range []string{ourCommand, ourCommand + " --socket " + stockSocket} {
			got := runLine(t, pod.Container, command+" status --peers=false")
			lab.Must(t, "name the container's own node", contains(got.stdout, "  "+name+"  "))
		}
	}
	got := runLine(t, pods["second"].Container, stockCommand+" status --peers=false")
	lab.Must(t, "leave the shared socket to the first", contains(got.stdout, "  first  "))
}
