package bench

import (
	"fmt"
	"slices"
	"testing"

	"github.com/tsappliance/tsappliance/bench/link"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

type pathRow struct {
	id   string
	path link.Path
}

func (r pathRow) rowID() string { return r.id }

var (
	firstPath = link.Path{Rate: 100, RoundTrip: 40 * ms, Queue: 40 * ms}
	lossyPath = link.Path{Rate: 100, RoundTrip: 40 * ms, Queue: 40 * ms, Loss: 0.01}
	deepQueue = pathRow{"path3", link.Path{Rate: 30, RoundTrip: 30 * ms, Queue: 400 * ms}}
	realPaths = []pathRow{
		{"path1", firstPath},
		{"path2", link.Path{Rate: 100, RoundTrip: 40 * ms, Queue: 5 * ms}},
		deepQueue,
		{"path4", link.Path{Rate: 100, RoundTrip: 40 * ms, Queue: 40 * ms, Loss: 0.001}},
		{"path5", lossyPath},
		{"path6", link.Path{Rate: 100, RoundTrip: 40 * ms, Queue: 40 * ms, Reordered: 0.01, Lateness: 2 * ms}},
		{"path7", link.Path{Rate: 100, RoundTrip: 150 * ms, Queue: 100 * ms, Loss: 0.0005}},
		{"path8", link.Path{Rate: 500, RoundTrip: 2 * ms, Queue: 2 * ms}},
		{"path9", link.Path{Rate: 353, RoundTrip: 5 * ms, Queue: 2 * ms, Loss: 0.00045}},
	}
)

// leastRatio is the target for a download's rate, as a share of stock's kernel DNAT with BBR.
const leastRatio = 0.95

// pathSample is one download.
type pathSample struct {
	traffic
	// rate is in Mb/s, and cpu is the proxy's, in percent of its core.
	rate, cpu float64
}

func pathRate(s pathSample) float64     { return s.rate }
func pathDropped(s pathSample) float64  { return s.direct.DroppedPercent() }
func pathQueueing(s pathSample) float64 { return s.direct.MeanQueueing() }

func (s pathSample) String() string {
	return fmt.Sprintf("%6s Mb/s  dropped %4.1f%%  queueing %5.1f ms  CPU %2.0f%%  "+
		"(%d packets, %d dropped, %d lost, %d relayed; router %d µs late)",
		number(s.rate), pathDropped(s), pathQueueing(s), s.cpu,
		s.direct.Offered, s.direct.Dropped, s.direct.Lost, s.relayed.Offered, s.overdue.Microseconds())
}

func measurePath(b *testing.B, p *proxy, r pathRow) pathSample {
	length := 2 * runLength()
	undo := p.onPath(b, r.path, p)
	defer undo()
	conn := p.dialSource(b)
	wait := p.profile(b, r, length)
	defer wait()
	before := p.cpuTime(b)
	read, err := p.download(conn, length)
	lab.Must(b, "download through "+p.name, err)
	cpu := 100 * (p.cpuTime(b) - before).Seconds() / length.Seconds()
	return pathSample{traffic: p.wire.traffic(), rate: read.rate(), cpu: cpu}
}

// BenchmarkPaths downloads over paths like those that people have.
func BenchmarkPaths(b *testing.B) {
	o := series[pathRow, pathSample]{
		section: "paths", rows: realPaths, rounds: 3, measure: measurePath,
		contenders: []contender{stockKernel, stockUserspace, ourUserspace},
	}.run(b)
	o.section.publish(b, pathRates(o)+"\n"+pathCosts(o))
	printPathTargets(o)

	bars := chart{contenders: o.contenders}
	for _, r := range o.rows {
		bars.add(r.path.String(), " Mb/s", func(c contender) []float64 { return o.column(r, c, pathRate) })
	}
	o.section.publishChart(b, "performance.svg", bars)
}

type pathOutcome = outcome[pathRow, pathSample]

func pathRatio(o pathOutcome, r pathRow) float64 {
	return ratio(o.column(r, ourUserspace, pathRate), o.column(r, stockKernel, pathRate))
}

func pathRates(o pathOutcome) string {
	t := newTable(slices.Concat([]string{"Download, Mb/s"}, o.titles(), []string{"Userspace to stock kernel"})...)
	for _, r := range o.rows {
		cells := []string{r.path.String()}
		for _, c := range o.contenders {
			cells = append(cells, withRange(o.column(r, c, pathRate)))
		}
		t.add(append(cells, bold(pathRatio(o, r)))...)
	}
	return t.String()
}

func pathCosts(o pathOutcome) string {
	t := newTable(append([]string{"Packets dropped at the queue; mean queueing"}, o.titles()...)...)
	for _, r := range o.rows {
		cells := []string{r.path.String()}
		for _, c := range o.contenders {
			dropped, queueing := median(o.column(r, c, pathDropped)), median(o.column(r, c, pathQueueing))
			cells = append(cells, fmt.Sprintf("%.1f%%; %.1f ms", dropped, queueing))
		}
		t.add(cells...)
	}
	return t.String()
}

func printPathTargets(o pathOutcome) {
	var t targets
	for _, r := range o.rows {
		t.atLeast(r.path.String()+": rate, to stock kernel's", pathRatio(o, r), leastRatio, "x")
		ours, kernel := median(o.column(r, ourUserspace, pathDropped)), median(o.column(r, stockKernel, pathDropped))
		t.atMost(r.path.String()+": dropped (twice stock kernel's, plus 3 points)", ours, 2*kernel+3, "%")
		if r == deepQueue {
			ours, kernel = median(o.column(r, ourUserspace, pathQueueing)), median(o.column(r, stockKernel, pathQueueing))
			t.atMost(r.path.String()+": mean queueing (twice stock kernel's)", ours, 2*kernel, " ms")
		}
	}
	t.print()
}
