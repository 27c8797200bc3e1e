// Package health decides when a rank's transport has failed, and passes the failure on: from the rank's
// kernels and links to the other ranks, from those ranks to the kernels, and from both to the program.
//
// The host and the kernels talk through the host page, a page of pinned memory that both can reach without
// the driver. The host sets a word there to end the kernels' waits. A kernel records its first failed call
// there, and reports its long waits.
package health

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/waits"
)

// ErrClosed is the error of a transport that was closed before anything had failed.
var ErrClosed = errors.New("the transport is closed")

const (
	// pollPeriod is how long a kernel's failed call can stay unknown to the other ranks. A kernel cannot wake
	// a goroutine, so the host polls.
	pollPeriod = 20 * time.Millisecond
	// stopCallsTimeout is how long a failure waits for a driver that is blocked.
	stopCallsTimeout = 500 * time.Millisecond
)

// A Monitor follows the health of one transport on one rank. Its methods may be called from any goroutine.
type Monitor struct {
	// Calls are the host calls that may be waiting, for [Monitor.State].
	Calls waits.Calls

	plane  *control.Plane
	exiter *exiter // or nil

	life       context.Context // ends at a failure or at Close; its cause is the transport's error
	end        context.CancelCauseFunc
	open       context.Context // ends at Close
	markClosed context.CancelFunc

	failOnce         sync.Once
	reported         atomic.Bool           // the program has been given the transport's error
	reportedCutShort atomic.Bool           // a Sync has returned that Close cut a kernel short
	kernelAborted    atomic.Bool           // a kernel called abort while the transport still worked
	lack             atomic.Pointer[error] // see Exhausted
	blockingCalls    atomic.Int32          // see BeginBlockingCall

	stop       chan struct{}
	goroutines sync.WaitGroup
	polling    sync.Mutex // held during a poll, which may be seeking the rank at fault

	allocating    sync.Mutex
	pagesOfSpaces *device.Buffer // a layout.StatusPage for each slot of states; nil before the first space

	mu           sync.Mutex // guards the fields below, and keeps the page from being freed under a reader
	pageBuffer   *device.Buffer
	page         *layout.HostPage // nil before AllocPage and after Close
	states       stateBlock       // AttachKernels sets it
	syncWatch    *core.Watch      // makes the device's Sync methods return the failure
	acknowledged bool             // the program knows of the failure, so no call is held any more
	waits        recentWaits
	failedLinks  []failedLink // at most one for each peer
	aborting     bool         // the kernels' waits have been told to fail
	spaces       map[*Space]struct{}
	freeSlots    []int // of states, for spaces
}

// New starts a monitor for the job of a control plane. End it with BeginClose and then Close.
func New(plane *control.Plane) *Monitor {
	m := &Monitor{plane: plane, stop: make(chan struct{}), waits: recentWaits{}, spaces: map[*Space]struct{}{}}
	m.life, m.end = context.WithCancelCause(context.Background())
	m.open, m.markClosed = context.WithCancel(context.Background())
	plane.SetProblemSource(m.problems)
	m.goroutines.Go(m.pollUntilFailure)
	return m
}

// AllocPage allocates the host page for the kernels of a device.
func (m *Monitor) AllocPage(dev *device.Device) error {
	buffer, err := dev.AllocHost(layout.HostPageBytes)
	if err != nil {
		return fmt.Errorf("cannot allocate a page of pinned memory: %w", err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.pageBuffer, m.page = buffer, layout.HostPageAt(buffer.Bytes())
	livePages.add(&m.page.StatusPage)
	return nil
}

// AttachKernels must be called before kernels can make calls. It puts the transport's [layout.RankState] in a zeroed buffer,
// which starts with [StateBufferBytes] for that, and returns its address. From now on, the device's Sync methods return the
// transport's failure.
func (m *Monitor) AttachKernels(dev *device.Device, buffer *device.Buffer) (state device.Ptr, err error) {
	states := stateBlock{dev, buffer}
	if err := states.reset(0, m.pageBuffer.Ptr()); err != nil {
		return 0, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.states, m.syncWatch = states, core.Of(dev).Watches.Add(m.errForSync)
	return states.ptr(0), nil
}

// Life returns a context that ends when the transport fails or is closed, with its error as the cause.
func (m *Monitor) Life() context.Context { return m.life }

// Open returns a context that ends when Close begins. A failure does not end it.
func (m *Monitor) Open() context.Context { return m.open }

// Closed reports whether Close has begun.
func (m *Monitor) Closed() bool { return m.open.Err() != nil }

// Abort fails the transport on all ranks, with this rank at fault. It does nothing if the transport has
// already failed or is closed.
func (m *Monitor) Abort(reason error) {
	if m.life.Err() != nil {
		return
	}
	m.plane.Abort(reason)
	if failure := m.plane.Err(); failure != nil {
		reason = failure
	}
	m.Fail(reason)
}

// Fail fails the transport on this rank alone. Only the first cause counts.
//
// A failure becomes visible only after the rank's device calls have been stopped. An orderly close stops only
// the calls that wait, because what the program has queued must still be delivered.
func (m *Monitor) Fail(cause error) {
	m.failOnce.Do(func() {
		if !isOrderlyClose(cause) {
			m.abortWaits()
			m.stopCalls()
		}
		m.end(cause)
	})
	// An orderly close ends the waits only here, so that whoever sees an aborted kernel also finds the cause.
	m.abortWaits()
}

// isOrderlyClose reports whether a transport has ended by Close, and not by a failure. ErrClosed alone does not
// show that: the reason given to Abort may wrap the ErrClosed of another transport.
func isOrderlyClose(cause error) bool {
	var fault *control.Fault
	return errors.Is(cause, ErrClosed) && !errors.As(cause, &fault)
}

func (m *Monitor) abortWaits() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.aborting = true
	if m.page != nil {
		m.page.Abort()
	}
	for s := range m.spaces {
		if s.page != nil && s.failure.Load() == nil {
			s.page.Abort()
		}
	}
}

// stopCalls sets the words in device memory that device calls check first, unless a kernel has already set them.
func (m *Monitor) stopCalls() {
	m.mu.Lock()
	states, attached := m.states, m.syncWatch != nil && m.page != nil
	m.mu.Unlock()
	if !attached || m.kernelFault() != nil {
		return
	}
	written := make(chan struct{})
	m.goroutines.Go(func() {
		defer close(written)
		states.stopCalls(0)
		for _, s := range m.openSpaces() {
			states.stopCalls(s.slot)
		}
	})
	awaitWrite(written, func() bool { return m.kernelFault() != nil })
}

// kernelFault returns the first failed call of the rank's kernels, or nil.
func (m *Monitor) kernelFault() *layout.Fault {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.page == nil {
		return nil
	}
	return m.page.Fault()
}

// BeginClose lets all of the rank's kernels end: it fails their waits and releases their held calls. The
// transport's error becomes [ErrClosed], unless it has failed.
func (m *Monitor) BeginClose() {
	for _, s := range m.openSpaces() {
		s.poll()
	}
	m.Poll()
	m.Fail(ErrClosed)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.markClosed()
	if m.page != nil {
		m.page.Release() // this does not acknowledge the failure, so Close still reports a held call
	}
	for s := range m.spaces {
		s.releaseLocked(false)
	}
}

// Close stops the monitor and frees the host page. The rank's kernels must have ended. The error matches
// [ErrBadOutput] if a call has failed and the program has not been told.
func (m *Monitor) Close() (err error) {
	close(m.stop)
	m.goroutines.Wait()
	err = m.closeSpaces()
	m.mu.Lock()
	if m.syncWatch != nil {
		err = cmp.Or(m.finalReport(), err)
	}
	buffer := m.pageBuffer
	if m.page != nil {
		livePages.remove(&m.page.StatusPage)
	}
	m.pageBuffer, m.page = nil, nil
	m.mu.Unlock()
	if buffer == nil {
		return nil
	}
	return errors.Join(err, buffer.Free())
}
