package main

// #include "bridge.h"
import "C"

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/transport"
)

// The headers are embedded only so that Go's build cache, which does not watch subfolders, notices their changes.
var (
	//go:embed include/multipeer.h
	_ string
	//go:embed include/multipeer_collective.h
	_ string
	//go:embed include/multipeer_stream.h
	_ string
)

// A codedError is an error that knows its result.
type codedError struct {
	error
	result C.mp_result
}

func (e codedError) Unwrap() error { return e.error }

var errForked = codedError{errors.New("multipeer does not survive fork: call exec, or load the library only after the fork"), C.MP_FORKED}

// refuse ends the exported function that is running with MP_BAD_ARGUMENT. It panics, and guard recovers,
// so arguments can be checked where they are used.
func refuse(format string, args ...any) {
	panic(codedError{fmt.Errorf(format, args...), C.MP_BAD_ARGUMENT})
}

// guard runs the body of an exported function, and leaves its error with the calling thread.
func guard(body func() error) C.mp_result {
	err := recoverPanic(body)
	if _, ok := errors.AsType[*transport.Fault](err); ok {
		// A caller that cancels, as Python does on Ctrl-C, may not read the error.
		if resultOf(err) != C.MP_CANCELED {
			noteReported(err)
		}
	} else if fault, ok := errors.AsType[*transport.SpaceFault](err); ok {
		fault.Acknowledge()
	}
	return resultFor(err)
}

// resultFor leaves an error with the calling thread, and returns its result.
func resultFor(err error) C.mp_result {
	if err == nil {
		return C.MP_OK
	}
	rank, result := -1, resultOf(err)
	if fault, ok := errors.AsType[*transport.Fault](err); ok {
		rank = fault.Rank
	} else if fault, ok := errors.AsType[*transport.SpaceFault](err); ok {
		rank = fault.Rank
	}
	C.bridge_set_error(result, C.CString(err.Error()), C.int(rank))
	return result
}

// recoverPanic turns a panic into an error.
func recoverPanic(body func() error) (err error) {
	if C.bridge_forked != 0 {
		return errForked
	}
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case codedError:
			err = cause
		default:
			err = codedError{fmt.Errorf("a bug in multipeer, please report it: %v\n%s", cause, debug.Stack()), C.MP_INTERNAL_ERROR}
		}
	}()
	return body()
}

// guardWait is guard for a function that takes a context.
func guardWait(handle C.mp_context, body func(context.Context) error) C.mp_result {
	return guard(func() error {
		ctx := contextOf(handle)
		err := body(ctx)
		// Cutting a collective short also fails the transport, but the caller needs to hear that its context ended.
		if err != nil && ctx.Err() != nil {
			return codedError{err, resultOf(ctx.Err())}
		}
		return err
	})
}

// guardValue is guard for a function that returns a value, or `failed`.
func guardValue[T any](failed T, body func() T) T {
	value := failed
	guard(func() error {
		value = body()
		return nil
	})
	return value
}

func guardInt(body func() int) C.int { return C.int(guardValue(-1, body)) }

var results = []struct {
	err    error
	result C.mp_result
}{
	{transport.ErrClosed, C.MP_CLOSED},
	{transport.ErrSpaceClosed, C.MP_CLOSED},
	{bootstrap.ErrClosed, C.MP_CLOSED},
	{device.ErrClosed, C.MP_CLOSED},
	{context.DeadlineExceeded, C.MP_DEADLINE},
	{context.Canceled, C.MP_CANCELED},
	{device.ErrNotSupported, C.MP_NOT_SUPPORTED},
	{bootstrap.ErrNoLauncher, C.MP_NO_LAUNCHER},
	{transport.ErrNotExchanged, C.MP_NOT_EXCHANGED},
	{device.ErrNotResident, C.MP_NOT_RESIDENT},
	{device.ErrBadArgument, C.MP_BAD_ARGUMENT},
}

func resultOf(err error) C.mp_result {
	if coded, ok := errors.AsType[codedError](err); ok {
		return coded.result
	}
	if _, ok := errors.AsType[*transport.Fault](err); ok {
		return C.MP_FAULT
	}
	if _, ok := errors.AsType[*transport.SpaceFault](err); ok {
		return C.MP_COMMUNICATOR_FAULT
	}
	for _, known := range results {
		if errors.Is(err, known.err) {
			return known.result
		}
	}
	return C.MP_ERROR
}
