package bench

import (
	"encoding/binary"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/lab"
)

// impairment is what a path does to each datagram, in each direction.
type impairment struct {
	loss          float64
	delay, jitter time.Duration
}

// wire is a router that loses and delays datagrams, and never reorders them. It stands in
// for netem, which many kernels lack, and which would lose a sender's whole batch at once.
type wire struct {
	host *lab.Host
	now  atomic.Pointer[impairment]
}

// A packet of the TUN starts with a virtio header, and may be a batch of datagrams.
const (
	virtioLen, gsoTypeAt, gsoSizeAt = 10, 1, 4
	payloadAt                       = virtioLen + header.IPv4MinimumSize + header.UDPMinimumSize
)

type delayed struct {
	packet []byte
	due    time.Time
}

func newWire(b *testing.B, l *lab.Lab) *wire {
	w := &wire{host: l.Pod(b).Host}
	w.now.Store(new(impairment))
	var fd int
	lab.Must(b, "make a TUN", w.host.Do(func() (err error) {
		request, _ := unix.NewIfreq("wire")
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
		if fd, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
			err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
		}
		if err == nil {
			err = unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_USO4|unix.TUN_F_USO6)
		}
		return err
	}))
	w.host.Sysctl(b, "ipv4/ip_forward", "1")
	sh(b, asRoot(b, w.host), "ip link set wire up txqueuelen 10000 && ip route add default dev wire table 9 && ip rule add iif wan table 9")

	device, queue := os.NewFile(uintptr(fd), "wire"), make(chan delayed, 1<<16)
	var running sync.WaitGroup
	running.Go(func() { w.read(device, queue) })
	running.Go(func() {
		for d := range queue {
			time.Sleep(time.Until(d.due))
			_, _ = device.Write(d.packet) // one more loss
		}
	})
	b.Cleanup(func() {
		lab.Must(b, "close the wire", device.Close())
		running.Wait()
	})
	return w
}

func (w *wire) read(device *os.File, queue chan<- delayed) {
	defer close(queue)
	for buf := make([]byte, 1<<17); ; {
		n, err := device.Read(buf)
		if err != nil {
			return
		}
		now := w.now.Load()
		due := time.Now().Add(now.delay - now.jitter + rand.N(2*now.jitter+1))
		for _, packet := range survivors(buf[:n], now.loss) {
			queue <- delayed{packet, due}
		}
	}
}

// survivors cuts a batch around the datagrams that are lost.
func survivors(packet []byte, loss float64) (out [][]byte) {
	if packet[gsoTypeAt] != unix.VIRTIO_NET_HDR_GSO_UDP_L4 {
		if rand.Float64() < loss {
			return nil
		}
		return [][]byte{slices.Clone(packet)}
	}
	size, from := int(binary.NativeEndian.Uint16(packet[gsoSizeAt:])), payloadAt
	for at := payloadAt; from < len(packet); at += size {
		if at < len(packet) && rand.Float64() >= loss {
			continue
		}
		if at > from {
			out = append(out, rebatch(slices.Concat(packet[:payloadAt], packet[from:min(at, len(packet))]), size))
		}
		from = at + size
	}
	return out
}

func rebatch(packet []byte, size int) []byte {
	if len(packet)-payloadAt <= size {
		packet[gsoTypeAt] = unix.VIRTIO_NET_HDR_GSO_NONE
	}
	ip := header.IPv4(packet[virtioLen:])
	ip.SetTotalLength(uint16(len(ip)))
	ip.SetChecksum(0)
	ip.SetChecksum(^ip.CalculateChecksum())
	udp := header.UDP(ip.Payload())
	udp.SetLength(uint16(len(udp)))
	udp.SetChecksum(header.PseudoHeaderChecksum(header.UDPProtocolNumber, ip.SourceAddress(), ip.DestinationAddress(), udp.Length()))
	return packet
}

// over runs do with the path between the client and p on the wire.
func (p *proxy) over(b *testing.B, path impairment, do func()) {
	b.Helper()
	route := func(verb string) {
		via := wanAddr(b, p.wire.host)
		sh(b, p.client.Container, "ip route %s %s via %s", verb, wanAddr(b, p.pod.Host), via)
		sh(b, asRoot(b, p.pod.Host), "ip route %s %s via %s", verb, wanAddr(b, p.client.Host), via)
	}
	p.wire.now.Store(&path)
	route("add")
	do()
	route("del")
}

func TestWireLosesDatagramsOneByOne(t *testing.T) {
	const size, count, batches = 100, 50, 2000
	packet := make([]byte, payloadAt+size*count)
	packet[gsoTypeAt] = unix.VIRTIO_NET_HDR_GSO_UDP_L4
	binary.NativeEndian.PutUint16(packet[gsoSizeAt:], size)
	header.IPv4(packet[virtioLen:]).Encode(&header.IPv4Fields{})
	for _, c := range []struct{ loss, least, most float64 }{{0, 0, 0}, {0.01, 0.007, 0.013}, {1, 1, 1}} {
		kept := 0
		for range batches {
			for _, run := range survivors(packet, c.loss) {
				kept += (len(run) - payloadAt) / size
			}
		}
		if lost := 1 - float64(kept)/(count*batches); lost < c.least || lost > c.most {
			t.Errorf("asked to lose %v, it lost %v", c.loss, lost)
		}
	}
}
