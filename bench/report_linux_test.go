package bench

import (
	"fmt"
	"math"
	"slices"
	"testing"
)

// results are those of BenchmarkCompare.
type results struct {
	outcome[work, sample]
	peaks map[contender][]float64
}

var compared = []contender{stockUserspace, stockKernel, ourUserspace, ourKernel}

func rate(s sample) float64 { return s.Rate }
func cost(s sample) float64 { return s.CPU }

const rateAndCostHeading = "Rate; CPU, in s for a GB or µs for each"

// rateAndCost describes the rounds of one row and one proxy.
func rateAndCost(rounds []sample) string {
	var rates, costs []float64
	failed := 0
	for _, s := range rounds {
		rates, costs = append(rates, s.Rate), append(costs, s.CPU)
		failed += s.Errors
	}
	if math.IsNaN(median(rates)) {
		return unmeasured
	}
	text := withRange(rates)
	if median(costs) > 0 {
		text += "; " + number(median(costs))
	}
	if failed > 0 {
		text += fmt.Sprintf("; %d failed", failed)
	}
	return text
}

func (r results) lead(w work, c contender) float64 {
	return ratio(r.column(w, c, rate), r.column(w, stockKernel, rate))
}

func (r results) report() string {
	shown := slices.DeleteFunc(slices.Clone(r.contenders), func(c contender) bool { return c.title == "" })
	headings, peaks := []string{rateAndCostHeading}, []string{"Peak memory, MB"}
	for _, c := range shown {
		headings, peaks = append(headings, c.title), append(peaks, withRange(r.peaks[c]))
	}
	t := newTable(append(headings, "Each engine to stock kernel")...)
	for _, w := range r.rows {
		cells := []string{fmt.Sprintf("%s, %s", w.title, w.unit)}
		for _, c := range shown {
			cells = append(cells, rateAndCost(r.samples[cell{w.id, c}]))
		}
		t.add(append(cells, bold(r.lead(w, ourUserspace))+", "+bold(r.lead(w, ourKernel)))...)
	}
	t.add(append(peaks, "")...)
	return t.String()
}

func (r results) printTargets() {
	var t targets
	for _, w := range r.rows {
		ours := r.column(w, ourUserspace, rate)
		t.atLeast(w.title+", to stock kernel's", r.lead(w, ourUserspace), 1, "x")
		t.atLeast(w.title+", the kernel engine's to stock kernel's", r.lead(w, ourKernel), 1, "x")
		if w.unit == gigabits {
			t.atMost(w.title+": CPU, to stock kernel's", ratio(r.column(w, ourUserspace, cost), r.column(w, stockKernel, cost)), 0.8, "x")
		}
		t.atLeast(w.title+", to the baseline's", ratio(ours, r.column(w, baseline, rate)), 1, "x")
	}
	t.print()
	for _, c := range []contender{ourLimited, ourCramped} {
		fmt.Printf("%s peaked at %s MB.\n", c.name, withRange(r.peaks[c]))
	}
}

// compareTwo runs and publishes a series of works, whose contenders are a peer and then ours.
func compareTwo(b *testing.B, s series[work, sample]) {
	s.rounds = leastRounds
	s.measure = func(b *testing.B, p *proxy, w work) sample { return p.measure(b, w) }
	o := s.run(b)
	out := newTable(slices.Concat([]string{rateAndCostHeading}, o.titles(), []string{"Ratio"})...)
	var goals targets
	for _, w := range o.rows {
		cells := []string{fmt.Sprintf("%s, %s", w.title, w.unit)}
		for _, c := range o.contenders {
			cells = append(cells, rateAndCost(o.samples[cell{w.id, c}]))
		}
		lead := ratio(o.column(w, s.contenders[1], rate), o.column(w, s.contenders[0], rate))
		out.add(append(cells, bold(lead))...)
		goals.atLeast(w.title, lead, 1, "x")
	}
	o.section.publish(b, out.String())
	goals.print()
}
