package bench

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// contender is one of the things that are compared. Those in the kernel are root, and
// the others have no privilege.
type contender struct {
	// name is for -proxies, title for tables, and colour for charts.
	name, title, colour string
	stock, kernel       bool
	// sidecar has its backend in its own pod, behind a TUN. apiProxy serves nothing but the Kubernetes API.
	sidecar, apiProxy bool
	// cubic has a backend that sends with CUBIC, and not BBR.
	cubic bool
	// memoryLimit is in bytes.
	memoryLimit int
	// cramped has small socket buffers, and does only the uploads.
	cramped bool
	// server, if set, does the HTTP.
	server *webServer
	// firstWindow, if set, is the backend's initial congestion window, in segments.
	firstWindow int
	// nodes, if set, is how many objects get a node each. All but one are idle.
	nodes int
}

var (
	stockUserspace = contender{name: "stock-userspace", title: "Stock userspace", colour: "#b8bfc7", stock: true}
	stockKernel    = contender{
		name: "stock-kernel", title: "Stock kernel, BBR", colour: "#4a525c", stock: true, kernel: true,
	}
	stockCubic = contender{
		name: "stock-cubic", title: "Stock kernel, CUBIC", colour: "#858e99", stock: true, kernel: true, cubic: true,
	}
	stockTuned   = contender{name: "stock-tuned", title: "The same, with `initcwnd 100`", stock: true, kernel: true, firstWindow: 100}
	stockNginx   = contender{name: "nginx", title: "nginx", stock: true, kernel: true, server: nginxServer}
	stockHAProxy = contender{name: "haproxy", title: "HAProxy", stock: true, kernel: true, server: haproxyServer}
	ourUserspace = contender{name: "userspace", title: "tsappliance userspace", colour: "#0b6bcb"}
	ourKernel    = contender{name: "kernel", title: "tsappliance kernel", colour: "#0a9470", kernel: true}
	ourLimited   = contender{name: "userspace-256MiB", memoryLimit: 256 << 20}
	ourCramped   = contender{name: "userspace-small-buffers", cramped: true}
	baseline     = contender{name: "baseline", title: "Baseline", colour: "#c98a1b"}
)

// congestion names the congestion control of the backend's sockets to the contender.
func (c contender) congestion() string {
	if c.cubic {
		return "cubic"
	}
	return "bbr"
}

// programs returns the directory of the contender's programs.
func (c contender) programs(b *testing.B) string {
	b.Helper()
	switch {
	case c.stock:
		return lab.Stock(b)
	case c == baseline:
		dir, err := filepath.Abs(*baselineDir)
		lab.Must(b, "find the baseline", err)
		_, err = os.Stat(filepath.Join(dir, "tsappliance"))
		lab.Must(b, "find the baseline; -baseline takes the bin directory that `make build` fills", err)
		return dir
	default:
		return lab.Product(b)
	}
}
