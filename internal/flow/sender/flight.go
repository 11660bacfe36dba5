package sender

import (
	"slices"
	"sort"
	"time"
)

// A flight has room for this many packets, and one more for each bytesPerPacket that are
// outstanding. So its memory is a small part of the data's, whatever the writer and the peer do.
const sparePackets, bytesPerPacket = 64, 512

// packet is a burst, or the part of one that the peer still lacks.
type packet struct {
	Range
	sent         time.Duration
	stamp        stamp
	resent, lost bool
}

// flight is what has been sent and not acknowledged in either way, in the stream's order.
type flight struct {
	packets []packet
	// out counts the bytes of the packets that are not marked lost, and lost those of the others.
	out, lost int64
}

func (f *flight) full(outstanding int64) bool {
	return int64(len(f.packets)) >= sparePackets+outstanding/bytesPerPacket
}

// after returns the index of the first packet that goes beyond offset.
func (f *flight) after(offset int64) int {
	return sort.Search(len(f.packets), func(i int) bool { return f.packets[i].End > offset })
}

func (f *flight) add(p packet) {
	f.packets = append(f.packets, p)
	f.count(&p, 1)
}

func (f *flight) count(p *packet, sign int64) {
	if p.lost {
		f.lost += sign * p.Len()
	} else {
		f.out += sign * p.Len()
	}
}

// split makes sure that no packet goes across offset, and returns the index of the first after it.
func (f *flight) split(offset int64) int {
	i := f.after(offset)
	if i == len(f.packets) || f.packets[i].Start >= offset {
		return i
	}
	f.packets = slices.Insert(f.packets, i, f.packets[i])
	f.packets[i].End, f.packets[i+1].Start = offset, offset
	return i + 1
}

// cuts reports whether taking r out would leave a packet in two pieces.
func (f *flight) cuts(r Range) bool {
	i := f.after(r.Start)
	return i < len(f.packets) && f.packets[i].Start < r.Start && r.End < f.packets[i].End
}

// within returns the indexes between which the packets of r lie.
func (f *flight) within(r Range) (from, to int) {
	from = f.split(r.Start)
	return from, f.split(r.End)
}

func (f *flight) remove(from, to int) {
	for i := from; i < to; i++ {
		f.count(&f.packets[i], -1)
	}
	f.packets = slices.Delete(f.packets, from, to)
	if len(f.packets) == 0 && cap(f.packets) > sparePackets {
		f.packets = nil
	}
}

// replace records that a range has been sent again.
func (f *flight) replace(p packet) {
	from, to := f.within(p.Range)
	f.remove(from, to)
	f.packets = slices.Insert(f.packets, from, p)
	f.count(&p, 1)
}

func (f *flight) markLost(p *packet) {
	f.count(p, -1)
	p.lost = true
	f.count(p, 1)
}

// firstLost returns the first run of lost bytes. There must be one.
func (f *flight) firstLost() Range {
	i := 0
	for !f.packets[i].lost {
		i++
	}
	run := f.packets[i].Range
	for _, p := range f.packets[i+1 : min(i+MaxBurst, len(f.packets))] {
		if !p.lost || p.Start != run.End {
			break
		}
		run.End = p.End
	}
	return run
}
