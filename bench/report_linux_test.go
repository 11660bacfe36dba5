package bench

import (
	"fmt"
	"math"
	"strings"
)

// results are those of BenchmarkCompare.
type results struct {
	outcome[work, sample]
	beforeFlood, peaks map[contender][]float64
}

var compared = []contender{stockUserspace, ourUserspace, stockKernel, ourKernel}

func rate(s sample) float64 { return s.Rate }

func (r results) report() string {
	return r.rates() + "\n" + r.costs() + r.limited() + r.cramped() + "\n" + r.targets()
}

func (r results) rates() string {
	headings := []string{
		"Work", "Stock userspace", "Userspace", "Ratio", "Stock kernel", "Kernel", "Ratio", "Userspace to stock kernel",
	}
	if *baselineDir != "" {
		headings = append(headings, baseline.title, "Userspace to baseline")
	}
	t := newTable(headings...)
	comparison := func(title string, of func(contender) []float64) {
		su, ou, sk, ok := of(stockUserspace), of(ourUserspace), of(stockKernel), of(ourKernel)
		cells := []string{
			title, withRange(su), withRange(ou), bold(ratio(ou, su)),
			withRange(sk), withRange(ok), bold(ratio(ok, sk)), bold(ratio(ou, sk)),
		}
		if *baselineDir != "" {
			cells = append(cells, withRange(of(baseline)), bold(ratio(ou, of(baseline))))
		}
		t.add(cells...)
	}
	for _, w := range r.rows {
		comparison(fmt.Sprintf("%s, %s", w.title, w.unit), func(c contender) []float64 { return r.column(w, c, rate) })
	}
	comparison("Peak RSS before the UDP flood, MB", func(c contender) []float64 { return r.beforeFlood[c] })
	comparison("Peak RSS over all of it, MB", func(c contender) []float64 { return r.peaks[c] })
	return t.String()
}

func (r results) costs() string {
	t := newTable("Work", "Stock userspace", "Userspace", "Stock kernel", "Kernel", "Other core")
	for _, w := range r.rows {
		cells := []string{w.title}
		for _, c := range compared {
			cells = append(cells, r.cost(w, c))
		}
		others := median(r.column(w, ourUserspace, func(s sample) float64 { return s.Others }))
		t.add(append(cells, number(math.Round(others))+"%")...)
	}
	return "The proxy's CPU, in seconds for a GB or µs for a request; then p50 and p99 in ms; " +
		"then the failures of all rounds.\n" +
		"The last column is how busy the core of the client and backend was, beside the userspace engine.\n\n" + t.String()
}

func (r results) cost(w work, c contender) string {
	var parts []string
	if cpu := median(r.column(w, c, func(s sample) float64 { return s.CPU })); cpu > 0 {
		parts = append(parts, number(cpu))
	}
	if p50 := median(r.column(w, c, func(s sample) float64 { return s.P50 })); p50 > 0 {
		parts = append(parts, number(p50)+" / "+number(median(r.column(w, c, func(s sample) float64 { return s.P99 }))))
	}
	failed := 0
	for _, s := range r.samples[cell{w.id, c}] {
		failed += s.Errors
	}
	if failed > 0 {
		parts = append(parts, fmt.Sprint(failed, " failed"))
	}
	return strings.Join(parts, "; ")
}

func (r results) limited() string {
	peaks := r.peaks[ourLimited]
	if len(peaks) == 0 {
		return ""
	}
	var shares []float64
	for _, w := range r.rows {
		shares = append(shares, median(r.column(w, ourLimited, rate))/median(r.column(w, ourUserspace, rate)))
	}
	return fmt.Sprintf("\nOne round of the userspace engine under a 256 MiB memory limit peaked at %s MB. "+
		"Its rates were %s of those above.\n", number(peaks[0]), withRange(shares))
}

func (r results) cramped() string {
	var list strings.Builder
	for _, w := range r.rows {
		if rates := r.column(w, ourCramped, rate); len(rates) > 0 {
			fmt.Fprintf(&list, "- %s: %s %s, or %s of the userspace engine's above.\n",
				w.title, withRange(rates), w.unit, bold(ratio(rates, r.column(w, ourUserspace, rate))))
		}
	}
	if list.Len() == 0 {
		return ""
	}
	return "\nWith the socket buffers that the usual `net.core.rmem_max` of 208 KiB allows an unprivileged pod:\n\n" +
		list.String()
}

func (r results) targets() string {
	var t targets
	for _, w := range r.rows {
		ours := r.column(w, ourUserspace, rate)
		if w.id == "down1" {
			t.atLeast(w.title+", to stock kernel's", ratio(ours, r.column(w, stockKernel, rate)), 0.95, "x")
		}
		t.atLeast(w.title+", to the baseline's", ratio(ours, r.column(w, baseline, rate)), 1, "x")
	}
	return t.String()
}

func (r results) chart() chart {
	bars := chart{contenders: compared}
	for _, w := range r.rows {
		bars.add(w.title, " "+string(w.unit), func(c contender) []float64 { return r.column(w, c, rate) })
	}
	return bars
}
