package dataplane

import (
	"bytes"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
)

const (
	testRTT = 10 * time.Millisecond
	stuck   = 2*testRTT + resendSlack
	// firstSeq makes the sequence numbers wrap.
	firstSeq = 1<<32 - 3*bulkMSS
)

// exchange plays both the stack and a client to a resender, on synctest's clock. Offsets
// count from the first byte of stream.
type exchange struct {
	*resender
	t            *testing.T
	node, client netip.AddrPort
	stream       []byte
	stamp        string
}

func onFakeClock(t *testing.T, name string, test func(*exchange)) {
	for _, hosts := range [][2]netip.Addr{{node4, client4}, {node6, client6}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				x := &exchange{newResender(newLink()), t, netip.AddrPortFrom(hosts[0], 80), netip.AddrPortFrom(hosts[1], 1234), randomBytes(100 * bulkMSS), "AAAA"}
				test(x)
				if time.Sleep(2 * lossMemory); x.busy.Load() || x.kept != 0 {
					t.Errorf("long afterwards, %d paths and %d bytes are still followed", len(x.paths), x.kept)
				}
			})
		})
	}
}

func (x *exchange) outgoing(from, to int, flags header.TCPFlags) segment {
	return segment{src: x.node, dst: x.client, seq: firstSeq + uint32(from), flags: header.TCPFlagAck | flags,
		options: "\x01\x01\x08\x0a" + x.stamp + "BBBB", payload: x.stream[from:to]}
}

func (x *exchange) send(from, to int, flags header.TCPFlags) {
	pkt := gsoPacket(x.outgoing(from, to, flags), bulkMSS, 700)
	x.sent(pkt)
	pkt.DecRef()
}

func (x *exchange) ack(upTo int, flags header.TCPFlags, sacked ...header.SACKBlock) {
	options := make([]byte, 12*len(sacked))
	header.EncodeSACKBlocks(sacked, options)
	p := parseIP(segment{src: x.client, dst: x.node, ack: firstSeq + uint32(upTo), flags: header.TCPFlagAck | flags, options: string(options)}.encode()[wireOffset:])
	x.received(p, reportsGap(p.transport()))
}

// lose makes the path lossy, and leaves all before 2*bulkMSS acknowledged.
func (x *exchange) lose() {
	x.ack(0, 0, header.SACKBlock{Start: firstSeq + 10, End: firstSeq + 20})
	x.send(0, 2*bulkMSS, 0)
	time.Sleep(testRTT)
	x.ack(2*bulkMSS, 0)
}

func (x *exchange) wantSilence(d time.Duration) {
	x.t.Helper()
	time.Sleep(d)
	if synctest.Wait(); len(x.link.out) > 0 {
		x.t.Fatalf("%d segments were sent again within %v", len(x.link.out), d)
	}
}

// wantResend expects nothing until after, and then the segments of some bytes.
func (x *exchange) wantResend(after time.Duration, from, to int) {
	x.t.Helper()
	if after > 0 {
		x.wantSilence(after - time.Nanosecond)
		time.Sleep(time.Nanosecond)
	}
	for synctest.Wait(); from < to; from += bulkMSS {
		if len(x.link.out) == 0 {
			x.t.Fatalf("the bytes from %d were not sent again after %v", from, after)
		}
		if got := (<-x.link.out).Data().AsRange().ToSlice(); !bytes.Equal(got, x.outgoing(from, min(from+bulkMSS, to), header.TCPFlagPsh).encode()[wireOffset:]) {
			x.t.Fatalf("what was sent again is not the bytes from %d under the latest headers: %x", from, got)
		}
	}
	x.wantSilence(0)
}

// resentWithin lets time pass, and counts the segments that were sent again.
func (x *exchange) resentWithin(d time.Duration) (count int) {
	time.Sleep(d)
	for synctest.Wait(); len(x.link.out) > 0; count++ {
		(<-x.link.out).DecRef()
	}
	return count
}

func TestResender(t *testing.T) {
	const mss = bulkMSS
	onFakeClock(t, "a clean path is left alone", func(x *exchange) {
		x.ack(100, 0, header.SACKBlock{Start: firstSeq, End: firstSeq + 20}) // a duplicate is no gap
		x.send(100, 5*mss, 0)
		x.wantSilence(time.Second)
	})
	onFakeClock(t, "a lost tail", func(x *exchange) {
		x.lose()
		x.send(2*mss, 5*mss+7, 0)
		x.ack(4*mss, 0)
		x.stamp = "CCCC"
		x.send(0, 0, 0)
		x.wantResend(stuck, 4*mss, 5*mss)
		x.ack(5*mss, 0)
		x.wantResend(0, 5*mss, 5*mss+7)
		x.ack(5*mss+7, 0)
		x.wantSilence(time.Second)
	})
	onFakeClock(t, "the stack's own retransmission gets its time", func(x *exchange) {
		x.lose()
		x.send(2*mss, 9*mss, 0)
		x.wantSilence(testRTT)
		x.send(2*mss, 3*mss, 0)
		x.wantResend(stuck, 2*mss, 3*mss)
	})
	onFakeClock(t, "a small answer may be acknowledged late", func(x *exchange) {
		x.lose()
		x.send(2*mss, 2*mss+100, 0)
		x.wantSilence(40*time.Millisecond + testRTT)
		x.ack(2*mss+100, 0)
		x.send(2*mss+100, 2*mss+200, 0)
		x.wantResend(stuck+lateAck, 2*mss+100, 2*mss+200)
	})
	onFakeClock(t, "a large loss is shown to the stack", func(x *exchange) {
		x.lose()
		x.send(2*mss, 50*mss, 0)
		x.wantResend(stuck, 2*mss, 3*mss)
		x.ack(3*mss, 0)
		x.wantResend(0, 47*mss, 50*mss)
	})
	onFakeClock(t, "a dead path is given up", func(x *exchange) {
		x.lose()
		x.send(2*mss, 50*mss, 0)
		for i := range mostResends {
			x.wantResend(stuck<<i, 2*mss, 3*mss)
		}
		total := mostResends + x.resentWithin(time.Second)
		for range 10 { // the stack's timeouts
			x.send(2*mss, 3*mss, 0)
			total += x.resentWithin(5 * time.Second)
		}
		if total != mostBackoff {
			x.t.Errorf("%d segments were sent again", total)
		}
	})
	for _, size := range []int{100, 2 * mss} {
		onFakeClock(t, "a path that grows longer is learnt", func(x *exchange) {
			x.lose()
			needless := 0
			for at := 2 * mss; at < 2*mss+40*size; at += size {
				x.send(at, at+size, 0)
				needless += x.resentWithin(16 * testRTT)
				x.ack(at+size, 0)
			}
			if needless > mostResends {
				x.t.Errorf("%d segments of %d bytes were sent again", needless, size)
			}
		})
	}
	onFakeClock(t, "a path that has healed", func(x *exchange) {
		x.lose()
		x.wantSilence(lossMemory)
		x.send(2*mss, 5*mss, 0)
		x.wantSilence(time.Second)
	})
	for name, end := range map[string]func(*exchange){
		"our reset":          func(x *exchange) { x.send(0, 0, header.TCPFlagRst) },
		"the client's reset": func(x *exchange) { x.ack(0, header.TCPFlagRst) },
		"a new connection":   func(x *exchange) { x.send(0, 0, header.TCPFlagSyn) },
		"closing":            func(x *exchange) { x.close(); x.lose() },
	} {
		onFakeClock(t, "nothing follows "+name, func(x *exchange) {
			x.lose()
			x.send(2*mss, 5*mss, 0)
			end(x)
			x.wantSilence(time.Second)
		})
	}
	onFakeClock(t, "the tables are bounded", func(x *exchange) {
		x.lose()
		const size = 50 * mss
		for i := range 2 * mostKept / size {
			s := x.outgoing(0, size, 0)
			s.seq += uint32(i * size)
			x.sent(gsoPacket(s, mss, size))
		}
		first := tuple{x.client, x.node}
		for range mostLossyPaths + 10 {
			x.client = netip.AddrPortFrom(x.client.Addr().Next(), 1)
			x.ack(0, 0, header.SACKBlock{Start: firstSeq + 10, End: firstSeq + 20})
		}
		x.mu.Lock()
		defer x.mu.Unlock()
		if kept := size * len(x.paths[first.src.Addr()].flights[first].packets); kept > mostKept || kept < mostKept/2 || len(x.paths) != mostLossyPaths {
			x.t.Errorf("%d bytes and %d paths are followed", kept, len(x.paths))
		}
	})
}

// The stack's timer is out of reach here. The first loss needs noteAck, and the others the resender.
func TestLossNeedsNoTimeout(t *testing.T) {
	w := newWire(t)
	check(t, w.client.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPSACKEnabled(true))))
	check(t, w.engine.stack.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPMaxRTOOption(time.Hour))))
	check(t, w.engine.stack.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPMinRTOOption(time.Hour))))
	client, server := w.connect()
	say(t, server, client, "this replaces the first timeout, of one second")
	var mu sync.Mutex
	toLose := map[string]bool{"the middle": true, "the tail": true}
	inLongTail := 0
	w.setDrop(func(p ipPacket) bool {
		mu.Lock()
		defer mu.Unlock()
		if bytes.Contains(p.data, []byte("long long")) && inLongTail < 5 {
			inLongTail++
			return true
		}
		for mark, lose := range toLose {
			if lose && bytes.Contains(p.data, []byte(mark)) {
				toLose[mark] = false
				return true
			}
		}
		return false
	})
	say(t, server, client, "the middle"+string(randomBytes(8*bulkMSS)))
	say(t, server, client, "the tail")
	say(t, server, client, string(randomBytes(200*bulkMSS))) // for the window to grow again
	say(t, server, client, strings.Repeat("long ", 1100))
	mu.Lock()
	defer mu.Unlock()
	if timeouts := w.engine.stack.Stats().TCP.Timeouts.Value(); timeouts > 0 || toLose["the middle"] || toLose["the tail"] {
		t.Errorf("the stack timed out %d times; still to lose: %v", timeouts, toLose)
	}
}
