package bench

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/bench/link"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

var (
	// relayPath is between the client and the relay, which is beside the proxy.
	relayPath = link.Path{Rate: 50, RoundTrip: 80 * ms, Queue: 80 * ms}
	cutPath   = link.Path{Loss: 1}
)

// relayRow has the direct path as it is at the start of a download, and later.
type relayRow struct {
	id, title     string
	before, after link.Path
}

func (r relayRow) rowID() string { return r.id }

var relayRows = []relayRow{
	{"derp", "DERP only", cutPath, cutPath},
	{"to-direct", "From DERP to direct", cutPath, firstPath},
	{"to-derp", "From direct to DERP", firstPath, cutPath},
}

type relaySample struct {
	// rate is in Mb/s, and counts from when the data took its last path. Tailscale's own timers decide
	// when that is, so a rate of the whole download would say little about the sender.
	rate float64
	// pause is the longest time without a byte, over the whole download.
	pause time.Duration
	// move is the time from the change of the direct path until the data took the other.
	move time.Duration
}

func (s relaySample) String() string {
	return fmt.Sprintf("%6s Mb/s  longest pause %v  moved after %v", number(s.rate), s.pause, s.move.Round(slot))
}

// BenchmarkRelay downloads through DERP, and while the direct path comes or goes.
func BenchmarkRelay(b *testing.B) {
	o := series[relayRow, relaySample]{
		rows: relayRows, rounds: 1, contenders: []contender{stockKernel, ourUserspace},
		prepare: distanceRelay, measure: measureRelay,
	}.run(b)

	rate := func(s relaySample) float64 { return s.rate }
	pause := func(s relaySample) float64 { return s.pause.Seconds() }
	move := func(s relaySample) float64 { return s.move.Seconds() }
	heading := "Mb/s on the last path"
	t := newTable(slices.Concat([]string{heading}, o.titles(), []string{"Userspace to stock kernel"})...)
	for _, r := range o.rows {
		cells := []string{r.title}
		for _, c := range o.contenders {
			text := fmt.Sprintf("%s; longest pause %.2f s", withRange(o.column(r, c, rate)), median(o.column(r, c, pause)))
			if r.before != r.after {
				text += fmt.Sprintf("; moved after %.1f s", median(o.column(r, c, move)))
			}
			cells = append(cells, text)
		}
		t.add(append(cells, bold(ratio(o.column(r, ourUserspace, rate), o.column(r, stockKernel, rate))))...)
	}
	o.section.publish(b, fmt.Sprintf("%s\nThe path to the relay is %s. The direct one is %s.\n", t, relayPath, firstPath))
}

// distanceRelay also has the client connect anew, since BBR would go by the old, short round trip for 10 s.
func distanceRelay(b *testing.B, r *rig) {
	r.wire.setRelay(relayPath)
	r.divert(b, r.Hub())
	r.client.Tailscale(b, "debug", "break-derp-conns").WantExit(b, 0)
}

func measureRelay(b *testing.B, p *proxy, r relayRow) relaySample {
	p.wake(b)
	p.wire.setDirect(r.before)
	undo := p.divert(b, p.pod.Host)
	defer undo()
	// Without a direct path, this waits until both nodes have given it up.
	lab.WaitFor(b, "an echo through "+p.fqdn, func() error { return p.exchangeByte(b.Context()) })

	length, conn := 2*runLength(), p.dialSource(b)
	limit := length
	if r.before != r.after {
		limit += runLength() + lab.Patience
	}
	var (
		s           relaySample
		read        progress
		err         error
		downloading sync.WaitGroup
	)
	began, settled := time.Now(), time.Duration(0)
	downloading.Go(func() { read, err = p.download(conn, limit) })
	defer downloading.Wait()
	defer conn.Close()
	if r.before != r.after {
		time.Sleep(runLength())
		s.move = p.changeDirect(b, r.after)
		settled = time.Since(began)
		lab.Must(b, "set the end of the download", conn.SetDeadline(time.Now().Add(length)))
	}
	wait := p.profile(b, r, length)
	defer wait()
	downloading.Wait()
	lab.Must(b, "download through "+p.name, err)
	read = read[:min(len(read), int((settled+length)/slot))]
	s.rate, s.pause = read[settled/slot:].rate(), read.longestPause()
	return s
}

// changeDirect cuts or restores the direct path, and returns how long a download takes to follow.
func (p *proxy) changeDirect(b *testing.B, path link.Path) time.Duration {
	b.Helper()
	carried := func() int { return p.wire.traffic().direct.Offered }
	if path == cutPath {
		carried = func() int { return p.wire.traffic().relayed.Offered }
	}
	p.wire.setDirect(path)
	began, before := time.Now(), carried()
	// Probes and keep-alives come to far fewer packets.
	const enough = 100
	for carried()-before < enough {
		if time.Since(began) > lab.Patience {
			b.Fatalf("the download through %s did not take the other path within %v", p.name, lab.Patience)
		}
		time.Sleep(slot)
	}
	return time.Since(began)
}
