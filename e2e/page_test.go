//go:build linux

package e2e

import (
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

var screenshots = flag.String("screenshots", "", "the `directory` in which the tests of the admin page leave pictures of it")

const pageURL = "http://localhost:9002/"

func waitEval(t *testing.T, tab *lab.Chromium, expression string, parts ...string) {
	t.Helper()
	lab.WaitFor(t, expression, func() error { return contains(tab.Eval(t, expression), parts...) })
}

func wantEval(t *testing.T, tab *lab.Chromium, expression, want string) {
	t.Helper()
	if got := tab.Eval(t, expression); got != want {
		t.Errorf("%s is %q, want %q", expression, got, want)
	}
}

// checkLayout looks at the page on a desk and on a phone.
func checkLayout(t *testing.T, tab *lab.Chromium, name string) {
	t.Helper()
	for shape, width := range map[string]int{"wide": 1200, "narrow": 360} {
		tab.Resize(t, width, 100)
		wantEval(t, tab, "document.documentElement.scrollWidth <= innerWidth", "true")
		if *screenshots != "" {
			height, err := strconv.Atoi(tab.Eval(t, "document.documentElement.scrollHeight"))
			lab.Must(t, "measure the page", err)
			tab.Resize(t, width, min(height, 2400))
			lab.Must(t, "keep the picture", os.WriteFile(filepath.Join(*screenshots, name+"-"+shape+".png"), tab.Screenshot(t), 0o644))
		}
	}
	if complaints := tab.Complaints(t); len(complaints) > 0 {
		t.Errorf("the console has %v", complaints)
	}
}

// downloadUntilPlotted keeps fetching until the plot of the node that is named has some peaks.
func downloadUntilPlotted(t *testing.T, tab *lab.Chromium, b *browser, url, node string) {
	t.Helper()
	peaks := fmt.Sprintf(`[...[...document.querySelectorAll(".node")].find(n => n.querySelector("h2").innerText.startsWith(%q))
		.querySelector("polyline.sent").points].filter(p => p.y < 25).length >= 3`, node)
	lab.WaitFor(t, "traffic in the plot", func() error {
		for range 20 {
			b.get(t, url, http.StatusOK)
		}
		return contains(tab.Eval(t, peaks), "true")
	})
}

func TestPageOfOneApp(t *testing.T) {
	const text = "document.body.innerText"
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, 90*24*time.Hour)
	web := ingress{name: "web", tls: nodeTLS, paths: []string{"/"}}.yaml()
	a := s.serve(t, web)
	tab := s.pod.Chromium(t)
	tab.Open(t, pageURL)
	downloadUntilPlotted(t, tab, s.certifiedBrowser(t, a), s.secure, s.pod.Name)
	waitEval(t, tab, text, s.fqdn, a.Node4.String(), s.backend.IPv4.String(), "1 up", "certificate until 20", s.client.Name, "direct", "0 problems")
	wantEval(t, tab, `document.querySelector("a").href + " " + document.querySelector("a").innerText`, s.secure+"/ "+s.secure+"/")
	checkLayout(t, tab, "one")

	t.Run("follows a change, and shows names as text", func(t *testing.T) {
		const markup = `<img/src=x/onerror=alert(1)>`
		s.write(t, web, ingress{name: "odd", host: "odd.example.com", paths: []string{`"/` + markup + `"`}, annotations: "tailscale.com/funnel: '" + markup + "'"}.yaml())
		waitEval(t, tab, `document.querySelector("#problems")?.innerText`, markup, "Cure:")
		wantEval(t, tab, `document.querySelectorAll("img, main script, form, button, input").length`, "0")
		wantEval(t, tab, `performance.getEntriesByType("navigation").length + performance.getEntriesByType("resource").filter(r => !r.name.startsWith(origin)).length`, "1")
	})
	t.Run("is for loopback alone", func(t *testing.T) {
		if code, _, err := s.backend.Get(t.Context(), "http://"+at(s.pod.IPv4, a.Admin.Port()).String()); err != nil || code != http.StatusForbidden {
			t.Errorf("another host got %d, %v", code, err)
		}
		tab.Open(t, "http://rebound.example.com:9002/")
		wantEval(t, tab, text, "this page is served on loopback only\n")
	})
	t.Run("says when the appliance has gone", func(t *testing.T) {
		tab.Open(t, pageURL)
		a.Kill(t)
		waitEval(t, tab, text, "does not answer", s.fqdn)
	})
}

func (s *webSite) certifiedBrowser(t *testing.T, a *lab.Appliance) *browser {
	b := s.browser(t, a, http1)
	b.waitGet(t, s.secure, http.StatusOK)
	return b
}

func TestPageOf25Apps(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	names := strings.Fields("wiki photos music books notes files chat mail calendar tasks feeds recipes budget maps video git builds metrics logs alerts backup home search docs vault")
	cert, err := s.useOwnAuthority(t).Issue(time.Now().AddDate(0, 2, 0), "*."+tailnet.Domain)
	lab.Must(t, "issue a certificate", err)
	s.pod.WriteFile(t, "/tls.crt", string(cert.CertPEM))
	s.pod.WriteFile(t, "/tls.key", string(cert.KeyPEM))
	var docs []string
	for _, name := range names {
		docs = append(docs, ingress{name: name, tls: "{hosts: [" + name + "]}", paths: []string{"/"}}.yaml())
	}
	docs[24] = strings.Replace(docs[24], "name: app", "name: closed", 1)
	s.write(t, append(docs, "{apiVersion: v1, kind: Service, metadata: {name: closed}, spec: {clusterIP: BACKEND, ports: [{name: http, port: 81}]}}")...)
	a := s.startNodes(t, "--tls-cert=/tls.crt", "--tls-key=/tls.key")
	addrs := a.WaitNodes(t, names...)
	s.browserAt(t, addrs["vault"], http1).waitGet(t, "https://vault."+tailnet.Domain, http.StatusBadGateway)
	a.WaitProblem(t, exposure.BackendDown)

	tab := s.pod.Chromium(t)
	tab.Open(t, pageURL)
	b := s.browserAt(t, addrs["photos"], http1)
	b.waitGet(t, "https://photos."+tailnet.Domain, http.StatusOK)
	downloadUntilPlotted(t, tab, b, "https://photos."+tailnet.Domain, "photos")
	wantEval(t, tab, `document.querySelectorAll(".node a").length`, "25")
	waitEval(t, tab, `document.querySelector(".problem").innerText`, "BackendDown", "vault", "Cure:")
	waitEval(t, tab, `document.querySelector(".node").innerText`, "vault."+tailnet.Domain, "refused")
	checkLayout(t, tab, "many")
}

func TestDebugChangesTheLogWithNoRestart(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	a := s.run(t, "--http", s.toApp(80), "--log-level", "info")
	b := s.browser(t, a, http1)
	debug := func(want string, args ...string) {
		t.Helper()
		p := a.Exec(t, "tsappliance", append([]string{"debug"}, args...)...)
		p.WantExit(t, 0)
		if got := strings.Join(strings.Fields(p.Stdout.String()), " "); got != want {
			t.Fatalf("debug %v printed %q, want %q", args, got, want)
		}
	}
	fetchAndAwait := func(path string) {
		t.Helper()
		b.get(t, s.plain+path, http.StatusOK)
		lab.WaitFor(t, path+" in the log", func() error { return contains(a.Stderr.String(), path) })
	}
	debug("Log level: info Access log: no")
	b.get(t, s.plain+"/unlogged", http.StatusOK)
	debug("Log level: info Access log: yes", "--access-log")
	fetchAndAwait("/first")
	debug("Log level: warn Access log: no", "--log-level", "warn", "--no-access-log")
	b.get(t, s.plain+"/unlogged", http.StatusOK)
	debug("Log level: debug Access log: no", "--log-level", "debug")
	fetchAndAwait("/second")
	if strings.Contains(a.Stderr.String(), "/unlogged") || b.dials.Load() != 1 {
		t.Errorf("a request was logged unasked, or the client had to dial again: %d dials", b.dials.Load())
	}

	for from, host := range map[*lab.Host]string{s.backend: s.pod.IPv4.String(), s.pod.Host: "127.0.0.1"} {
		stranger := newBrowser(t, from.DialContext, nil, http1)
		stranger.header.Set("Host", "example.com")
		change := strings.NewReader(`{"logLevel": "error"}`)
		if got, err := stranger.try(stranger.request(t, http.MethodPatch, "http://"+host+":9002/debug/logging", change)); err != nil || got.code != http.StatusForbidden {
			t.Errorf("a change from %s: %d, %v", from.Name, got.code, err)
		}
	}
	debug("Log level: debug Access log: no")
}
