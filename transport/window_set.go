package transport

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sort"
	"sync"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/internal/waits"
	"github.com/multipeer/multipeer/transport/internal/checking"
	"github.com/multipeer/multipeer/transport/internal/health"
	"github.com/multipeer/multipeer/transport/internal/heap"
	"github.com/multipeer/multipeer/transport/internal/links"
)

// A windowSet makes and frees the windows of one heap. The heap provides their memory. The set makes sure that no
// kernel, graph, network or array still uses that memory when it is given back.
type windowSet struct {
	job    *subtransport.Job
	health *health.Monitor
	view   *currentView

	// Exchange sets these, through open.
	heap      *heap.Heap
	links     *links.Set
	lifetimes *core.Lifetimes
	checker   *checking.Checker // nil outside the checking mode, where no block has gaps
	owner     uint64            // the address of the rank's state, by which kernels refuse another transport's windows

	alone sync.RWMutex // held for reading by each call that is not collective, so that Close can wait for them

	mu           sync.Mutex
	live         map[*Window]struct{}
	byAddress    []*Window    // the live windows that are not registered buffers
	registered   []*Window    // by address, those from Register; they may overlap
	retains      int          // of all windows together
	afterRetains func() error // what Close has left to the last release
}

func newWindowSet(job *subtransport.Job, health *health.Monitor, view *currentView) *windowSet {
	return &windowSet{job: job, health: health, view: view, live: map[*Window]struct{}{}}
}

func (s *windowSet) open(heap *heap.Heap, links *links.Set, lifetimes *core.Lifetimes, checker *checking.Checker, owner uint64) {
	s.heap, s.links, s.lifetimes, s.checker, s.owner = heap, links, lifetimes, checker, owner
}

// addWindow is a collective call of the team. It makes a window of the block that alloc returns.
func (tm *Team) addWindow(ctx context.Context, alloc func(context.Context, *heap.Heap, heap.Group) (*heap.Block, error)) (w *Window, err error) {
	if tm.freed.Load() {
		return nil, errTeamFreed
	}
	s := tm.transport.windows
	err = tm.run(ctx, func(ctx context.Context, members control.Party) error {
		if !s.view.Load().exchanged {
			return ErrNotExchanged
		}
		g := heap.Group{Party: members, Ranks: tm.members}
		block, err := alloc(ctx, s.heap, g)
		if err == nil {
			err = s.watchGaps(ctx, g, block)
		}
		if err != nil {
			return err
		}
		if w, err = s.newWindow(tm, block); err != nil {
			s.health.Abort(fmt.Errorf("cannot keep track of a new window: %w", err)) // the other ranks have theirs
		}
		return err
	})
	return w, err
}

func (s *windowSet) newWindow(tm *Team, block *heap.Block) (*Window, error) {
	w := &Window{set: s, whole: &wholeWindow{block: block, team: tm, lifetime: new(device.Lifetime)}, arg: block.Window()}
	w.arg.Owner += s.owner
	life := core.Of(w.whole.lifetime)
	if err := s.lifetimes.Begin(life, func() error { return s.checkReplay(w) }); err != nil {
		return nil, err
	}
	w.arg.LifetimeWord, w.arg.LifetimeSerial = life.Word()

	s.mu.Lock()
	defer s.mu.Unlock()
	s.live[w] = struct{}{}
	if !block.Registered() {
		s.byAddress = slices.Insert(s.byAddress, s.firstEndingAfter(w.Ptr()), w)
	} else if tm != nil {
		s.registered = slices.Insert(s.registered, s.registeredUpTo(w.Ptr()), w)
	}
	return w, nil
}

// checkReplay returns why a graph that uses the window cannot be replayed, or nil if it can.
func (s *windowSet) checkReplay(w *Window) error {
	switch {
	case s.health.Closed():
		return fmt.Errorf("rank %d: %w", s.job.Rank, ErrClosed)
	case w.whole.freed.Load():
		return fmt.Errorf("rank %d: it uses a window of %d bytes that has been freed; capture it again with another", s.job.Rank, w.Size())
	}
	return w.whole.block.CheckToken()
}

// free is a collective call of the window's team.
func (s *windowSet) free(ctx context.Context, w *Window) error {
	tm := w.whole.team
	return tm.run(ctx, func(ctx context.Context, members control.Party) error {
		if w.whole.freed.Load() {
			return nil
		}
		defer s.allowRetains(w.whole)
		g := heap.Group{Party: members, Ranks: tm.members}
		if err := s.awaitUnused(ctx, g, w); err != nil {
			return err
		}
		// No rank may reuse the memory while a NIC still stores into it, or a graph on another rank can reach it.
		err := errors.Join(w.whole.block.Settle(ctx), s.unwatchGaps(ctx, g, w.whole.block), core.Of(w.whole.lifetime).End())
		if err := g.Agree(ctx, "mark a window as freed", err); err != nil {
			return err
		}
		s.forget(w)
		return s.giveBack(ctx, g, w.whole.block)
	})
}

// awaitUnused returns when no member can still read or write the window. It is collective.
func (s *windowSet) awaitUnused(ctx context.Context, g heap.Group, w *Window) error {
	err := s.forbidRetains(w.whole)
	if err == nil {
		err = s.awaitKernels(ctx, w)
	}
	if err == nil {
		err = s.links.Drain(ctx) // a put that was not flushed may still be on its way
	}
	identities, err := control.Gather(ctx, g, "Free", w.whole.block.Identity(), err)
	if err != nil {
		return err
	}
	if err := control.AllSameAmong(g.Ranks, identities, "the number of the window to free", func(id *uint32) uint32 { return *id }); err != nil {
		return errmsg.BadArgumentf("%w; all ranks must free their windows in the same order", err)
	}
	return nil
}

// awaitKernels returns when those of this rank's kernels that may use the window have ended.
func (s *windowSet) awaitKernels(ctx context.Context, w *Window) error {
	defer s.health.Calls.Begin(waits.Saying("Free is waiting for the rank's kernels to end")).End()
	if err := s.job.Device.Drain(ctx); err != nil {
		return err
	}
	return core.Of(w.whole.lifetime).DrainExternal(ctx)
}

func (s *windowSet) forget(w *Window) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w.whole.freed.Store(true)
	delete(s.live, w)
	if !w.whole.block.Registered() {
		i := s.firstEndingAfter(w.Ptr())
		s.byAddress = slices.Delete(s.byAddress, i, i+1)
	} else if w.whole.team != nil {
		i := s.registeredUpTo(w.Ptr()) - 1
		for s.registered[i] != w {
			i--
		}
		s.registered = slices.Delete(s.registered, i, i+1)
	}
}

// markAllFreed is for Close, which has stopped all calls.
func (s *windowSet) markAllFreed() {
	for w := range s.live {
		w.whole.freed.Store(true)
	}
}

// lifetimeAt returns the lifetime of the window that holds an address. The caller's own memory, registered or not,
// stays usable for as long as the caller keeps it, and so gets a lifetime that never ends.
func (s *windowSet) lifetimeAt(address device.Ptr) *device.Lifetime {
	if w := s.at(address); w != nil {
		return w.Lifetime()
	}
	return new(device.Lifetime)
}

// at returns the window that holds an address, or nil. It does not find registered buffers.
func (s *windowSet) at(address device.Ptr) *Window {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := s.firstEndingAfter(address); i < len(s.byAddress) && s.byAddress[i].Ptr() <= address {
		return s.byAddress[i]
	}
	return nil
}

// registeredAt returns the registered window that starts last at or before an address, or nil.
func (s *windowSet) registeredAt(address device.Ptr) *Window {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := s.registeredUpTo(address); n > 0 {
		return s.registered[n-1]
	}
	return nil
}

// registeredUpTo returns how many registered windows start at or before an address. The caller holds mu.
func (s *windowSet) registeredUpTo(address device.Ptr) int {
	return sort.Search(len(s.registered), func(i int) bool { return s.registered[i].Ptr() > address })
}

// firstEndingAfter returns an index into byAddress. The caller holds mu.
func (s *windowSet) firstEndingAfter(address device.Ptr) int {
	i, _ := slices.BinarySearchFunc(s.byAddress, address, func(w *Window, address device.Ptr) int {
		if w.Ptr().Add(w.Size()) <= address {
			return -1
		}
		return 1
	})
	return i
}
