package dataplane

import (
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// doubtAfter is how long a followed port may leave the client unanswered before it is
// suspected of only ever sending.
const doubtAfter = time.Second

// follower keeps a session going when its backend answers from another port than its own.
// The client sees that answer come from the frontend's port, so its next datagrams do not
// say which of the two they are for. TFTP's can be told apart; for others it is a guess.
type follower struct {
	port uint16 // the followed one, or 0
	// isTFTP is set by a TFTP request, and awaiting lasts until its transfer has a port.
	isTFTP, awaiting bool

	// settled is set once the backend has shown that its own port is the one to talk to.
	settled bool
	// heardAgain is set if the followed port has sent more than one datagram.
	heardAgain bool
	// doubted sends the client's datagrams to both ports.
	doubted bool
	// unanswered is set while the followed port owes an answer, which it has since asked.
	unanswered bool
	asked      time.Duration
}

// route says where a datagram from the client goes.
func (f *follower) route(datagram []byte, now time.Duration) (toOwn, toFollowed bool) {
	f.awaiting = packets.IsTFTPRequest(datagram)
	switch {
	case f.awaiting:
		f.isTFTP = true
		return true, false
	case f.port == 0:
		return true, false
	case f.isTFTP:
		return false, true
	case !f.unanswered:
		f.unanswered, f.asked = true, now
	case now-f.asked >= doubtAfter:
		f.doubted = true
	}
	return f.doubted, true
}

// heardOwn notes a datagram from the backend's own port.
func (f *follower) heardOwn() {
	if f.isTFTP && f.awaiting || !f.isTFTP && !f.doubted {
		f.port, f.settled = 0, true
	}
}

// heardOther notes a datagram from another port, and reports whether the client may have it.
func (f *follower) heardOther(port uint16) bool {
	switch {
	case port == f.port:
		f.heardAgain, f.unanswered = true, false
	case f.isTFTP && !f.awaiting:
		// A repeated request has started a second transfer, which the client could not
		// tell from the first.
		return false
	case f.isTFTP || !f.settled:
		*f = follower{port: port, isTFTP: f.isTFTP}
	}
	return true
}

// needsResend reports whether the client's latest datagram would be for the backend's own
// port, should the followed one turn out closed.
func (f *follower) needsResend() bool { return f.port != 0 && !f.isTFTP && !f.doubted }

// closed notes that nothing listens on the followed port. One that only sent a single
// answer shows a backend that takes a new port for each.
func (f *follower) closed() {
	*f = follower{isTFTP: f.isTFTP, awaiting: f.awaiting, settled: !f.heardAgain}
}
