package serve

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
)

func wantText(t *testing.T, from io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(from, got); err != nil || string(got) != want {
		t.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

// echoStream answers each byte of the request's body as it comes.
func echoStream(w http.ResponseWriter, r *http.Request) {
	control := http.NewResponseController(w)
	_ = control.EnableFullDuplex()
	w.Header()["Content-Length"], w.Header()["Content-Type"] = r.Header["Content-Length"], nil
	for b := make([]byte, 1); control.Flush() == nil; {
		if _, err := io.ReadFull(r.Body, b); err != nil {
			return
		}
		_, _ = w.Write(b)
	}
}

// openStream starts a request whose body and answer have a length that is never reached.
func (r *rig) openStream(path string) (*rawConn, answer) {
	r.t.Helper()
	c := r.dial(viaTailnet)
	c.send("POST " + path + " HTTP/1.1\r\nHost: web\r\nContent-Length: 1000000\r\n\r\n<html>")
	return c, c.answer()
}

func TestBodiesStreamBothWays(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.route(rule("", "/", startBackend(t, echoStream)))
	c, a := r.openStream("/")
	wantText(t, a.body, "<html>")
	c.send("more")
	wantText(t, a.body, "more")
	if got, ok := a.header["Content-Type"]; ok {
		t.Errorf("the type %q was made up", got)
	}
}

func TestStreamEndsOnlyWithItsRuleOrIdentity(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *Options) { o.MaxRequestsPerClient = 2 })
	old, other := startBackend(t, echoStream), startBackend(t, reporter("other"))
	r.route(rule("", "/", other), rule("", "/kept", old), rule("", "/removed", old))
	kept, keptAnswer := r.openStream("/kept")
	_, removedAnswer := r.openStream("/removed")
	if code, _ := r.dial(viaTailnet).get("web", "/", ""); code != http.StatusServiceUnavailable {
		t.Errorf("a request over the limit got %d", code)
	}
	wantEnd := func(a answer) {
		t.Helper()
		if _, err := io.ReadAll(a.body); err == nil || strings.Contains(err.Error(), "timeout") {
			t.Fatalf("the stream ended with %v", err)
		}
	}
	r.route(rule("", "/", other), rule("", "/kept", other))
	wantEnd(removedAnswer)
	kept.send("!")
	wantText(t, keptAnswer.body, "<html>!")
	r.who.Store(&exposure.Identity{Node: "laptop", Tags: "tag:now"})
	wantEnd(keptAnswer)
}

// What is left of an upload must never be read as the next request.
func TestEarlyAnswerToAnUpload(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.route(rule("", "/", startBackend(t, reporter("b"))), rule("", "/early", startBackend(t, func(w http.ResponseWriter, _ *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		w.WriteHeader(http.StatusRequestEntityTooLarge)
	})))
	const smuggled = "GET /smuggled HTTP/1.1\r\nHost: web\r\n\r\n"
	for _, pause := range []time.Duration{0, bodyGrace + time.Second} {
		c := r.dial(viaTailnet)
		c.send("POST /early HTTP/1.1\r\nHost: web\r\nContent-Length: " + strconv.Itoa(1+len(smuggled)) + "\r\n\r\nx")
		if code, _ := c.report(); code != http.StatusRequestEntityTooLarge {
			t.Fatalf("got %d", code)
		}
		time.Sleep(pause) // the subject is a client that is slower than the grace
		_, _ = io.WriteString(c, smuggled+"GET /next HTTP/1.1\r\nHost: web\r\nConnection: close\r\n\r\n")
		if rest, _ := io.ReadAll(c.in); strings.Contains(string(rest), "smuggled") {
			t.Errorf("after %v, the body was served as a request: %s", pause, rest)
		}
	}
	if panics := r.logs.FilterMessageSnippet("panic").All(); len(panics) > 0 {
		t.Error(panics[0].Message)
	}
}

// It is not parallel, since another test could take the port that must stay closed.
func TestFailedDialKeepsTheBody(t *testing.T) {
	r := newRig(t)
	live := startBackend(t, reporter("live"))
	for range 20 {
		ln, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		must(t, ln.Close())
		r.route(rule("", "/", ln.Addr().String(), live), rule("", "/dead", ln.Addr().String()))
		c := r.dial(viaTailnet)
		c.send("POST / HTTP/1.1\r\nHost: web\r\nContent-Length: 4\r\n\r\nonce")
		if code, got := c.report(); code != http.StatusOK || got.Body != "once" {
			t.Fatalf("%d, with the body %q", code, got.Body)
		}
		if code, _ := c.get("web", "/dead", ""); code != http.StatusBadGateway {
			t.Fatalf("a dead backend gave %d", code)
		}
	}
}

func TestBackendProtocols(t *testing.T) {
	t.Parallel()
	ca, err := pki.NewAuthority("backends")
	must(t, err)
	stranger, err := pki.NewAuthority("stranger")
	must(t, err)
	cert, err := ca.Issue(time.Now().Add(time.Hour), "api.default.svc")
	must(t, err)
	secure, cleartext := httptest.NewUnstartedServer(reporter("b")), httptest.NewUnstartedServer(reporter("b"))
	secure.TLS, secure.EnableHTTP2, secure.Config.ErrorLog = &tls.Config{Certificates: []tls.Certificate{cert.TLS}}, true, log.New(io.Discard, "", 0)
	cleartext.Config.Protocols = new(http.Protocols)
	cleartext.Config.Protocols.SetUnencryptedHTTP2(true)
	secure.StartTLS()
	cleartext.Start()
	t.Cleanup(secure.Close)
	t.Cleanup(cleartext.Close)

	r := newRig(t)
	for name, c := range map[string]struct {
		server   *httptest.Server
		upstream exposure.Backend
		want     int
	}{
		"h2c":        {cleartext, exposure.Backend{Scheme: exposure.H2C}, http.StatusOK},
		"unverified": {secure, exposure.Backend{Scheme: exposure.HTTPS, TLS: exposure.BackendTLS{ServerName: "any"}}, http.StatusOK},
		"verified":   {secure, exposure.Backend{Scheme: exposure.HTTPS, TLS: exposure.BackendTLS{ServerName: "api.default.svc", CA: string(ca.PEM())}}, http.StatusOK},
		"wrong name": {secure, exposure.Backend{Scheme: exposure.HTTPS, TLS: exposure.BackendTLS{ServerName: "other", CA: string(ca.PEM())}}, http.StatusBadGateway},
		"wrong CA":   {secure, exposure.Backend{Scheme: exposure.HTTPS, TLS: exposure.BackendTLS{ServerName: "api.default.svc", CA: string(stranger.PEM())}}, http.StatusBadGateway},
	} {
		only := rule("", "/", c.server.Listener.Addr().String())
		only.backend = c.upstream
		r.route(only)
		if code, got := r.dial(viaTailnet).get("web", "/a%2f|b", ""); code != c.want || code == http.StatusOK && (got.Proto != "HTTP/2.0" || got.Target != "/a%2f|b") {
			t.Errorf("%s: %d, %+v", name, code, got)
		}
	}
}

func TestRetiredServerTakesOneHTTP2RequestOnEachConnection(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.route(rule("", "/", startBackend(t, reporter("b"))))
	r.Retire()
	transport := &http.Transport{Protocols: new(http.Protocols), DialContext: func(context.Context, string, string) (net.Conn, error) {
		return r.dial(viaTailnet).Conn, nil
	}}
	transport.Protocols.SetUnencryptedHTTP2(true)
	conn, err := transport.NewClientConn(t.Context(), "http", "web:80")
	must(t, err)
	defer conn.Close()
	// A client that keeps asking is never idle, so only the GOAWAY can end this.
	served := 0
	for deadline := time.Now().Add(patience / 2); time.Now().Before(deadline); served++ {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://web/", nil)
		must(t, err)
		resp, err := conn.RoundTrip(req)
		if err != nil {
			break
		}
		_, err = io.Copy(io.Discard, resp.Body)
		must(t, errors.Join(err, resp.Body.Close()))
	}
	if served != 1 {
		t.Errorf("%d requests were served", served)
	}
}
