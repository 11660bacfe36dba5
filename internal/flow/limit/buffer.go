package limit

import "sync"

// SmallBuffer is the size of a copy buffer whose stream is quiet.
const SmallBuffer = 4 << 10

// A large buffer holds as many whole segments as WireGuard can give the kernel at once.
const largeBuffer = 51 * 1180

var (
	smallBuffers = sync.Pool{New: func() any { return new([SmallBuffer]byte) }}
	largeBuffers = sync.Pool{New: func() any { return new([largeBuffer]byte) }}
)

// Short reports whether new buffers and windows should be small.
func (b *Budget) Short() bool { return b.Used() > b.Size()/4 }

// NearlyFull reports whether what is left should be kept for the tailnet's traffic.
func (b *Budget) NearlyFull() bool { return b.Used() > b.Size()/4*3 }

// CopyBuffer is large only while its stream is busy and memory is plentiful.
type CopyBuffer struct {
	budget *Budget
	small  *[SmallBuffer]byte
	large  *[largeBuffer]byte
	// wasShort is set if the last read was.
	wasShort bool
}

// CopyBuffer returns a small one, which must be closed.
func (b *Budget) CopyBuffer() CopyBuffer {
	b.add(SmallBuffer)
	return CopyBuffer{budget: b, small: smallBuffers.Get().(*[SmallBuffer]byte)}
}

// Bytes are valid until the next Follow.
func (c *CopyBuffer) Bytes() []byte {
	if c.large != nil {
		return c.large[:]
	}
	return c.small[:]
}

// Follow chooses the size for the next read from that of the last two. One short read may
// only be the rest of what a reader further down had buffered.
func (c *CopyBuffer) Follow(read int) {
	isShort := read < SmallBuffer/2
	if isShort && c.wasShort || c.budget.Short() {
		c.shrink()
	} else if !isShort && c.large == nil {
		c.large = largeBuffers.Get().(*[largeBuffer]byte)
		c.budget.add(largeBuffer)
	}
	c.wasShort = isShort
}

func (c *CopyBuffer) shrink() {
	if c.large != nil {
		largeBuffers.Put(c.large)
		c.large = nil
		c.budget.add(-largeBuffer)
	}
}

// Close must be called once.
func (c *CopyBuffer) Close() {
	c.shrink()
	smallBuffers.Put(c.small)
	c.budget.add(-SmallBuffer)
}
