package transport

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/layout"
)

// Abort fails the transport on all ranks, with this rank at fault for the given reason. Kernels that
// wait return with a status. It does nothing to a transport that has failed or is closed.
func (t *MultiPeerTransport) Abort(reason error) {
	if reason == nil {
		reason = errors.New("aborted, with no reason given")
	}
	if t.health.life.Err() == nil {
		t.health.abort(reason)
	}
}

// Err returns nil while the transport works. Afterwards it returns why not, and always the same:
// an error that names the rank at fault, or [ErrClosed]. A kernel's failed wait shows here as soon as
// that kernel has ended.
func (t *MultiPeerTransport) Err() error {
	t.health.poll()
	return context.Cause(t.health.life)
}

// Done returns a channel that is closed when the transport fails or is closed.
func (t *MultiPeerTransport) Done() <-chan struct{} { return t.health.life.Done() }

// pollPeriod is how long a kernel's failed wait can stay unknown to the other ranks. A kernel cannot
// wake a goroutine, so the host looks.
const pollPeriod = 20 * time.Millisecond

// health carries failures both ways between the control plane and the rank's kernels.
type health struct {
	plane *control.Plane
	life  context.Context // its cause is the transport's error
	end   context.CancelCauseFunc

	broken atomic.Pointer[error] // the first link to fail

	stop     chan struct{}
	watching sync.WaitGroup

	mu     sync.Mutex // keeps the page from being freed under a reader
	buffer *device.Buffer
	page   *layout.HostPage // nil before attach and after detach
}

func newHealth(plane *control.Plane) *health {
	h := &health{plane: plane, stop: make(chan struct{})}
	h.life, h.end = context.WithCancelCause(context.Background())
	h.watching.Go(h.watch)
	return h
}

// attach makes the page through which dev's kernels are reached.
func (h *health) attach(dev *device.Device) error {
	buffer, err := dev.AllocHost(layout.HostPageBytes)
	if err != nil {
		return fmt.Errorf("cannot allocate a page of pinned memory: %w", err)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.buffer, h.page = buffer, layout.HostPageAt(buffer.Bytes())
	return nil
}

func (h *health) watch() {
	ticker := time.NewTicker(pollPeriod)
	defer ticker.Stop()
	for {
		select {
		case <-h.stop:
			return
		case <-h.plane.Done():
			h.fail(h.plane.Err())
			return
		case <-ticker.C:
			h.poll()
		}
	}
}

// poll takes notice of a verdict or of a kernel's failed wait. A wait that Close has cut short counts
// too: the peers may be waiting for the rest of that kernel's work.
func (h *health) poll() {
	if verdict := h.plane.Err(); verdict != nil {
		h.fail(verdict)
		return
	}
	switch fault, broken := h.fault(), h.broken.Load(); {
	case broken != nil && h.life.Err() == nil:
		h.abortUnlessExplained(*broken)
	case fault == nil:
	case fault.Code == layout.Network:
		h.abortUnlessExplained(fault)
	case fault.Code == layout.Aborted && errors.Is(context.Cause(h.life), ErrClosed):
		h.abort(fmt.Errorf("closed its transport too early: %w", fault))
	case fault.Code == layout.Timeout && h.plane.Departure() != nil:
		h.abort(fmt.Errorf("%w, after %w", fault, h.plane.Departure()))
	default:
		h.abort(fault)
	}
}

func (h *health) fault() *layout.Fault {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.page == nil {
		return nil
	}
	return h.page.Fault()
}

// linkFailed notes the failure of a link, for the next poll.
func (h *health) linkFailed(peer int, cause error) {
	h.broken.CompareAndSwap(nil, new(fmt.Errorf("its link to rank %d failed: %w", peer, cause)))
}

// abortUnlessExplained first listens for a verdict. A link also breaks when its peer dies or gives up,
// and that news takes a longer way.
func (h *health) abortUnlessExplained(reason error) {
	if h.plane.Verdict(h.life) == nil && h.plane.Departure() != nil {
		reason = fmt.Errorf("%w, after %w", reason, h.plane.Departure())
	}
	h.abort(reason)
}

// abort fails the transport on all ranks.
func (h *health) abort(reason error) {
	h.plane.Abort(reason)
	if verdict := h.plane.Err(); verdict != nil {
		reason = verdict
	}
	h.fail(reason)
}

// fail fails the transport on this rank. The first cause stays.
func (h *health) fail(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.end(cause) // first, so that whoever sees an aborted kernel finds the cause
	if h.page != nil {
		h.page.Abort()
	}
}

// detach ends the watch and frees the page. No kernel may be running.
func (h *health) detach() error {
	close(h.stop)
	h.watching.Wait()
	h.mu.Lock()
	buffer := h.buffer
	h.buffer, h.page = nil, nil
	h.mu.Unlock()
	if buffer == nil {
		return nil
	}
	return buffer.Free()
}
