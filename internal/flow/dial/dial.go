// Package dial is the contract between the engine, which opens flows from the node into the tailnet,
// and the listeners on the host that ask for them. It does no I/O and starts no goroutines.
package dial

import (
	"context"
	"errors"
	"net"
	"net/netip"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// The failures that have a cause of their own, in metrics and in a proxy's answer.
var (
	ErrDenied    = errors.New("the peer's access rules refuse this node")
	ErrNoRoute   = errors.New("the tailnet has no route to it")
	ErrNoName    = errors.New("no such name is known")
	ErrForbidden = errors.New("that address is closed to the proxy's callers")
	ErrLimit     = errors.New("too many flows are open")
)

// FirstPortOnDevice is the lowest source port of a Stack that shares the node's addresses
// with the host's kernel. The kernel's own end below it.
const FirstPortOnDevice = 61000

// Client is the program on the host for which a flow is opened.
type Client struct {
	limit.Owner
	// HasLeft, if set, reports whether it has closed its connection. It must not block.
	HasLeft func() bool
}

// Stack opens flows from the node's own address. Each counts against the limits of client.
type Stack interface {
	// DialTCP returns a Call that is reset when ctx ends.
	DialTCP(ctx context.Context, client Client, to netip.AddrPort) (Call, error)
	DialUDP(client Client, to netip.AddrPort, receiver Receiver) (Session, error)
	// Refused counts a flow that was never dialled.
	Refused(exposure.Protocol, error)

	// Denied takes a peer's word that its access rules have dropped a flow from the node.
	Denied(exposure.Flow)
	// TakeAnswer takes a packet from a peer, if it is a datagram of a Session.
	TakeAnswer(flow exposure.Flow, packet []byte) bool
	// Owns reports whether a TCP segment from a peer belongs to a connection of the Stack's.
	Owns(exposure.Flow) bool
}

// Call is an open connection. Exactly one of its methods must be called.
type Call interface {
	// Relay sends early, then carries both ways until the connection is over. It closes conn.
	Relay(conn *net.TCPConn, early []byte)
	// Conn hands over the connection itself.
	Conn() net.Conn
}

// Session is UDP traffic with one address.
type Session interface {
	Send(datagram []byte)
	Close()
}

// Receiver takes a Session's answers. Its methods must not block.
type Receiver interface {
	Receive(datagram []byte)
	// Ended is called once, on a goroutine of its own.
	Ended()
}
