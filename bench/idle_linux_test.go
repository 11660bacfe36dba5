package bench

import (
	"fmt"
	"io"
	"net/netip"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// BenchmarkIdleFlows opens connections that each carry one request and then idle.
func BenchmarkIdleFlows(b *testing.B) {
	if !matches(*onlyRows, "idle") {
		b.Skip("-rows does not match idle")
	}
	cpu := proxyCPU(b)
	for _, c := range chosenContenders(b, []contender{stockUserspace, ourUserspace, ourKernel}) {
		for _, count := range []int{1000, 10000} {
			b.Run(fmt.Sprint(c.name, "/", count), func(b *testing.B) {
				r := newRig(b, cpu)
				r.startNginx(b)
				p := r.startAll(b, []contender{c})[0]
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
