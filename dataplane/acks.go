package dataplane

import (
	"encoding/binary"
	"hash/maphash"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
)

const (
	// ackDelay is an eighth of the least that Linux waits.
	ackDelay = 5 * time.Millisecond
	ackSlots = 1024
	// plainHeader has room for timestamps and no other option, such as SACK.
	plainHeader = header.TCPMinimumSize + 12
)

// flowID is the addresses and ports of a packet, as they lie in it.
type flowID [2*header.IPv6AddressSize + 4]byte

// ackSlot remembers the last packet of one connection. Connections that share one only
// lose the saving.
type ackSlot struct {
	id       flowID
	ack      uint32
	answered bool // the last packet had data
	held     [header.IPv6MinimumSize + plainHeader]byte
	size     int
}

// acks holds back the acknowledgement of a small request, for its answer to carry. The
// stack sends each at once, which doubles the packets of request and response. Like
// Linux, it does so only on a connection that is taking turns.
//
// It belongs to the one goroutine that reads the device.
type acks struct {
	seed  maphash.Seed
	slots [ackSlots]ackSlot
	// waiting has each slot that may hold a packet. All are due when the timer fires.
	waiting []*ackSlot
	timer   *time.Timer
	due     bool
}

func newAcks() *acks {
	a := &acks{seed: maphash.MakeSeed(), timer: time.NewTimer(time.Hour), waiting: make([]*ackSlot, 0, ackSlots)}
	a.timer.Stop()
	return a
}

// hold sees each TCP packet on its way out, and reports whether it has kept it.
func (a *acks) hold(packet []byte, ipLen int) bool {
	var id flowID
	src, dst := addresses(packet)
	t := header.TCP(packet[ipLen:])
	copy(id[4+copy(id[4:], src):], dst)
	binary.BigEndian.PutUint32(id[:], binary.BigEndian.Uint32(t))
	slot := &a.slots[maphash.Bytes(a.seed, id[:])%ackSlots]
	if slot.id != id && slot.size > 0 {
		return false
	}
	news := t.AckNumber() - slot.ack
	held := slot.id == id && slot.answered && news > 0 && news <= mtu && len(a.waiting) < ackSlots &&
		t.Flags() == header.TCPFlagAck && len(t) == int(t.DataOffset()) && len(t) <= plainHeader
	// Any later packet acknowledges what a held one would have.
	slot.id, slot.ack, slot.answered, slot.size = id, t.AckNumber(), len(t) > int(t.DataOffset()), 0
	if held {
		if slot.size, a.waiting = copy(slot.held[:], packet), append(a.waiting, slot); len(a.waiting) == 1 {
			a.timer.Reset(ackDelay)
		}
	}
	return held
}

// release writes a packet that is due to out, and returns its size; 0 once there is none.
func (a *acks) release(out []byte) int {
	for a.due && len(a.waiting) > 0 {
		slot := a.waiting[len(a.waiting)-1]
		a.waiting = a.waiting[:len(a.waiting)-1]
		if size := slot.size; size > 0 {
			slot.size = 0
			return copy(out, slot.held[:size])
		}
	}
	a.due = false
	return 0
}
