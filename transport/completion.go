package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/waits"
)

// ErrPending matches the error of a wait that was given up because its context ended, when nothing has failed and the
// wait can be made again. That error matches the context's cause too. No failure of the transport matches ErrPending.
var ErrPending = errors.New("gave up waiting, and nothing has failed")

func gaveUp(ctx context.Context) error { return fmt.Errorf("%w: %w", ErrPending, context.Cause(ctx)) }

// endedContext makes a wait look once and return.
var endedContext = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

// Start queues calls as [Team.Enqueue] does, and returns their completion. Calls that are captured in a graph have
// none: theirs gives an error.
func (tm *Team) Start(stream *device.Stream, calls ...Call) (*Completion, error) {
	return tm.caller().enqueue(tm, stream, calls, started)
}

// A Completion tells when calls are done, and so all that was before them on their stream. It needs no closing.
type Completion struct {
	calls *teamCaller
	event *device.Event // nil if the calls were captured

	ending  sync.Once
	outcome error                 // valid after ending
	result  atomic.Pointer[error] // what the program has been told, which then stays
}

// Poll reports whether the calls are done, and if so their error or the transport's. It waits only after a failure,
// until the calls have let go of their buffers.
func (c *Completion) Poll() (done bool, err error) {
	if err = c.Wait(endedContext); errors.Is(err, ErrPending) {
		return false, nil
	}
	return true, err
}

// Wait waits until the calls are done, and returns their error or the transport's. If ctx ends first, the calls go on,
// and the error matches [ErrPending].
func (c *Completion) Wait(ctx context.Context) error {
	if c.event == nil {
		return errmsg.BadArgumentf("rank %d: calls that were captured in a graph have no completion: wait for the stream of the replay", c.calls.job.Rank)
	}
	if told := c.result.Load(); told != nil {
		return *told
	}
	defer c.calls.blocking.Begin(waits.Saying("Wait is waiting for a completion")).End()
	end := c.calls.health.BeginBlockingCall()
	done := c.await(ctx)
	end()
	err := c.calls.health.Acknowledge()
	switch {
	case done:
		err = cmp.Or(err, c.outcome)
	case err == nil:
		return gaveUp(ctx)
	default: // The program may free the calls' buffers next.
		draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.calls.drainTimeout)
		defer cancel()
		c.await(draining)
	}
	c.result.CompareAndSwap(nil, &err)
	return *c.result.Load()
}

// await reports whether the calls have ended before ctx, and then gives back what they have held.
func (c *Completion) await(ctx context.Context) bool {
	err := c.event.Drain(ctx)
	if ctx.Err() != nil && errors.Is(err, context.Cause(ctx)) {
		return false
	}
	c.end(err)
	return true
}

func (c *Completion) end(err error) {
	c.ending.Do(func() {
		if err == nil && c.calls.conclude != nil {
			err = c.calls.conclude()
		}
		c.outcome = errors.Join(err, c.event.Close())
		c.calls.memory.release(c.calls.uploads)
		c.calls.completions.remove(c)
	})
}

// newCompletion marks the end of the calls that have been queued. If that fails, their uploads stay until Close.
func (c *teamCaller) newCompletion() (*Completion, error) {
	if len(c.uploads) == 0 && c.capturing() {
		return &Completion{calls: c}, nil
	}
	event, err := c.job.Device.NewEvent()
	if err != nil {
		return nil, err
	}
	if err := c.stream.Record(event); err != nil {
		return nil, errors.Join(err, event.Close())
	}
	completion := &Completion{calls: c, event: event}
	c.completions.add(completion)
	return completion, nil
}

// A completionSet holds the completions that are not known to have ended. It ends those that nobody asks about.
type completionSet struct {
	mu    sync.Mutex
	open  map[*Completion]struct{}
	limit int // of their number, above which add looks for those that have ended
}

// spareCompletions keeps a program that asks about all its completions from ever paying for collect.
const spareCompletions = 64

func (s *completionSet) add(c *Completion) {
	s.mu.Lock()
	if s.open == nil {
		s.open = map[*Completion]struct{}{}
	}
	s.open[c] = struct{}{}
	crowded := len(s.open) > s.limit+spareCompletions
	s.mu.Unlock()
	if crowded {
		s.collect()
	}
}

func (s *completionSet) remove(c *Completion) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.open, c)
}

func (s *completionSet) list() []*Completion {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.open))
}

// collect ends the completions whose calls have ended. It does not wait.
func (s *completionSet) collect() {
	for _, c := range s.list() {
		c.await(endedContext)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limit = 2 * len(s.open)
}

// close ends all completions. Their calls must have ended.
func (s *completionSet) close() {
	for _, c := range s.list() {
		c.end(ErrClosed)
	}
}
