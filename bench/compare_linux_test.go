package bench

import (
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/lab"
)

var (
	rounds   = flag.Int("rounds", 5, "how many times to run everything")
	seconds  = flag.Int("seconds", 3, "how long each run lasts")
	onlyWork = flag.String("rows", ".*", "run only the work with these IDs, a regular expression")
	only     = flag.String("proxies", ".*", "run only these proxies, a regular expression")
	docs     = flag.String("docs", "", "write the tables and the chart into this directory's performance.md")
	profiles = flag.String("profiles", "", "write a CPU profile of each of our runs to this directory")
)

func matches(pattern, name string) bool {
	return regexp.MustCompile("^(" + pattern + ")$").MatchString(name)
}

// BenchmarkCompare starts every proxy afresh for each round. Within a round they take
// turns at each work, so that a slow spell of the machine's is shared.
func BenchmarkCompare(b *testing.B) {
	cpu := proxyCPU(b)
	all := results{samples: map[cell][]sample{}, beforeFlood: map[contender][]float64{}, peaks: map[contender][]float64{}}
	for round := range *rounds {
		b.Run(fmt.Sprint("round", round+1), func(b *testing.B) { all.round(b, round, cpu) })
	}
	fmt.Println(all.tables())
	if *docs != "" && len(all.peaks[ourUserspace]) < *rounds {
		b.Error("a round was skipped, so the docs are left alone; without a version 1 memory cgroup, leave out the limited run with -proxies")
	} else if *docs != "" && !b.Failed() {
		lab.Must(b, "write the docs", all.publish(*docs))
	}
}

func (all *results) round(b *testing.B, round, cpu int) {
	r := newRig(b)
	// The run under a memory limit is there to pass, not to be compared.
	chosen := slices.DeleteFunc(slices.Clone(contenders), func(c contender) bool { return !matches(*only, c.name) || c == ourLimited && round > 0 })
	proxies := map[contender]*proxy{}
	for i, c := range chosen {
		proxies[c] = r.start(b, c, i, cpu)
	}
	for c, p := range proxies {
		if p.confirm(b); c.cramped {
			p.shrinkSockets(b)
		}
	}
	for i, w := range works {
		for c, p := range proxies {
			if w.id == flood {
				all.beforeFlood[c] = append(all.beforeFlood[c], p.memory(b, "VmHWM"))
			}
		}
		for turn := 0; turn < len(chosen) && matches(*onlyWork, w.id); turn++ {
			c := chosen[(turn+round+i)%len(chosen)]
			if c.cramped && !strings.HasPrefix(w.id, "up") {
				continue
			}
			s := proxies[c].measure(b, c, w, cpu)
			all.samples[cell{w.id, c}] = append(all.samples[cell{w.id, c}], s)
			if !c.stock && s.Errors > 0 {
				b.Errorf("%s: %s: %d requests failed or stalled", c.name, w.title, s.Errors)
			}
		}
	}
	for c, p := range proxies {
		p.wantDirect(b)
		all.peaks[c] = append(all.peaks[c], p.memory(b, "VmHWM"))
	}
}

func (p *proxy) measure(b *testing.B, c contender, w work, cpu int) sample {
	if *profiles != "" && !c.stock {
		defer p.profile(b, filepath.Join(*profiles, c.name+"-"+w.id+".pprof"))()
	}
	before, idle, began := p.cpuTime(b), idleTime(b, cpu), time.Now()
	s := w.run(p, b)
	s.Others = 100 * (1 - (idleTime(b, cpu)-idle).Seconds()/time.Since(began).Seconds())
	if used := p.cpuTime(b) - before; s.Done > 0 && w.unit == gigabits {
		s.CPU = used.Seconds() / s.Done
	} else if s.Done > 0 {
		s.CPU = float64(used.Microseconds()) / s.Done
	}
	return s
}

func (p *proxy) profile(b *testing.B, path string) (wait func()) {
	done := make(chan error, 1)
	go func() {
		_, body, err := p.pod.Get(b.Context(), fmt.Sprint("http://127.0.0.1:9002/debug/pprof/profile?seconds=", *seconds))
		if err == nil {
			err = os.WriteFile(path, []byte(body), 0o644)
		}
		done <- err
	}()
	return func() { lab.Must(b, "profile", <-done) }
}

// BenchmarkIdleFlows opens connections that each carry one request and then idle.
func BenchmarkIdleFlows(b *testing.B) {
	cpu := proxyCPU(b)
	for _, c := range []contender{stockUserspace, ourUserspace, ourKernel} {
		for _, count := range []int{1000, 10000} {
			b.Run(fmt.Sprint(c.name, "/", count), func(b *testing.B) {
				p := newRig(b).start(b, c, 0, cpu)
				p.confirm(b)
				idle, used, began := p.memory(b, "VmRSS"), p.cpuTime(b), time.Now()
				for range count {
					conn := p.client.Dial(b, "tcp", netip.AddrPortFrom(p.addr, rawWebPort))
					_, err := io.WriteString(conn, "GET /small HTTP/1.1\r\nHost: backend\r\n\r\n")
					if err == nil {
						_, err = io.ReadAtLeast(conn, make([]byte, 2<<10), 1<<10)
					}
					lab.Must(b, "make a request", err)
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(idle, "idle-MB")
				b.ReportMetric((p.memory(b, "VmRSS")-idle)*1e6/1024/float64(count), "KiB/flow")
				b.ReportMetric(float64(time.Since(began).Microseconds())/float64(count), "µs/flow")
				b.ReportMetric(float64((p.cpuTime(b)-used).Microseconds())/float64(count), "CPU-µs/flow")
			})
		}
	}
}
