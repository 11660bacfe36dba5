package bench

import (
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

type sharingRow struct {
	id, title string
	// cubic sends the second flow through stock's kernel DNAT, from a backend with CUBIC.
	cubic bool
}

func (r sharingRow) rowID() string { return r.id }

// sharingSample has each flow's payload, in percent of the link's rate. Headers take 8% of it.
type sharingSample struct {
	traffic
	first, second float64
}

func (s sharingSample) String() string {
	return fmt.Sprintf("%.1f%% and %.1f%% of the link  dropped %.1f%%  queueing %.1f ms",
		s.first, s.second, s.direct.DroppedPercent(), s.direct.MeanQueueing())
}

// BenchmarkSharing starts two downloads at once through one bottleneck.
func BenchmarkSharing(b *testing.B) {
	var rival *proxy
	o := series[sharingRow, sharingSample]{
		section: "sharing", rounds: 3, contenders: []contender{stockKernel, ourUserspace},
		rows: []sharingRow{
			{id: "share-two", title: "Two flows of its own"},
			{id: "share-cubic", title: "Its flow, and a kernel's with CUBIC", cubic: true},
		},
		prepare: func(b *testing.B, r *rig) { rival = r.startAll(b, []contender{stockCubic})[0] },
		measure: func(b *testing.B, p *proxy, r sharingRow) sharingSample {
			undo := p.onPath(b, firstPath, p, rival)
			defer undo()
			if r.cubic {
				return measureSharing(b, r, p, rival)
			}
			return measureSharing(b, r, p, p)
		},
	}.run(b)

	first := func(s sharingSample) float64 { return s.first }
	second := func(s sharingSample) float64 { return s.second }
	smaller := func(s sharingSample) float64 { return min(s.first, s.second) }
	t := newTable(append([]string{"Each flow's % of " + firstPath.String()}, o.titles()...)...)
	var goals targets
	for _, r := range o.rows {
		cells := []string{r.title}
		for _, c := range o.contenders {
			cells = append(cells, withRange(o.column(r, c, first))+" and "+withRange(o.column(r, c, second)))
		}
		t.add(cells...)
		goals.atLeast(r.title+": the smaller share", median(o.column(r, ourUserspace, smaller)), 25, "%")
	}
	o.section.publish(b, t.String())
	goals.print()
}

func measureSharing(b *testing.B, r sharingRow, first, second *proxy) sharingSample {
	length := 3 * runLength()
	firstConn, secondConn := first.dialSource(b), second.dialSource(b)
	wait := first.profile(b, r, length)
	defer wait()
	var (
		firstRead, secondRead progress
		firstErr, secondErr   error
		downloads             sync.WaitGroup
	)
	downloads.Go(func() { firstRead, firstErr = first.download(firstConn, length) })
	downloads.Go(func() { secondRead, secondErr = second.download(secondConn, length) })
	downloads.Wait()
	lab.Must(b, "download through "+first.name+" and "+second.name, errors.Join(firstErr, secondErr))
	return sharingSample{
		traffic: first.wire.traffic(),
		first:   100 * firstRead.rate() / firstPath.Rate,
		second:  100 * secondRead.rate() / firstPath.Rate,
	}
}
