package bench

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// unmeasured stands for a figure whose proxy did not run. In arithmetic that is NaN.
const unmeasured = "–"

func median(values []float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}

// percentile is by nearest rank.
func percentile(values []float64, percent int) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	return slices.Sorted(slices.Values(values))[(len(values)*percent+99)/100-1]
}

// ratio is the median of each round's own.
func ratio(ours, theirs []float64) float64 {
	var each []float64
	for i := range min(len(ours), len(theirs)) {
		each = append(each, ours[i]/theirs[i])
	}
	return median(each)
}

// number keeps three significant digits.
func number(v float64) string {
	if math.IsNaN(v) {
		return unmeasured
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(v, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

func withRange(values []float64) string {
	if len(values) < 2 {
		return number(median(values))
	}
	return fmt.Sprintf("%s (%s–%s)", number(median(values)), number(slices.Min(values)), number(slices.Max(values)))
}

func bold(ratio float64) string {
	if math.IsNaN(ratio) {
		return unmeasured
	}
	return fmt.Sprintf("**%.2f**", ratio)
}

// table is in Markdown.
type table struct{ strings.Builder }

func newTable(headings ...string) *table {
	t := new(table)
	t.add(headings...)
	t.add(slices.Repeat([]string{"---"}, len(headings))...)
	return t
}

func (t *table) add(cells ...string) { fmt.Fprintf(t, "| %s |\n", strings.Join(cells, " | ")) }

// targets sets figures beside what they should be. It leaves out those that were not measured.
type targets struct{ rows [][]string }

func (t *targets) atLeast(what string, got, limit float64, unit string) {
	t.add(what, "at least ", got, limit, unit, got >= limit)
}

func (t *targets) atMost(what string, got, limit float64, unit string) {
	t.add(what, "at most ", got, limit, unit, got <= limit)
}

func (t *targets) add(what, bound string, got, limit float64, unit string, met bool) {
	if math.IsNaN(got) || math.IsNaN(limit) {
		return
	}
	verdict := "**no**"
	if met {
		verdict = "yes"
	}
	t.rows = append(t.rows, []string{what, bound + number(limit) + unit, number(got) + unit, verdict})
}

// print is for whoever runs the benchmark. The docs have no targets.
func (t *targets) print() {
	if len(t.rows) == 0 {
		return
	}
	out := newTable("What", "Target", "Measured", "Met")
	for _, cells := range t.rows {
		out.add(cells...)
	}
	fmt.Println(out)
}

func TestTargetsJudgeOnlyWhatWasMeasured(t *testing.T) {
	var got targets
	got.atLeast("fast", ratio([]float64{9, 30, 1}, []float64{10, 10, 10}), 0.9, "x")
	got.atLeast("slow", 0.89, 0.9, "x")
	got.atMost("long", 61, 60, " ms")
	got.atMost("without a reference", 1, 2*median(nil), " ms")
	want := [][]string{
		{"fast", "at least 0.9x", "0.9x", "yes"},
		{"slow", "at least 0.9x", "0.89x", "**no**"},
		{"long", "at most 60 ms", "61 ms", "**no**"},
	}
	if !slices.EqualFunc(got.rows, want, slices.Equal) {
		t.Errorf("the rows are %q, want %q", got.rows, want)
	}
}
