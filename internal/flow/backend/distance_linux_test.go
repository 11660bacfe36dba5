package backend

import (
	"bytes"
	"net"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// mirror is an address that leads back to the host, after a delay.
var mirror = netip.MustParseAddr("10.9.0.2")

// newDistantHost returns a host whose connections to mirror have that round trip.
func newDistantHost(t testing.TB, rtt time.Duration) *lab.Host {
	h := lab.NewHost(t, "distant")
	var device *os.File
	lab.Need(t, "a TUN device", h.Do(func() error {
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		request, _ := unix.NewIfreq("mirror") // fails only for a long name
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
		device = os.NewFile(uintptr(fd), "mirror")
		return err
	}))
	h.Command(t, "ip", "link", "set", "mirror", "up", "txqueuelen", "10000")
	h.AddAddr(t, "mirror", netip.MustParsePrefix("10.9.0.1/24"))
	type packet struct {
		due   time.Time
		bytes []byte
	}
	line := make(chan packet, 20000)
	var running sync.WaitGroup
	running.Go(func() {
		defer close(line)
		for buf := make([]byte, 2000); ; {
			n, err := device.Read(buf)
			if err != nil {
				return
			}
			p := bytes.Clone(buf[:n])
			copy(p[12:16], buf[16:20]) // swapping the addresses leaves the checksums right
			copy(p[16:20], buf[12:16])
			line <- packet{time.Now().Add(rtt / 2), p}
		}
	})
	running.Go(func() {
		for p := range line {
			time.Sleep(time.Until(p.due))
			_, _ = device.Write(p.bytes) // TCP repairs a loss
		}
	})
	t.Cleanup(func() {
		must(t, device.Close())
		running.Wait()
	})
	return h
}

// usualSettable is what the usual net.core.rmem_max and wmem_max allow. A test cannot set them.
const usualSettable = 2 * 208 << 10

func connectDistant(t testing.TB, h *lab.Host, memory *limit.Budget) (near *Conn, far net.Conn) {
	ln := h.ListenTCP(t, 0)
	must(t, h.Do(func() (err error) {
		d := &Dialer{Timeout: lab.Patience, Memory: memory}
		near, err = d.DialOne(t.Context(), netip.AddrPortFrom(mirror, uint16(ln.Addr().(*net.TCPAddr).Port)), 0, false)
		return err
	}))
	t.Cleanup(near.Reset)
	near.in.settable, near.out.settable = usualSettable, usualSettable
	return near, lab.Accept(t, ln)
}

func TestBuffersForADistantBackendGrowPastTheSettableSize(t *testing.T) {
	t.Parallel()
	needTuningControl(t)
	memory := crowdedBudget()
	near, far := connectDistant(t, newDistantHost(t, 40*time.Millisecond), memory)
	atStart := memory.Used()
	for d, move := range map[direction]func(){
		receiving: func() { transfer(t, far, near, 4<<20) },
		sending:   func() { transfer(t, near, far, 4<<20) },
	} {
		waitFor(t, "a buffer to grow", func() bool {
			move()
			return near.socket.bufferSize(d) > 2*usualSettable
		})
		if charged := memory.Used() - atStart; charged < usualSettable {
			t.Errorf("only %d more is charged", charged)
		}
		waitFor(t, "the charge to fall", func() bool { return memory.Used() == atStart })
	}
}

// BenchmarkDistant moves 64 MiB over a new connection with a round trip of 20 ms.
func BenchmarkDistant(b *testing.B) {
	const size = 64 << 20
	h := newDistantHost(b, 20*time.Millisecond)
	for _, c := range []struct {
		name string
		open func(*testing.B) (near, far net.Conn)
	}{
		{"kernel", func(b *testing.B) (near, far net.Conn) {
			ln := h.ListenTCP(b, 0)
			return h.Dial(b, "tcp", netip.AddrPortFrom(mirror, uint16(ln.Addr().(*net.TCPAddr).Port))), lab.Accept(b, ln)
		}},
		{"unlimited", func(b *testing.B) (near, far net.Conn) { return connectDistant(b, h, nil) }},
		{"crowded", func(b *testing.B) (near, far net.Conn) { return connectDistant(b, h, crowdedBudget()) }},
	} {
		for _, way := range []string{"download", "upload"} {
			b.Run(c.name+"/"+way, func(b *testing.B) {
				b.SetBytes(size)
				for b.Loop() {
					from, to := c.open(b)
					if way == "download" {
						from, to = to, from
					}
					transfer(b, from, to, size)
				}
			})
		}
	}
}
