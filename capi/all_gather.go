package main

// #include "bridge.h"
import "C"

import (
	"context"
	"fmt"
	"unsafe"
)

// A gatherer is a bootstrap or a transport.
type gatherer interface {
	AllGather(ctx context.Context, mine []byte) ([][]byte, error)
}

func allGather(ctx context.Context, among gatherer, mine *C.const_void, all unsafe.Pointer, bytes C.size_t) error {
	if mine == nil || all == nil {
		refuse("a buffer of the all-gather is NULL")
	}
	n := length(bytes)
	pieces, err := among.AllGather(ctx, unsafe.Slice((*byte)(unsafe.Pointer(mine)), n))
	for rank, piece := range pieces {
		if len(piece) != n {
			return fmt.Errorf("rank %d gave %d bytes to an all-gather of %d; all ranks must make the same call", rank, len(piece), n)
		}
		copy(unsafe.Slice((*byte)(unsafe.Add(all, rank*n)), n), piece)
	}
	return err
}

//export mp_bootstrap_all_gather
func mp_bootstrap_all_gather(ctx C.mp_context, boot C.mp_bootstrap, mine *C.const_void, all unsafe.Pointer, bytes C.size_t) C.mp_result {
	return guardWait(ctx, func(ctx context.Context) error { return allGather(ctx, bootstraps.get(boot), mine, all, bytes) })
}

//export mp_transport_all_gather
func mp_transport_all_gather(ctx C.mp_context, t C.mp_transport, mine *C.const_void, all unsafe.Pointer, bytes C.size_t) C.mp_result {
	return guardWait(ctx, func(ctx context.Context) error { return allGather(ctx, transports.get(t), mine, all, bytes) })
}
