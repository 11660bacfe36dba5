package dataplane

import (
	"encoding/binary"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
)

const (
	// timestampsLen includes the padding.
	timestampsLen = 12
	stampTick     = time.Millisecond
	sackBlockLen  = 8
)

// options are the values of a segment's options, as they lie in it. gVisor's parser allocates.
type options struct{ timestamps, sack []byte }

func parseOptions(t header.TCP) (found options) {
	for rest := t.Options(); len(rest) > 1 && rest[0] != header.TCPOptionEOL; {
		kind, size := rest[0], int(rest[1])
		switch {
		case kind == header.TCPOptionNOP:
			size = 1
		case size < 2 || size > len(rest):
			return found
		case kind == header.TCPOptionTS && size == header.TCPOptionTSLength:
			found.timestamps = rest[2:size]
		case kind == header.TCPOptionSACK:
			found.sack = rest[2:size]
		}
		rest = rest[size:]
	}
	return found
}

func (o options) blocks() int { return len(o.sack) / sackBlockLen }

func (o options) block(i int) (start, end uint32) {
	block := o.sack[i*sackBlockLen:]
	return binary.BigEndian.Uint32(block), binary.BigEndian.Uint32(block[4:])
}

// timestamps keeps the option of RFC 7323, going on from the stack's SYN-ACK.
type timestamps struct {
	// offset turns ticks of the clock into our timestamps, and recent is the client's to echo.
	offset, recent uint32
	// rtt is how long the client's data has lately taken to answer ours, or 0.
	rtt, measured time.Duration
}

func (s *timestamps) start(now time.Duration, ours, theirs uint32) {
	s.offset, s.recent = ours-uint32(now/stampTick), theirs
}

func (s *timestamps) at(now time.Duration) uint32 { return s.offset + uint32(now/stampTick) }

// remember does not ask whether the timestamp is later than the last. A client that has
// slept for long may have any, and WireGuard has already discarded what is old.
func (s *timestamps) remember(o options) {
	const reordering = 10_000
	if o.timestamps == nil {
		return
	}
	if value := binary.BigEndian.Uint32(o.timestamps); s.recent-value > reordering {
		s.recent = value
	}
}

// echoed returns the end of the tick that a segment echoes, or 0.
func (s *timestamps) echoed(now time.Duration, o options) time.Duration {
	if o.timestamps == nil {
		return 0
	}
	age := time.Duration(s.at(now)-binary.BigEndian.Uint32(o.timestamps[4:])) * stampTick
	return max(0, now.Truncate(stampTick)+stampTick-age)
}

// measure keeps the least of the last moments, since a client that was idle echoes an old tick.
func (s *timestamps) measure(now, echo time.Duration) {
	const longest, keptFor = time.Second, 2 * time.Second
	sample := min(now-echo+stampTick, longest)
	if echo > 0 && (s.rtt == 0 || sample < s.rtt || now-s.measured > keptFor) {
		s.rtt, s.measured = sample, now
	}
}
