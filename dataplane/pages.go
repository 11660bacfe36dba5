package dataplane

import "sync"

const pageSize = 4 << 10

type page [pageSize]byte

var freePages = sync.Pool{New: func() any { return new(page) }}

// pages holds a run of a stream's bytes, end to end however they were written.
type pages struct {
	// list[gone:] are in use. The first of them begins at the offset start.
	list       []*page
	gone       int
	start, end int64
}

// memory is how many bytes it takes up.
func (p *pages) memory() int { return (len(p.list) - p.gone) * pageSize }

func (p *pages) add(b []byte) {
	for len(b) > 0 {
		at := int(p.end-p.start) % pageSize
		if at == 0 {
			p.addPage()
		}
		n := copy(p.list[len(p.list)-1][at:], b)
		p.end += int64(n)
		b = b[n:]
	}
}

func (p *pages) addPage() {
	if len(p.list) == cap(p.list) && p.gone > len(p.list)/2 {
		kept := copy(p.list, p.list[p.gone:])
		clear(p.list[kept:])
		p.list, p.gone = p.list[:kept], 0
	}
	p.list = append(p.list, freePages.Get().(*page))
}

// copyTo fills out with the bytes from offset on.
func (p *pages) copyTo(out []byte, offset int64) {
	for at := int(offset - p.start); len(out) > 0; {
		n := copy(out, p.list[p.gone+at/pageSize][at%pageSize:])
		at += n
		out = out[n:]
	}
}

// release lets go of what lies before offset.
func (p *pages) release(offset int64) {
	all := offset >= p.end
	for p.gone < len(p.list) && (all || p.start+pageSize <= offset) {
		freePages.Put(p.list[p.gone])
		p.list[p.gone] = nil
		p.gone++
		p.start += pageSize
	}
	if !all {
		return
	}
	const mostKept = 64
	p.list, p.gone, p.start = p.list[:0], 0, p.end
	if cap(p.list) > mostKept {
		p.list = nil
	}
}
