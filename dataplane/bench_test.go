package dataplane

import (
	"io"
	"net"
	"net/netip"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func BenchmarkDevice(b *testing.B) {
	b.Run("join", func(b *testing.B) {
		d, _ := recordedDevice(false)
		batch := bulkRun(client4, 128)
		b.SetBytes(128 * bulkMSS)
		b.ReportAllocs()
		for b.Loop() {
			_, _ = d.Write(batch, wireOffset)
		}
	})
	b.Run("send", func(b *testing.B) {
		x := newExchange(b, client4, linuxSYN)
		payload := randomBytes(40 * bulkMSS)
		b.SetBytes(int64(len(payload)))
		b.ReportAllocs()
		for b.Loop() {
			x.carry(payload)
		}
	})
}

// The ports on which each proxy under test offers the three backends.
const (
	sinkPort, sourcePort, echoPort = 1001, 1002, 1003
	chunkSize                      = 128 << 10
)

func benchBackends(b *testing.B) map[uint16]netip.AddrPort {
	return map[uint16]netip.AddrPort{
		sinkPort: serve(b, func(c *net.TCPConn) {
			for buf, err := make([]byte, chunkSize), error(nil); err == nil; {
				_, err = c.Read(buf)
			}
		}),
		sourcePort: serve(b, func(c *net.TCPConn) {
			for buf, err := make([]byte, chunkSize), error(nil); err == nil; {
				_, err = c.Write(buf)
			}
		}),
		echoPort: serve(b, func(c *net.TCPConn) {
			for buf, err := make([]byte, 1), error(nil); err == nil; {
				if _, err = c.Read(buf); err == nil {
					_, err = c.Write(buf)
				}
			}
		}),
	}
}

func forwardsTo(backends map[uint16]netip.AddrPort) (forwards []forwarded) {
	for port, backend := range backends {
		forwards = append(forwards, forward(exposure.TCP, port, backend))
	}
	return forwards
}

func (w *wire) dialPort(port uint16) (net.Conn, error) { return w.tryDial(client4, port) }

// benchProxy measures one proxy. meter starts counting its costs, and returns
// the function that reports them.
func benchProxy(b *testing.B, dial func(port uint16) (net.Conn, error), meter func(*testing.B) (report func())) {
	run := func(name string, port uint16, bytes int, step func(net.Conn, []byte) error) {
		b.Run(name, func(b *testing.B) {
			c, err := dial(port)
			must(b, err)
			defer c.Close()
			buf := make([]byte, max(bytes, 1))
			b.SetBytes(int64(bytes))
			defer meter(b)()
			for b.Loop() {
				must(b, step(c, buf))
			}
		})
	}
	roundTrip := func(c net.Conn, buf []byte) error {
		if _, err := c.Write(buf); err != nil {
			return err
		}
		_, err := io.ReadFull(c, buf)
		return err
	}
	run("upload", sinkPort, chunkSize, func(c net.Conn, buf []byte) error { _, err := c.Write(buf); return err })
	run("download", sourcePort, chunkSize, func(c net.Conn, buf []byte) error { _, err := io.ReadFull(c, buf); return err })
	run("roundtrip", echoPort, 0, roundTrip)
	b.Run("connect", func(b *testing.B) {
		buf := make([]byte, 1)
		defer meter(b)()
		for b.Loop() {
			c, err := dial(echoPort)
			must(b, err)
			must(b, roundTrip(c, buf))
			must(b, c.Close())
		}
		b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "conns/s")
	})
}

// BenchmarkRelay has real gVisor connections, and no WireGuard. Its figures
// include the client's stack and the backend.
func BenchmarkRelay(b *testing.B) {
	w := newWire(b)
	w.expose(forwardsTo(benchBackends(b))...)
	benchProxy(b, w.dialPort, func(b *testing.B) func() { return b.ReportAllocs })
}
