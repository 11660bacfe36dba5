package bench

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/bench/link"
)

var (
	spreadSeed  = flag.Uint64("seed", 1, "the seed of BenchmarkSpread's paths")
	spreadCount = flag.Int("paths", 12, "how many paths BenchmarkSpread draws")
)

// drawPaths cuts each range into count equal parts, and gives every part to one path, so that even
// a few paths reach both ends of every range.
func drawPaths(seed uint64, count int) (rows []pathRow) {
	random := rand.New(rand.NewPCG(seed, 0))
	draw := func() (places []float64) {
		for _, part := range random.Perm(count) {
			places = append(places, (float64(part)+random.Float64())/float64(count))
		}
		return places
	}
	rates, roundTrips, queues, losses := draw(), draw(), draw(), draw()
	for i := range count {
		path := link.Path{Rate: math.Round(logScale(1, 1000, rates[i]))}
		roundTrip := math.Round(logScale(1, 300, roundTrips[i]))
		// A queue holds from a quarter to four round trips, but at least 16 packets and 2 ms.
		const leastBits = 16 * 1340 * 8
		queue := math.Ceil(max(roundTrip*logScale(0.25, 4, queues[i]), leastBits/path.Rate/1e3, 2))
		path.RoundTrip, path.Queue = time.Duration(roundTrip)*ms, time.Duration(queue)*ms
		const clean = 0.25 // the share of paths without loss
		if losses[i] > clean {
			path.Loss = logScale(0.0002, 0.05, (losses[i]-clean)/(1-clean))
		}
		rows = append(rows, pathRow{fmt.Sprint("spread", i+1), path})
	}
	return rows
}

// logScale returns least for a place of 0, and most for 1.
func logScale(least, most, place float64) float64 { return least * math.Pow(most/least, place) }

// BenchmarkSpread downloads over paths that nobody chose, to expose a sender that is tuned to a few.
func BenchmarkSpread(b *testing.B) {
	o := series[pathRow, pathSample]{
		rows: drawPaths(*spreadSeed, *spreadCount), rounds: 1, measure: measurePath,
		contenders: []contender{stockKernel, ourUserspace},
	}.run(b)
	text := pathRates(o) + "\n" + pathCosts(o)
	worst := o.rows[0]
	for _, r := range o.rows {
		if pathRatio(o, r) < pathRatio(o, worst) {
			worst = r
		}
	}
	if least := pathRatio(o, worst); !math.IsNaN(least) {
		text += fmt.Sprintf("\nThe worst ratio of %d paths from seed %d is %s, on %s.\n",
			len(o.rows), *spreadSeed, bold(least), worst.path)
	}
	o.section.publish(b, text)
}

func TestSpreadIsRepeatableAndReachesBothEnds(t *testing.T) {
	for seed := range uint64(50) {
		rows := drawPaths(seed, 12)
		if !slices.Equal(rows, drawPaths(seed, 12)) || slices.Equal(rows, drawPaths(seed+1, 12)) {
			t.Fatalf("seed %d does not decide the paths", seed)
		}
		var rates, roundTrips, losses []float64
		for _, r := range rows {
			rates = append(rates, r.path.Rate)
			roundTrips = append(roundTrips, float64(r.path.RoundTrip/ms))
			losses = append(losses, r.path.Loss)
		}
		wantRange := func(what string, values []float64, least, low, high, most float64) {
			from, to := slices.Min(values), slices.Max(values)
			if from < least || from > low || to < high || to > most {
				t.Errorf("seed %d: the %s range from %v to %v", seed, what, from, to)
			}
		}
		wantRange("rates", rates, 1, 2, 500, 1000)
		wantRange("round trips", roundTrips, 1, 2, 180, 300)
		wantRange("losses", losses, 0, 0, 0.025, 0.05)
	}
}
