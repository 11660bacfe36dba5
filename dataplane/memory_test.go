package dataplane

import (
	"bytes"
	"io"
	"net"
	"sync/atomic"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

func TestSmallWritesCostTheirBytes(t *testing.T) {
	x := newExchange(t, client4, linuxSYN)
	x.ack.SetWindowSize(0)
	x.acknowledge(ourFirst)
	held := 0
	for n := 1; n > 0; held += n {
		var err error
		n, err = x.out.offer(make([]byte, 16))
		must(t, err)
	}
	if held == 0 || held > pageSize || x.out.allowance.Size() != pageSize {
		t.Errorf("for a client that is not reading, %d bytes are held in %d", held, x.out.allowance.Size())
	}
}

func TestWindowsShrinkBeforeFlowsAreRefused(t *testing.T) {
	memory := limit.NewBudget(64 << 20)
	w := newWireWithin(t, memory)
	w.expose(forward(exposure.TCP, 80, serve(t, echo)))
	first := w.dial(80)
	last, flows := first, 1
	for ; flows < 1000; flows++ {
		c, err := w.tryDial(client4, 80)
		if err != nil {
			break
		}
		last = c
		say(t, c, c, "open")
	}
	if w.refused(labelTCP, refusedMemory) != 1 || memory.Used() > memory.Size() {
		t.Fatalf("after %d flows, %d of %d bytes are in use and none was refused for it", flows, memory.Used(), memory.Size())
	}
	if wide, narrow := w.sendHalf(first).offeredWindow(), w.sendHalf(last).offeredWindow(); narrow > wide/4 {
		t.Errorf("the first was offered %d bytes, and the last %d", wide, narrow)
	}
	payload := randomBytes(1 << 20)
	go func() { _, _ = last.Write(payload) }()
	say(t, io.Discard, last, string(payload))
}

func TestAnIdleConnectionGivesItsWindowBack(t *testing.T) {
	t.Parallel()
	w := newWire(t)
	var paused atomic.Bool
	resumed := make(chan struct{})
	var received bytes.Buffer
	done := make(chan struct{})
	w.expose(forward(exposure.TCP, 80, serve(t, func(c *net.TCPConn) {
		defer close(done)
		for err := error(nil); err == nil; {
			if paused.Load() {
				<-resumed
			}
			_, err = io.CopyN(&received, c, 4<<10)
		}
	})))
	client := w.dial(80)
	h := w.sendHalf(client)
	widest := func() int {
		h.mu.Lock()
		defer h.mu.Unlock()
		return h.acks.widest
	}
	var sent bytes.Buffer
	send := func(size int) error {
		_, err := io.MultiWriter(client, &sent).Write(randomBytes(size))
		return err
	}
	// A long round trip makes it grow however busy the machine is.
	eventually(t, "the window grows", func() bool {
		h.mu.Lock()
		h.stamps.rtt, h.stamps.measured = readerDelay*10, clock()
		h.mu.Unlock()
		must(t, send(256<<10))
		return widest() > usualReceiveBuffer
	})
	eventually(t, "the window shrinks", func() bool { return widest() == usualReceiveBuffer/2 })

	// The client may still use the window that it was offered, and loses nothing by it.
	paused.Store(true)
	written := make(chan error)
	go func() { written <- send(8 << 20) }()
	eventually(t, "the window closes", func() bool { return h.offeredWindow() == 0 })
	close(resumed)
	must(t, <-written)
	must(t, client.CloseWrite())
	<-done
	if !bytes.Equal(received.Bytes(), sent.Bytes()) {
		t.Errorf("%d of %d bytes arrived", received.Len(), sent.Len())
	}
}

// With less room than what waits beyond a gap, the stack would drop the segment that fills it.
func TestAGapCountsWithoutSACK(t *testing.T) {
	x := newExchange(t, client4, "")
	beyond := segment{
		src: x.out.src, dst: x.out.dst, seq: clientFirst + 1000, ack: ourFirst, flags: header.TCPFlagAck, payload: []byte("x"),
	}
	_, _ = x.device.Write([][]byte{beyond.encode()}, wireOffset)
	_, before := x.out.uploadPath()
	x.fromStack(clock(), segment{seq: ourFirst, ack: clientFirst + 1001})
	if _, after := x.out.uploadPath(); !before || after {
		t.Errorf("a gap was seen before its repair: %t, and after: %t", before, after)
	}
}

func TestASleeperGivesWayToAnyoneShortOfMemory(t *testing.T) {
	t.Parallel()
	memory := limit.NewBudget(256 << 20)
	w := newWireWithin(t, memory, sleepy)
	first, _ := w.connect()
	second, _ := w.connect()
	w.putToSleep(first, second)
	rest := memory.Open(0, 0)
	defer rest.Close()
	rest.Set(int(memory.Size()))
	var charge limit.Charge
	if !memory.Admit(&charge, limit.Owner{}, limit.Ender(func() {}), relayedFlowCost) {
		t.Fatal("it was refused")
	}
	charge.Release()
	if left := w.engine.silence.count(); left != 1 {
		t.Errorf("%d of the two are left", left)
	}
}
