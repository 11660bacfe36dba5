//go:build linux

package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// devURLs is what devContainer's manifests serve. The Secret is left out, as
// it is from a chart that relies on cert-manager.
var devURLs = []string{"http://plain.example.com/docs", "https://shop.example.com/", "https://web." + tailnet.Domain + "/api"}

func devContainer(t *testing.T) *lab.Container {
	t.Helper()
	c := offline(t)
	c.Env = []string{"TMPDIR=" + lab.StateDir}
	c.WriteFile(t, manifestDir+"/all.yaml", strings.Join([]string{
		ingress{name: "web", host: "web", tls: "{hosts: [web]}", paths: []string{"/api"}}.yaml(),
		ingress{name: "shop", host: "shop.example.com", tls: "{hosts: [shop.example.com], secretName: shop}", paths: []string{"/"}}.yaml(),
		ingress{name: "plain", host: "plain.example.com", paths: []string{"/docs"}}.yaml(),
		fmt.Sprintf("{apiVersion: v1, kind: Service, metadata: {name: app}, spec: {clusterIP: 127.0.0.1, ports: [{name: http, port: %d}]}}", appPort),
	}, "\n---\n"))
	return c
}

func TestDevPrintsCurlLinesThatWork(t *testing.T) {
	_, err := exec.LookPath("curl")
	lab.Need(t, "curl", err)
	c := devContainer(t)
	serveWebApp(t, c.Host)
	dev := c.Exec(t, "tsappliance", "dev", "-f", manifestDir)
	lab.WaitFor(t, "the instructions", func() error { return contains(dev.Stdout.String(), "Ctrl-C") })

	var reached []string
	for line := range strings.Lines(dev.Stdout.String()) {
		if !strings.HasPrefix(strings.TrimSpace(line), "curl ") {
			continue
		}
		curl := c.Shell(t, line)
		curl.WantExit(t, 0)
		var got seen
		lab.Must(t, "decode the answer to "+line, json.Unmarshal([]byte(curl.Stdout.String()), &got))
		if got.Header.Get("Tailscale-User-Login") == "" {
			t.Errorf("%s did not come from a peer: %v", line, got.Header)
		}
		reached = append(reached, cmp.Or(got.Header.Get("X-Forwarded-Proto"), "http")+"://"+got.Host+got.Target)
	}
	for _, url := range devURLs {
		if !slices.Contains(reached, url) {
			t.Errorf("the lines reach %v, and not %s", reached, url)
		}
	}
	dev.Signal(t, syscall.SIGINT)
	dev.WantExit(t, 0)
	wantNothingWritten(t, c)
}

func TestDevOnceChecksEachRule(t *testing.T) {
	c := devContainer(t)
	check := func(code int, verdict, status string) {
		t.Helper()
		dev := c.Exec(t, "tsappliance", "dev", "-f", manifestDir, "--once")
		dev.WantExit(t, code)
		report := strings.Join(strings.Fields(dev.Stdout.String()), " ")
		for _, url := range devURLs {
			lab.Must(t, "report on each rule", contains(report, verdict+" "+url+" "+status))
		}
		wantNothingWritten(t, c)
	}
	check(1, "FAIL", "502")
	serveWebApp(t, c.Host)
	check(0, "ok", "200")
}

func TestDevTakesNodesAndAnAdminAddressAndGreetsFirst(t *testing.T) {
	const adminAddr = "127.0.0.1:9123"
	c := devContainer(t)
	c.WriteFile(t, manifestDir+"/warned.yaml", app("warned", "tailscale.com/no-such-thing: here"))
	// Both streams go to one, which then shows their order.
	dev := c.Shell(t, "exec tsappliance dev -f "+manifestDir+" --node-per-object --admin-addr "+adminAddr+" 2>&1")
	lab.WaitFor(t, "the instructions", func() error { return contains(dev.Stdout.String(), "Its page is at http://"+adminAddr+"/", "Ctrl-C") })

	out := dev.Stdout.String()
	firstLine, _, _ := strings.Cut(out, "\n")
	lab.Must(t, "greet first", contains(firstLine, " is up at "))
	lab.Must(t, "warn after the last greeting", contains(out[strings.LastIndex(out, " is up at "):], "no-such-thing"))
	_, page, err := c.Get(t.Context(), "http://"+adminAddr+"/")
	lab.Must(t, "get the page", err)
	lab.Must(t, "show a node for each", contains(page, "<h3>web."+tailnet.Domain, "<h3>warned."+tailnet.Domain))
	dev.Signal(t, syscall.SIGINT)
	dev.WantExit(t, 0)
}
