package serve

import (
	"bufio"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"
)

// script is one exchange, as its client and its backend write it.
type script struct{ method, request, answer string }

func drawHeader(t *rapid.T, fields ...string) (text string) {
	for _, field := range rapid.SliceOfNDistinct(rapid.SampledFrom(fields), 0, 4, rapid.ID).Draw(t, "fields") {
		text += field + "\r\n"
	}
	return text
}

// drawBody returns the end of a header, and the body after it.
func drawBody(t *rapid.T, framings ...string) string {
	body := strings.Repeat("0123456789", rapid.SampledFrom([]int{0, 1, 409, 410, 7000}).Draw(t, "size"))
	var framed strings.Builder
	for chunk := range slices.Chunk([]byte(body), rapid.SampledFrom([]int{7, 5000, 70000}).Draw(t, "chunk")) {
		fmt.Fprintf(&framed, "%x\r\n%s\r\n", len(chunk), chunk)
	}
	chunks := framed.String()
	return map[string]string{
		"none":    "\r\n",
		"length":  fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(body), body),
		"chunked": "Transfer-Encoding: chunked\r\n\r\n" + chunks + "0\r\n\r\n",
		"trailer": "Transfer-Encoding: chunked\r\nTrailer: Sum\r\n\r\n" + chunks + "0\r\nSum: 7\r\n\r\n",
		"close":   "Connection: close\r\n\r\n" + body,
	}[rapid.SampledFrom(framings).Draw(t, "framing")]
}

func drawScript(t *rapid.T) (s script) {
	s.method = rapid.SampledFrom([]string{"GET", "HEAD", "POST", "PUT", "DELETE", "PROPFIND"}).Draw(t, "method")
	target := rapid.SampledFrom([]string{"/", "/a%2Fb", "/a?", "/a?b=c&d=%zz;e", "/%C3%BC", "http://web/absolute?q"}).Draw(t, "target")
	s.request = s.method + " " + target + " HTTP/1.1\r\nHost: web\r\n" + drawHeader(t,
		"Accept: a", "accept: b", "Cookie: a=b", "Empty:", "Connection: Secret", "Secret: hop", "Keep-Alive: 5", "TE: trailers, deflate",
		"Proxy-Authorization: x", "User-Agent: u", "Accept-Encoding: gzip", "Range: bytes=0-1")
	if s.method == http.MethodGet || s.method == http.MethodHead {
		s.request += "\r\n"
	} else {
		s.request += drawBody(t, "none", "length", "chunked")
	}
	code := rapid.SampledFrom([]int{200, 204, 302, 304, 404, 599}).Draw(t, "code")
	s.answer = rapid.SampledFrom([]string{"", "", "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"}).Draw(t, "interim") +
		fmt.Sprintf("HTTP/1.1 %d Status\r\nDate: then\r\nContent-Type: a/b\r\n", code) +
		drawHeader(t, "Set-Cookie: a=1", "Set-Cookie: b=2", "Keep-Alive: timeout=5", "Location: /x", "Content-Encoding: gzip", "Server: s")
	if s.method == http.MethodHead || code == http.StatusNoContent || code == http.StatusNotModified {
		s.answer += "\r\n"
	} else {
		s.answer += drawBody(t, "length", "chunked", "trailer", "close")
	}
	return s
}

// describeMessage leaves out the framing, which is each hop's own, and the fields that only we add.
func describeMessage(first string, header, trailer http.Header, body []byte) string {
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		return isReserved(name) || name == "Content-Length" || name == "X-Request-Id"
	})
	return fmt.Sprintf("%s %v %v %d bytes %x\n", first, header, trailer, len(body), sha256.Sum256(body))
}

// play returns all that the backend and the client saw, and whether the answer said that the connection ends.
func play(c *rawConn, s script, backendSaw <-chan string) (seen string, closes bool) {
	c.send(s.request)
	for {
		resp, err := http.ReadResponse(c.in, &http.Request{Method: s.method})
		must(c.t, err)
		body, err := io.ReadAll(resp.Body)
		must(c.t, errors.Join(err, resp.Body.Close()))
		seen += describeMessage(resp.Status, resp.Header, resp.Trailer, body)
		if resp.StatusCode >= http.StatusOK {
			return <-backendSaw + seen, resp.Close
		}
	}
}

// rapid prints the seed of a run that fails, and takes it back with -rapid.seed.
func TestExchangesAgreeWithReverseProxy(t *testing.T) {
	t.Parallel()
	var current atomic.Pointer[script]
	backendSaw := make(chan string, 1)
	backend := startRaw(t, func(conn *net.TCPConn, r *http.Request, _ int) bool {
		body, _ := io.ReadAll(r.Body)
		answer := current.Load().answer
		backendSaw <- describeMessage(r.Method+" "+r.Host+" "+r.RequestURI, r.Header, r.Trailer, body)
		_, err := io.WriteString(conn, answer)
		return err == nil && !strings.Contains(answer, "Connection: close")
	})
	r := newRig(t)
	r.route(rule("", "/", backend))
	transport := &http.Transport{DisableCompression: true}
	defer transport.CloseIdleConnections()
	reference := httptest.NewServer(&httputil.ReverseProxy{Transport: transport, Rewrite: func(p *httputil.ProxyRequest) {
		p.Out.URL.Scheme, p.Out.URL.Host, p.Out.URL.RawQuery = "http", backend, p.In.URL.RawQuery
	}})
	defer reference.Close()
	conn, err := net.Dial("tcp", reference.Listener.Addr().String())
	must(t, err)
	defer conn.Close()
	ours, theirs := r.dial(viaTailnet), &rawConn{conn, t, bufio.NewReader(conn)}
	rapid.Check(t, func(t *rapid.T) {
		for range 5 {
			s := drawScript(t)
			current.Store(&s)
			got, closes := play(ours, s, backendSaw)
			want, _ := play(theirs, s, backendSaw)
			if closes {
				ours = r.dial(viaTailnet)
			}
			if got != want {
				t.Fatalf("through us:\n%s\nthrough ReverseProxy:\n%s", got, want)
			}
		}
	})
}

// FuzzAnswer holds that whatever a backend says to one request, none of it reaches the next.
func FuzzAnswer(f *testing.F) {
	const smuggled = "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nleak"
	for _, seed := range []string{
		smuggled + smuggled, "HTTP/1.1 204 No Content\r\nContent-Length: 42\r\n\r\n" + smuggled,
		"HTTP/1.1 200 OK\r\nContent-Length: 47\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n" + smuggled,
		"HTTP/1.1 101 Switching\r\n\r\n" + smuggled, "HTTP/1.1 100 Continue\r\n\r\n" + smuggled + smuggled, "HTTP/1.1 099 Low\r\n\r\n",
		"HTTP/1.1 200 OK\r\nContent-Length: 4058\r\n\r\n" + strings.Repeat("x", 4058-3) + "end" + smuggled,
		"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort",
	} {
		f.Add(seed, false)
		f.Add(seed, true)
	}
	f.Fuzz(func(t *testing.T, answer string, head bool) {
		r := newRig(t)
		written := make(chan struct{}, 2)
		r.route(rule("", "/", startRaw(t, func(conn *net.TCPConn, r *http.Request, _ int) bool {
			if r.URL.Path == "/next" {
				return conn.SetReadDeadline(time.Time{}) == nil && say(conn, "", "own")
			}
			_, _ = io.WriteString(conn, answer[:min(len(answer), 8000)])
			written <- struct{}{}
			return conn.SetReadDeadline(time.Now().Add(50*time.Millisecond)) == nil // an answer that is cut short ends then
		})))
		first := r.dial(viaTailnet)
		first.send(map[bool]string{false: "GET", true: "HEAD"}[head] + " / HTTP/1.1\r\nHost: web\r\nConnection: close\r\n\r\n")
		_, _ = io.Copy(io.Discard, first.in)
		<-written
		if got := r.dial(viaTailnet).ask("GET /next", ""); got != "200 own" {
			t.Errorf("the next request got %q", got)
		}
	})
}
