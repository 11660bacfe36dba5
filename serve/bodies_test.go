package serve

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// startCareless leaves each body unread, and so takes it for the next request. It answers that
// one only when another follows, so that the connection looks quiet in between.
func startCareless(t *testing.T) string {
	var wg sync.WaitGroup
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(wg.Wait)
	context.AfterFunc(t.Context(), func() { _ = ln.Close() })
	wg.Go(func() {
		for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
			wg.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(t.Context(), func() { _ = conn.Close() })()
				in := bufio.NewReader(conn)
				for r, err := http.ReadRequest(in); err == nil; r, err = http.ReadRequest(in) {
					if r.ContentLength > 0 {
						_, _ = in.Peek(int(r.ContentLength))
					} else if r.URL.Path == "/hidden" {
						_, _ = in.Peek(1)
					}
					say(conn, "", r.URL.Path)
				}
			})
		}
	})
	return ln.Addr().String()
}

func TestNoClientGetsTheAnswerToAnothersBody(t *testing.T) {
	t.Parallel()
	const hidden = "GET /hidden HTTP/1.1\r\nHost: web\r\n\r\n"
	body := fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(hidden), hidden)
	for _, by := range []via{viaTailnet, viaFunnel, viaCluster} {
		for _, method := range []string{"POST", "GET"} {
			r := newRig(t)
			only := rule("", "/", startCareless(t))
			only.Reach = exposure.Reach{Cluster: true, Funnel: []string{"/"}}
			r.route(only)
			ask := func(c *rawConn, line, rest string) string {
				c.send(line + " HTTP/1.1\r\nHost: " + fqdn + "\r\n" + rest)
				text, err := io.ReadAll(c.answer().body)
				must(t, err)
				return string(text)
			}
			// Both have one address, as the hosts behind a router do.
			first, second := r.dial(by), r.dial(by)
			if got := ask(first, method+" /first", body) + ask(second, "GET /second", "\r\n"); got != "/first/second" {
				t.Errorf("%s by %s: got %q", method, by, got)
			}
		}
	}
}

func TestHeadersThatAppsTrustAreDropped(t *testing.T) {
	t.Parallel()
	const forged = "Proxy: forged\r\npROXY: forged\r\nX-Scheme: forged\r\nx_scheme: forged\r\n" +
		"X-Original-URL: forged\r\nX_Original.Forwarded-For: forged\r\n"
	const kept = "Proxy-Name: kept\r\nX-Schemes: kept\r\nX-Originality: kept\r\n"
	got := make(chan string, 3)
	note := func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		got <- fmt.Sprint(r.Header, r.Trailer)
	}
	r := newRig(t)
	app, other := rule("", "/", startBackend(t, note)), exposure.Backend{Pool: "/other"}
	app.Policy = &exposure.Policy{Forward: &exposure.ForwardAuth{Backend: other, At: exposure.LoginPath{Host: "auth"}, Target: "/", Method: http.MethodGet}}
	app.Filters.Edits = &exposure.Edits{Mirrors: []exposure.Mirror{{Backend: other, Share: 1}}}
	r.route(app, rule("", "/other", startBackend(t, note)))
	for rest, requests := range map[string]int{
		shortBody: 3,
		"Transfer-Encoding: chunked\r\nTrailer: Proxy, X-Scheme\r\n\r\n2\r\nhi\r\n0\r\n" + forged + "\r\n": 2, // it is not mirrored
	} {
		if answer := r.dial(viaTailnet).ask("POST /", forged+kept+rest); answer != "200 " {
			t.Fatalf("got %q", answer)
		}
		for range requests {
			if seen := <-got; strings.Contains(seen, "forged") || strings.Count(seen, "kept") != 3 {
				t.Errorf("a backend saw %s", seen)
			}
		}
	}
}
