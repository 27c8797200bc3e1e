package main

// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/multipeer/multipeer/transport"
)

// lastCallsGrace is how long a close waits for wrapped streams, in case the program has just queued a call.
const lastCallsGrace = 2 * time.Second

// failures tracks what the program knows of a transport's failure.
type failures struct {
	onFailure transport.OnFailure

	reported      atomic.Bool // a function has returned the failure, or the program has aborted or shrunk
	leftUnchecked atomic.Bool // a stream was closed with work that no sync had checked
}

// noteReported is called with each error that the program gets. If the error is a transport's failure, the calls
// that hold that transport's streams are released.
func noteReported(err error) {
	for _, r := range transports.all() {
		select {
		case <-r.Done():
			if errors.Is(err, r.Err()) {
				r.reported.Store(true)
				r.Acknowledge()
			}
		default:
		}
	}
}

//export mp_transport_await_failure
func mp_transport_await_failure(handle C.mp_context, t C.mp_transport) C.mp_result {
	return resultFor(recoverPanic(func() error {
		ctx, r := contextOf(handle), transports.get(t)
		select {
		case <-r.Done():
			return r.Err()
		case <-ctx.Done():
			return ctx.Err()
		}
	}))
}

//export mp_transport_exit
func mp_transport_exit(t C.mp_transport, status C.int) C.mp_result {
	return guard(func() error {
		transports.get(t).Exit(int(status))
		return nil
	})
}

// closeAndReport closes the transport. A failure that the program has not yet been given is returned as
// unreported if it may have affected a call of this rank, and is printed otherwise.
func (r *rank) closeAndReport() (unreported, err error) {
	all := streams.under(idOf(r.handle))
	if r.onFailure == transport.EndProcess {
		r.awaitLastCalls(all)
	}
	reported := r.reported.Load()
	if reported {
		r.Acknowledge()
	}
	err = r.Close()
	failure := r.Err()
	switch _, failed := errors.AsType[*transport.Fault](failure); {
	case errors.Is(err, transport.ErrBadOutput):
		return err, nil
	case reported:
	case failed && (r.leftUnchecked.Load() || slices.ContainsFunc(all, (*stream).unchecked)):
		return fmt.Errorf("rank %d: closing the transport: it has failed, so the output of calls that were not checked is not valid: %w",
			r.Rank(), failure), err
	case failed:
		fmt.Fprintf(os.Stderr, "multipeer: rank %d closes a transport that has failed: %v\n", r.Rank(), failure)
	case err == nil:
		// The program asked for the close that cut these waits short, so this is a warning and not an error.
		if cut := r.Device().Sync(cancelledContext()); cut != nil && !errors.Is(cut, context.Canceled) {
			fmt.Fprintf(os.Stderr, "multipeer: rank %d: %v\n", r.Rank(), cut)
		}
	}
	return nil, err
}

func (r *rank) awaitLastCalls(all []*stream) {
	ctx, cancel := context.WithTimeout(context.Background(), lastCallsGrace)
	defer cancel()
	go func() {
		select {
		case <-r.Done(): // a held stream never becomes idle
			cancel()
		case <-ctx.Done():
		}
	}()
	for _, s := range all {
		if s.Wrapped() {
			_ = s.Drain(ctx) // Close reports a call that it cuts short
		}
	}
}
