package bench

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

type cell struct {
	work  string
	proxy contender
}

type results struct {
	samples            map[cell][]sample
	beforeFlood, peaks map[contender][]float64
}

var compared = []contender{stockUserspace, ourUserspace, stockKernel, ourKernel}

func median(values []float64) float64 {
	if len(values) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}

func (r results) column(w work, c contender, field func(sample) float64) (values []float64) {
	for _, s := range r.samples[cell{w.id, c}] {
		values = append(values, field(s))
	}
	return values
}

func rate(s sample) float64 { return s.Rate }

// number keeps three significant digits.
func number(v float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(v, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

func spread(values []float64) string {
	if len(values) < 2 {
		return number(median(values))
	}
	return fmt.Sprintf("%s (%s–%s)", number(median(values)), number(slices.Min(values)), number(slices.Max(values)))
}

// ratio is the median of each round's own.
func ratio(ours, theirs []float64) string {
	var each []float64
	for i := range min(len(ours), len(theirs)) {
		each = append(each, ours[i]/theirs[i])
	}
	return fmt.Sprintf("**%.2f**", median(each))
}

func (r results) tables() string {
	var b strings.Builder
	row := func(cells ...string) { fmt.Fprintf(&b, "| %s |\n", strings.Join(cells, " | ")) }
	comparison := func(title string, of func(contender) []float64) {
		su, ou, sk, ok := of(stockUserspace), of(ourUserspace), of(stockKernel), of(ourKernel)
		row(title, spread(su), spread(ou), ratio(ou, su), spread(sk), spread(ok), ratio(ok, sk), ratio(ou, sk))
	}
	run := slices.DeleteFunc(slices.Clone(works), func(w work) bool { return !matches(*onlyWork, w.id) })
	row("Work", "Stock userspace", "Userspace", "Ratio", "Stock kernel", "Kernel", "Ratio", "Userspace to stock kernel")
	row(slices.Repeat([]string{"---"}, 8)...)
	for _, w := range run {
		comparison(fmt.Sprintf("%s, %s", w.title, w.unit), func(c contender) []float64 { return r.column(w, c, rate) })
	}
	comparison("Peak RSS before the UDP flood, MB", func(c contender) []float64 { return r.beforeFlood[c] })
	comparison("Peak RSS over all of it, MB", func(c contender) []float64 { return r.peaks[c] })

	b.WriteString("\nThe proxy's CPU, in seconds for a GB or µs for a request; then p50 and p99 in ms; then the failures of all rounds.\n" +
		"The last column is how busy the core of the client and backend was, beside the userspace engine.\n\n")
	row("Work", "Stock userspace", "Userspace", "Stock kernel", "Kernel", "Other core")
	row(slices.Repeat([]string{"---"}, 6)...)
	for _, w := range run {
		cells := []string{w.title}
		for _, c := range compared {
			cells = append(cells, r.costs(w, c))
		}
		row(append(cells, fmt.Sprintf("%.0f%%", median(r.column(w, ourUserspace, func(s sample) float64 { return s.Others }))))...)
	}
	if peaks := r.peaks[ourLimited]; len(peaks) > 0 {
		var shares []float64
		for _, w := range run {
			shares = append(shares, median(r.column(w, ourLimited, rate))/median(r.column(w, ourUserspace, rate)))
		}
		fmt.Fprintf(&b, "\nOne round of the userspace engine under a 256 MiB memory limit peaked at %s MB. Its rates were %s of those above.\n",
			number(peaks[0]), spread(shares))
	}
	if len(r.peaks[ourCramped]) > 0 {
		b.WriteString("\nWith the socket buffers that the usual `net.core.rmem_max` of 208 KiB allows an unprivileged pod:\n\n")
		for _, w := range run {
			if rates := r.column(w, ourCramped, rate); len(rates) > 0 {
				fmt.Fprintf(&b, "- %s: %s %s, or %s of the userspace engine's above.\n", w.title, spread(rates), w.unit, ratio(rates, r.column(w, ourUserspace, rate)))
			}
		}
	}
	return b.String()
}

func (r results) costs(w work, c contender) string {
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

// chart scales each work to its fastest proxy.
func (r results) chart() string {
	const left, width, bar, gap, top = 290, 380, 11, 14, 44
	colours := []string{"#b8bfc7", "#0b6bcb", "#6b7480", "#0a9470"}
	var b strings.Builder
	height := top + len(works)*(len(compared)*bar+gap)
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" width="740" height="%d" font-family="sans-serif" font-size="12">`+"\n", height)
	b.WriteString(`<rect width="100%" height="100%" fill="white"/>` + "\n")
	for i, name := range []string{"Stock userspace", "tsappliance userspace", "Stock kernel", "tsappliance kernel"} {
		fmt.Fprintf(&b, `<rect x="%d" y="12" width="12" height="12" fill="%s"/><text x="%d" y="23">%s</text>`+"\n", 40+170*i, colours[i], 58+170*i, name)
	}
	y := top
	for _, w := range works {
		var rates []float64
		for _, c := range compared {
			rates = append(rates, median(r.column(w, c, rate)))
		}
		fmt.Fprintf(&b, `<text x="%d" y="%d" text-anchor="end">%s, %s</text>`+"\n", left-8, y+2*bar+4, w.title, w.unit)
		for i, v := range rates {
			length := int(width * v / slices.Max(rates))
			fmt.Fprintf(&b, `<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/><text x="%d" y="%d" font-size="10">%s</text>`+"\n",
				left, y, length, bar-1, colours[i], left+length+4, y+bar-2, number(v))
			y += bar
		}
		y += gap
	}
	return b.String() + "</svg>\n"
}

// publish replaces what lies between two marks in performance.md.
func (r results) publish(dir string) error {
	const begin, end = "<!-- make bench -->\n", "<!-- end -->"
	path := filepath.Join(dir, "performance.md")
	page, err := os.ReadFile(path)
	before, rest, _ := strings.Cut(string(page), begin)
	_, after, found := strings.Cut(rest, end)
	if !found {
		return errors.Join(err, fmt.Errorf("%s lacks the marks %q and %q", path, begin, end))
	}
	return errors.Join(os.WriteFile(path, []byte(before+begin+r.tables()+end+after), 0o644),
		os.WriteFile(filepath.Join(dir, "performance.svg"), []byte(r.chart()), 0o644))
}
