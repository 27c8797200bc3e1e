package heap

import (
	"context"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/layout"
)

// The lowest bits of a window's identity. Its number follows them.
const (
	isRegistered = 1 << iota
	isNumberedByARank
	identityBits = iota
)

// A Block is the memory of one window: a whole segment, or the same range of one on every rank. Any goroutine may use it.
type Block struct {
	segment  *segment
	room     Range // in the segment, if that is in the job's pool
	serial   int   // counts the blocks of the job's pool
	reserved bool  // see Heap.Reserve
}

// Window returns the fields of a kernel's argument that say where the block is. Its Owner holds only the form.
func (b *Block) Window() layout.Window {
	s, own := b.segment, b.segment.rank
	w := layout.Window{
		Offset: uint64(b.room.Offset), Parts: uint64(s.table.Ptr), Owner: uint64(s.form), Multicast: uint64(s.multicast),
		Identity: b.Identity(),
	}
	if s.form != layout.Opened {
		w.Local, w.Bytes = uint64(b.PartPtr(own)), uint64(b.SizeAt(own))
	}
	if s.private {
		w.Identity = s.identityOf(own)
	}
	return w
}

// Identity is equal on all members, and differs from that of each of their other windows.
func (b *Block) Identity() uint32 {
	if b.serial != 0 {
		return uint32(b.serial) << identityBits
	}
	return b.segment.identityOf(b.segment.number)
}

func (s *segment) identityOf(number int) uint32 {
	identity := uint32(number)<<identityBits | isNumberedByARank
	if s.registered {
		identity |= isRegistered
	}
	return identity
}

// Registered reports whether the memory is the caller's own, or a peer's.
func (b *Block) Registered() bool { return b.segment.registered }

// HasGaps reports whether each part has the heap's gap on either side.
func (b *Block) HasGaps() bool { return b.segment.backing != nil && b.segment.backing.gap > 0 }

// Owner returns the one rank that has a part, for a block from RegisterLocal or Open. For any other it returns -1.
func (b *Block) Owner() int {
	if b.segment.group.Party != nil {
		return -1
	}
	return b.segment.group.Ranks[0]
}

// Opened reports whether the block is from Open.
func (b *Block) Opened() bool { return b.segment.form == layout.Opened }

// SizeAt returns the size of a rank's part, or 0 if it has none.
func (b *Block) SizeAt(rank int) int {
	size := b.segment.parts[rank].size
	if b.serial != 0 {
		return min(size, b.room.Size)
	}
	return size
}

// PartPtr returns the address at which this rank's device sees a rank's part, or 0 if that is not mapped.
func (b *Block) PartPtr(rank int) device.Ptr {
	if base := b.segment.parts[rank].mapped; base != 0 {
		return base.Add(b.room.Offset)
	}
	return 0
}

// Settle returns when no NIC is still storing into the block what its sender had drained before the call.
func (b *Block) Settle(ctx context.Context) error { return b.segment.backing.network.Settle(ctx) }
