//go:build linux

package e2e

import (
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

var screenshots = flag.String("screenshots", "", "the `directory` in which the tests of the admin page leave pictures of it")

const (
	pageURL  = "http://localhost:9002/"
	pageText = "document.body.innerText"
)

// rowOf selects the row of an Ingress.
func rowOf(name string) string { return fmt.Sprintf(`[id="app/ingress/default/%s"]`, name) }

// element is an expression for the first that a selector finds.
func element(selector string) string { return fmt.Sprintf("document.querySelector(%q)", selector) }

func textOf(selector string) string { return element(selector) + "?.innerText" }

func selectText(t *testing.T, tab *lab.Chromium, selector string) {
	t.Helper()
	tab.Eval(t, "getSelection().selectAllChildren("+element(selector)+")")
}

func openPage(t *testing.T, h *lab.Host) *lab.Chromium {
	t.Helper()
	tab := h.Chromium(t)
	tab.Resize(t, 1200, 700)
	tab.Open(t, pageURL)
	return tab
}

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
	defer tab.Resize(t, 1200, 700)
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
	peaks := fmt.Sprintf(`[...[...document.querySelectorAll(".node")].find(n => n.querySelector("h3").innerText.startsWith(%q))
		.querySelector("polyline.sent").points].filter(p => p.y < 25).length >= 3`, node)
	lab.WaitFor(t, "traffic in the plot", func() error {
		for range 20 {
			b.get(t, url, http.StatusOK)
		}
		return contains(tab.Eval(t, peaks), "true")
	})
}

func TestPageOfOneApp(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, 10*24*time.Hour)
	web := ingress{name: "web", tls: nodeTLS, paths: []string{"/"}}.yaml()
	a := s.serve(t, web)
	far := s.RelayedClient(t)
	far.Reach(t, a)
	tab := openPage(t, s.pod.Host)
	downloadUntilPlotted(t, tab, s.certifiedBrowser(t, a), s.secure, s.pod.Name)
	waitEval(t, tab, textOf(rowOf("web")), "serving", "requests", "0 errors", "ms latency")
	waitEval(t, tab, textOf(rowOf("web")+" .notices .doubtful"), "certificate until 20", "9 days left")
	lab.WaitFor(t, "a relayed peer", func() error {
		return errors.Join(far.Ping(a.Node4, 56, time.Second), contains(tab.Eval(t, textOf(".peers li")), far.Name, "relayed"))
	})
	tab.Click(t, rowOf("web")+" summary")
	waitEval(t, tab, pageText, s.fqdn, a.Node4.String(), s.backend.IPv4.String(), "1 up", s.client.Name, "direct", "0 problems")
	wantEval(t, tab, element(".url")+`.href + " " + `+textOf(".address"), s.secure+"/ "+s.secure+"/")
	checkLayout(t, tab, "one")

	t.Run("follows a change, and shows names as text", func(t *testing.T) {
		const markup = `<img/src=x/onerror=alert(1)>`
		s.write(t, web, ingress{name: "odd", host: "odd.example.com", paths: []string{`"/` + markup + `"`}, annotations: "tailscale.com/funnel: '" + markup + "'"}.yaml())
		waitEval(t, tab, textOf(rowOf("odd")+" .notices"), markup, "Cure:")
		wantEval(t, tab, `document.querySelectorAll("img, main script, form, main button, main input").length`, "0")
		wantEval(t, tab, `performance.getEntriesByType("navigation").length + performance.getEntriesByType("resource").filter(r => !r.name.startsWith(origin)).length`, "1")
	})
	t.Run("links to an app's own host, sooner than to its node", func(t *testing.T) {
		s.write(t, web, `{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: own}, spec: {ingressClassName: tailscale, rules: [
  {http: {paths: [{path: /a, pathType: Prefix, backend: {service: {name: app, port: {name: http}}}}]}},
  {host: a-longer-name.example.com, http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: app, port: {name: http}}}}]}}]}}`)
		waitEval(t, tab, element(rowOf("own"))+"?.textContent", s.fqdn+"/a")
		wantEval(t, tab, textOf(rowOf("own")+" .address"), "http://a-longer-name.example.com/")
	})
	t.Run("is for loopback alone", func(t *testing.T) {
		if code, _, err := s.backend.Get(t.Context(), "http://"+at(s.pod.IPv4, a.Admin.Port()).String()); err != nil || code != http.StatusForbidden {
			t.Errorf("another host got %d, %v", code, err)
		}
		tab.Open(t, "http://rebound.example.com:9002/")
		wantEval(t, tab, pageText, "this page is served on loopback only\n")
	})
	t.Run("says when the appliance has gone, while text is selected", func(t *testing.T) {
		tab.Open(t, pageURL)
		tab.Type(t, lab.Tab)
		selectText(t, tab, ".node h3")
		a.Kill(t)
		waitEval(t, tab, pageText, "The appliance does not answer", s.fqdn)
		wantEval(t, tab, "document.title", "🔴 no answer - tsappliance")
		wantEval(t, tab, "getSelection()", s.fqdn)
	})
}

func (s *webSite) certifiedBrowser(t *testing.T, a *lab.Appliance) *browser {
	b := s.browser(t, a, http1)
	b.waitGet(t, s.secure, http.StatusOK)
	return b
}

// ingressToPort is an Ingress with a host under the tailnet's domain, and a Service of the same name.
func ingressToPort(name string, port uint16) string {
	return fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %[1]s},
  spec: {ingressClassName: tailscale, tls: [{hosts: [%[1]s]}], defaultBackend: {service: {name: %[1]s, port: {number: 80}}}}}
---
{apiVersion: v1, kind: Service, metadata: {name: %[1]s}, spec: {ports: [{port: 80}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: %[1]s, labels: {kubernetes.io/service-name: %[1]s}},
  addressType: IPv4, endpoints: [{addresses: [BACKEND]}], ports: [{port: %[2]d}]}`, name, port)
}

// wildcardFlags give the appliance a certificate for every name of the tailnet.
func (s *webSite) wildcardFlags(t *testing.T) []string {
	t.Helper()
	cert, err := s.useOwnAuthority(t).Issue(time.Now().AddDate(0, 2, 0), "*."+tailnet.Domain)
	lab.Must(t, "issue a certificate", err)
	s.pod.WriteFile(t, "/tls.crt", string(cert.CertPEM))
	s.pod.WriteFile(t, "/tls.key", string(cert.KeyPEM))
	return []string{"--tls-cert=/tls.crt", "--tls-key=/tls.key"}
}

// answerWith serves a status on a port, until stop is called.
func answerWith(t *testing.T, h *lab.Host, port uint16, code int) (stop func()) {
	t.Helper()
	server := &httptest.Server{Listener: h.ListenTCP(t, port), Config: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) }), ReadHeaderTimeout: lab.Patience,
	}}
	server.Start()
	t.Cleanup(server.Close)
	return server.Close
}

func urlOf(name string) string { return "https://" + name + "." + tailnet.Domain }

func TestPageTellsAppsOnSeveralNodesApart(t *testing.T) {
	const closedPort, failingPort = 81, 82
	s := newWebSite(t, tailnet.Options{})
	answerWith(t, s.backend, failingPort, http.StatusInternalServerError)
	serveName(t, s.backend, namePort, "db")
	s.write(t, ingressToPort("photos", appPort), ingressToPort("wiki", appPort), ingressToPort("shop", failingPort),
		ingressToPort("vault", closedPort), ingressToPort("notes", closedPort+10),
		`{apiVersion: v1, kind: Service, metadata: {name: db, annotations: {tailscale.com/expose: "true", tailscale.com/hostname: db}},
  spec: {clusterIP: BACKEND, ports: [{port: 7}]}}`)
	a := s.startNodes(t, s.wildcardFlags(t)...)
	addrs := a.WaitNodes(t, "photos", "wiki", "shop", "vault", "notes", "db")
	tab := openPage(t, s.pod.Host)
	waitEval(t, tab, textOf("#state .neutral"), "not yet called")
	wantEval(t, tab, `document.querySelectorAll(".badge.good").length`, "0")

	for name, code := range map[string]int{"photos": http.StatusOK, "wiki": http.StatusOK, "shop": http.StatusInternalServerError, "vault": http.StatusBadGateway} {
		s.browserAt(t, addrs[name], http1).waitGet(t, urlOf(name), code)
	}
	waitName(t, s.client, at(addrs["db"], namePort), "db")
	downloadUntilPlotted(t, tab, s.browserAt(t, addrs["photos"], http1), urlOf("photos"), "photos")
	waitEval(t, tab, textOf(rowOf("wiki")+".good"), "serving", "1 request", "0 errors")
	waitEval(t, tab, textOf(rowOf("shop")+".bad"), "failing", "1 request", "1 error")
	waitEval(t, tab, textOf(rowOf("vault")+".bad"), "backend-down", "refused", "Cure:")
	waitEval(t, tab, textOf(rowOf("notes")+".neutral"), "not yet called") // though it is as dead as vault
	waitEval(t, tab, textOf(`[id="app/service/default/db"]`), "1 flow", "2 B out")
	wantEval(t, tab, `[...document.querySelectorAll(".app h3")].map(h => h.innerText.split("/")[2])`, "vault,shop,notes,photos,wiki,db")
	waitEval(t, tab, textOf(".node.bad"), "shop."+tailnet.Domain, "failing")
	checkLayout(t, tab, "many")
}

func TestPageOfServices(t *testing.T) {
	const wikiPort = 81
	s := newWebSite(t, lab.Approving(tailnet.Options{}))
	stopWiki := answerWith(t, s.backend, wikiPort, http.StatusOK)
	wikiAddr, _ := s.Tailnet.DefineService("svc:wiki")
	s.Tailnet.DefineService("svc:photos")
	wiki, photos := ingressToPort("wiki", wikiPort), ingressToPort("photos", appPort)
	s.write(t, wiki, photos)
	s.run(t, append(s.wildcardFlags(t), "-f", manifestDir, "--proxy-group=edge", "--service-per-object", "--handover-delay=0")...)
	b := s.browserAt(t, wikiAddr, http1)
	b.waitGet(t, urlOf("wiki"), http.StatusOK)
	tab := openPage(t, s.pod.Host)

	t.Run("a link is its URL", func(t *testing.T) {
		selectText(t, tab, rowOf("wiki")+" .address")
		wantEval(t, tab, "getSelection()", urlOf("wiki"))
		wantEval(t, tab, element(rowOf("wiki")+" .url")+`.getAttribute("href")`, urlOf("wiki"))
	})
	t.Run("a misspelt Service is named, and goes when mended while text is selected", func(t *testing.T) {
		s.write(t, wiki, strings.Replace(photos, "{name: photos, port: {number: 80}}", "{name: phtos, port: {name: http}}", 1))
		waitEval(t, tab, textOf(rowOf("photos")), `there is no Service "phtos"`, `did you mean "photos"?`)
		s.write(t, wiki, strings.Replace(photos, "{name: photos, port:", "{name: phtos, port:", 1))
		waitEval(t, tab, textOf(rowOf("photos")), `there is no Service "phtos", and DNS`, `did you mean "photos"?`)
		tab.PointAt(t, rowOf("wiki")+" h3")
		top := tab.Eval(t, topOf(rowOf("wiki")))
		s.write(t, wiki, photos)
		waitEval(t, tab, textOf("#summary"), "0 problems")
		wantEval(t, tab, topOf(rowOf("wiki")), top) // though the page is too short to scroll
		tab.PointAt(t, "h1")
		wantEval(t, tab, `document.querySelectorAll(".problem").length`, "0")
		wantEval(t, tab, "getSelection()", urlOf("wiki"))
	})
	t.Run("a dead backend is red everywhere", func(t *testing.T) {
		stopWiki()
		b.waitGet(t, urlOf("wiki"), http.StatusBadGateway)
		waitEval(t, tab, "document.title", "🔴 backend-down: ingress/default/wiki")
		for _, place := range []string{"#state", rowOf("wiki"), ".node"} {
			wantEval(t, tab, textOf(place+" .badge.bad"), "backend-down")
		}
		wantEval(t, tab, `document.querySelectorAll(".badge.good").length`, "0")
		tab.Click(t, rowOf("wiki")+" summary")
		checkLayout(t, tab, "services")
	})
}

func TestPageWhileALoginIsAwaited(t *testing.T) {
	t.Parallel()
	l := lab.New(t, tailnet.Options{Configure: func(c *testcontrol.Server) { c.RequireAuth = true }})
	pod := l.Pod(t)
	a := pod.Start(t, "--tcp", "5432="+at(l.Backend(t).IPv4, 5432).String())
	a.WaitProblem(t, exposure.NeedsLogin)
	tab := openPage(t, pod.Host)
	waitEval(t, tab, textOf("#problems"), "NeedsLogin", l.Tailnet.URL+"/auth/")
	waitEval(t, tab, "document.title", "🔴 NeedsLogin")
	wantEval(t, tab, `document.querySelectorAll(".badge.good").length`, "0")
	checkLayout(t, tab, "login")

	url := regexp.MustCompile(`http\S+/auth/\w+`).FindString(tab.Eval(t, textOf("#problems")))
	if !l.Tailnet.Control.CompleteAuth(url) {
		t.Fatalf("control does not know %s", url)
	}
	waitEval(t, tab, textOf("#summary"), "1 not yet called", "0 problems")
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
