package bench

import (
	"errors"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/bench/link"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const ms = time.Millisecond

// quantum is the least time between two wake-ups by the clock. What falls due within it leaves
// together, as from a network card that coalesces interrupts. Nothing leaves early.
const quantum = 250 * time.Microsecond

// The wire's lanes. Down is towards the client, and all proxies share the direct lanes.
const (
	directDown = iota
	directUp
	relayDown
	relayUp
	laneCount
)

// wire is a router between the client on one side, and the proxies and the relay on the other. It
// stands in for netem, which many kernels lack, and which would lose a sender's whole batch at once.
type wire struct {
	addr, client, relay netip.Addr
	device              int
	epoch               time.Time
	stopped             atomic.Bool

	// mu guards what follows.
	mu    sync.Mutex
	lanes [laneCount]*lane
	// overdue sums how long after its time each of the written packets left.
	overdue time.Duration
	written int
}

func newWire(b *testing.B, l *lab.Lab, client *lab.Client) *wire {
	host := l.Pod(b).Host
	w := &wire{addr: wanAddr(b, host), client: wanAddr(b, client.Host), relay: wanAddr(b, l.Hub()), epoch: time.Now()}
	w.setDirect(link.Path{})
	w.setRelay(link.Path{})
	lab.Must(b, "make a TUN", host.Do(w.open))
	host.Sysctl(b, "ipv4/ip_forward", "1")
	host.Command(b, "ip", "link", "set", "wire", "up", "txqueuelen", "10000")
	host.Command(b, "ip", "route", "add", "default", "dev", "wire", "table", "9")
	host.Command(b, "ip", "rule", "add", "iif", "wan", "table", "9")

	done := make(chan error, 1)
	go func() { done <- w.run() }()
	b.Cleanup(func() {
		w.stopped.Store(true)
		lab.Must(b, "run the wire", errors.Join(<-done, unix.Close(w.device)))
	})
	return w
}

func (w *wire) open() error {
	request, err := unix.NewIfreq("wire")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	w.device, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return errors.Join(unix.IoctlIfreq(w.device, unix.TUNSETIFF, request),
		unix.IoctlSetInt(w.device, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_USO4|unix.TUN_F_USO6))
}

// setDirect replaces the path to the proxies. It loses what is on the way, and clears the counts.
func (w *wire) setDirect(path link.Path) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lanes[directDown], w.lanes[directUp] = newLane(path), newLane(path)
	w.overdue, w.written = 0, 0
}

// setRelay is setDirect for the path to the relay.
func (w *wire) setRelay(path link.Path) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lanes[relayDown], w.lanes[relayUp] = newLane(path), newLane(path)
}

// traffic is what the wire has carried towards the client.
type traffic struct {
	direct, relayed link.Counts
	// overdue is the wire's own mean error. It grows when the client's core is full.
	overdue time.Duration
}

func (w *wire) traffic() traffic {
	w.mu.Lock()
	defer w.mu.Unlock()
	return traffic{
		direct:  w.lanes[directDown].link.Counts(),
		relayed: w.lanes[relayDown].link.Counts(),
		overdue: w.overdue / time.Duration(max(w.written, 1)),
	}
}

// run has a thread of its own and sleeps in ppoll, since Go's timers are only good to a millisecond.
func (w *wire) run() error {
	runtime.LockOSThread() // for good, so that the thread's priority ends with it
	// A short time slice lets the thread interrupt the client. A real-time policy would too, but the
	// Go runtime may then spin, waiting for a thread that cannot run.
	priority := &unix.SchedAttr{Policy: unix.SCHED_NORMAL, Nice: -20, Runtime: uint64(100 * time.Microsecond)}
	err := errors.Join(unix.SchedSetAttr(0, priority, 0), unix.Prctl(unix.PR_SET_TIMERSLACK, 1, 0, 0, 0))
	if err != nil {
		return err
	}
	buf := make([]byte, 1<<17)
	readable := []unix.PollFd{{Fd: int32(w.device), Events: unix.POLLIN}}
	for !w.stopped.Load() {
		w.mu.Lock()
		w.read(buf)
		next := w.write()
		w.mu.Unlock()
		const stopCheck = 50 * ms
		timeout := unix.NsecToTimespec(int64(min(max(next-time.Since(w.epoch), quantum), stopCheck)))
		_, err := unix.Ppoll(readable, &timeout, nil)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
	}
	return nil
}

// read takes a bounded number of packets, so that a flood does not hold up those that are due.
func (w *wire) read(buf []byte) {
	for range 64 {
		n, err := unix.Read(w.device, buf)
		if err != nil {
			return
		}
		ip := header.IPv4(buf[virtioLen:n])
		if header.IPVersion(ip) == header.IPv4Version {
			w.laneFor(ip).accept(time.Since(w.epoch), buf[:n])
		}
	}
}

func (w *wire) laneFor(ip header.IPv4) *lane {
	from, to := netip.AddrFrom4(ip.SourceAddress().As4()), netip.AddrFrom4(ip.DestinationAddress().As4())
	switch {
	case from == w.relay:
		return w.lanes[relayDown]
	case to == w.relay:
		return w.lanes[relayUp]
	case to == w.client:
		return w.lanes[directDown]
	default:
		return w.lanes[directUp]
	}
}

// write sends all that is due, and returns when the next packet will be.
func (w *wire) write() (next time.Duration) {
	now := time.Since(w.epoch)
	next = never
	for _, l := range w.lanes {
		for l.earliest().due() <= now {
			w.overdue += now - l.earliest().due()
			w.written++
			_, _ = unix.Write(w.device, l.release(now)) // one more loss
		}
		next = min(next, l.earliest().due())
	}
	return next
}
