package bench

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// sample is one run of one work against one proxy.
type sample struct {
	// Rate is in the work's unit, and Done in its unit of CPU: gigabytes or requests.
	Rate, Done float64
	// CPU is in seconds for a gigabyte, or microseconds for a request.
	CPU float64
	// P50 and P99 are in milliseconds.
	P50, P99 float64
	Errors   int
	// Others is how busy the CPUs that the proxy lacks were, in percent.
	Others float64
	unit   unit
}

func (s sample) String() string {
	cost := "µs each"
	if s.unit == gigabits {
		cost = "s/GB"
	}
	text := fmt.Sprintf("%6s %s  CPU %s %s  other core %.0f%%", number(s.Rate), s.unit, number(s.CPU), cost, s.Others)
	if s.P50 > 0 {
		text += fmt.Sprintf("  p50 %s ms  p99 %s ms  %d failed", number(s.P50), number(s.P99), s.Errors)
	}
	return text
}

type unit string

const (
	gigabits  unit = "Gb/s"
	requests  unit = "req/s"
	datagrams unit = "datagrams/s"
)

type work struct {
	id, title  string
	unit       unit
	needsNginx bool
	run        func(*proxy, *testing.B) sample
}

func (w work) rowID() string { return w.id }

var works = []work{
	{"up1", "TCP upload, 1 stream", gigabits, false, bulk("-P 1")},
	{"up8", "TCP upload, 8 streams", gigabits, false, bulk("-P 8")},
	{"down1", "TCP download, 1 stream", gigabits, false, bulk("-R -P 1")},
	{"down8", "TCP download, 8 streams", gigabits, false, bulk("-R -P 8")},
	{"connect", "New connections", requests, true, wrk{arguments: "-H 'Connection: close' http://PROXY:8080/small"}.run},
	{"udp", "UDP, 100 bytes", datagrams, false, (*proxy).udp},
	{"echo", "One-byte round trips", requests, false, (*proxy).roundTrips},
	{"beside", "One-byte round trips beside a download", requests, false, (*proxy).besideBulk},
}

// iperfReport has what is read of iperf3's JSON.
type iperfReport struct {
	Error string
	End   struct {
		Received struct {
			Bytes, Seconds float64
		} `json:"sum_received"`
	}
}

// startIperf gives each run a server of its own. Some proxies leave the last one's streams open.
func (p *proxy) startIperf(b *testing.B, to netip.Addr, args string) (wait func() (bytes, seconds float64)) {
	b.Helper()
	bind := p.routed
	if to == p.addr {
		bind = p.backend.IPv4
	}
	server := p.backend.Shell(b, fmt.Sprintf("exec iperf3 -s -1 -B %s --forceflush", bind))
	lab.WaitFor(b, "iperf3 to listen", func() error {
		if !strings.Contains(server.Stdout.String(), "listening") {
			return errors.New(server.Stderr.String())
		}
		return nil
	})
	client := p.client.Shell(b, fmt.Sprintf("exec iperf3 -J -i 0 -t %d -c %s %s", *seconds, to, args))
	return func() (float64, float64) {
		client.Wait(b)
		server.Kill(b)
		var report iperfReport
		if err := json.Unmarshal([]byte(client.Stdout.String()), &report); err != nil || report.End.Received.Seconds == 0 {
			b.Fatalf("iperf3 %s: %v %s %s", args, err, report.Error, client.Stderr.String())
		}
		return report.End.Received.Bytes, report.End.Received.Seconds
	}
}

func bulk(args string) func(*proxy, *testing.B) sample {
	return func(p *proxy, b *testing.B) sample {
		bytes, seconds := p.startIperf(b, p.addr, args)()
		return sample{Rate: 8 * bytes / seconds / 1e9, Done: bytes / 1e9}
	}
}

// udp floods the proxy, and counts what comes out.
func (p *proxy) udp(b *testing.B) sample {
	const size = 100
	bytes, seconds := p.startIperf(b, p.routed, fmt.Sprint("-u -b 0 -w 4M -l ", size))()
	return sample{Rate: bytes / size / seconds, Done: bytes / size}
}

const wrkScript = `done = function(s, latency)
	local e = s.errors
	io.write(string.format('\n{"Done": %d, "Rate": %f, "P50": %f, "P99": %f, "Errors": %d}', s.requests, s.requests / s.duration * 1e6,
		latency:percentile(50) / 1e3, latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status + e.timeout))
end`

const wrkConnections = 32

// wrk is a load of HTTP/1.1 requests.
type wrk struct {
	// arguments have PROXY for the proxy's name.
	arguments string
	// body, if set, makes them POSTs of so many bytes.
	body int
	// pause is that of each connection between its requests.
	pause time.Duration
}

func (p *proxy) named(text string) string { return strings.ReplaceAll(text, "PROXY", p.fqdn) }

func (w wrk) run(p *proxy, b *testing.B) (s sample) {
	script := wrkScript
	if w.body > 0 {
		script += fmt.Sprintf("\nwrk.method = 'POST'\nwrk.body = string.rep('x', %d)", w.body)
	}
	if w.pause > 0 {
		script += fmt.Sprintf("\ndelay = function() return math.random(0, %d) end", 2*w.pause/ms)
	}
	p.client.WriteFile(b, "/report.lua", script)
	out := sh(b, p.client.Container, "wrk -t 1 -c %d -d %d --timeout %.0f -s /report.lua %s", wrkConnections, *seconds, stalled.Seconds(), p.named(w.arguments))
	lab.Must(b, "read wrk's report "+out, json.Unmarshal([]byte(out[strings.LastIndexByte(out, '\n'):]), &s))
	return s
}
