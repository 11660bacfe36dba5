package packets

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
	b := Segment(0, from, to, header.TCPFields{Flags: header.TCPFlagAck})
	data := make([]byte, size-len(b))
	_, _ = rand.Read(data) // documented never to fail
	b = append(b, data...)
	SetLength(b)
	SetTCPChecksum(b, b[HeaderLen(to.Addr().Is4()):])
	return b
}

func TestASegmentIsReadAsItWasMade(t *testing.T) {
	for _, e := range ends {
		const headroom = 16
		raw := Segment(headroom, e[0], e[1], header.TCPFields{SeqNum: 7, Flags: header.TCPFlagRst})[headroom:]
		p := Parse(append(slices.Clone(raw), "padding"...))
		if src, dst := p.Ends(); src != e[0] || dst != e[1] || !bytes.Equal(p.Data, raw) || !p.IsSegment() || !p.Intact() {
			t.Fatalf("%v is read as %+v, from %s to %s", e, p, src, dst)
		}
		gVisors := header.Network(header.IPv6(raw))
		if p.Is4() {
			gVisors = header.IPv4(raw)
		}
		if !p.TCP().IsChecksumValid(gVisors.SourceAddress(), gVisors.DestinationAddress(), 0, 0) || p.TCP().SequenceNumber() != 7 {
			t.Errorf("gVisor does not take the segment %x", raw)
		}
	}
}

func TestDamageIsNoticed(t *testing.T) {
	for _, e := range ends {
		whole := sample(e[0], e[1], 100)
		for size := range len(whole) {
			if p := Parse(whole[:size]); p.Valid() || p.Intact() {
				t.Errorf("the first %d bytes pass for a packet", size)
			}
		}
		first := 0
		if e[0].Addr().Is6() {
			first = 8 // no checksum covers what comes before the addresses
		}
		for i := first; i < len(whole); i++ {
			damaged := slices.Clone(whole)
			damaged[i] ^= 1
			if p := Parse(damaged); p.Intact() {
				t.Errorf("%v: a change to byte %d goes unnoticed", e, i)
			}
		}
	}
}

func TestATCPHeaderMustHoldItsOptions(t *testing.T) {
	for offset, want := range map[uint8]bool{16: false, 20: true, 24: true, 28: false} {
		p := Parse(sample(ends[0][0], ends[0][1], 44))
		p.TCP().SetDataOffset(offset)
		if p.HasTCPHeader() != want || !p.HasPorts() {
			t.Errorf("with its data at %d of 24 bytes, HasTCPHeader is %t and HasPorts %t", offset, !want, p.HasPorts())
		}
	}
}

func TestICMP(t *testing.T) {
	type reading struct{ echo, unreachable, tooBig, isError bool }
	for _, c := range []struct {
		version    int // indexes ends
		kind, code byte
		want       reading
	}{
		{0, 8, 0, reading{echo: true}},
		{0, 0, 0, reading{}},
		{0, 3, 3, reading{unreachable: true, isError: true}},
		{0, 3, 4, reading{tooBig: true, isError: true}},
		{0, 11, 0, reading{isError: true}},
		{1, 128, 0, reading{echo: true}},
		{1, 8, 0, reading{}},
		{1, 1, 4, reading{unreachable: true, isError: true}},
		{1, 2, 0, reading{tooBig: true, isError: true}},
		{1, 3, 0, reading{isError: true}},
	} {
		e, proto := ends[c.version], header.ICMPv4ProtocolNumber
		if c.version == 1 {
			proto = header.ICMPv6ProtocolNumber
		}
		raw := make([]byte, HeaderLen(c.version == 0))
		ipLen := WriteHeader(raw, proto, e[1].Addr(), e[0].Addr())
		raw = slices.Concat(raw, []byte{c.kind, c.code, 0, 0, 0, 0, 0, 0}, sample(e[0], e[1], 100)[:ipLen+8])
		SetLength(raw)
		p := Parse(raw)
		if got := (reading{p.IsEchoRequest(), p.IsUnreachable(), p.IsTooBig(), p.IsError()}); got != c.want || !p.IsICMP() {
			t.Errorf("%+v is read as %+v", c, got)
		}
		quote := p.Quoted()
		if src, dst := quote.Ends(); src != e[0] || dst != e[1] || !quote.IsTCP() {
			t.Errorf("%+v quotes a packet from %s to %s", c, src, dst)
		}
		p.Data = p.Data[:len(p.Data)-1]
		if short := p.Quoted(); short.Valid() {
			t.Errorf("%+v: a quote that is cut short is valid", c)
		}
	}
}

// checkPieces expects Split to cut b into pieces that make it up again.
func checkPieces(t *testing.T, b []byte) [][]byte {
	t.Helper()
	whole := Parse(b)
	var id uint32
	var start int
	var goesOn bool
	if whole.Fragment {
		id, start, goesOn = whole.Place()
	}
	pieces := whole.Split()
	first := Parse(pieces[0])
	if !whole.Fragment {
		id, _, _ = first.Place()
	}
	var body []byte
	for i, piece := range pieces {
		p := Parse(piece)
		if !p.Intact() || len(piece) > MTU || p.Is4() && !header.IPv4(piece).IsChecksumValid() {
			t.Fatalf("piece %d, of %d bytes, is not valid", i, len(piece))
		}
		itsID, offset, more := p.Place()
		if offset != start+len(body) || more != (goesOn || i < len(pieces)-1) || itsID != id || p.Proto != whole.Proto {
			t.Fatalf("piece %d is at %d, with more %v, ID %d and protocol %d", i, offset, more, itsID, p.Proto)
		}
		body = append(body, p.Transport()...)
	}
	src, dst := whole.Ends()
	if firstSrc, firstDst := first.Ends(); !bytes.Equal(body, whole.Transport()) || firstSrc != src || firstDst != dst {
		t.Fatal("the pieces are not the packet's")
	}
	return pieces
}

func TestSplit(t *testing.T) {
	for _, e := range ends {
		for _, size := range []int{MTU + 1, 1500, 2504, 2532, 65520} {
			pieces := checkPieces(t, sample(e[0], e[1], size))
			// A fragment that is cut again keeps its place.
			checkPieces(t, pieces[0])
			checkPieces(t, pieces[1])
		}
	}
}

func TestReadingAllocatesNothing(t *testing.T) {
	raw := sample(ends[1][0], ends[1][1], MTU)
	allocs := testing.AllocsPerRun(100, func() {
		p := Parse(raw)
		if src, _ := p.Ends(); !p.Intact() || src != ends[1][0] {
			t.Fatal("it is misread")
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

func FuzzParse(f *testing.F) {
	for _, e := range ends {
		f.Add(sample(e[0], e[1], 70))
		large := Parse(sample(e[0], e[1], 1300))
		for _, piece := range large.Split() {
			f.Add(piece)
		}
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		p := Parse(b)
		if p.Intact() && !p.Valid() {
			t.Fatal("it is intact, and not valid")
		}
		if !p.Valid() {
			return
		}
		if src, dst := p.Ends(); !src.IsValid() || src.Addr().Is4() != dst.Addr().Is4() || p.Later && dst.Port() != 0 {
			t.Fatalf("parsed as %+v", p)
		}
		if quote := p.Quoted(); p.IsError() && quote.Valid() && quote.Is4() != p.Is4() {
			t.Fatal("it quotes a packet of the other IP version")
		}
		if slices.ContainsFunc(p.Split(), func(piece []byte) bool { return len(piece) > MTU }) {
			t.Fatal("a piece does not fit the tunnel")
		}
	})
}
