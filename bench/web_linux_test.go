package bench

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

type webRow struct {
	work
	// onlyNginx is set if HAProxy sits it out.
	onlyNginx bool
}

func webWork(id, title string, run func(*proxy, *testing.B) sample) webRow {
	return webRow{work: work{id, title, requests, true, run}}
}

func nginxWork(id, title string, load wrk) webRow {
	row := webWork(id, title, load.run)
	row.onlyNginx = true
	return row
}

// browserHeaders are those of Chromium, with a session's cookies.
var browserHeaders = `-H 'User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36' ` +
	`-H 'Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,*/*;q=0.8' ` +
	`-H 'Accept-Encoding: gzip, deflate, br, zstd' -H 'Accept-Language: en-GB,en;q=0.9' -H 'Connection: keep-alive' ` +
	`-H 'Sec-Ch-Ua: "Chromium";v="140", "Not=A?Brand";v="24"' -H 'Sec-Ch-Ua-Mobile: ?0' -H 'Sec-Ch-Ua-Platform: "Linux"' ` +
	`-H 'Sec-Fetch-Dest: document' -H 'Sec-Fetch-Mode: navigate' -H 'Sec-Fetch-Site: same-origin' -H 'Referer: https://app.example/' ` +
	`-H 'Cookie: theme=dark; session=` + strings.Repeat("0123456789abcdef", 20) + `' `

const toPolicy = "-H 'Host: " + policyHost + "' "

var webRows = []webRow{
	webWork("get", "GET, 1 KiB", wrk{arguments: "http://PROXY/small"}.run),
	webWork("browser", "The same, with a browser's headers", wrk{arguments: browserHeaders + "http://PROXY/small"}.run),
	webWork("https", "The same, over TLS", wrk{arguments: "https://PROXY/small"}.run),
	webWork("http2", "The same, over HTTP/2", h2load("https://PROXY/small")),
	webWork("get100k", "GET, 100 KB", wrk{arguments: "http://PROXY/medium"}.run),
	webWork("get1m", "GET, 1 MiB", (*proxy).largeBodies),
	webWork("post", "POST, 1 KB", wrk{arguments: "http://PROXY/post", body: 1000}.run),
	webWork("post100k", "POST, 100 KB", wrk{arguments: "http://PROXY/post", body: 100_000}.run),
	nginxWork("unread100k", "The same, answered before it is read", wrk{arguments: "http://PROXY/ok", body: 100_000}),
	webWork("post1m", "POST, 1 MB", wrk{arguments: "http://PROXY/post", body: 1_000_000}.run),
	webWork("posttls", "POST, 1 KB, to a TLS backend", wrk{arguments: fmt.Sprintf("http://PROXY:%d/post", secureWebPort), body: 1000}.run),
	webWork("grpc", "gRPC calls", h2load(fmt.Sprintf(
		"-d /empty.grpc -H 'content-type: application/grpc' -H 'te: trailers' http://PROXY:%d/grpc.health.v1.Health/Check", grpcPort))),
	webWork("websocket", "WebSocket messages, 100 bytes", (*proxy).messages),
	webWork("newhttp", "A new connection for each GET", wrk{arguments: "-H 'Connection: close' http://PROXY/small"}.run),
	webWork("newtls", "The same, over TLS", wrk{arguments: "-H 'Connection: close' https://PROXY/small"}.run),
	nginxWork("forward", "Forward authentication", wrk{arguments: toPolicy + "http://PROXY/forward/small"}),
	nginxWork("basic", "Basic authentication", wrk{arguments: toPolicy + "-H '" + passwordHeader + "' http://PROXY/basic/small"}),
	nginxWork("ranges", "Source ranges", wrk{arguments: toPolicy + "http://PROXY/ranges/small"}),
	nginxWork("rewritten", "A pattern, a rewrite and CORS", wrk{arguments: toPolicy + "-H 'Origin: https://app.example' http://PROXY/rewritten/small"}),
	nginxWork("route", "An HTTPRoute with a header's match and a filter", wrk{arguments: fmt.Sprintf("-H 'X-Team: blue' http://PROXY:%d/route/small", gatewayPort)}),
}

// h2load has as many requests in flight as wrk, on a quarter of the connections.
func h2load(arguments string) func(*proxy, *testing.B) sample {
	return func(p *proxy, b *testing.B) (s sample) {
		p.client.WriteFile(b, "/empty.grpc", "\x00\x00\x00\x00\x00")
		log := sh(b, p.client.Container, "rm -f /state/h2; h2load -c 8 -m 4 -D %d --log-file /state/h2 %s >/dev/null && cat /state/h2",
			*seconds, p.named(arguments))
		var latencies []float64
		for line := range strings.Lines(log) {
			var began, status, microseconds int64
			_, err := fmt.Sscan(line, &began, &status, &microseconds)
			lab.Must(b, "read h2load's log", err)
			if status != http.StatusOK {
				s.Errors++
			}
			latencies = append(latencies, float64(microseconds)/1e3)
		}
		s.Done = float64(len(latencies))
		s.Rate, s.P50, s.P99 = s.Done/float64(*seconds), median(latencies), percentile(latencies, 99)
		return s
	}
}

func (p *proxy) messages(b *testing.B) sample {
	options := &websocket.DialOptions{HTTPClient: &http.Client{Transport: &http.Transport{DialContext: p.client.DialContext}}}
	ctx, cancel := context.WithTimeout(b.Context(), runLength()+lab.Patience)
	defer cancel()
	message := lab.Random(100)
	var exchanges []func() error
	for range wrkConnections {
		conn, _, err := websocket.Dial(ctx, fmt.Sprintf("ws://%s:%d", p.addr, socketPort), options) //nolint:bodyclose // Dial has
		lab.Must(b, "open a WebSocket", err)
		defer conn.CloseNow() //nolint:errcheck // the run is over
		exchanges = append(exchanges, func() error {
			err := conn.Write(ctx, websocket.MessageBinary, message)
			if err == nil {
				_, _, err = conn.Read(ctx)
			}
			return err
		})
	}
	return repeat(exchanges, runLength())
}

func (r *rig) prepareWeb(b *testing.B) {
	r.startNginx(b)
	r.serveGRPC(b)
	r.serveHTTP(b, socketPort, http.HandlerFunc(echoMessages))
	r.pebble, r.hasAllOfWeb = r.Pebble(b, 90*24*time.Hour), true
}

// BenchmarkWeb compares each kind of HTTP work with nginx and HAProxy, behind privileged stock.
func BenchmarkWeb(b *testing.B) {
	o := series[webRow, sample]{
		section: "web", rows: webRows, contenders: []contender{stockNginx, stockHAProxy, ourUserspace}, rounds: 3,
		prepare: func(b *testing.B, r *rig) { r.prepareWeb(b) },
		measure: func(b *testing.B, p *proxy, w webRow) sample {
			if w.onlyNginx && p.contender == stockHAProxy {
				return sample{Rate: math.NaN(), CPU: math.NaN()}
			}
			return p.measure(b, w.work)
		},
	}.run(b)
	out := newTable(slices.Concat([]string{"Requests a second; CPU for each, in µs"}, o.titles(), []string{"To the faster"})...)
	var goals targets
	for _, w := range o.rows {
		cells := []string{w.title}
		for _, c := range o.contenders {
			cells = append(cells, rateAndCost(o.samples[cell{w.id, c}]))
		}
		lead := ratio(o.column(w, ourUserspace, rate), o.column(w, stockNginx, rate))
		if other := ratio(o.column(w, ourUserspace, rate), o.column(w, stockHAProxy, rate)); other < lead {
			lead = other
		}
		out.add(append(cells, bold(lead))...)
		least := 1.0
		if w.id == "get" {
			least = 1.25
		}
		goals.atLeast(w.id+": rate, to the faster peer's", lead, least, "x")
	}
	o.section.publish(b, out.String())
	goals.print()
}
