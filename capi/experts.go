package main

// #include "bridge.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/multipeer/multipeer/collective"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/transport"
)

// A layer is one batch of some Experts, with handles for its windows and for all batches.
type layer struct {
	*collective.ExpertBatch
	experts *collective.Experts
	batches []C.mp_experts

	received, scales, offsets, counts, rows, weights, origins, outputs, routing C.mp_window
}

const layers = kind[C.mp_experts, *layer]("layer of experts")

// addLayer returns the first batch, which owns the others.
func addLayer(e *collective.Experts, c C.mp_communicator) C.mp_experts {
	batches, owner := make([]C.mp_experts, len(e.Batches)), idOf(c)
	for i, b := range e.Batches {
		l := &layer{ExpertBatch: b, experts: e, batches: batches}
		batches[i] = layers.add(l, owner)
		owner = idOf(batches[0])
		add := func(w *transport.Window) C.mp_window {
			return windows.add(window{Window: w, slice: true, fallback: notMulticast}, idOf(batches[0]))
		}
		l.received, l.scales, l.offsets, l.counts, l.rows = add(b.Received), add(b.Scales), add(b.Offsets), add(b.Counts), add(b.Rows)
		l.weights, l.origins, l.outputs, l.routing = add(b.Weights), add(b.Origins), add(b.Outputs), add(b.Routing)
	}
	return batches[0]
}

//export mp_experts_new
func mp_experts_new(ctx C.mp_context, c C.mp_communicator, options *C.const_expert_options, out *C.mp_experts) C.mp_result {
	return guardWait(ctx, func(ctx context.Context) error {
		out, o := result(out), sizedStruct("mp_expert_options", options)
		e, err := collective.NewExperts(ctx, communicators.get(c).Communicator, collective.ExpertOptions{
			Experts: int(o.experts), TopK: int(o.top_k), Hidden: int(o.hidden), Tokens: int(o.tokens), Capacity: int(o.capacity),
			Grouped: o.grouped != 0, Alignment: int(o.alignment), Batches: int(o.batches), Blocks: int(o.blocks),
		})
		if err == nil {
			*out = addLayer(e, c)
		}
		return err
	})
}

//export mp_experts_close
func mp_experts_close(ctx C.mp_context, e C.mp_experts) C.mp_result {
	return guardWait(ctx, func(ctx context.Context) error {
		return layers.end(e, func(l *layer) error {
			if l.ExpertBatch != l.experts.ExpertBatch {
				return errmsg.BadArgumentf("a batch is closed with its layer")
			}
			return l.experts.Close(ctx)
		})
	})
}

//export mp_experts_allow
func mp_experts_allow(e C.mp_experts, allowed C.int) C.mp_result {
	return guard(func() error { return layers.get(e).experts.Allow(collective.Allowance(allowed)) })
}

//export mp_experts_local
func mp_experts_local(e C.mp_experts, first, count *C.int) C.mp_result {
	return guard(func() error {
		from, n := layers.get(e).experts.Local()
		*result(first), *result(count) = C.int(from), C.int(n)
		return nil
	})
}

//export mp_experts_batch
func mp_experts_batch(e C.mp_experts, index C.size_t, out *C.mp_experts) C.mp_result {
	return guard(func() error {
		out, batches := result(out), layers.get(e).batches
		if length(index) >= len(batches) {
			refuse("there is no batch %d: the option batches is %d", index, len(batches))
		}
		*out = batches[index]
		return nil
	})
}

//export mp_experts_handle_bytes
func mp_experts_handle_bytes(e C.mp_experts, bytes *C.size_t) C.mp_result {
	return guard(func() error {
		*result(bytes) = C.size_t(layers.get(e).experts.HandleBytes())
		return nil
	})
}

//export mp_experts_received
func mp_experts_received(e C.mp_experts) C.mp_window {
	return guardValue(C.mp_window{}, func() C.mp_window { return layers.get(e).received })
}

//export mp_experts_offsets
func mp_experts_offsets(e C.mp_experts) C.mp_window {
	return guardValue(C.mp_window{}, func() C.mp_window { return layers.get(e).offsets })
}

//export mp_experts_rows
func mp_experts_rows(e C.mp_experts) C.mp_window {
	return guardValue(C.mp_window{}, func() C.mp_window { return layers.get(e).rows })
}

//export mp_experts_outputs
func mp_experts_outputs(e C.mp_experts) C.mp_window {
	return guardValue(C.mp_window{}, func() C.mp_window { return layers.get(e).outputs })
}

//export mp_experts_routing
func mp_experts_routing(e C.mp_experts) C.mp_window {
	return guardValue(C.mp_window{}, func() C.mp_window { return layers.get(e).routing })
}

//export mp_experts_scales
func mp_experts_scales(e C.mp_experts) C.mp_window {
	return guardValue(C.mp_window{}, func() C.mp_window { return layers.get(e).scales })
}

//export mp_experts_counts
func mp_experts_counts(e C.mp_experts) C.mp_window {
	return guardValue(C.mp_window{}, func() C.mp_window { return layers.get(e).counts })
}

//export mp_experts_weights
func mp_experts_weights(e C.mp_experts) C.mp_window {
	return guardValue(C.mp_window{}, func() C.mp_window { return layers.get(e).weights })
}

//export mp_experts_origins
func mp_experts_origins(e C.mp_experts) C.mp_window {
	return guardValue(C.mp_window{}, func() C.mp_window { return layers.get(e).origins })
}

//export mp_experts_dispatch
func mp_experts_dispatch(e C.mp_experts, s C.mp_stream, tokens C.mp_place, count C.size_t, ids *C.const_int64_t, weights *C.const_float) C.mp_result {
	return guard(func() error {
		return layers.get(e).Dispatch(queueOn(s), placeOf(tokens), length(count), arrayPtr(ids), arrayPtr(weights))
	})
}

//export mp_experts_combine
func mp_experts_combine(e C.mp_experts, s C.mp_stream, dst unsafe.Pointer) C.mp_result {
	return guard(func() error { return layers.get(e).Combine(queueOn(s), devicePtr(dst)) })
}

//export mp_experts_dispatch_with
func mp_experts_dispatch_with(e C.mp_experts, s C.mp_stream, tokens *C.const_expert_tokens) C.mp_result {
	return guard(func() error {
		t := sizedStruct("mp_expert_tokens", tokens)
		return layers.get(e).DispatchWith(queueOn(s), collective.Tokens{
			Rows: devicePtr(t.rows), Count: length(t.count), Format: collective.TokenFormat(t.format), Scales: arrayPtr(t.scales),
			IDs: arrayPtr(t.ids), Weights: arrayPtr(t.weights), Handle: devicePtr(t.handle), Routed: t.routed != 0, SendOnly: t.send_only != 0,
		})
	})
}

//export mp_experts_combine_with
func mp_experts_combine_with(e C.mp_experts, s C.mp_stream, sums *C.const_expert_sums) C.mp_result {
	return guard(func() error {
		o := sizedStruct("mp_expert_sums", sums)
		return layers.get(e).CombineWith(queueOn(s), collective.Sums{
			Rows: devicePtr(o.rows), Count: length(o.count), Handle: devicePtr(o.handle), Weights: arrayPtr(o.weights),
			Unweighted: o.unweighted != 0, SendOnly: o.send_only != 0,
		})
	})
}

//export mp_experts_receive
func mp_experts_receive(e C.mp_experts, s C.mp_stream) C.mp_result {
	return guard(func() error { return layers.get(e).Receive(queueOn(s)) })
}
