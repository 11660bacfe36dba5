package bench

import (
	"cmp"
	"flag"
	"regexp"
	"slices"
	"testing"
	"time"
)

var (
	roundsFlag  = flag.Int("rounds", 0, "how many times to run each row; 0 leaves it to each benchmark")
	seconds     = flag.Int("seconds", 2, "how long a run on the clean link lasts; other runs last a multiple of it")
	onlyRows    = flag.String("rows", ".*", "run only the rows with these IDs, a regular expression")
	onlyProxies = flag.String("proxies", ".*", "run only these proxies, a regular expression")
	baselineDir = flag.String("baseline", "", "also run the tsappliance in this directory, with its userspace engine")
	docs        = flag.String("docs", "", "write the tables and the charts into this directory's performance.md")
	profiles    = flag.String("profiles", "", "write a CPU profile of each of our runs to this directory")
)

func matches(pattern, name string) bool {
	return regexp.MustCompile("^(" + pattern + ")$").MatchString(name)
}

func roundsOr(usual int) int { return cmp.Or(*roundsFlag, usual) }

func runLength() time.Duration { return time.Duration(*seconds) * time.Second }

// row is a line of a table, with the ID by which -rows chooses it.
type row interface{ rowID() string }

// chosenRows skips the benchmark if -rows leaves it nothing.
func chosenRows[R row](b *testing.B, all []R) []R {
	b.Helper()
	rows := slices.DeleteFunc(slices.Clone(all), func(r R) bool { return !matches(*onlyRows, r.rowID()) })
	if len(rows) == 0 {
		b.Skip("-rows matches none of its rows")
	}
	return rows
}

// chosenContenders applies -proxies and -baseline, and skips the benchmark if nothing is left.
func chosenContenders(b *testing.B, all []contender) []contender {
	b.Helper()
	chosen := slices.DeleteFunc(slices.Clone(all), func(c contender) bool { return !matches(*onlyProxies, c.name) })
	if *baselineDir != "" {
		chosen = append(chosen, baseline)
	}
	if len(chosen) == 0 {
		b.Skip("-proxies matches none of its proxies")
	}
	return chosen
}
