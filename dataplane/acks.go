package dataplane

import (
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/flow/sender"
)

const (
	// ackDelay is an eighth of the least that Linux waits.
	ackDelay = 5 * time.Millisecond
	// mostReports bounds the acknowledgements that wait for the tunnel.
	mostReports = 32
)

// report is what one of the stack's acknowledgements says.
type report struct {
	number  uint32
	window  uint16
	sackLen uint8
	sack    [sender.MaxBlocks * sackBlockLen]byte
}

// acks has what the stack wants to tell the client about the data that it has received.
type acks struct {
	latest report
	// at is when latest must leave, unless data carries it first.
	at time.Duration
	// repeats are those that tell of a gap, or repeat a number. The client counts them.
	repeats []report
	// sent is the last number to have left, and answered says whether it left with data.
	sent     uint32
	answered bool
	// scale is that of our window, and widest, unless 0, bounds the window in bytes.
	scale, widest int
	// asked is set while the stack has been asked for its window.
	asked bool
}

func (a *acks) deadline() time.Duration {
	if len(a.repeats) > 0 {
		return 0
	}
	return a.at
}

func (a *acks) sendAt(at time.Duration) { a.at = min(a.at, at) }

// take holds back the acknowledgement of a small request, for its answer to carry. The stack
// sends each at once, which would double the packets of request and response. Like Linux, it
// does so only on a connection that is taking turns.
func (a *acks) take(now time.Duration, t header.TCP) {
	before := a.latest
	a.latest, a.asked = report{number: t.AckNumber(), window: t.WindowSize()}, false
	a.latest.sackLen = uint8(copy(a.latest.sack[:], parseOptions(t).sack))
	switch {
	case a.latest.sackLen > 0 || a.latest.number == before.number:
		a.repeats = append(a.repeats[:min(len(a.repeats), mostReports-1)], a.latest)
		a.at = sender.Never
	case a.answered && before.sackLen == 0 && a.latest.number-a.sent <= mtu:
		a.sendAt(now + ackDelay)
	default:
		a.sendAt(now)
	}
}

// window is the field for a header. The stack never takes back what it has offered, even
// from a buffer that has been made smaller.
func (a *acks) window(r *report) uint16 {
	if a.widest == 0 {
		return r.window
	}
	return uint16(min(int(r.window), a.widest>>a.scale))
}
