package image

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/guide"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// socketProxy lets only reads through to the engine, and fails the test for anything else.
type socketProxy struct {
	*httptest.Server
	isAway atomic.Bool
}

func startSocketProxy(t *testing.T, b *box.Box) *socketProxy {
	toEngine := &httputil.ReverseProxy{
		Rewrite:      func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", "engine" },
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
		Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", b.Path(box.EngineSocket))
		}},
	}
	allowed := regexp.MustCompile(`/(_ping|events|containers/(\w+/)?json)$`)
	p := &socketProxy{Server: new(httptest.Server)}
	p.Config = &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		isAllowed := allowed.MatchString(r.URL.Path)
		switch {
		case !isAllowed || r.Method != http.MethodGet && r.Method != http.MethodHead:
			t.Errorf("the engine was asked %s %s", r.Method, r.URL)
		case p.isAway.Load():
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			toEngine.ServeHTTP(w, r)
		}
	})}
	lab.Must(t, "listen", b.Do(func() (err error) {
		p.Listener, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(box.Addr, 0)))
		return err
	}))
	p.Start()
	t.Cleanup(p.Close)
	return p
}

// project is one of Compose's, whose service tsappliance follows the labels of the others.
type project struct {
	site
	t    *testing.T
	box  *box.Box
	file string
	head string
}

func newProject(t *testing.T, b *box.Box, s site, engine string) *project {
	guide.Reader{Box: b, Root: root}.BuildApp(t)
	p := &project{site: s, t: t, box: b, file: filepath.Join(b.Dir, "labels.yaml"), head: fmt.Sprintf(`
name: home
networks: {apart: {}}
volumes: {state: {}}
services:
  tsappliance: {image: %s, cap_drop: [ALL], read_only: true, volumes: ["state:/var/lib/tsappliance"], environment: [TS_DISABLE_PORTMAPPER=true],
    command: [run, --docker, "%s", --control-url, "%s", --drain-timeout=1s]}
`, image, engine, s.tailnet.URL)}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(p.compose("logs", "tsappliance"))
		}
		p.compose("down", "--volumes", "--timeout=0")
	})
	return p
}

func (p *project) compose(args ...string) string {
	p.t.Helper()
	return p.box.Run(p.t, "env", append([]string{"DOCKER_HOST=unix://" + box.EngineSocket, box.KubeProgram(p.t, "docker-compose"), "--file", p.file}, args...)...)
}

func (p *project) up(services ...string) {
	p.t.Helper()
	lab.Must(p.t, "write the project", os.WriteFile(p.file, []byte(p.head+strings.Join(services, "")), 0o600))
	p.compose("up", "--detach", "--timeout=0")
}

// echoService answers with text on port 8080.
func echoService(name, text, more string) string {
	return fmt.Sprintf("  %s: {image: %s, command: [-listen=:8080, -text=%s], %s}\n", name, guide.AppImage, text, more)
}

func (p *project) waitStatus(what string, holds func(exposure.Status) bool) (status exposure.Status) {
	p.t.Helper()
	lab.WaitFor(p.t, what, func() error {
		out, _ := p.box.Command("podman", "exec", "home-tsappliance-1", "tsappliance", "status", "-o", "json").Output() // it fails until ready
		status = exposure.Status{}
		if err := json.Unmarshal(out, &status); err != nil || !holds(status) {
			return fmt.Errorf("the status is %s", out)
		}
		return nil
	})
	return status
}

func hasProblem(reason exposure.Reason, object string) func(exposure.Status) bool {
	return func(status exposure.Status) bool {
		return slices.ContainsFunc(status.Problems, func(p exposure.Problem) bool { return p.Reason == reason && p.Object == object })
	}
}

func (p *project) addressOf(name string) (addr netip.Addr) {
	p.t.Helper()
	p.waitStatus("the node "+name, func(status exposure.Status) bool {
		for _, n := range status.Nodes {
			if strings.HasPrefix(n.FQDN, name+".") && len(n.Addresses) > 0 {
				addr = n.Addresses[0]
			}
		}
		return addr.IsValid()
	})
	return addr
}

func (p *project) waitAnswer(addr netip.Addr, want string) {
	p.t.Helper()
	lab.WaitFor(p.t, "the answer "+want, func() error {
		got, err := curl(p.box, "--max-time", "1", "--socks5", p.proxy, "http://"+addr.String())
		if err == nil && got != want {
			return fmt.Errorf("it is %q", got)
		}
		return err
	})
}

func testLabels(t *testing.T, b *box.Box, s site) {
	b.ServeDockerAPI(t)
	engine := startSocketProxy(t, b)
	p := newProject(t, b, s, strings.Replace(engine.URL, "http", "tcp", 1))
	wiki := func(text string) string { return echoService("wiki", text, "labels: [tsappliance.http=8080]") }
	others := strings.Join([]string{
		echoService("old", "theirs", "labels: {tsdproxy.enable: 'true', tsdproxy.name: blog, tsdproxy.port.1: '80/http:8080/http'}"),
		echoService("only", "only", "expose: [8080], labels: [tsappliance.http=true]"),
		echoService("many", "many", "expose: [22, 8080], labels: [tsappliance.http=true]"),
		echoService("apart", "apart", "networks: [apart], labels: [tsappliance.http=8080]"),
		echoService("published", "published", "network_mode: bridge, ports: ['18080:8080'], labels: [tsappliance.http=8080]"),
	}, "")
	p.up(wiki("first"), others)
	addr := p.addressOf("wiki")
	p.waitAnswer(addr, "first")
	for name, text := range map[string]string{"blog": "theirs", "only": "only", "published": "published"} {
		p.waitAnswer(p.addressOf(name), text)
	}
	p.waitStatus("a Problem for several ports", hasProblem(exposure.InvalidLabel, "container/home/many"))
	p.waitStatus("a Problem for another network", hasProblem(exposure.NoSharedNetwork, "container/home/apart"))

	p.up(wiki("recreated"), others)
	p.waitAnswer(addr, "recreated")

	engine.isAway.Store(true)
	engine.CloseClientConnections()
	p.waitStatus("the engine to be missed", hasProblem(exposure.EngineUnreachable, ""))
	p.waitAnswer(addr, "recreated")
	engine.isAway.Store(false)

	// With no time to spare, a node that is not held would be forgotten at once.
	p.compose("stop", "--timeout=0", "wiki")
	engine.isAway.Store(true)
	p.head = strings.Replace(p.head, "--drain-timeout", "--forget-after=0s, --drain-timeout", 1)
	lab.Must(t, "write the project", os.WriteFile(p.file, []byte(p.head+wiki("recreated")+others), 0o600))
	p.compose("up", "--detach", "tsappliance")
	p.waitStatus("a start without the engine", hasProblem(exposure.EngineUnreachable, ""))
	engine.isAway.Store(false)
	p.waitStatus("the stopped container", hasProblem(exposure.NoEndpoints, "container/home/wiki"))
	p.waitAnswer(p.addressOf("blog"), "theirs")
	p.compose("start", "wiki")
	p.waitAnswer(addr, "recreated")
}
