package serve

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func (r *rig) post(framing, body string) (int, seen) {
	c := r.dial(viaTailnet)
	c.send("POST / HTTP/1.1\r\nHost: " + appHost + "\r\n" + framing + "\r\n\r\n" + body)
	return c.report()
}

func chunked(size int) string {
	return fmt.Sprintf("%x\r\n%s\r\n0\r\n\r\n", size, strings.Repeat("x", size))
}

const inChunks = "Transfer-Encoding: chunked"

func TestBodySize(t *testing.T) {
	onEachKind(t, reporter("app"), []string{"proxy-body-size=1k"}, func(t *testing.T, r *rig) {
		for size, want := range map[int]int{1024: 200, 1025: 413, 4 << 20: 413} {
			known, _ := r.post(fmt.Sprint("Content-Length: ", size), strings.Repeat("x", size))
			if unknown, _ := r.post(inChunks, chunked(size)); known != want || unknown != want {
				t.Errorf("%d bytes get %d, and in chunks %d; want %d", size, known, unknown, want)
			}
		}
	})
}

func TestBufferingGivesTheBackendALength(t *testing.T) {
	backend := func(w http.ResponseWriter, r *http.Request) {
		r.Header.Set("Length", fmt.Sprint(r.ContentLength))
		reporter("app")(w, r)
	}
	onEachKind(t, backend, []string{"proxy-request-buffering=on"}, func(t *testing.T, r *rig) {
		for size, body := range map[int]string{0: "0\r\n\r\n", 7: chunked(7), 100_000: chunked(100_000)} {
			if code, got := r.post(inChunks, body); got.Header.Get("Length") != fmt.Sprint(size) || len(got.Body) != size {
				t.Errorf("%d bytes get %d, and the backend %v", size, code, got.Header)
			}
		}
	})
}

func TestABufferedBodyHasABound(t *testing.T) {
	r := newRig(t)
	r.load(80, r.service("app", reporter("app")), ingress("app", "/", "app", "proxy-request-buffering=on"))
	if code, _ := r.post(inChunks, chunked(longestBuffered+1)); code != http.StatusRequestEntityTooLarge {
		t.Errorf("got %d", code)
	}
}

func TestReadAndSendTimeouts(t *testing.T) {
	backend := func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/slow-client":
			reporter("app")(w, r)
		case "/trickle":
			for range 12 {
				fmt.Fprint(w, "x")
				w.(http.Flusher).Flush()
				time.Sleep(100 * time.Millisecond)
			}
		case "/deaf":
			<-t.Context().Done()
		default:
			<-r.Context().Done()
		}
	}
	onEachKind(t, backend, []string{"proxy-read-timeout=1", "proxy-send-timeout=1s"}, func(t *testing.T, r *rig) {
		hung, trickle, slow := r.dial(viaTailnet), r.dial(viaTailnet), r.dial(viaTailnet)
		const rest = " HTTP/1.1\r\nHost: " + appHost + "\r\n"
		slow.send("POST /slow-client" + rest + "Content-Length: 2\r\n\r\na")
		hung.send("GET /" + rest + "\r\n")
		trickle.send("GET /trickle" + rest + "\r\n")
		if got := hung.answer(); got.code != http.StatusGatewayTimeout {
			t.Errorf("a backend that hangs gives %d", got.code)
		}
		if body, err := io.ReadAll(trickle.answer().body); len(body) != 12 || err != nil {
			t.Errorf("a backend that trickles gives %q, %v", body, err)
		}
		slow.send("b")
		if code, got := slow.report(); got.Body != "ab" {
			t.Errorf("a slow client gets %d", code)
		}
	})
}

func TestABackendThatTakesNothingTimesOut(t *testing.T) {
	t.Parallel()
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer silent.Close()
	r := newRig(t)
	app := serviceAt("app", silent.Addr().String())
	r.load(80, app, ingress("app", "/", "app", "backend-protocol=HTTPS", "proxy-connect-timeout=200ms"))
	if got := r.ask(viaTailnet, "GET /", ""); got.code != http.StatusGatewayTimeout {
		t.Errorf("with no handshake, got %d", got.code)
	}
	r.load(80, app, ingress("app", "/", "app", "proxy-send-timeout=200ms"))
	c := r.dial(viaTailnet)
	c.send("POST / HTTP/1.1\r\nHost: " + appHost + "\r\nContent-Length: 1000000000\r\n\r\n")
	go func() { _, _ = c.Write(make([]byte, 32<<20)) }() // it ends with the connection
	if got := c.answer(); got.code != http.StatusGatewayTimeout {
		t.Errorf("with the body unread, got %d", got.code)
	}
}

func (r *rig) countServed(request string, times int) (served int) {
	for range times {
		if r.ask(viaTailnet, request, "").code == http.StatusOK {
			served++
		}
	}
	return served
}

func TestARateLimitCountsByUser(t *testing.T) {
	onEachKind(t, reporter("app"), []string{"limit-rpm=1", "limit-burst-multiplier=2", "tsappliance.io/limit-by=user"}, func(t *testing.T, r *rig) {
		for _, c := range []struct {
			who  exposure.Identity
			want int
		}{{exposure.Identity{Node: "a", Login: "ann"}, 3}, {exposure.Identity{Node: "b", Login: "ann"}, 0}, {exposure.Identity{Node: "a", Login: "bob"}, 3},
			{exposure.Identity{Node: "c", Tags: "tag:ci"}, 3}, {exposure.Identity{Node: "d", Tags: "tag:ci"}, 3}} {
			r.who.Store(&c.who)
			if served := r.countServed("GET /", 5); served != c.want {
				t.Errorf("%+v is served %d times, want %d", c.who, served, c.want)
			}
		}
	})
}

func TestARateLimitHoldsItsPlaceAndOutlivesAPlan(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	docs := []string{r.service("app", reporter("app")), ingress("open", "/", "app"), ingress("login", "/login", "app", "limit-rpm=1", "limit-burst-multiplier=1")}
	r.load(80, docs...)
	first := r.countServed("GET /LOGIN", 3)
	r.load(80, append(docs, ingress("more", "/more", "app"))...)
	if later, open := r.countServed("GET /login", 3), r.countServed("GET /", 3); first != 2 || later != 0 || open != 3 {
		t.Errorf("served are %d by another spelling, %d after an edit, and %d elsewhere", first, later, open)
	}
}

func TestRequestsInFlightAreLimited(t *testing.T) {
	backend := func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		_, _ = io.ReadAll(r.Body)
	}
	onEachKind(t, func(w http.ResponseWriter, r *http.Request) {
		must(t, http.NewResponseController(w).EnableFullDuplex())
		backend(w, r)
	}, []string{"limit-connections=1"}, func(t *testing.T, r *rig) {
		c := r.dial(viaTailnet)
		c.send("POST / HTTP/1.1\r\nHost: " + appHost + "\r\nContent-Length: 1\r\n\r\n")
		open := c.answer()
		if got := r.ask(viaTailnet, "GET /", ""); got.code != http.StatusServiceUnavailable {
			t.Errorf("a second gets %d", got.code)
		}
		c.send("x")
		_, err := io.ReadAll(open.body)
		must(t, err)
		if got := r.ask(viaTailnet, "GET /", ""); got.code != http.StatusOK {
			t.Errorf("once the first has ended, the next gets %d", got.code)
		}
	})
}

func TestACrowdNeitherGrowsALimitsTableNorClearsIt(t *testing.T) {
	t.Parallel()
	var table meterTable
	limit, now, ann := &exposure.RateLimit{PerMinute: 1}, time.Now(), rateKey{user: "ann"}
	table.take(ann, limit, now)
	addr, served := netip.MustParseAddr("10.0.0.0"), 0
	for range 3 * maxMetered {
		addr = addr.Next()
		if table.take(rateKey{addr: addr}, limit, now.Add(2*time.Second)) != nil {
			served++
		}
	}
	if len(table.byKey) > maxMetered+1 || served != maxMetered || table.take(ann, limit, now.Add(3*time.Second)) != nil {
		t.Errorf("the table has %d, and %d were served", len(table.byKey), served)
	}
}

func TestProxySSL(t *testing.T) {
	t.Parallel()
	server, client := selfSigned(t, "db.internal"), selfSigned(t, "us")
	backend := httptest.NewUnstartedServer(reporter("app"))
	backend.TLS = &tls.Config{Certificates: []tls.Certificate{server.TLS}, ClientAuth: tls.RequireAnyClientCert, MaxVersion: tls.VersionTLS12}
	backend.StartTLS()
	defer backend.Close()
	r := newRig(t)
	secret := fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: pair}, stringData: {ca.crt: %q, tls.crt: %q, tls.key: %q}}", server.CertPEM, client.CertPEM, client.KeyPEM)
	const withPair = "proxy-ssl-secret=default/pair "
	for settings, want := range map[string]int{
		"": 502, withPair: 200, withPair + "proxy-ssl-verify=on": 502, withPair + "proxy-ssl-verify=on proxy-ssl-name=db.internal proxy-ssl-verify-depth=1": 200,
		withPair + "proxy-ssl-protocols=TLSv1.3": 502,
	} {
		annotations := append(strings.Fields(settings), "backend-protocol=HTTPS")
		for _, doc := range []string{ingress("app", "/", "app", annotations...), asRoute(false, annotations...)} {
			problems := r.load(80, serviceAt("app", backend.Listener.Addr().String()), secret, doc)
			if got := r.ask(viaTailnet, "GET /", ""); got.code != want {
				t.Errorf("with %q: got %d, want %d; the Problems are %s", settings, got.code, want, problems)
			}
		}
	}
}

func TestRetries(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	r := newRig(t)
	app := r.service("app", func(w http.ResponseWriter, req *http.Request) {
		switch failure := req.URL.RawQuery; {
		case calls.Add(1) > 2:
			reporter("app")(w, req)
		case failure == "hang":
			_, _ = io.ReadAll(req.Body)
			<-req.Context().Done()
		case failure == "cut":
			panic(http.ErrAbortHandler)
		case failure == "503":
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	r.load(80, app, plainGateway, httpRoute("app", "", routeToApp+"retry: {codes: [503], attempts: 2, backoff: 1ms}, timeouts: {backendRequest: 500ms}"))
	for request, want := range map[string]int{"POST /?503": 200, "PUT /?hang": 200, "PUT /?cut": 200, "PUT /?500": 500, "POST /?cut": 502, "POST /?hang": 504} {
		calls.Store(0)
		c := r.dial(viaTailnet)
		c.send(request + " HTTP/1.1\r\nHost: " + appHost + "\r\nContent-Length: 4\r\n\r\nbody")
		code, got := c.report()
		if code != want || code == http.StatusOK && got.Body != "body" || code != http.StatusOK && calls.Load() != 1 {
			t.Errorf("%s gets %d after %d calls, want %d; the backend got %q", request, code, calls.Load(), want, got.Body)
		}
	}
}

func TestBufferingEndsWithItsRequest(t *testing.T) {
	t.Parallel()
	const buffering = nginxKey + "proxy-request-buffering: 'on'"
	for name, c := range map[string]struct {
		rule string
		end  func(r *rig, app string)
		want int
	}{
		"a time-out": {"timeouts: {request: 100ms}", func(*rig, string) {}, http.StatusGatewayTimeout},
		"eviction":   {"", func(r *rig, _ string) { r.inFlight.list()[0].abort(errGaveWay) }, statusClientGone},
		"a new policy": {"", func(r *rig, app string) {
			r.load(80, app, plainGateway, httpRoute("app", buffering+", tsappliance.io/allow: tag:ci", routeToApp))
		}, http.StatusBadGateway},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			app := r.service("app", reporter("app"))
			r.load(80, app, plainGateway, httpRoute("app", buffering, routeToApp+c.rule))
			client := r.dial(viaTailnet)
			client.send("POST / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n" + inChunks + "\r\n\r\n")
			got := client.answer() // 100, once the body is being read
			c.end(r, app)
			if got.code == http.StatusContinue {
				got = client.answer()
			}
			if got.code != c.want {
				t.Errorf("got %d, want %d", got.code, c.want)
			}
		})
	}
}

func TestARateLimitAloneClosesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	broken := routeToApp + "matches: [{path: {type: RegularExpression, value: '/api/(?!x)'}}]"
	for _, docs := range [][]string{
		{ingress("all", "/", "app"), ingress("beta", "/api/v1+beta", "app", "limit-rps=100")},
		{plainGateway, httpRoute("all", "", routeToApp), httpRoute("beta", nginxKey+"limit-rps: '100'", broken)},
	} {
		problems := r.load(80, append(docs, app)...)
		for _, path := range []string{"/api/v1+beta", "/api/v2"} {
			if got := r.ask(viaTailnet, "GET "+path, ""); got.code != http.StatusOK {
				t.Errorf("%s gets %d; the Problems are %s", path, got.code, problems)
			}
		}
	}
}

func TestAListenerSetSaysThatItHasNoLimits(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	gateway := strings.Replace(plainGateway, "spec: {", "spec: {allowedListeners: {namespaces: {from: All}}, ", 1)
	route := strings.Replace(httpRoute("app", "", routeToApp), "{name: edge}", "{name: set, kind: ListenerSet}", 1)
	for annotation, isServed := range map[string]bool{
		nginxKey + "limit-rpm: '1'": true, nginxKey + "proxy-body-size: '1'": true, nginxKey + "proxy-read-timeout: '1'": true,
		nginxKey + "auth-url: 'http://auth'": false, nginxKey + "auth-tls-secret: ca": false,
		nginxKey + "denylist-source-range: 127.0.0.1": false, "tsappliance.io/allow: tag:ci": false,
	} {
		set := `{apiVersion: gateway.networking.k8s.io/v1, kind: ListenerSet, metadata: {name: set, annotations: {` + annotation + `}},
  spec: {parentRef: {name: edge}, listeners: [{name: app, hostname: ` + appHost + `, protocol: HTTP, port: 80}]}}`
		problems := r.load(80, app, gateway, set, route)
		got := r.ask(viaTailnet, "GET /", "")
		if (got.code == http.StatusOK) != isServed || strings.Contains(problems, "no effect on a ListenerSet") != isServed {
			t.Errorf("with %s: got %d; the Problems are %s", annotation, got.code, problems)
		}
	}
}
