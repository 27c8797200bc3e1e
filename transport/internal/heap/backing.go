package heap

import (
	"errors"
	"fmt"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/backend/driver"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/transport/internal/links"
)

// A backing is memory of this rank that peers can map, and that its networks know.
type backing struct {
	memory  subtransport.Memory
	network *links.Registration
	size    int

	// Only those of a pool have these.
	space    *FreeList
	gap      int
	zeroFrom int // no window has reached beyond this offset, so the rest is still zero
}

// newBacking takes the memory over.
func (h *Heap) newBacking(memory subtransport.Memory, size int) (*backing, error) {
	defer h.job.Time("register a segment with the networks")()
	network, err := h.links.Register(queue.BufferAt(h.job.Device, memory.Ptr(), size))
	if err != nil {
		return nil, errors.Join(err, memory.Free())
	}
	return &backing{memory: memory, network: network, size: size}, nil
}

// allocBacking returns zeroed memory for a pool, which needs it for a window of that many bytes.
func (h *Heap) allocBacking(size, windowBytes int) (*backing, error) {
	done := h.job.Time("allocate a segment", "bytes", size)
	memory, err := h.mapper.Alloc(size)
	if done(); err != nil {
		return nil, fmt.Errorf("cannot allocate a window of %d bytes: %w", windowBytes, err)
	}
	b, err := h.newBacking(memory, size)
	if err == nil {
		b.space, b.gap = NewFreeList(size), h.gap
	}
	return b, err
}

// registerBacking returns the caller's own buffer.
func (h *Heap) registerBacking(buffer device.Ptr, bytes int) (_ *backing, err error) {
	var memory subtransport.Memory
	if buffer%MinAlignment != 0 {
		err = fmt.Errorf("the address must be a multiple of %d", MinAlignment)
	} else {
		memory, err = h.mapper.Register(buffer, bytes)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot register %d bytes at %v: %w", bytes, buffer, driver.BlameArgument(err))
	}
	return h.newBacking(memory, bytes)
}

func (b *backing) free() error { return errors.Join(b.network.Close(), b.memory.Free()) }

func checkAllocSize(bytes int) error {
	if bytes < 1 || bytes > maxAllocBytes {
		return errmsg.BadArgumentf("cannot allocate a window of %d bytes: want from 1 byte to 64 TiB", bytes)
	}
	return nil
}

// footprint returns how much of a pool a window takes.
func footprint(bytes, gap int) int { return RoundUp(bytes, allocAlignment) + 2*gap }

// take returns room for a window of that many bytes, and how many of them must still be zeroed.
func (b *backing) take(bytes int) (room Range, dirty int, ok bool) {
	if room, ok = b.space.Take(footprint(bytes, b.gap)); ok {
		dirty = max(min(bytes, b.zeroFrom-room.Offset-b.gap), 0)
		b.zeroFrom = max(b.zeroFrom, room.End())
	}
	return Range{room.Offset + b.gap, bytes}, dirty, ok
}

// giveBack undoes take.
func (b *backing) giveBack(room Range) {
	b.space.Return(Range{room.Offset - b.gap, footprint(room.Size, b.gap)})
}

// A growth says by how much a pool grows next.
type growth struct{ step int }

// size returns how much to allocate for a window that needs so many bytes.
func (g *growth) size(need int) int { return max(need, g.step, minStep) }

// grew notes such an allocation.
func (g *growth) grew(need int) {
	if step := max(g.step, minStep); need < step {
		g.step = min(2*step, maxStep)
	}
}

// surplus returns the largest unused backing if those that are unused hold more than keep bytes, and else -1.
func surplus[T any](pool []T, backingOf func(T) *backing, keep int) int {
	largest, idle := -1, 0
	for i, entry := range pool {
		if b := backingOf(entry); b.space.unused() {
			if idle += b.size; largest < 0 || b.size > backingOf(pool[largest]).size {
				largest = i
			}
		}
	}
	if idle <= keep {
		return -1
	}
	return largest
}
