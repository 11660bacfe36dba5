package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

type cell struct {
	row   string
	proxy contender
}

// series is a benchmark in which contenders take turns at rows, and each run gives an S.
type series[R row, S fmt.Stringer] struct {
	// section names its part of performance.md, if it has one.
	section    string
	rows       []R
	contenders []contender
	rounds     int
	// prepare, if set, runs in each round before the contenders start.
	prepare func(*testing.B, *rig)
	measure func(*testing.B, *proxy, R) S
}

// outcome holds a sample of each round, for the rows and contenders that the flags chose.
type outcome[R row, S any] struct {
	rows       []R
	contenders []contender
	samples    map[cell][]S
	// section is nil unless the outcome is complete, and so fit for the docs.
	section *section
}

// run starts every proxy afresh for each round. Within a round they take turns at each row, so that
// a slow spell of the machine's is shared.
func (s series[R, S]) run(b *testing.B) outcome[R, S] {
	o := outcome[R, S]{rows: chosenRows(b, s.rows), contenders: chosenContenders(b, s.contenders)}
	o.samples = map[cell][]S{}
	docsSection := findSection(b, s.section)
	cpu := proxyCPU(b)
	for round := range roundsOr(s.rounds) {
		b.Run(fmt.Sprint("round", round+1), func(b *testing.B) {
			r := newRig(b, cpu)
			if s.prepare != nil {
				s.prepare(b, r)
			}
			proxies := r.startAll(b, o.contenders)
			for i, row := range o.rows {
				for turn := range proxies {
					p := proxies[(turn+round+i)%len(proxies)]
					sample := s.measure(b, p, row)
					printSample(row, p, sample)
					key := cell{row.rowID(), p.contender}
					o.samples[key] = append(o.samples[key], sample)
				}
			}
		})
	}
	if len(o.samples) == 0 {
		b.Skip("no round ran")
	}
	if complete(o.samples, s.rows, s.contenders, roundsOr(s.rounds)) {
		o.section = docsSection
	}
	return o
}

func complete[R row, S any](samples map[cell][]S, rows []R, contenders []contender, rounds int) bool {
	for _, r := range rows {
		if slices.ContainsFunc(contenders, func(c contender) bool { return len(samples[cell{r.rowID(), c}]) < rounds }) {
			return false
		}
	}
	return true
}

func printSample(r row, p *proxy, sample fmt.Stringer) {
	fmt.Printf("%-12s %-18s %s\n", r.rowID(), p.name, sample)
}

// column returns one figure of each round.
func (o outcome[R, S]) column(r R, c contender, figure func(S) float64) (values []float64) {
	for _, s := range o.samples[cell{r.rowID(), c}] {
		values = append(values, figure(s))
	}
	return values
}

// titles returns a heading for each contender.
func (o outcome[R, S]) titles() (titles []string) {
	for _, c := range o.contenders {
		titles = append(titles, c.title)
	}
	return titles
}

// profile records the proxy's CPU for length, if -profiles asks for it and the proxy is ours.
func (p *proxy) profile(b *testing.B, r row, length time.Duration) (wait func()) {
	if *profiles == "" || p.stock {
		return func() {}
	}
	lab.Must(b, "make the directory for profiles", os.MkdirAll(*profiles, 0o755))
	done := make(chan error, 1)
	go func() {
		url := fmt.Sprintf("http://127.0.0.1:9002/debug/pprof/profile?seconds=%.0f", min(length, lab.Patience*9/10).Seconds())
		_, body, err := p.pod.Get(b.Context(), url)
		if err == nil {
			err = os.WriteFile(filepath.Join(*profiles, p.name+"-"+r.rowID()+".pprof"), []byte(body), 0o644)
		}
		done <- err
	}()
	return func() { lab.Must(b, "profile", <-done) }
}
