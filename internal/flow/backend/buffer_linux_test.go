package backend

import (
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// connect returns both ends of a connection over loopback.
func connect(t testing.TB, d *Dialer) (*Conn, *net.TCPConn) {
	t.Helper()
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer ln.Close()
	d.Timeout = time.Minute
	near, err := d.DialTCP(t.Context(), []netip.AddrPort{netip.MustParseAddrPort(ln.Addr().String())})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(near.Reset)
	far, err := ln.AcceptTCP()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = far.Close() })
	return near, far
}

func waitFor(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

// crowdedBudget has so many flows that new buffers start at their floor.
func crowdedBudget() *limit.Budget {
	memory := limit.NewBudget(256 << 20)
	for range 1000 {
		memory.Admit(new(limit.Charge), limit.Owner{}, limit.Ender(func() {}), 28<<10)
	}
	return memory
}

// fill writes until conn takes no more.
func fill(conn net.Conn) {
	chunk := make([]byte, 60<<10)
	for {
		_ = conn.SetWriteDeadline(time.Now().Add(200 * time.Millisecond))
		if _, err := conn.Write(chunk); err != nil {
			_ = conn.SetWriteDeadline(time.Time{})
			return
		}
	}
}

func transfer(t testing.TB, to io.Writer, from io.Reader, size int) {
	t.Helper()
	sent := make(chan error, 1)
	go func() {
		var err error
		chunk := make([]byte, 64<<10)
		for left := size; left > 0 && err == nil; left -= len(chunk) {
			_, err = to.Write(chunk[:min(left, len(chunk))])
		}
		sent <- err
	}()
	sink := struct{ io.Writer }{io.Discard}
	if _, err := io.CopyBuffer(sink, io.LimitReader(from, int64(size)), make([]byte, 64<<10)); err != nil {
		t.Fatal(err)
	}
	if err := <-sent; err != nil {
		t.Fatal(err)
	}
}

func needTuningControl(t *testing.T) {
	if !canResumeTuning() {
		t.Skip("this kernel has no SO_BUF_LOCK")
	}
}

func TestStalledConnHoldsNoMoreThanItIsChargedFor(t *testing.T) {
	t.Parallel()
	needTuningControl(t)
	for name, before := range map[string]int{"from the start": 0, "after running fast": 64 << 20} {
		t.Run(name, func(t *testing.T) {
			memory := crowdedBudget()
			others := memory.Used()
			near, far := connect(t, &Dialer{Memory: memory})
			if got := memory.Used() - others; got != leastReceiveBuffer+leastSendBuffer {
				t.Errorf("a new connection is charged %d", got)
			}
			transfer(t, far, near, before)
			transfer(t, near, far, before)
			fill(far)
			fill(near)
			held := near.socket.queued(receiving) + near.socket.queued(sending)
			if charged := int(memory.Used() - others); held == 0 || held > charged+largestPacket*min(before, 1) {
				t.Errorf("the kernel holds %d bytes, and %d are charged", held, charged)
			}
			near.Reset()
			if got := memory.Used() - others; got != 0 {
				t.Errorf("%d bytes are charged after the close", got)
			}
		})
	}
}

func TestIdleConnGivesBackWhatItGrew(t *testing.T) {
	t.Parallel()
	needTuningControl(t)
	memory := crowdedBudget()
	near, far := connect(t, &Dialer{Memory: memory})
	atStart := memory.Used()
	for range 2 { // the second round shows that a buffer that has shrunk does not hold up the sender
		waitFor(t, "both buffers to grow", func() bool {
			transfer(t, far, near, 4<<20)
			transfer(t, near, far, 4<<20)
			return min(near.socket.bufferSize(receiving), near.socket.bufferSize(sending)) >= usualBuffer/2
		})
		waitFor(t, "the charge to fall", func() bool { return memory.Used() == atStart })
		if got := near.socket.bufferSize(receiving) + near.socket.bufferSize(sending); got != leastReceiveBuffer+leastSendBuffer {
			t.Errorf("the idle buffers have %d bytes", got)
		}
	}
}

func TestNotingAllocatesNothing(t *testing.T) {
	near, _ := connect(t, &Dialer{})
	one := []byte{1}
	allocs := testing.AllocsPerRun(1000, func() {
		near.NoteRead(1000)
		near.NoteWritten(1000)
		_, _ = near.Write(one)
	})
	if allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

// BenchmarkLoopback compares a Conn with a socket that the kernel tunes.
func BenchmarkLoopback(b *testing.B) {
	plain := func(b *testing.B) (near, far net.Conn) {
		ln, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			b.Fatal(err)
		}
		defer ln.Close()
		if near, err = net.Dial("tcp", ln.Addr().String()); err != nil {
			b.Fatal(err)
		}
		if far, err = ln.Accept(); err != nil {
			b.Fatal(err)
		}
		b.Cleanup(func() { _, _ = near.Close(), far.Close() })
		return near, far
	}
	for _, c := range []struct {
		name string
		open func(*testing.B) (near, far net.Conn)
	}{
		{"kernel", plain},
		{"unlimited", func(b *testing.B) (near, far net.Conn) { return connect(b, &Dialer{}) }},
		{"crowded", func(b *testing.B) (near, far net.Conn) { return connect(b, &Dialer{Memory: crowdedBudget()}) }},
	} {
		const unit = 1 << 20
		b.Run(c.name+"/download", func(b *testing.B) {
			near, far := c.open(b)
			b.SetBytes(unit)
			transfer(b, far, near, b.N*unit)
		})
		b.Run(c.name+"/upload", func(b *testing.B) {
			near, far := c.open(b)
			b.SetBytes(unit)
			transfer(b, near, far, b.N*unit)
		})
	}
}
