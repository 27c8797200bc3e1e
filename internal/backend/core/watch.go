package core

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/multipeer/multipeer/internal/backend/driver"
)

var start = time.Now()

// A Watch makes a device's Sync methods report a failure that the device itself cannot see: a kernel whose wait for a
// peer has failed ends like any other. Each transport keeps one.
type Watch struct {
	list    *Watches
	failure func() error
}

// Watches are all those of one device.
type Watches struct {
	scopes

	mu         sync.Mutex
	active     []*Watch // The slice is replaced and never changed, so it can be read after the lock is released.
	unreported error    // left by watches that have ended

	waiting      atomic.Int32 // the Sync calls that have yet to ask for a failure
	waitingSince atomic.Int64 // when that count last rose from 0, as the time since start
}

// Add makes the Sync methods of the device and of its streams and events call failure after they have waited, and
// return its error. So a call of failure means that the program is told. The Drain methods never call it.
func (l *Watches) Add(failure func() error) *Watch {
	w := &Watch{list: l, failure: failure}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.active = append(slices.Clip(l.active), w)
	return w
}

// End ends the watch, so that the device can be used for other work. If the program has not heard of a failure yet,
// give it as unreported: the next Sync returns it, and later ones do not. Only the first call has any effect.
func (w *Watch) End(unreported error) {
	w.list.mu.Lock()
	defer w.list.mu.Unlock()
	if i := slices.Index(w.list.active, w); i >= 0 {
		w.list.active = slices.Delete(slices.Clone(w.list.active), i, i+1)
		w.list.unreported = cmp.Or(w.list.unreported, unreported)
	}
}

// Awaited reports whether a Sync is waiting. That Sync will return any failure that the watch has now.
func (w *Watch) Awaited() bool { return w.list.waiting.Load() > 0 }

// AwaitedFor returns for how long some Sync has been waiting, or 0 if none is.
func (w *Watch) AwaitedFor() time.Duration {
	if !w.Awaited() {
		return 0
	}
	return time.Since(start) - time.Duration(w.list.waitingSince.Load())
}

func (l *Watches) failure(marks []Mark) error {
	l.mu.Lock()
	active := l.active
	l.mu.Unlock()
	failures := l.scopeFailures(marks)
	for _, w := range active {
		if err := w.failure(); err != nil {
			failures = append(failures, err)
		}
	}
	if len(failures) == 1 {
		return failures[0]
	}
	if len(failures) > 1 {
		return errors.Join(failures...)
	}
	// This comes last, so that a watch that has just ended is not missed.
	l.mu.Lock()
	defer l.mu.Unlock()
	unreported := l.unreported
	l.unreported = nil
	return unreported
}

// Sync calls wait, and adds the watches' failures to its result. A failure replaces the error of ctx, which a caller
// would take for harmless. The marks are those of the work that wait waits for.
func (l *Watches) Sync(ctx context.Context, wait func(context.Context) error, marks []Mark) error {
	count := func(change int32) {
		l.waiting.Add(change)
		for _, m := range marks {
			m.scope.waiting.Add(change)
		}
	}
	if l.waiting.Load() == 0 {
		l.waitingSince.Store(int64(time.Since(start)))
	}
	count(1)
	waitErr := wait(ctx)
	count(-1)
	if waitErr == nil {
		defer l.Clear(marks)
	}
	if errors.Is(waitErr, driver.ErrCapturing) {
		return waitErr
	}
	switch failure := l.failure(marks); {
	case failure == nil:
		return waitErr
	case waitErr == nil || ctx.Err() != nil && errors.Is(waitErr, context.Cause(ctx)):
		return failure
	default:
		return errors.Join(failure, waitErr)
	}
}
