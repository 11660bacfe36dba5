package dnat

import (
	"bytes"
	"crypto/rand"
	"net/netip"
	"slices"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/header"
)

var ends = [][2]netip.AddrPort{
	{netip.MustParseAddrPort("100.64.0.1:80"), netip.MustParseAddrPort("100.64.0.2:4000")},
	{netip.MustParseAddrPort("[fd7a:115c:a1e0::1]:80"), netip.MustParseAddrPort("[fd7a:115c:a1e0::2]:4000")},
}

// sample returns a TCP packet of the given size.
func sample(from, to netip.AddrPort, size int) []byte {
	b := forge(from, to, header.TCPFields{Flags: header.TCPFlagAck})[headroom:]
	data := make([]byte, size-len(b))
	_, _ = rand.Read(data) // documented never to fail
	if b = append(b, data...); to.Addr().Is4() {
		header.IPv4(b).SetTotalLength(uint16(size))
	} else {
		header.IPv6(b).SetPayloadLength(uint16(size - header.IPv6MinimumSize))
	}
	return b
}

func placeOf(piece []byte) (offset int, more bool) {
	if h := header.IPv4(piece); header.IPVersion(piece) == header.IPv4Version {
		return int(h.FragmentOffset()), h.More()
	}
	f := header.IPv6Fragment(piece[header.IPv6MinimumSize:])
	return 8 * int(f.FragmentOffset()), f.More()
}

// checkPieces expects fragment to cut b into pieces that make it up again.
func checkPieces(t *testing.T, b []byte) [][]byte {
	t.Helper()
	var whole, first packet
	var start int
	var goesOn bool
	if !whole.parse(b) {
		t.Fatal("the packet is not valid")
	} else if whole.fragment {
		start, goesOn = placeOf(b)
	}
	var body []byte
	pieces := fragment(slices.Clone(b))
	for i, piece := range pieces {
		var p packet
		if !p.parse(piece) || len(piece) > tunnelMTU || p.dst.Addr().Is4() && !header.IPv4(piece).IsChecksumValid() {
			t.Fatalf("piece %d, of %d bytes, is not valid", i, len(piece))
		} else if i == 0 {
			first = p
		}
		if offset, more := placeOf(piece); offset != start+len(body) || more != (goesOn || i < len(pieces)-1) || p.id != first.id || p.proto != whole.proto {
			t.Fatalf("piece %d is at %d, with more %v, ID %d and protocol %d", i, offset, more, p.id, p.proto)
		}
		body = append(body, p.body...)
	}
	if !bytes.Equal(body, whole.body) || first.src != whole.src || first.dst != whole.dst || whole.fragment && first.id != whole.id {
		t.Fatal("the pieces are not the packet's")
	}
	return pieces
}

func TestFragment(t *testing.T) {
	for _, e := range ends {
		for _, size := range []int{tunnelMTU + 1, 1500, 2504, 2532, linkMTU} {
			pieces := checkPieces(t, sample(e[0], e[1], size))
			// A fragment that is cut again keeps its place.
			checkPieces(t, pieces[0])
			if len(pieces[1]) > header.IPv6MinimumSize {
				checkPieces(t, pieces[1])
			}
		}
	}
}

// FuzzParse also gives each packet to what reads it after parse.
func FuzzParse(f *testing.F) {
	for _, e := range ends {
		f.Add(sample(e[0], e[1], 70))
		for _, piece := range fragment(sample(e[0], e[1], 1300)) {
			f.Add(piece)
		}
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var p packet
		if !p.parse(b) {
			return
		}
		if !p.src.IsValid() || p.src.Addr().Is4() != p.dst.Addr().Is4() || p.later && p.dst.Port() != 0 {
			t.Fatalf("parsed as %+v", p)
		}
		if p.isICMP() && new(table).quoted(&p, client) != nil {
			t.Fatal("it quotes a flow of an empty table")
		}
		if !p.later && (p.isTCP() || p.isUDP()) {
			fl := flow{flowKey: flowKey{udp: p.isUDP()}}
			if fl.saw(client, &p, 0); fl.sides[client].bytes < 0 || p.isTCP() && fl.sides[client].bytes > len(p.body)-header.TCPMinimumSize {
				t.Fatalf("%d bytes are counted as %d of payload", len(p.body), fl.sides[client].bytes)
			}
		}
		if len(b) > tunnelMTU && slices.ContainsFunc(fragment(b), func(piece []byte) bool { return len(piece) > tunnelMTU }) {
			t.Fatal("a piece does not fit the tunnel")
		}
	})
}
