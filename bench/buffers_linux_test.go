package bench

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// usualSocketBuffer is net.core.rmem_max and wmem_max on most distributions.
const usualSocketBuffer = 212992

// shrinkSockets gives the proxy's UDP sockets what a small rmem_max and wmem_max would
// have. Those sysctls belong to the whole machine.
func (p *proxy) shrinkSockets(b *testing.B) {
	b.Helper()
	process, err := unix.PidfdOpen(p.process.PID(), 0)
	lab.Must(b, "open the proxy", err)
	defer func() { lab.Must(b, "close the proxy", unix.Close(process)) }()
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.process.PID()))
	lab.Must(b, "list its files", err)
	shrunk := 0
	for _, entry := range entries {
		number, _ := strconv.Atoi(entry.Name())
		fd, err := unix.PidfdGetfd(process, number, 0)
		if err != nil {
			continue // it has been closed
		}
		if protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL); protocol == unix.IPPROTO_UDP {
			shrunk++
			err = errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, usualSocketBuffer),
				unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, usualSocketBuffer))
		}
		lab.Must(b, "shrink a socket", errors.Join(err, unix.Close(fd)))
	}
	if shrunk == 0 {
		b.Fatal("the proxy has no UDP socket")
	}
}
