package bench

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

// BenchmarkCompare measures what the CPU limits, on a link with no bottleneck. Like a series, it
// starts every proxy afresh for each round, and lets them take turns.
func BenchmarkCompare(b *testing.B) {
	all := results{peaks: map[contender][]float64{}}
	all.rows = chosenRows(b, works)
	all.contenders = chosenContenders(b, slices.Concat(compared, []contender{ourLimited, ourCramped}))
	all.samples = map[cell][]sample{}
	docsSection := findSection(b, "compare")
	cpu, rounds := proxyCPU(b), roundsOr(3)
	for round := range rounds {
		b.Run(fmt.Sprint("round", round+1), func(b *testing.B) { all.round(b, round, cpu) })
	}
	if docsSection != nil && len(all.peaks[ourUserspace]) < rounds && slices.Contains(all.contenders, ourLimited) {
		b.Error("a round was skipped; without a version 1 memory cgroup, leave out the limited run with -proxies")
	}
	if complete(all.samples, works, compared, rounds) {
		all.section = docsSection
	}
	all.section.publish(b, all.report())
	all.printTargets()
}

func (r *results) round(b *testing.B, round, cpu int) {
	shared := newRig(b, cpu)
	if slices.ContainsFunc(r.rows, func(w work) bool { return w.needsNginx }) {
		shared.startNginx(b)
	}
	// The runs under a memory limit and with small buffers are there to pass, not to be compared.
	chosen := slices.DeleteFunc(slices.Clone(r.contenders), func(c contender) bool { return (c == ourLimited || c == ourCramped) && round > 0 })
	proxies := shared.startAll(b, chosen)
	for i, w := range r.rows {
		for turn := range proxies {
			p := proxies[(turn+round+i)%len(proxies)]
			if p.cramped && !strings.HasPrefix(w.id, "up") {
				continue
			}
			s := p.measure(b, w)
			printSample(w, p, s)
			key := cell{w.id, p.contender}
			r.samples[key] = append(r.samples[key], s)
		}
	}
	for _, p := range proxies {
		p.wantDirect(b)
		r.peaks[p.contender] = append(r.peaks[p.contender], p.memory(b, "VmHWM"))
	}
}

func (p *proxy) measure(b *testing.B, w work) sample {
	wait := p.profile(b, w, runLength())
	defer wait()
	before, idle, began := p.cpuTime(b), idleTime(b, p.cpu), time.Now()
	s := w.run(p, b)
	if !p.stock && s.Errors > 0 {
		b.Errorf("%s: %s: %d requests failed or stalled", p.name, w.title, s.Errors)
	}
	s.unit = w.unit
	s.Others = 100 * (1 - (idleTime(b, p.cpu)-idle).Seconds()/time.Since(began).Seconds())
	if used := p.cpuTime(b) - before; s.Done > 0 && w.unit == gigabits {
		s.CPU = used.Seconds() / s.Done
	} else if s.Done > 0 {
		s.CPU = float64(used.Microseconds()) / s.Done
	}
	return s
}
