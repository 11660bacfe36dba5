package bench

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

var (
	stockSidecar = contender{name: "stock-sidecar", title: "Stock", stock: true, kernel: true, sidecar: true}
	ourSidecar   = contender{name: "sidecar", title: "tsappliance", kernel: true, sidecar: true}
)

func (p *proxy) serveInPod(b *testing.B) {
	p.pod.ServeTCP(b, netip.AddrPortFrom(netip.IPv4Unspecified(), echoPort), echo)
	p.pod.ServeTCP(b, netip.AddrPortFrom(netip.IPv4Unspecified(), sourcePort), source)
}

func (p *proxy) startOurSidecar(b *testing.B) {
	p.pod.Env = append(p.pod.Env, "TS_USERSPACE=false", "TMPDIR="+lab.StateDir,
		"TS_STATE_DIR="+lab.StateDir, "TS_CONTROL_URL="+p.Tailnet.URL, "TS_HOSTNAME="+p.pod.Name)
	p.process = p.pod.Shell(b, fmt.Sprintf("exec taskset -c %d tsappliance", p.cpu))
}

func (p *proxy) downloadFromPod(b *testing.B) sample {
	read, err := p.download(p.dialSource(b), runLength())
	lab.Must(b, "download through "+p.name, err)
	gigabitsEachSecond := read.rate() / 1e3
	return sample{Rate: gigabitsEachSecond, Done: gigabitsEachSecond * runLength().Seconds() / 8}
}

// BenchmarkSidecar calls a program that shares a pod with a TUN.
func BenchmarkSidecar(b *testing.B) {
	compareTwo(b, series[work, sample]{
		section: "sidecar", contenders: []contender{stockSidecar, ourSidecar},
		rows: []work{
			{"sidecardown", "TCP download", gigabits, false, (*proxy).downloadFromPod},
			{"sidecarecho", "One-byte round trips", requests, false, (*proxy).roundTrips},
		},
	})
}
