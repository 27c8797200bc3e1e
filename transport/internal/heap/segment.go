package heap

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"unsafe"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/transport/internal/links"
)

// A segment is memory that the members of a group have shared with each other, and a table through which kernels find
// it. Each member's memory is called its part. It does not change once it has been shared.
type segment struct {
	group      Group // has no Party if one rank has made the segment alone
	rank       int
	registered bool       // the memory is the callers'
	multicast  device.Ptr // the address of its multicast object, or 0
	form       layout.Form
	// private makes kernels take it for another window than the other members', so that no collective reaches into it.
	private bool
	number  int // given by the first member

	// This rank's part is a range of a backing. Unless that is in the team pool, it is the whole of it.
	backing    *backing
	room       Range
	inTeamPool bool
	reserved   bool     // see Heap.Reserve
	opening    *opening // in place of those, for a segment from Open

	parts    map[int]part // by rank
	mappings []subtransport.PeerMemory
	table    table
	network  *links.Table
}

// A part is a member's memory as this rank reaches it.
type part struct {
	size   int
	mapped device.Ptr // or 0
	remote links.Remote
}

// A partOffer is what the other ranks need to reach one rank's part.
type partOffer struct {
	Bytes  int             `json:"bytes"`
	Offset int             `json:"offset,omitempty"` // in the memory of the next two
	Mapped json.RawMessage `json:"mapped"`
	Queued links.Offer     `json:"queued,omitempty"`
	Number int             `json:"number,omitempty"`
	standIn
}

func (h *Heap) newSegment(g Group) *segment {
	return &segment{group: g, rank: h.job.Rank, parts: map[int]part{}}
}

// backWith makes a whole backing the segment's part, or returns the error.
func (s *segment) backWith(b *backing, err error) error {
	if err == nil {
		s.backing, s.room = b, Range{0, b.size}
	}
	return err
}

// share is collective. If it fails on any member, or one brings a localErr, it leaves nothing behind.
func (h *Heap) share(ctx context.Context, s *segment, step string, localErr error) error {
	h.track(s)
	mine, withdraw, err := h.offer(s, localErr)
	offers, err := control.Gather(ctx, s.group, step, mine, err)
	if err == nil && !s.registered {
		err = sameSize(s.group, offers, func(o *partOffer) int { return o.Bytes })
	}
	offered := err == nil
	if offered {
		err = s.group.Agree(ctx, "map a window", h.reachParts(ctx, s, offers))
	}
	withdraw()
	if err == nil {
		return nil
	}
	var undoErr error
	if offered || s.group.IsJob() {
		undoErr = h.release(ctx, s.group, s)
	} else {
		undoErr = h.freeLocal(s) // No member has mapped it, and they may have given the call up.
	}
	if undoErr != nil {
		h.job.Log.Debug("what is left of a failed window stays until Close", "error", undoErr)
	}
	return err
}

func (h *Heap) track(s *segment) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.segments[s] = struct{}{}
}

func sameSize[T any](g Group, all []T, size func(*T) int) error {
	if err := control.AllSameAmong(g.Ranks, all, "a window's size", size); err != nil {
		return errmsg.BadArgumentf("%w; all ranks must give the same", err)
	}
	return nil
}

// offer makes this rank's part ready for the other members, until withdraw is called.
func (h *Heap) offer(s *segment, localErr error) (offer partOffer, withdraw func(), err error) {
	if localErr == nil && s.group.Rank() == 0 {
		s.number, localErr = h.takeNumber()
	}
	if localErr != nil {
		return offer, func() {}, localErr
	}
	defer h.job.Time("export a segment")()
	mapped := s.backing.memory.Offer(s.group.Ranks)
	offer = partOffer{Bytes: s.room.Size, Offset: s.room.Offset, Mapped: mapped.Text, Number: s.number}
	offer.standIn, err = h.offerStandIn(s.backing.network, mapped.Refused, s.registered)
	offer.Queued = s.backing.network.Offer()
	return offer, mapped.Withdraw, err
}

// reachParts maps the members' parts, and writes the segment's table.
func (h *Heap) reachParts(ctx context.Context, s *segment, offers []partOffer) error {
	s.number = offers[0].Number
	for member, offer := range offers {
		if offer.Bytes != s.room.Size || offer.serves(s.rank) {
			s.form = layout.Uneven
		}
		s.private = s.private || len(offer.Unmapped) > 0
		if err := h.reachPart(ctx, s, s.group.Ranks[member], &offer); err != nil {
			return err
		}
	}
	if own := s.parts[s.rank]; own.mapped == 0 {
		own.mapped = s.backing.memory.Ptr().Add(s.room.Offset)
		s.parts[s.rank] = own
	}
	return h.publish(s)
}

// reachPart adds a rank's part to the segment, and maps it if the rank is a mapped peer.
func (h *Heap) reachPart(ctx context.Context, s *segment, rank int, offer *partOffer) error {
	p := part{size: offer.Bytes, remote: links.Remote{Offer: offer.Queued, Offset: offer.Offset}}
	if offer.serves(s.rank) {
		p.remote.Unmapped, p.remote.StandIn = true, offer.Queues
	} else if h.mapper.Maps(rank) {
		mapping, err := h.mapper.Map(ctx, rank, offer.Mapped, offer.Offset+offer.Bytes+s.gapAfterPart())
		if s.registered && errors.Is(err, device.ErrNotSupported) {
			err = fmt.Errorf("%w; %s", err, useMappableMemory)
		}
		if err != nil {
			return fmt.Errorf("cannot map rank %d's part of the window: %w", rank, err)
		}
		s.mappings, p.mapped = append(s.mappings, mapping), mapping.Ptr.Add(offer.Offset)
	}
	s.parts[rank] = p
	return nil
}

// gapAfterPart is 0 unless the part is cut from a larger backing.
func (s *segment) gapAfterPart() int {
	if s.inTeamPool {
		return s.backing.gap
	}
	return 0
}

// publish writes the table of a segment that has a part here. It has an entry for every rank of the job, because any
// rank may be the peer of a move that starts in this rank's part.
func (h *Heap) publish(s *segment) (err error) {
	h.track(s)
	parts, remotes := make([]layout.Part, h.job.Plane.Size()), map[int]links.Remote{}
	for rank, p := range s.parts {
		parts[rank], remotes[rank] = layout.Part{Mapped: uint64(p.mapped), Bytes: uint64(p.size)}, p.remote
	}
	if s.multicast != 0 {
		parts[0].Bound = uint64(len(s.parts))
	}
	if s.table, err = h.tables.take(h.job.Device, len(parts)*int(unsafe.Sizeof(parts[0]))); err != nil {
		return err
	}
	s.network, err = h.links.Publish(s.backing.network, remotes, parts, s.table.Ptr)
	return err
}

// release unmaps and frees a segment, which the kernels of all members must be done with. If they cannot agree that it
// is unmapped, it stays until Close.
func (h *Heap) release(ctx context.Context, g Group, s *segment) error {
	if s.registered { // The memory stays allocated, so letting go of it need not wait for the peers.
		return g.Agree(ctx, "unmap a window", errors.Join(s.unmap(), h.freeLocal(s)))
	}
	if err := g.Agree(ctx, "unmap a window", s.unmap()); err != nil {
		return err
	}
	// Freeing can wait for the kernels of other ranks in this process, so no rank may launch more until all have freed.
	return g.Agree(ctx, "free a window", h.freeLocal(s))
}

// unmap lets go of the other members' parts, and takes a part that is a whole backing from the networks.
func (s *segment) unmap() (err error) {
	if s.network != nil {
		s.network.Close()
	}
	for _, mapping := range s.mappings {
		err = errors.Join(err, mapping.Unmap())
	}
	if s.backing != nil && !s.inTeamPool {
		err = errors.Join(err, s.backing.network.Close())
	}
	return err
}

// freeLocal frees this rank's part. It is not collective.
func (h *Heap) freeLocal(s *segment) error {
	h.mu.Lock()
	delete(h.segments, s)
	if s.number != 0 && s.group.Ranks[0] == s.rank {
		h.spareNumbers = append(h.spareNumbers, s.number)
	}
	h.mu.Unlock()
	h.tables.giveBack(s.table)
	switch {
	case s.reserved:
	case s.inTeamPool:
		return h.teams.giveBack(s.backing, s.room)
	case s.backing != nil:
		return s.backing.free()
	}
	return nil
}
