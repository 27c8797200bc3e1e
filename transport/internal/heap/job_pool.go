package heap

import (
	"context"
	"slices"

	"github.com/multipeer/multipeer/internal/control"
)

// A jobPool holds the windows of the whole job. All ranks make the same calls on it in the same order, so a window has
// the same segment and offset on all of them, and needs no table of its own. Only the job's collective calls use it.
type jobPool struct {
	segments []*segment // oldest first
	growth
	lastSerial int
}

func backingOfSegment(s *segment) *backing { return s.backing }

// allocInJob takes one step on the control plane unless the pool must grow. That step also tells each rank that the
// others have zeroed their parts.
func (h *Heap) allocInJob(ctx context.Context, job Group, bytes int) (*Block, error) {
	s, room, err := h.reserve(bytes)
	sizes, err := control.Gather(ctx, job, "new window", bytes, err)
	if err == nil {
		err = sameSize(job, sizes, func(size *int) int { return *size })
	}
	if err != nil {
		if s != nil {
			s.backing.giveBack(room)
		}
		return nil, err
	}
	if s == nil {
		if s, err = h.grow(ctx, job, bytes); err != nil {
			return nil, err
		}
		room, _, _ = s.backing.take(bytes)
	}
	h.pool.lastSerial++
	return &Block{segment: s, room: room, serial: h.pool.lastSerial}, nil
}

// reserve takes room and zeroes it. It uses the oldest segment that has room, so that later ones tend to become
// empty. The segment is nil if none has room.
func (h *Heap) reserve(bytes int) (*segment, Range, error) {
	if err := checkAllocSize(bytes); err != nil {
		return nil, Range{}, err
	}
	for _, s := range h.pool.segments {
		if room, dirty, ok := s.backing.take(bytes); ok {
			return s, room, h.job.Device.Fill(s.backing.memory.Ptr().Add(room.Offset), 0, dirty)
		}
	}
	return nil, Range{}, nil
}

// grow adds a segment with room for a window. If a rank is short of memory, all ranks free their idle segments and
// try again with no more than the window needs.
func (h *Heap) grow(ctx context.Context, job Group, bytes int) (*segment, error) {
	need := footprint(bytes, h.gap)
	size := h.pool.size(need)
	s, err := h.addToPool(ctx, job, size, bytes)
	if control.InStep(err) && (need < size || surplus(h.pool.segments, backingOfSegment, 0) >= 0) {
		if err := h.trim(ctx, job, 0); err != nil {
			return nil, err
		}
		return h.addToPool(ctx, job, need, bytes)
	}
	if err == nil {
		h.pool.grew(need)
	}
	return s, err
}

func (h *Heap) addToPool(ctx context.Context, job Group, size, windowBytes int) (*segment, error) {
	s := h.newSegment(job)
	err := h.share(ctx, s, "grow the heap", s.backWith(h.allocBacking(size, windowBytes)))
	if err != nil {
		return nil, err
	}
	h.pool.segments = append(h.pool.segments, s)
	return s, nil
}

// trim releases empty segments, the largest first, until at most keep bytes are idle.
func (h *Heap) trim(ctx context.Context, job Group, keep int) error {
	for {
		i := surplus(h.pool.segments, backingOfSegment, keep)
		if i < 0 {
			return nil
		}
		s := h.pool.segments[i]
		h.pool.segments = slices.Delete(h.pool.segments, i, i+1)
		if err := h.release(ctx, job, s); err != nil {
			return err
		}
	}
}

// PoolSizes returns the sizes of the segments that hold the windows of the whole job, oldest first.
func (h *Heap) PoolSizes() (sizes []int) {
	for _, s := range h.pool.segments {
		sizes = append(sizes, s.backing.size)
	}
	return sizes
}
