package exposure

import (
	"net/netip"
	"time"
)

// Work is something in progress that a node's stop would cut.
type Work struct {
	Kind  WorkKind
	Began time.Time
	// At is the node's address or the VIP that it is on. Only an engine fills it in, and only for TCP.
	At netip.Addr
}

// WorkKind says how some Work can be brought to its end.
type WorkKind uint8

// The kinds of Work.
const (
	// Lasting is a relayed connection, or a request with its backend. Only its two sides can end it.
	Lasting WorkKind = iota
	// WebConnection ends after its present request, once the client is asked to reconnect.
	WebConnection
	// Datagrams are a UDP session that has carried something within DatagramsRest.
	Datagrams
)

// DatagramsRest is the silence after which a UDP session counts as over, since it has no end.
const DatagramsRest = time.Second
