package backend

import (
	"syscall"
	"time"
)

// socket reads and sets the options of a TCP socket. Its methods report no errors: they
// fail only once the socket is closed, which the next read or write shows.
type socket struct{ raw syscall.RawConn }

// tcpState is what the kernel knows of a connection. It is zero off Linux.
type tcpState struct {
	// over is set once the connection has been reset, or both ends have finished.
	over bool
	// sawFIN is set from the peer's FIN until the connection is over.
	sawFIN bool
	rtt    time.Duration
	// segment is the largest that the peer may send.
	segment int
	// unanswered is set while the peer owes an answer to something that was sent again.
	unanswered          bool
	sinceAck, sinceData time.Duration
}
