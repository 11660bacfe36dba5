package dataplane

import (
	"bytes"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/header"
)

func outgoing(port uint16, ack uint32, flags header.TCPFlags, payload int) []byte {
	packet := make([]byte, header.IPv4MinimumSize+header.TCPMinimumSize+payload)
	header.IPv4(packet).Encode(&header.IPv4Fields{})
	header.TCP(packet[header.IPv4MinimumSize:]).Encode(&header.TCPFields{
		DstPort: port, AckNum: ack, Flags: header.TCPFlagAck | flags, DataOffset: header.TCPMinimumSize,
	})
	return packet
}

func TestOnlyTheAckOfASmallRequestIsHeld(t *testing.T) {
	answer, ack := outgoing(1, 100, 0, 10), outgoing(1, 200, 0, 0)
	for name, c := range map[string]struct {
		packets  [][]byte
		held     int // the index of the one that is
		released []byte
	}{
		"no answer follows":    {[][]byte{answer, ack}, 1, ack},
		"an answer follows":    {[][]byte{answer, ack, outgoing(1, 200, 0, 10)}, 1, nil},
		"a second ack":         {[][]byte{answer, ack, outgoing(1, 300, 0, 0)}, 1, nil},
		"a duplicate ack":      {[][]byte{answer, outgoing(1, 100, 0, 0)}, -1, nil},
		"an upload":            {[][]byte{answer, outgoing(1, 100+2*mtu, 0, 0)}, -1, nil},
		"a FIN":                {[][]byte{answer, outgoing(1, 200, header.TCPFlagFin, 0)}, -1, nil},
		"another connection":   {[][]byte{answer, outgoing(2, 200, 0, 0)}, -1, nil},
		"nothing was answered": {[][]byte{outgoing(1, 100, 0, 0), ack}, -1, nil},
	} {
		a := newAcks()
		for i, packet := range c.packets {
			if held := a.hold(packet, header.IPv4MinimumSize); held != (i == c.held) {
				t.Errorf("%s: packet %d: held is %t", name, i, held)
			}
		}
		if a.due = c.held >= 0; a.due {
			<-a.timer.C
		}
		out := make([]byte, mtu)
		if got := out[:a.release(out)]; !bytes.Equal(got, c.released) || a.release(out) != 0 {
			t.Errorf("%s: released %x, want %x alone", name, got, c.released)
		}
	}
}
