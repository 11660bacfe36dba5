//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// listApps replaces the list. In it, WEB is the web app, and HOST the backend's address.
func (s *webSite) listApps(t *testing.T, lines ...string) {
	t.Helper()
	text := strings.NewReplacer("WEB", at(s.backend.IPv4, appPort).String(), "HOST", s.backend.IPv4.String()).Replace("apps:\n  " + strings.Join(lines, "\n  ") + "\n")
	s.pod.WriteFile(t, "/next", text)
	lab.Must(t, "replace the list", os.Rename(s.pod.Path("/next"), s.pod.Path("/apps.yaml")))
}

func (s *webSite) startApps(t *testing.T, args ...string) *lab.Appliance {
	t.Helper()
	if i := slices.Index(s.pod.Flags, "--hostname"); i >= 0 {
		s.pod.Flags = slices.Delete(s.pod.Flags, i, i+2)
	}
	return s.pod.Start(t, append([]string{"--apps=/apps.yaml", "--drain-timeout=1s"}, args...)...)
}

func TestAListOfApps(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	admin := tailnet.NewAdmin(s.Tailnet)
	s.usePebble(t, longLife)
	serveEcho(t, s.backend, 22)
	const wiki = "wiki: {https: WEB, identity-headers: true}"
	git := func(allow string) string {
		return "git: {https: WEB, tcp: {22: 'HOST:22'}, udp: {22: 'HOST:22'}, funnel: [/hooks], allow: [" + allow + "]}"
	}
	s.listApps(t, wiki)
	a := s.startApps(t)
	b := s.browserAt(t, a.WaitNodes(t, "wiki")["wiki"], http1)
	const wikiURL, gitURL = "https://wiki." + tailnet.Domain + "/", "https://git." + tailnet.Domain + "/"
	b.waitGet(t, wikiURL, http.StatusOK)
	b.header.Set("Remote_User", "root")
	b.header.Set("X-Tsdproxy-Id", "1")
	told := b.seen(t, wikiURL).Header
	login := told.Get("Tailscale-User-Login")
	if login == "" || told.Get("Remote-User") != login || told.Get("X-Tsdproxy-Username") != login || told.Get("Remote_User")+told.Get("X-Tsdproxy-Id") != "" {
		t.Errorf("the app was told %v", told)
	}
	wantRedirect(t, b, strings.Replace(wikiURL, "https", "http", 1))

	s.listApps(t, wiki, git(login))
	addr := a.WaitNodes(t, "wiki", "git")["git"]
	peer, public := s.browserAt(t, addr, http1), newBrowser(t, s.funnelTo(addr, "git"), s.roots, http1)
	peer.waitGet(t, gitURL, http.StatusOK)
	public.waitGet(t, gitURL+"hooks/push", http.StatusOK)
	public.get(t, gitURL, http.StatusNotFound)
	openEcho(t, s.client, "udp", at(addr, 22))
	open := openEcho(t, s.client, "tcp", at(addr, 22))

	s.listApps(t, wiki, strings.Replace(git("ann"), "allow", "alow", 1))
	if p := a.WaitProblem(t, exposure.ReloadFailed); !strings.Contains(p.Message, "line 3") || p.Cure != "write allow" {
		t.Errorf("the mistake is told as %v", p)
	}
	pass(t, open, open, "under the last good list")

	s.listApps(t, wiki, git("ann"))
	peer.waitGet(t, gitURL, http.StatusForbidden)
	wantReadError(t, open, syscall.ECONNRESET)
	wantRefused(t, s.client, "tcp", at(addr, 22))

	s.listApps(t, wiki, git("tag:ci"))
	waitSettled(t, a)
	admin.SetTags(s.Tailnet.Node(s.client.Name).Key, "tag:ci")
	peer.waitGet(t, gitURL, http.StatusOK)
	lab.WaitFor(t, "a peer that has been tagged to be let in", func() error {
		conn, err := s.client.DialContext(patiently(t), "tcp", at(addr, 22).String())
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

func TestLocalCallersShareOneListener(t *testing.T) {
	s, ca := newSiteWithoutHTTPS(t)
	s.putPair(t, ca, "all", "*.example.com")
	serveWebApp(t, s.pod.Host)
	s.pod.Sysctl(t, "ipv4/ip_unprivileged_port_start", "0")
	apps := []string{
		"tv: {https: WEB, host: tv.example.com, local: true, identity-headers: true}",
		fmt.Sprintf("sso: {https: '127.0.0.1:%d', host: sso.example.com, local: true}", appPort),
		"vault: {https: WEB, host: vault.example.com}",
	}
	s.listApps(t, apps...)
	a := s.startApps(t, append(pairFlags("all"), "--local=0.0.0.0")...)
	addrs := a.WaitNodes(t, "tv", "sso", "vault")
	s.browserAt(t, addrs["vault"], http1).waitGet(t, "https://vault.example.com/", http.StatusOK)
	fromLAN := func(ctx context.Context, network, addr string) (net.Conn, error) {
		_, port, _ := net.SplitHostPort(addr)
		return s.backend.DialContext(ctx, network, net.JoinHostPort(s.pod.IPv4.String(), port))
	}
	for _, proto := range []string{http1, http2} {
		b := newBrowser(t, fromLAN, s.roots, proto)
		b.header.Set("Remote-User", "root")
		b.waitGet(t, "https://tv.example.com/", http.StatusOK)
		b.waitGet(t, "https://sso.example.com/", http.StatusOK)
		if told := b.seen(t, "https://tv.example.com/").Header; told.Get("Remote-User")+told.Get("Tailscale-Node-Name") != "" {
			t.Errorf("a local caller has an identity: %v", told)
		}
		if _, err := b.tryGet(t, "https://vault.example.com/", http.StatusOK); err == nil {
			t.Error("an app that has not asked is served locally")
		}
		for _, host := range []string{"sso.example.com", "vault.example.com"} { // as a browser does under one wildcard
			request := b.request(t, http.MethodGet, "https://tv.example.com/", nil)
			request.Host = host
			if got, err := b.try(request); err != nil || got.code != http.StatusMisdirectedRequest {
				t.Errorf("%s on the connection of tv: %d, %v", host, got.code, err)
			}
		}
	}
	plain := newBrowser(t, fromLAN, s.roots, http1)
	wantRedirect(t, plain, "http://tv.example.com/a")
	wantRedirect(t, plain, "http://sso.example.com/a")
	for _, app := range []string{"tv", "sso"} {
		if a.Metric(t, "tsappliance_http_requests_total", "resource=app/"+app, "code=2xx") == 0 {
			t.Errorf("%s has served nothing", app)
		}
	}

	// 0.0.0.0 leaves the host's IPv6 addresses alone, which may be public.
	if conn, err := s.backend.DialContext(patiently(t), "tcp", at(s.pod.IPv6, 443).String()); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a call over IPv6 gets %v, %v", conn, err)
	}

	// An app cannot change what a port speaks for the others.
	s.listApps(t, append(apps, "clock: {http: {443: WEB}, local: true}")...)
	a.WaitStatus(t, "the list to be refused", func(st exposure.Status) bool {
		return slices.ContainsFunc(st.Problems, func(p exposure.Problem) bool { return strings.Contains(p.Message, "443 for HTTPS") })
	})
	s.listApps(t, append(apps, "clock: {http: {8443: WEB}, local: true}", "radio: {https: {8443: WEB}, host: radio.example.com, local: true}")...)
	if clash := a.WaitProblem(t, exposure.ListenFailed); !strings.Contains(clash.Message, "both HTTP and HTTPS") || !strings.Contains(clash.Cure, "another port") {
		t.Errorf("the problem is %v", clash)
	}
	newBrowser(t, fromLAN, s.roots, http1).get(t, "https://tv.example.com/", http.StatusOK)

	s.listApps(t, apps[2])
	lab.WaitFor(t, "the port to close with its last app", func() error {
		conn, err := fromLAN(patiently(t), "tcp", ":443")
		if err == nil {
			return errors.Join(errors.New("it is open"), conn.Close())
		}
		return nil
	})
}

func TestANewAppCallsOnlyTheClientsOfTheOthers(t *testing.T) {
	s, _ := newSiteWithoutHTTPS(t)
	stranger := s.Client(t)
	s.listApps(t, "wiki: {http: WEB}")
	a := s.startApps(t)
	wiki := a.WaitNodes(t, "wiki")["wiki"]
	lab.WaitFor(t, "a reply", func() error { return s.client.Ping(wiki, 56, time.Second) })

	s.listApps(t, "wiki: {http: WEB}", "notes: {http: WEB}")
	notes := a.WaitNodes(t, "wiki", "notes")["notes"]
	wasCalled := func(c *lab.Client) bool {
		return !c.PeerAt(t, notes).LastHandshake.IsZero()
	}
	lab.WaitFor(t, "a session that the client has not asked for", func() error {
		if !wasCalled(s.client) {
			return errors.New("there is none")
		}
		return nil
	})
	if wasCalled(stranger) {
		t.Error("a peer that has used no app was called")
	}
}

func TestAnAppAdoptsTheNodeOfItsName(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	places, want, originals := map[string]string{"tv": "/old/sidecar", "git": "/old/data/default/git"}, map[string]netip.Addr{}, map[string]string{}
	for name, dir := range places {
		stock := s.Client(t)
		stock.Tailscale(t, "set", "--hostname="+name).WantExit(t, 0)
		stock.Daemon.Kill(t)
		state, err := os.ReadFile(stock.Path(lab.StateDir + "/tailscaled.state"))
		lab.Must(t, "read the state", err)
		want[name], originals[dir] = stock.Node4, string(state)
		s.pod.WriteFile(t, dir+"/tailscaled.state", originals[dir])
	}
	s.listApps(t, "tv: {http: WEB}", "git: {http: WEB}", "new: {http: WEB}")
	lab.Must(t, "hide a state", os.Chmod(s.pod.Path(places["git"]+"/tailscaled.state"), 0))
	a := s.startApps(t, "--adopt=/old")
	if p := a.WaitProblem(t, exposure.NodeFailed); !strings.Contains(p.Message, "permission denied") {
		t.Errorf("a state that cannot be read is told as %v", p)
	}
	lab.Must(t, "show it", os.Chmod(s.pod.Path(places["git"]+"/tailscaled.state"), 0o644))
	got := a.WaitNodes(t, "tv", "git", "new")
	for name, addr := range got {
		s.browserAt(t, addr, http1).waitGet(t, "http://"+name+"/", http.StatusOK)
	}
	delete(got, "new")
	wantSameNodes(t, got, want)
	own := filepath.Dir(s.nodeDir("any"))
	if from, err := node.Adopt(own+"/second", "tv", []string{s.pod.Path("/old")}); from != "" || err != nil {
		t.Errorf("%s is adopted a second time: %v", from, err)
	}
	for dir, original := range originals {
		if now, err := os.ReadFile(s.pod.Path(dir + "/tailscaled.state")); err != nil || string(now) != original {
			t.Errorf("the original in %s has changed: %v", dir, err)
		}
	}
}
