// Package heap makes the memory of windows: mapped by each peer that can map it, and registered with every network.
//
// Sharing memory is slow, so the heap cuts windows from large allocations: those of the whole job from a jobPool,
// and those of teams from a teamPool. It also shares the caller's own buffers, either with a group or with whichever
// rank shows a token.
package heap

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/transport/internal/links"
)

const (
	// MinAlignment is that of every window's address. It lets kernels copy in vectors between equal offsets of
	// two windows.
	MinAlignment = 16
	// allocAlignment is that of Alloc, and of cuMemAlloc. It keeps two windows from sharing a cache line.
	allocAlignment = 256
	maxAllocBytes  = 1 << 46

	// A pool grows in steps that double from minStep to maxStep. A window that is no smaller than the step gets
	// an allocation of just its size, so that no small window can keep that alive.
	minStep, maxStep = 2 << 20, 64 << 20
	// maxIdleBytes is how much of a pool may lie in allocations that hold no window.
	maxIdleBytes = 64 << 20
)

// A Group is the ranks that make one call together. If the call fails on one of them, it fails on all.
type Group struct {
	control.Party
	Ranks []int // each member's rank in the job
}

// IsJob reports whether the calls are the whole job's, which all ranks make in one order.
func (g Group) IsJob() bool {
	_, is := g.Party.(*control.Plane)
	return is
}

// A Heap is one rank's side of the memory that ranks share. It is safe for concurrent use, but the whole job makes one
// call at a time.
type Heap struct {
	job    *subtransport.Job
	mapper subtransport.Mapper
	links  *links.Set
	gap    int // the bytes that a pool leaves unused on either side of a window

	pool   jobPool
	teams  teamPool
	tables tableStore
	grants grants
	opened openings

	firstStandIn sync.Once // logs it

	serving context.Context // from Serve until its stop
	notices sync.WaitGroup  // those of withdrawals that are on their way

	mu           sync.Mutex
	segments     map[*segment]struct{} // all that have not been freed
	numbersGiven int
	spareNumbers []int
}

// New returns an empty heap. The mapper shares its memory with mapped peers, and the links with network peers. All
// ranks give the same gapBytes, a multiple of 256.
func New(job *subtransport.Job, mapper subtransport.Mapper, links *links.Set, gapBytes int) *Heap {
	return &Heap{
		job: job, mapper: mapper, links: links, gap: gapBytes, segments: map[*segment]struct{}{},
		tables: tableStore{spare: map[int][]table{}},
		grants: grants{byToken: map[Token]*grant{}, byBlock: map[*Block]map[*grant]struct{}{}, gates: map[int]*gateList{}},
		opened: openings{byToken: map[Token][]*opening{}},
	}
}

// Alloc returns zeroed memory, of one size on all members.
func (h *Heap) Alloc(ctx context.Context, g Group, bytes int) (*Block, error) {
	if g.IsJob() {
		return h.allocInJob(ctx, g, bytes)
	}
	s := h.newSegment(g)
	return blockOf(s, h.share(ctx, s, "new window", h.takeForTeam(s, bytes)))
}

// Register shares a buffer that stays the caller's own, and leaves its bytes as they are. Sizes may differ.
func (h *Heap) Register(ctx context.Context, g Group, buffer device.Ptr, bytes int) (*Block, error) {
	s := h.newSegment(g)
	s.registered = true
	return blockOf(s, h.share(ctx, s, "Register", s.backWith(h.registerBacking(buffer, bytes))))
}

// RegisterLocal makes a block of a buffer, which no peer can reach but by a token: see [Heap.Share].
func (h *Heap) RegisterLocal(buffer device.Ptr, bytes int) (*Block, error) {
	s := h.newSegment(Group{Ranks: []int{h.job.Rank}})
	s.registered, s.private = true, true
	err := s.backWith(h.registerBacking(buffer, bytes))
	if err == nil {
		s.parts[s.rank] = part{size: bytes, mapped: buffer, remote: links.Remote{Offer: s.backing.network.Offer()}}
		err = h.publish(s)
	}
	if err != nil {
		return nil, errors.Join(err, h.freeLocal(s))
	}
	return &Block{segment: s}, nil
}

// AllocMulticast returns zeroed memory whose parts are bound to one multicast object. After a
// [*control.StepError] the ranks are still in step, and can use Alloc instead.
func (h *Heap) AllocMulticast(ctx context.Context, g Group, bytes int) (*Block, error) {
	memory, address, err := h.mapper.AllocMulticast(ctx, g.Party, g.Ranks, bytes)
	if err != nil {
		return nil, err
	}
	s := h.newSegment(g)
	s.multicast = address
	return blockOf(s, h.share(ctx, s, "new multicast window", s.backWith(h.newBacking(memory, bytes))))
}

func blockOf(s *segment, err error) (*Block, error) {
	if err != nil {
		return nil, err
	}
	return &Block{segment: s}, nil
}

// Free gives a block of a group back. The kernels and networks of all members must be done with it.
func (h *Heap) Free(ctx context.Context, g Group, b *Block) error {
	if b.serial == 0 {
		return h.release(ctx, g, b.segment)
	}
	if !b.reserved {
		b.segment.backing.giveBack(b.room)
	}
	return h.trim(ctx, g, maxIdleBytes)
}

// Reserve keeps this rank's part of a block from Alloc out of its pool after Free, until giveBack is called. For a block of
// the job, all ranks must call that at the same point among the job's calls.
func (h *Heap) Reserve(b *Block) (giveBack func() error) {
	s := b.segment
	if b.serial == 0 {
		s.reserved = true
		return func() error { return h.teams.giveBack(s.backing, s.room) }
	}
	b.reserved = true
	return func() error {
		s.backing.giveBack(b.room)
		return nil
	}
}

// FreeAlone gives back a block from RegisterLocal, which has no tokens left, or from Open. This rank's kernels and
// networks must be done with it.
func (h *Heap) FreeAlone(b *Block) error {
	if o := b.segment.opening; o != nil {
		h.opened.remove(o)
	}
	return errors.Join(b.segment.unmap(), h.freeLocal(b.segment))
}

// NeedsPeersStopped tells who can reach memory that their mappings do not keep alive: a registered buffer, or the memory
// behind a multicast object. All ranks get the same inJob, for windows of the whole job. The ranks are this one's mapped
// peers in the teams that have such windows.
func (h *Heap) NeedsPeersStopped() (inJob bool, ranks []int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	peers := map[int]bool{}
	for s := range h.segments {
		switch {
		case s.group.Party == nil || !s.registered && s.multicast == 0:
		case s.group.IsJob():
			inJob = true
		default:
			for _, rank := range s.group.Ranks {
				if h.mapper.Maps(rank) {
					peers[rank] = true
				}
			}
		}
	}
	return inJob, slices.Sorted(maps.Keys(peers))
}

// Close frees this rank's part of every segment. No other call may be running, the mapper must have unmapped the peers'
// parts, and the links must be closed.
func (h *Heap) Close() (err error) {
	for s := range h.segments {
		err = errors.Join(err, h.freeLocal(s))
	}
	return errors.Join(err, h.teams.trim(0), h.tables.close())
}

// takeNumber returns a number that no other live segment of the job has, and that is no rank's.
func (h *Heap) takeNumber() (int, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if last := len(h.spareNumbers) - 1; last >= 0 {
		number := h.spareNumbers[last]
		h.spareNumbers = h.spareNumbers[:last]
		return number, nil
	}
	number := (h.numbersGiven+1)*h.job.Plane.Size() + h.job.Rank
	if number >= 1<<(32-identityBits) {
		return 0, fmt.Errorf("it is the first member of %d windows, which is the most in a job of this size; free some", h.numbersGiven)
	}
	h.numbersGiven++
	return number, nil
}
