package main

// #include "bridge.h"
import "C"

import (
	"context"
	"time"
)

type callerContext struct {
	context.Context
	cancel context.CancelFunc
}

const contexts = kind[C.mp_context, callerContext]("context")

func contextOf(h C.mp_context) context.Context {
	if h.id == 0 {
		return context.Background()
	}
	return contexts.get(h).Context
}

//export mp_context_new
func mp_context_new(timeout C.int64_t, out *C.mp_context) C.mp_result {
	return guard(func() error {
		out := result(out)
		var c callerContext
		switch {
		case timeout == C.MP_NO_TIMEOUT:
			c.Context, c.cancel = context.WithCancel(context.Background())
		case timeout < 0:
			refuse("a timeout of %d ns: give 0 or more, or MP_NO_TIMEOUT", timeout)
		default:
			c.Context, c.cancel = context.WithTimeout(context.Background(), time.Duration(timeout))
		}
		*out = contexts.add(c, 0)
		return nil
	})
}

//export mp_context_cancel
func mp_context_cancel(h C.mp_context) {
	guard(func() error {
		if c, live := contexts.find(h); live {
			c.cancel()
		}
		return nil
	})
}

//export mp_context_free
func mp_context_free(h C.mp_context) {
	guard(func() error {
		return contexts.end(h, func(c callerContext) error {
			c.cancel()
			return nil
		})
	})
}
