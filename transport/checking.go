package transport

// This file has what the checking mode adds to the making and freeing of a window.

import (
	"context"

	"github.com/multipeer/multipeer/transport/internal/heap"
)

// watchGaps is a step of a new window's members. After an error the block stays until Close.
func (s *windowSet) watchGaps(ctx context.Context, g heap.Group, block *heap.Block) error {
	if !block.HasGaps() {
		return nil
	}
	if err := g.Agree(ctx, "fill a window's gaps", s.checker.FillGaps(block)); err != nil {
		return err
	}
	return g.Agree(ctx, "watch a window's gaps", s.checker.Watch(block, g.Ranks))
}

// unwatchGaps is for a window that no member uses any more. It returns the transport's failure if a gap has been written.
func (s *windowSet) unwatchGaps(ctx context.Context, g heap.Group, block *heap.Block) error {
	if !block.HasGaps() {
		return nil
	}
	if err := s.checker.Unwatch(ctx, block, g.IsJob()); err != nil {
		if g.IsJob() { // the ranks' heaps may now differ
			s.health.Abort(err)
		}
		return err
	}
	return s.health.Err()
}

// giveBack returns a window's memory to the heap. The checking mode keeps it from reuse for a while.
func (s *windowSet) giveBack(ctx context.Context, g heap.Group, block *heap.Block) error {
	if !block.HasGaps() || !s.checker.Keeps(block) {
		return s.heap.Free(ctx, g, block)
	}
	giveBack := s.heap.Reserve(block)
	err := s.heap.Free(ctx, g, block)
	if err := s.checker.Keep(block, g.IsJob(), giveBack); err != nil {
		s.health.Abort(err) // the other members have gone on
		return err
	}
	return err
}
