package serve

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// startRaw calls answer for each request, with its number on its connection. The connection ends if that returns false.
func startRaw(t *testing.T, answer func(conn *net.TCPConn, r *http.Request, number int) bool) string {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	context.AfterFunc(t.Context(), func() { _ = ln.Close() })
	running.Go(func() {
		for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
			running.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(t.Context(), func() { _ = conn.Close() })()
				in := bufio.NewReader(conn)
				for number := 0; ; number++ {
					r, err := http.ReadRequest(in)
					if err != nil || !answer(conn.(*net.TCPConn), r, number) {
						return
					}
				}
			})
		}
	})
	return ln.Addr().String()
}

func say(conn net.Conn, header, body string) bool {
	_, err := fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n%sContent-Length: %d\r\n\r\n%s", header, len(body), body)
	return err == nil
}

// ask sends a request's first line and further lines, and returns the answer's status and body.
func (c *rawConn) ask(line, rest string) string {
	c.t.Helper()
	c.send(line + " HTTP/1.1\r\nHost: web\r\n" + cmp.Or(rest, "\r\n"))
	a := c.answer()
	body, err := io.ReadAll(a.body)
	must(c.t, err)
	return fmt.Sprint(a.code, " ", string(body))
}

const shortBody = "Content-Length: 2\r\n\r\nhi"

func TestALoginStaysWithItsClient(t *testing.T) {
	t.Parallel()
	for _, scheme := range []string{"NTLM", "negotiate"} {
		r := newRig(t)
		var users sync.Map
		r.route(rule("", "/", startRaw(t, func(conn *net.TCPConn, r *http.Request, _ int) bool {
			_, _ = io.Copy(io.Discard, r.Body)
			if _, name, ok := strings.Cut(r.Header.Get("Authorization"), " "); ok {
				users.Store(conn, name)
			}
			user, _ := users.LoadOrStore(conn, "nobody")
			return say(conn, "", fmt.Sprint(user))
		})))
		first, second := r.dial(viaTailnet), r.dial(viaTailnet)
		got := []string{
			second.ask("GET /", ""), first.ask("GET /", "Authorization: "+scheme+" one\r\n\r\n"), second.ask("GET /", ""),
			first.ask("GET /", ""), first.ask("POST /", shortBody),
		}
		must(t, first.Close())
		got = append(got, second.ask("GET /", ""), r.dial(viaTailnet).ask("GET /", ""))
		if want := "200 nobody,200 one,200 nobody,200 one,200 one,200 nobody,200 nobody"; strings.Join(got, ",") != want {
			t.Errorf("%s: got %q", scheme, got)
		}
	}
}

func TestARequestIsRepeatedOnceAndOnlyIfThatIsSafe(t *testing.T) {
	t.Parallel()
	for _, linger := range []int{-1, 0} {
		r := newRig(t)
		var fatal atomic.Int32
		var filling sync.WaitGroup
		r.route(rule("", "/", startRaw(t, func(conn *net.TCPConn, r *http.Request, _ int) bool {
			_, _ = io.Copy(io.Discard, r.Body)
			if r.URL.Path == "/fatal" {
				fatal.Add(1)
				_ = conn.SetLinger(linger)
				return false
			}
			filling.Done()
			filling.Wait()
			return say(conn, "", "")
		})))
		filling.Add(20)
		var clients []*rawConn
		for i := range 20 {
			clients = append(clients, r.dial(viaTailnet))
			clients[i].send("GET / HTTP/1.1\r\nHost: web\r\n\r\n")
		}
		for _, c := range clients {
			c.answer()
		}
		for request, want := range map[[2]string]int32{{"GET /fatal", ""}: 2, {"POST /fatal", shortBody}: 1, {"DELETE /fatal", ""}: 1} {
			got := r.dial(viaTailnet).ask(request[0], request[1])
			if times := fatal.Swap(0); !strings.HasPrefix(got, "502") || times != want {
				t.Errorf("%s: %q, after it reached the backend %d times", request[0], got, times)
			}
		}
	}
}

// This backend loses every race: it closes a connection as its second request arrives.
func TestABackendMayCloseAnIdleConnection(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.route(rule("", "/", startRaw(t, func(conn *net.TCPConn, r *http.Request, number int) bool {
		_, _ = io.Copy(io.Discard, r.Body)
		return number == 0 && say(conn, "", "ok")
	})))
	c := r.dial(viaTailnet)
	for range 20 {
		if got := c.ask("GET /", "") + c.ask("POST /", shortBody); got != "200 ok200 ok" {
			t.Fatalf("got %q", got)
		}
	}
}

func TestAnEarlyAnswerReachesAClientThatIsStillSending(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.route(rule("", "/", startRaw(t, func(conn *net.TCPConn, _ *http.Request, _ int) bool {
		_, _ = io.WriteString(conn, "HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
		return false
	})))
	body := strings.Repeat("x", 8<<20)
	var clients sync.WaitGroup
	for range 30 {
		conn := r.dial(viaTailnet)
		clients.Go(func() {
			if got := conn.ask("POST /", fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(body), body)); got != "413 no" {
				t.Errorf("got %q", got)
			}
		})
	}
	clients.Wait()
}

func TestAnUploadOutlastsAnEarlyAcceptance(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	b, client := newRawBackend(r), r.dial(viaTailnet)
	client.send("PUT / HTTP/1.1\r\nHost: web\r\nContent-Length: 4\r\n\r\nab")
	server, req := b.accept()
	say(server, "", "ok")
	client.answer()
	client.send("cd")
	wantText(t, req.Body, "abcd")
}

func TestOnlyAnUnverifiedBackendMayBeOld(t *testing.T) {
	t.Parallel()
	server := httptest.NewUnstartedServer(reporter("old"))
	server.TLS = &tls.Config{MaxVersion: tls.VersionTLS12, CipherSuites: []uint16{tls.TLS_RSA_WITH_AES_128_CBC_SHA}}
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	ca := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	r := newRig(t)
	for ca, want := range map[string]int{"": http.StatusOK, ca: http.StatusBadGateway} {
		only := rule("", "/", server.Listener.Addr().String())
		only.backend = exposure.Backend{Scheme: exposure.HTTPS, TLS: exposure.BackendTLS{ServerName: "example.com", CA: ca}}
		r.route(only)
		c := r.dial(viaTailnet)
		for range 2 { // the second is on the same connection
			if code, _ := c.get("web", "/", ""); code != want {
				t.Errorf("verified is %t: got %d", ca != "", code)
			}
		}
	}
}

func (r *rig) dialHTTP2() *http.ClientConn {
	transport := &http.Transport{Protocols: new(http.Protocols), DialContext: func(context.Context, string, string) (net.Conn, error) {
		return r.dial(viaTailnet).Conn, nil
	}}
	transport.Protocols.SetUnencryptedHTTP2(true)
	conn, err := transport.NewClientConn(r.t.Context(), "http", "web:80")
	must(r.t, err)
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func post(ctx context.Context, conn *http.ClientConn, path string, body io.Reader) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://web"+path, body)
	if err != nil {
		return "", err
	}
	resp, err := conn.RoundTrip(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return fmt.Sprint(resp.StatusCode, " ", string(text)), err
}

// endless gives zeros, and counts them.
type endless struct{ given atomic.Int64 }

func (e *endless) Read(p []byte) (int, error) {
	e.given.Add(int64(len(p)))
	return len(p), nil
}

func countBody(w http.ResponseWriter, r *http.Request) {
	n, _ := io.Copy(io.Discard, r.Body)
	fmt.Fprint(w, n)
}

func TestAStalledHTTP2UploadHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	never := startRaw(t, func(*net.TCPConn, *http.Request, int) bool {
		<-t.Context().Done()
		return false
	})
	r.route(rule("", "/stalled", never), rule("", "/", startBackend(t, countBody)))
	conn, stalled := r.dialHTTP2(), new(endless)
	ctx, cancel := context.WithCancel(t.Context())
	var uploading sync.WaitGroup
	uploading.Go(func() { _, _ = post(ctx, conn, "/stalled", stalled) })
	waitFor(t, "the window to fill", func() bool { return stalled.given.Load() >= wideUploadWindow })
	if got, err := post(t.Context(), conn, "/", bytes.NewReader(make([]byte, 8<<20))); got != "200 8388608" {
		t.Errorf("got %q, %v", got, err)
	}
	cancel()
	uploading.Wait()
	waitFor(t, "the cancelled upload to end", func() bool { return len(r.inFlight.list()) == 0 })
}

func startH2C(t *testing.T, ln net.Listener, h http.HandlerFunc) *http.Server {
	server := &http.Server{Handler: h, Protocols: new(http.Protocols)}
	server.Protocols.SetUnencryptedHTTP2(true)
	go func() { _ = server.Serve(ln) }() // ends with Close
	t.Cleanup(func() { _ = server.Close() })
	return server
}

func (r *rig) routeH2C() net.Listener {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	must(r.t, err)
	only := rule("", "/", ln.Addr().String())
	only.backend.Scheme = exposure.H2C
	r.route(only)
	return ln
}

func TestAPausedHTTP2AnswerIsChargedForItsWindow(t *testing.T) {
	t.Parallel()
	r, memory := newBudgetedRig(t)
	source := new(endless)
	startH2C(t, r.routeH2C(), func(w http.ResponseWriter, _ *http.Request) { _, _ = io.Copy(w, source) })
	const streams, window = 20, 256 << 10
	for range streams {
		r.dial(viaTailnet).send("GET / HTTP/1.1\r\nHost: web\r\n\r\n")
	}
	waitFor(t, "the windows to be charged", func() bool { return memory.Used() > streams*window })
	if given := source.given.Load(); given > streams*3<<20 {
		t.Errorf("%d paused streams have taken %d bytes", streams, given)
	}
}

func TestAnHTTP2BackendMaySendItsClientsAway(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	var served atomic.Int32
	startH2C(t, r.routeH2C(), func(w http.ResponseWriter, req *http.Request) {
		if served.Add(1)%25 == 0 {
			w.Header().Set("Connection", "close") // a GOAWAY
		}
		countBody(w, req)
	})
	var clients sync.WaitGroup
	for range 4 {
		conn := r.dialHTTP2()
		clients.Go(func() {
			for range 100 {
				if got, err := post(t.Context(), conn, "/", strings.NewReader("hello")); got != "200 5" {
					t.Errorf("got %q, %v", got, err)
				}
			}
		})
	}
	clients.Wait()
	if served.Load() != 400 {
		t.Errorf("the backend saw %d of 400 requests", served.Load())
	}
}

func TestAnUploadIsGivenUpSomeTimeAfterItsClient(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	b, client := newRawBackend(r), r.dial(viaTailnet)
	client.send("POST / HTTP/1.1\r\nHost: web\r\nContent-Length: 1000000000\r\n\r\n")
	b.accept()
	must(t, client.SetWriteDeadline(time.Now().Add(time.Second)))
	_, _ = io.Copy(client, new(endless)) // until every buffer is full
	must(t, client.Conn.(*net.TCPConn).SetLinger(0))
	must(t, client.Close())
	x, now := r.inFlight.list()[0], time.Now()
	waitFor(t, "the upload to be given up", func() bool {
		now = now.Add(limit.AbandonAfter)
		x.followClient(now)
		return len(r.inFlight.list()) == 0
	})
}

func TestAClientThatHalfClosesGetsItsAnswer(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	b, client := newRawBackend(r), r.dial(viaTailnet)
	client.send("GET / HTTP/1.1\r\nHost: web\r\n\r\n")
	must(t, closeWrite(client.Conn))
	server, _ := b.accept()
	if _, err := server.in.ReadByte(); !errors.Is(err, io.EOF) {
		t.Errorf("in place of the client's FIN, the backend got %v", err)
	}
	say(server, "", "late")
	wantText(t, client.answer().body, "late")
}

func TestABackendMayHangUpAtTheClientsFIN(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	var asked atomic.Int32
	r.route(rule("", "/", startRaw(t, func(conn *net.TCPConn, _ *http.Request, _ int) bool {
		asked.Add(1)
		_, _ = io.Copy(io.Discard, conn)
		return false
	})))
	client := r.dial(viaTailnet)
	client.send("GET / HTTP/1.1\r\nHost: web\r\n\r\n")
	must(t, closeWrite(client.Conn))
	if code := client.answer().code; code != http.StatusBadGateway || asked.Load() != 1 {
		t.Errorf("got %d, after the backend was asked %d times", code, asked.Load())
	}
}

func TestNoWordsOfAnAnswerRepeatAPOST(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	var asked atomic.Int32
	r.route(rule("", "/", startRaw(t, func(conn *net.TCPConn, _ *http.Request, _ int) bool {
		asked.Add(1)
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nclient conn not usable\r\n\r\n")
		return false
	})))
	if got := r.dial(viaTailnet).ask("POST /", ""); !strings.HasPrefix(got, "502") || asked.Load() != 1 {
		t.Errorf("got %q, after the backend was asked %d times", got, asked.Load())
	}
}

func TestALoginOutlastsAnAnswerWithNoBody(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.route(rule("", "/", startRaw(t, func(conn *net.TCPConn, _ *http.Request, number int) bool {
		_, err := fmt.Fprintf(conn, "HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\nNumber: %d\r\n\r\n", number)
		return err == nil
	})))
	client := r.dial(viaTailnet)
	for _, want := range []string{"0", "1"} {
		client.send("GET / HTTP/1.1\r\nHost: web\r\nAuthorization: NTLM step\r\n\r\n")
		if got := client.answer().header.Get("Number"); got != want {
			t.Errorf("it was request %s of its connection, want %s", got, want)
		}
	}
}

func TestACutAnswerNeverPassesForAWholeOne(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.route(rule("", "/", startRaw(t, func(conn *net.TCPConn, _ *http.Request, _ int) bool {
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
		return false
	})))
	for _, version := range []string{"1.0", "1.1"} {
		c := r.dial(viaTailnet)
		c.send("GET / HTTP/" + version + "\r\nHost: web\r\n\r\n")
		if body, err := io.ReadAll(c.answer().body); err == nil {
			t.Errorf("HTTP/%s: %q passed for all of it", version, body)
		}
	}
}

func TestAnOddPathIsServedIfItCannotLeaveItsRule(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	b := startBackend(t, reporter("s3"))
	r.route(rule("only", "/", b), rule("many", "/bucket", b), rule("many", "/private", b), rule("many", "/", b))
	for url, want := range map[string]int{
		"only/logs%2F..%2Fold": 200, "many/bucket/logs%2F..%2Fold": 200, "many/bucket/..%2Fprivate": 400, "many/logs%2F..%2Fprivate": 400,
	} {
		host, path, _ := strings.Cut(url, "/")
		if code, got := r.dial(viaTailnet).get(host, "/"+path, ""); code != want || code == http.StatusOK && got.Target != "/"+path {
			t.Errorf("%s: %d, and the backend got %q", url, code, got.Target)
		}
	}
}

func TestAnEarlyAcceptanceKeepsTheConnectionOnlyIfTheRestComes(t *testing.T) {
	t.Parallel()
	const rest = "GET /smuggled HTTP/1.1\r\nHost: web\r\n\r\n"
	for pause, want := range map[time.Duration]string{0: "/next", 2*bodyGrace + time.Second: ""} {
		r := newRig(t)
		r.route(rule("", "/", startRaw(t, func(conn *net.TCPConn, r *http.Request, _ int) bool {
			say(conn, "", r.URL.Path)
			_, err := io.Copy(io.Discard, r.Body)
			return err == nil
		})))
		c := r.dial(viaTailnet)
		if got := c.ask("POST /first", fmt.Sprintf("Content-Length: %d\r\n\r\nx", 1+len(rest))); got != "200 /first" {
			t.Fatalf("got %q", got)
		}
		time.Sleep(pause) // the subject is a client that is slower than the grace
		_, _ = io.WriteString(c, rest+"GET /next HTTP/1.1\r\nHost: web\r\nConnection: close\r\n\r\n")
		after, _ := io.ReadAll(c.in)
		if _, body, _ := strings.Cut(string(after), "\r\n\r\n"); body != want {
			t.Errorf("after %v came %q", pause, after)
		}
	}
}

func TestAnEarlyAcceptanceKeepsTheConnectionThoughTheBackendWantsNoMore(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*rig){
		"HTTP/2": func(r *rig) {
			startH2C(t, r.routeH2C(), func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok") })
		},
		"it closes": func(r *rig) {
			r.route(rule("", "/", startRaw(t, func(conn *net.TCPConn, _ *http.Request, _ int) bool {
				say(conn, "", "ok")
				return false
			})))
		},
	} {
		r := newRig(t)
		start(r)
		c := r.dial(viaTailnet)
		const pieces, size = 10, 5000
		for request := range 2 {
			_, err := fmt.Fprintf(c, "POST / HTTP/1.1\r\nHost: web\r\nContent-Length: %d\r\n\r\nx", 1+pieces*size)
			must(t, err)
			resp, err := http.ReadResponse(c.in, nil)
			if err != nil || resp.StatusCode != http.StatusOK || resp.Close {
				t.Fatalf("%s: request %d got %v, %v", name, request, resp, err)
			}
			must(t, resp.Body.Close())
			for range pieces {
				time.Sleep(5 * time.Millisecond) // each is then a write of its own to the backend
				_, err = c.Write(make([]byte, size))
				must(t, err)
			}
		}
		must(t, c.Close())
	}
}
