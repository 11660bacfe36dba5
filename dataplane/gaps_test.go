package dataplane

import (
	"net/netip"
	"slices"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/header"
)

func TestOnlyABareReportOfAGapIsPrecededByACopy(t *testing.T) {
	const stamps, gap, duplicate, blank = "\x01\x01\x08\x0aAAAABBBB", "\x01\x01\x05\x0aCCCCDDDD", "\x01\x01\x05\x0aAAAABBBB", "\x01\x01\x01\x01\x01\x01\x01\x01\x01\x01\x01\x01"
	w := newWire(t)
	client, _ := w.connect()
	w.setDrop(func(ipPacket) bool { return true })
	engine, open := w.engine, netip.MustParseAddrPort(client.LocalAddr().String())
	stack := engine.link.dispatcher.Load()
	defer engine.link.dispatcher.Store(stack)
	ack := uint32('B' * 0x01010101)
	for name, c := range map[string]struct {
		options, payload string
		flags            header.TCPFlags
		ahead            []string
		stray, twice     bool
	}{
		"a gap":                 {options: stamps + gap, ahead: []string{stamps + blank}},
		"a gap, no timestamps":  {options: gap, ahead: []string{blank}},
		"a duplicate and a gap": {options: "\x01\x01\x05\x12AAAABBBBCCCCDDDD", ahead: []string{blank + blank[:8]}},
		"a duplicate":           {options: stamps + duplicate},
		"the same gap again":    {options: gap, twice: true, ahead: []string{blank, gap}},
		"no connection":         {options: gap, stray: true},
		"no gap":                {options: stamps},
		"data":                  {options: gap, payload: "x"},
		"a FIN":                 {options: gap, flags: header.TCPFlagFin},
		"an option too long":    {options: "\x01\x01\x05\x22CCCCDDDD"},
		"an option of no size":  {options: "\x05\x00\x05\x0aCCCCDDDD"},
	} {
		out := &recorder{keep: true}
		engine.link.Attach(out)
		ack++
		s := segment{src: open, dst: netip.AddrPortFrom(node4, 80), ack: ack, flags: header.TCPFlagAck | c.flags, options: c.options, payload: []byte(c.payload)}
		if c.stray {
			s.src = netip.AddrPortFrom(other4, 1)
		}
		batch := [][]byte{s.encode()}
		if c.twice {
			batch = append(batch, s.encode())
		}
		_, err := engine.Device().Write(batch, wireOffset)
		must(t, err)
		var got []string
		for _, pkt := range out.packets {
			got = append(got, decodeSegment(t, pkt).options)
		}
		if want := append(c.ahead, c.options); !slices.Equal(got, want) {
			t.Errorf("%s: the stack got the options %q, want %q", name, got, want)
		}
	}
}
