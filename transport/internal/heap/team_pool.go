package heap

import (
	"errors"
	"slices"
	"sync"
)

// A teamPool holds this rank's parts of the windows of all its teams. No other rank has a say in it: a part lies
// wherever there is room, and the members tell each other where that is. A peer maps a backing only while it shares a
// window in it, so an unused backing can be freed at any time.
type teamPool struct {
	mu       sync.Mutex
	backings []*backing // oldest first
	growth
}

// takeForTeam gives a segment zeroed room in the pool.
func (h *Heap) takeForTeam(s *segment, bytes int) error {
	if err := checkAllocSize(bytes); err != nil {
		return err
	}
	b, room, dirty, err := h.findRoom(bytes)
	if err != nil {
		return err
	}
	s.backing, s.room, s.inTeamPool = b, room, true
	return h.job.Device.Fill(b.memory.Ptr().Add(room.Offset), 0, dirty)
}

func (h *Heap) findRoom(bytes int) (_ *backing, room Range, dirty int, _ error) {
	p := &h.teams
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, b := range p.backings {
		if room, dirty, ok := b.take(bytes); ok {
			return b, room, dirty, nil
		}
	}
	need := footprint(bytes, h.gap)
	b, err := h.allocBacking(p.size(need), bytes)
	if err == nil {
		p.grew(need)
	} else if err = p.trim(0); err == nil { // The rank may be short of memory, so it asks for the least.
		b, err = h.allocBacking(need, bytes)
	}
	if err != nil {
		return nil, Range{}, 0, err
	}
	p.backings = append(p.backings, b)
	room, dirty, _ = b.take(bytes)
	return b, room, dirty, nil
}

// giveBack takes room back, which no peer maps any more.
func (p *teamPool) giveBack(b *backing, room Range) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	b.giveBack(room)
	return p.trim(maxIdleBytes)
}

// trim frees unused backings, the largest first, until at most keep bytes are idle. The caller holds mu.
func (p *teamPool) trim(keep int) (err error) {
	for {
		i := surplus(p.backings, func(b *backing) *backing { return b }, keep)
		if i < 0 {
			return err
		}
		err = errors.Join(err, p.backings[i].free())
		p.backings = slices.Delete(p.backings, i, i+1)
	}
}
