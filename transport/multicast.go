package transport

import (
	"context"
	"errors"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/subtransport"
)

// A MulticastWindow is a window whose parts an NVSwitch can write or reduce all at once, for the device
// calls of multipeer::Multicast. Every other call takes it, and its slices, as any window.
type MulticastWindow struct {
	*Window
	fallback string
}

// NewMulticastWindow is [MultiPeerTransport.NewWindow], with the parts bound to one multicast object.
//
// That needs two ranks or more, each on a GPU of its own with multicast, and all pairs mapped. If the job
// is not so, or the set-up fails on any rank, all ranks get an ordinary window, on which the same kernels
// run: see [MulticastWindow.Fallback].
//
// The object takes one of the switches' few multicast slots, and the size is rounded up to megabytes.
// So make one large window, and use slices of it.
func (t *MultiPeerTransport) NewMulticastWindow(ctx context.Context, bytes int) (*MulticastWindow, error) {
	var fallback string
	w, err := t.addWindow(ctx, func(ctx context.Context) (*Window, error) {
		w, err := t.bindWindow(ctx, bytes)
		if _, refused := errors.AsType[*control.StepError](err); !refused {
			return w, err
		}
		fallback = err.Error()
		t.job.Log.Info("a window has no multicast object", "why", fallback)
		return t.heap.allocate(ctx, bytes)
	})
	if err != nil {
		return nil, err
	}
	return &MulticastWindow{Window: w, fallback: fallback}, nil
}

// bindWindow is collective. It makes a segment that is one window.
func (t *MultiPeerTransport) bindWindow(ctx context.Context, bytes int) (*Window, error) {
	memory, address, err := t.mapper.AllocMulticast(ctx, bytes)
	if err != nil {
		return nil, err
	}
	s, err := t.newSegment(ctx, "new multicast window", bytes, func() (subtransport.Memory, error) { return memory, nil })
	if err != nil {
		return nil, err
	}
	w := s.window(0, bytes)
	w.arg.Multicast = uint64(address)
	return w, nil
}

// Fallback says why the window has no multicast object, in the same words on all ranks. It is empty if
// it has one.
func (w *MulticastWindow) Fallback() string { return w.fallback }

// hasMulticast reports whether the peers' kernels can reach this rank through a multicast object. Unlike
// a mapping, that does not keep a part in place once its owner has let go.
func (t *MultiPeerTransport) hasMulticast() bool {
	for w := range t.windows {
		if w.arg.Multicast != 0 {
			return true
		}
	}
	return false
}
