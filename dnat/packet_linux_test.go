package dnat

import (
	"net/netip"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

var ends = [][2]netip.AddrPort{
	{netip.MustParseAddrPort("100.64.0.1:80"), netip.MustParseAddrPort("100.64.0.2:4000")},
	{netip.MustParseAddrPort("[fd7a:115c:a1e0::1]:80"), netip.MustParseAddrPort("[fd7a:115c:a1e0::2]:4000")},
}

// FuzzParse also gives each packet to what reads it after parse.
func FuzzParse(f *testing.F) {
	for _, e := range ends {
		small := packets.Segment(0, e[0], e[1], header.TCPFields{Flags: header.TCPFlagAck})
		f.Add(small)
		large := append(small[:len(small):len(small)], make([]byte, packets.MTU)...)
		packets.SetLength(large)
		whole := packets.Parse(large)
		for _, piece := range whole.Split() {
			f.Add(piece)
		}
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var p packet
		if !p.parse(b) {
			return
		}
		if p.IsICMP() && new(table).quoted(&p, client) != nil {
			t.Fatal("it quotes a flow of an empty table")
		}
		if p.Later || !p.IsTCP() && !p.IsUDP() {
			return
		}
		fl := flow{flowKey: p.key(client)}
		fl.saw(client, &p, 0)
		if counted := fl.sides[client].bytes; counted < 0 || p.IsTCP() && counted > len(p.Transport())-header.TCPMinimumSize {
			t.Fatalf("%d bytes are counted as %d of payload", len(p.Transport()), counted)
		}
	})
}
