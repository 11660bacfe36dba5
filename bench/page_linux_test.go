package bench

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/bench/link"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const pageResources, pageSize = 40, 2_000_000

type pageRow struct {
	id, scheme, protocol string
	roundTrip            time.Duration
}

func (r pageRow) rowID() string { return r.id }

// writePage gives the backend a page of style sheets, from a few KB to a few hundred.
func (r *rig) writePage(b *testing.B) {
	var weights []float64
	sum := 0.0
	for i := range pageResources {
		const stride = 17 // mixes the sizes
		weights = append(weights, math.Pow(100, float64(i*stride%pageResources)/pageResources))
		sum += weights[i]
	}
	page := `<!doctype html><link rel="icon" href="data:,">`
	for i, weight := range weights {
		r.backend.WriteFile(b, fmt.Sprintf("/www/%d.css", i), "/*"+strings.Repeat("x", int(pageSize*weight/sum)-4)+"*/")
		page += fmt.Sprintf(`<link rel="stylesheet" href="%d.css">`, i)
	}
	r.backend.WriteFile(b, "/www/page.html", page)
}

// BenchmarkPage loads a page in Chromium, which has been there before but has kept no connection and no file.
func BenchmarkPage(b *testing.B) {
	var browser *lab.Chromium
	o := series[pageRow, milliseconds]{
		section: "page", contenders: []contender{stockNginx, ourUserspace}, rounds: 3,
		rows: []pageRow{
			{"page-h1-40", "http", "http/1.1", 40 * ms}, {"page-h2-40", "https", "h2", 40 * ms},
			{"page-h1-150", "http", "http/1.1", 150 * ms}, {"page-h2-150", "https", "h2", 150 * ms},
		},
		prepare: func(b *testing.B, r *rig) {
			r.prepareWeb(b)
			r.writePage(b)
			browser = nil
		},
		measure: func(b *testing.B, p *proxy, r pageRow) milliseconds {
			if browser == nil { // now that every proxy has its address
				browser = p.startBrowser(b)
			}
			return p.measurePage(b, browser, r)
		},
	}.run(b)
	out := newTable(slices.Concat([]string{"Milliseconds until the page has loaded"}, o.titles(), []string{"Times as fast"})...)
	var goals targets
	for _, r := range o.rows {
		cells := []string{fmt.Sprintf("%s, %d ms", map[string]string{"http": "HTTP/1.1", "https": "HTTP/2"}[r.scheme], r.roundTrip/ms)}
		for _, c := range o.contenders {
			cells = append(cells, withRange(o.column(r, c, inMilliseconds)))
		}
		lead := ratio(o.column(r, stockNginx, inMilliseconds), o.column(r, ourUserspace, inMilliseconds))
		out.add(append(cells, bold(lead))...)
		goals.atLeast(cells[0], lead, 1.3, "x")
	}
	o.section.publish(b, out.String())
	goals.print()
}

func (r *rig) startBrowser(b *testing.B) *lab.Chromium {
	names := map[string]netip.Addr{}
	for line := range strings.Lines(r.hosts) {
		addr, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		names[name] = netip.MustParseAddr(addr)
	}
	return r.client.ChromiumWith(b, names, "--ignore-certificate-errors", "--disable-features=HttpsUpgrades",
		"--enable-benchmarking", "--enable-net-benchmarking")
}

func (p *proxy) measurePage(b *testing.B, browser *lab.Chromium, r pageRow) milliseconds {
	undo := p.onPath(b, link.Path{Rate: 100, RoundTrip: r.roundTrip, Queue: 40 * ms}, p)
	defer undo()
	var took []float64
	for range 4 {
		browser.Open(b, fmt.Sprintf("%s://%s/page.html", r.scheme, p.fqdn))
		fetched := browser.Eval(b, fmt.Sprintf(
			"performance.getEntriesByType('resource').filter(r => r.nextHopProtocol == '%s').reduce((sum, r) => sum + r.transferSize, 0)", r.protocol))
		if bytes, _ := strconv.Atoi(fetched); bytes < pageSize {
			b.Fatalf("%s: %s bytes came over %s", p.name, fetched, r.protocol)
		}
		loaded, err := strconv.ParseFloat(browser.Eval(b, "performance.getEntriesByType('navigation')[0].loadEventStart"), 64)
		lab.Must(b, "read the page's time", err)
		took = append(took, loaded)
		browser.Eval(b, "(chrome.benchmarking.clearCache(), chrome.benchmarking.closeConnections())")
		browser.Open(b, "about:blank")
		time.Sleep(2 * r.roundTrip)
	}
	return milliseconds(median(took[1:]))
}
