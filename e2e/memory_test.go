//go:build linux

package e2e

import (
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const (
	podMemory = 256 << 20

	// The backend floods on one port and reads nothing on the other. webOffset leads to them through HTTP.
	floodPort, deafPort, webOffset = 7001, 7002, 1000
)

// stallSite opens flows whose readers never read.
type stallSite struct {
	*site
	a *lab.Appliance
	// message is what each write holds, and written counts what the senders' kernels took.
	message []byte
	written atomic.Int64
	senders sync.WaitGroup
}

// newStallSite does not run beside other tests, which would starve its thousands of flows.
func newStallSite(t *testing.T, e lab.Engine, messageSize int) *stallSite {
	t.Helper()
	l := lab.New(t, tailnet.Options{})
	s := &stallSite{site: &site{Lab: l, client: l.Client(t), pod: l.PodFor(t, e), backend: l.Backend(t)}}
	s.message = make([]byte, messageSize)
	t.Cleanup(s.senders.Wait)
	for _, h := range []*lab.Host{s.client.Host, s.backend} {
		h.Sysctl(t, "ipv4/tcp_rmem", "4096 16384 16384")
		h.Sysctl(t, "ipv4/tcp_wmem", "4096 16384 65536")
	}
	serveEcho(t, s.backend, 7)
	s.backend.ServeTCP(t, everywhere(floodPort), func(conn net.Conn) {
		_, _ = conn.Read(make([]byte, 4096)) // the request; a failure shows in the flood
		s.flood(conn, "HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n")
	})
	s.backend.ServeTCP(t, everywhere(deafPort), func(net.Conn) { <-t.Context().Done() })
	return s
}

func (s *stallSite) args() []string {
	args := []string{"--dnat", s.backend.IPv4.String(), "--max-flows", "20000", "--max-flows-per-peer", "20000"}
	for _, port := range []uint16{floodPort, deafPort} {
		args = append(args, "--http", fmt.Sprintf("%d=http://%s", port+webOffset, at(s.backend.IPv4, port)))
	}
	return args
}

func (s *stallSite) flood(conn net.Conn, head string) {
	_, err := io.WriteString(conn, head)
	for err == nil {
		var n int
		n, err = conn.Write(s.message)
		s.written.Add(int64(n))
	}
}

// stall opens a download or an upload, as port says, and returns why it could not.
func (s *stallSite) stall(t *testing.T, port uint16) error {
	conn, err := s.client.DialContext(t.Context(), "tcp", at(s.a.Node4, port).String())
	if err != nil {
		return err
	}
	t.Cleanup(func() {
		_ = conn.(*net.TCPConn).SetLinger(0) // or the kernel would keep its queue after the test
		_ = conn.Close()
	})
	if port == floodPort || port == floodPort+webOffset {
		_, err = io.WriteString(conn, "GET / HTTP/1.1\r\nHost: "+s.pod.Name+"\r\n\r\n")
		return err
	}
	s.senders.Go(func() { s.flood(conn, "POST / HTTP/1.1\r\nHost: "+s.pod.Name+"\r\nContent-Length: 1000000000\r\n\r\n") })
	return nil
}

// waitStalled waits for a second in which the senders write next to nothing, and calls each meanwhile.
func (s *stallSite) waitStalled(t *testing.T, each func()) {
	t.Helper()
	last, since := s.written.Load(), time.Now()
	lab.WaitWithin(t, 2*lab.Patience, "the flows to stall", func() error {
		each()
		if now := s.written.Load(); now > last+last/1000 {
			last, since = now, time.Now()
		}
		if time.Since(since) < time.Second {
			return fmt.Errorf("%d bytes are written, and more keep going", last)
		}
		return nil
	})
}

func (s *stallSite) refusedForMemory(t *testing.T) float64 {
	return s.a.Metric(t, "tsappliance_refused_total", "reason=memory_limit") +
		s.a.Metric(t, "tsappliance_http_refused_total", "reason=memory_limit")
}

// fillPod stalls pairs of flows, one each way, which must all be admitted, and then more until one is refused.
func fillPod(t *testing.T, e lab.Engine, offset uint16, pairs int) {
	s := newStallSite(t, e, 16<<10)
	s.a = s.pod.RunLimited(t, podMemory, s.args()...)
	s.client.Reach(t, s.a)
	live, text := openEcho(t, s.client, "tcp", at(s.a.Node4, 7)), string(lab.Random(8<<10))
	peak := 0
	check := func() {
		t.Helper()
		if s.a.Exited() {
			t.Fatalf("the appliance died, with %d", s.a.Wait(t))
		}
		lab.Must(t, "set a deadline", live.SetDeadline(time.Now().Add(lab.Patience)))
		for range 8 {
			pass(t, live, live, text)
		}
		resident, sockets := s.a.ResidentMemory(t), s.pod.SocketMemory(t)
		if peak = max(peak, resident+sockets); peak > podMemory {
			t.Fatalf("the process holds %d MiB and its sockets %d MiB", resident>>20, sockets>>20)
		}
	}
	report := func(pairs int) {
		used := int(s.a.Metric(t, "tsappliance_memory_budget_used_bytes"))
		t.Logf("%d flows: %d MiB resident, %d MiB in sockets, %d MiB at the peak, %d MiB charged",
			2*pairs, s.a.ResidentMemory(t)>>20, s.pod.SocketMemory(t)>>20, peak>>20, used>>20)
	}
	const batch, mostPairs = 100, 5000
	for opened := batch; s.refusedForMemory(t) == 0; opened += batch {
		for range batch {
			for _, port := range []uint16{floodPort, deafPort} {
				if err := s.stall(t, port+offset); err != nil && opened <= pairs {
					report(opened)
					t.Fatalf("one of the first %d flows: %v", 2*opened, err)
				}
			}
		}
		check()
		if opened == pairs {
			s.waitStalled(t, check)
			report(opened)
		}
		if refused := s.refusedForMemory(t); refused > 0 {
			s.waitStalled(t, check)
			report(opened)
			if opened <= pairs {
				t.Fatalf("%v of the first %d flows were refused", refused, 2*opened)
			}
		} else if opened >= mostPairs {
			t.Fatalf("none of %d flows was refused", 2*opened)
		}
	}
}

func TestStalledFlowsFitTheMemoryLimit(t *testing.T) {
	t.Run("relay", func(t *testing.T) { fillPod(t, lab.Userspace, 0, 2000) })
	t.Run("HTTP", func(t *testing.T) { fillPod(t, lab.Userspace, webOffset, 300) })
	t.Run("HTTP in the kernel engine", func(t *testing.T) { fillPod(t, lab.NFTables, webOffset, 200) })
}

func TestStalledDownloadsHoldLittleInSockets(t *testing.T) {
	const flows, mostEach = 200, 256 << 10
	s := newStallSite(t, lab.Userspace, 64<<10)
	// The kernel would tune our buffers up for a client that takes a few megabytes first.
	s.client.Sysctl(t, "ipv4/tcp_rmem", "4096 1048576 1048576")
	s.a = s.run(t, s.args()...)
	for range flows {
		lab.Must(t, "open a download", s.stall(t, floodPort))
	}
	s.waitStalled(t, func() {})
	held := s.pod.SocketMemory(t)
	t.Logf("%d KiB for each flow", held/flows>>10)
	if held == 0 || held > flows*mostEach {
		t.Errorf("the sockets hold %d KiB for each flow, want at most %d", held/flows>>10, mostEach>>10)
	}
}

func TestSmallMessagesToAStalledClient(t *testing.T) {
	// The rest is for the flow itself: its goroutines, its copy buffer and its state.
	const flows, mostEach = 20, (256 + 128) << 10
	s := newStallSite(t, lab.Userspace, 16)
	s.pod.Env = append(s.pod.Env, "GOGC=5") // so that the heap holds little garbage
	s.a = s.run(t, s.args()...)
	ln := s.backend.ListenTCP(t, 9)
	var servers []net.Conn
	for range flows {
		s.client.Dial(t, "tcp", at(s.a.Node4, 9))
		servers = append(servers, lab.Accept(t, ln))
	}
	// The target of the collector follows the live heap alone.
	heap := func() int { return int(s.a.Metric(t, "go_memstats_next_gc_bytes")) }
	before := heap()
	// Each message is sent alone, until the appliance holds many more than a buffer's worth of segments.
	for range 6000 {
		for _, server := range servers {
			_, err := server.Write(s.message)
			lab.Must(t, "send a message", err)
		}
		time.Sleep(200 * time.Microsecond)
	}
	each := (heap() - before) / flows
	t.Logf("%d KiB for each flow", each>>10)
	if each > mostEach {
		t.Errorf("each flow holds %d KiB, want at most %d", each>>10, mostEach>>10)
	}
}
