package transport

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/links"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/internal/subtransport"
)

// A Window is memory of equal size on every rank, which peers reach by offset. As an argument of a
// launch it arrives in the kernel as a multipeer::Window.
type Window struct {
	transport *MultiPeerTransport
	serial    int // counts the transport's windows, so it is equal on all ranks
	arg       layout.Window
	borrowed  bool // the memory is the caller's
	freed     atomic.Bool

	memory subtransport.Memory
	queued *links.Window
	parts  *device.Buffer
}

type windowOffer struct {
	Bytes  int             `json:"bytes"`
	Mapped json.RawMessage `json:"mapped"`
	Queued links.Offer     `json:"queued,omitempty"`
}

// NewWindow allocates a zeroed window. It is collective, and when it returns on one rank, that rank's
// kernels may use the part of every connected peer.
//
// Sizes that differ, or no memory on one rank, are an error on all, after which the transport still
// works. A window is a device allocation on each rank and a mapping on each of its peers, so a few
// large ones cost less than many small ones.
func (t *MultiPeerTransport) NewWindow(ctx context.Context, bytes int) (*Window, error) {
	return t.addWindow(ctx, "NewWindow", &Window{transport: t}, bytes)
}

// Register makes a window of the caller's own buffer, and leaves its bytes as they are. It is
// collective in the manner of NewWindow, and [Window.Free] undoes it.
//
// The buffer is on the rank's device, and starts on a multiple of 16 anywhere in an allocation, such as
// a framework's. It must stay allocated until Free or Close has returned. Mapped peers see its whole
// allocation, which must be shareable: from cuMemAlloc, from cuMemCreate with a handle type and in any
// number of segments, or from [device.Device.Alloc]. If not, all ranks get an error with the cause.
func (t *MultiPeerTransport) Register(ctx context.Context, buffer device.Ptr, bytes int) (*Window, error) {
	return t.addWindow(ctx, "Register", &Window{transport: t, borrowed: true, arg: layout.Window{Local: uint64(buffer)}}, bytes)
}

func (t *MultiPeerTransport) addWindow(ctx context.Context, step string, w *Window, bytes int) (*Window, error) {
	err := t.collective(ctx, t.config.WaitTimeout, func(ctx context.Context) error {
		v, err := t.ready()
		if err != nil {
			return err
		}
		t.lastWindow++
		w.serial, w.arg.Owner, t.windows[w] = t.lastWindow, v.handle.State, struct{}{}
		if err := w.connect(ctx, step, bytes); err != nil {
			if undoErr := w.release(ctx); undoErr != nil {
				t.job.Log.Debug("what is left of a failed window stays until Close", "error", undoErr)
			}
			return err
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return w, nil
}

func (w *Window) connect(ctx context.Context, step string, bytes int) error {
	t := w.transport
	mine, err := w.prepare(bytes)
	if w.memory != nil {
		defer w.memory.Withdraw()
	}
	offers, err := control.Gather(ctx, t.job.Plane, step, mine, err)
	if err != nil {
		return err
	}
	if err := allSame(offers, "a window's size", func(o *windowOffer) int { return o.Bytes }); err != nil {
		return fmt.Errorf("%w; %s", err, sameValue)
	}

	mapped, queued := make([]json.RawMessage, len(offers)), make([]links.Offer, len(offers))
	for rank, offer := range offers {
		mapped[rank], queued[rank] = offer.Mapped, offer.Queued
	}
	parts := make([]layout.Part, len(offers))
	parts[t.job.Rank].Mapped = w.arg.Local
	if err = w.memory.Map(ctx, mapped, parts); err == nil {
		err = w.queued.Publish(queued, parts, w.parts)
	}
	return t.job.Plane.Agree(ctx, "map a window", err)
}

// partAlignment lets kernels copy between equal offsets of two parts in vectors.
const partAlignment = 16

// obtain gets this rank's part.
func (w *Window) obtain(bytes int) (err error) {
	mapper, buffer := w.transport.mapper, w.Ptr()
	switch {
	case !w.borrowed:
		if w.memory, err = mapper.Alloc(bytes); err != nil {
			return fmt.Errorf("cannot allocate a window of %d bytes: %w", bytes, err)
		}
		return nil
	case buffer%partAlignment != 0:
		err = fmt.Errorf("the address must be a multiple of %d", partAlignment)
	default:
		w.memory, err = mapper.Borrow(buffer, bytes)
	}
	if err != nil {
		return fmt.Errorf("cannot register %d bytes at %v: %w", bytes, buffer, err)
	}
	return nil
}

// prepare makes this rank's part ready for its peers.
func (w *Window) prepare(bytes int) (offer windowOffer, err error) {
	t := w.transport
	if err := w.obtain(bytes); err != nil {
		return offer, err
	}
	if w.parts, err = t.job.Device.Alloc(len(layout.Bytes(layout.Part{})) * t.Size()); err != nil {
		return offer, fmt.Errorf("cannot allocate a window's table: %w", err)
	}
	w.arg.Local, w.arg.Bytes, w.arg.Parts = uint64(w.memory.Ptr()), uint64(bytes), uint64(w.parts.Ptr())
	offer.Bytes = bytes
	if w.queued, offer.Queued, err = t.links.Register(queue.BufferAt(t.job.Device, w.memory.Ptr(), bytes)); err != nil {
		return offer, err
	}
	offer.Mapped, err = w.memory.Offer()
	return offer, err
}

// Ptr returns the address of this rank's part.
func (w *Window) Ptr() device.Ptr { return device.Ptr(w.arg.Local) }

// Size returns the size of each rank's part, in bytes.
func (w *Window) Size() int { return int(w.arg.Bytes) }

// Handle returns the window as a kernel takes it. After Free or Close, it is one on which every
// device call gives a status.
func (w *Window) Handle() devicehandle.Window {
	if w.freed.Load() {
		return devicehandle.Window{}
	}
	return devicehandle.Window(layout.Bytes(w.arg))
}

// KernelArg returns the bytes of [Window.Handle], so that the window itself can be given to a launch.
func (w *Window) KernelArg() []byte { return w.Handle().KernelArg() }

// Free releases the window, or gives a registered buffer back. It is collective, and first waits for
// the kernels that every rank has launched through its device, and for their puts. A second call does
// nothing. Close frees all windows that are left.
func (w *Window) Free(ctx context.Context) error {
	t := w.transport
	if w.freed.Load() {
		return nil
	}
	return t.collective(ctx, t.config.WaitTimeout, func(ctx context.Context) error {
		if w.freed.Load() {
			return nil
		}
		err := t.job.Device.Sync(ctx)
		if err == nil {
			err = t.links.Drain(ctx) // a put that was not flushed may still be on its way
		}
		serials, err := control.Gather(ctx, t.job.Plane, "Free", w.serial, err)
		if err != nil {
			return err
		}
		if err := allSame(serials, "the number of the window to free", func(serial *int) int { return *serial }); err != nil {
			return fmt.Errorf("%w; all ranks must free their windows in the same order", err)
		}
		return w.release(ctx)
	})
}

// release is collective, and needs the kernels of all ranks to be done with the window. If the ranks
// cannot agree that it is unmapped, the rest is left to Close.
func (w *Window) release(ctx context.Context) error {
	plane := w.transport.job.Plane
	w.freed.Store(true)
	var unmapErr error
	if w.memory != nil {
		unmapErr = w.memory.Unmap()
	}
	if w.queued != nil {
		unmapErr = errors.Join(unmapErr, w.queued.Close())
	}
	if err := plane.Agree(ctx, "unmap a window", unmapErr); err != nil {
		return err
	}
	// Freeing can wait for the kernels of other ranks in this process, so none may launch more yet.
	return plane.Agree(ctx, "free a window", w.free())
}

func (w *Window) free() error {
	w.freed.Store(true)
	delete(w.transport.windows, w)
	var errs []error
	if w.memory != nil {
		errs = append(errs, w.memory.Free())
	}
	if w.parts != nil {
		errs = append(errs, w.parts.Free())
	}
	return errors.Join(errs...)
}
