package collective

import (
	"cmp"
	"errors"
	"structs"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/transport"
)

// An ExpertBatch has the buffers of one batch of [Experts]. An assignment is one token's choice of one expert. The windows
// stay in place until the layer is closed, and need no Free. A dispatch fills all but Outputs.
//
// Each dispatch is followed by one combine, and must be one that can be routed. Anything else fails the
// transport, unless the caller has chosen to handle it with [Experts.Allow].
type ExpertBatch struct {
	// Received holds rows of bf16 or FP8, end to end. It has each token once, by rank and then by token, or with
	// [ExpertOptions.Grouped] a row for each assignment.
	Received *transport.Window
	// Scales holds a float32 for each 128 values of FP8 in Received, by which to multiply them.
	Scales *transport.Window
	// Offsets holds a uint32 for each expert of a full run, and one more: where its assignments start.
	Offsets *transport.Window
	// Counts holds a uint32 for each expert of a full run: its assignments without the padding.
	Counts *transport.Window
	// Rows, Weights and Origins hold a uint32, a float32 and an [Origin] for each assignment. Those of one expert are ordered
	// by rank and then by token.
	Rows, Weights, Origins *transport.Window
	// Outputs has a row of bf16 for each assignment.
	Outputs *transport.Window
	// Routing holds the last dispatch's [Routing].
	Routing *transport.Window

	experts *Experts
	layer   layer
	handle  device.Ptr
	sent    *layerCall // only the thread that is queueing uses it
}

// Routing is the outcome of a dispatch.
type Routing struct {
	// Status is the same on all members. Unless it is OK no token moves and the Offsets are zero.
	// NoRoom (see Needed) and BadArgument (an id that is no expert's) are for [FailedRouting].
	Status devicehandle.Status
	// Sent and Received count this rank's tokens, and Assignments the rows of its Outputs, padding included.
	Sent, Received, Assignments uint32
	// Needed is the least [ExpertOptions.Capacity] that holds this batch.
	Needed uint32
}

// An Origin says whose an assignment is. In padding all fields are -1.
type Origin struct {
	_                   structs.HostLayout
	Rank, Token, Choice int32
	Expert              int32 // among this rank's
}

// A TokenFormat says how tokens are given, and how they travel.
type TokenFormat int

// FP8 is [Float8E4M3], with a scale for each 128 values.
const (
	BF16Tokens TokenFormat = iota
	FP8Tokens              // given with [Tokens.Scales]
	CastToFP8              // given in bf16; a scale is its values' largest magnitude, or at least 1e-4, over 448
)

// Tokens are the arguments of a dispatch. The kernels read all buffers when they run, so a graph can be replayed with other
// contents. Rows and Handle start on multiples of 16 bytes. The members must agree on FP8, on Routed and on giving a Handle.
type Tokens struct {
	// Rows points to Count rows, which may differ between ranks and may be none.
	Rows   device.Ptr
	Count  int
	Format TokenFormat
	Scales device.Ptr
	// IDs points to TopK int64 for each token: its experts, or -1 for a masked choice. Weights points to as many float32.
	IDs, Weights device.Ptr
	// Handle, if it is set, points to [Experts.HandleBytes] of any device memory, where the dispatch keeps its routing. Later
	// calls of any batch of the layer can follow that. Without one, the batch keeps the routing until it routes again.
	Handle device.Ptr
	// Routed sends the rows as the routing that is kept says, in place of IDs and Weights.
	Routed bool
	// SendOnly leaves the rest of the dispatch to [ExpertBatch.Receive]. Until then only the Handle stays in use.
	SendOnly bool
}

// Sums are the arguments of a combine. The members must agree on Unweighted, and on giving Weights and a Handle.
type Sums struct {
	// Rows, a multiple of 16, gets a row of bf16 for each of the Count tokens that this rank has dispatched.
	Rows  device.Ptr
	Count int
	// Handle is that of the dispatch, if it had one.
	Handle device.Ptr
	// Unweighted takes each weight as 1, as the gradient of a dispatch does.
	Unweighted bool
	// Weights, if it is set, gets TopK float32 for each token: what [ExpertBatch.Weights] now holds for its choices, or 0.
	Weights device.Ptr
	// SendOnly leaves the rest of the combine to [ExpertBatch.Receive]. Until then all buffers stay in use, Outputs too.
	SendOnly bool
}

type layerCall struct {
	kernel *device.Kernel
	layerRequest
}

func (b *ExpertBatch) bind(p *windowPlan, handle int) (err error) {
	l, window := &b.layer, b.experts.window
	slice := func(offset int) (w *transport.Window) {
		if err == nil {
			w, err = window.Slice(offset, p.sizes[offset])
		}
		return w
	}
	l.Window, b.handle = window.Handle(), window.Ptr().Add(handle)
	b.Received, b.Scales, b.Offsets, b.Counts = slice(l.Received), slice(l.Scales), slice(l.Offsets), slice(l.Counts)
	b.Rows, b.Weights, b.Origins, b.Outputs, b.Routing = slice(l.Rows), slice(l.Weights), slice(l.Origins), slice(l.Outputs), slice(l.Summary)
	return err
}

// Dispatch is [ExpertBatch.DispatchWith] for rows of bf16.
func (b *ExpertBatch) Dispatch(s *device.Stream, tokens Place, count int, ids, weights device.Ptr) error {
	if err := one(tokens).check("input", count, b.experts.options.rowBytes()); err != nil {
		return b.experts.comm.explain("dispatch", err)
	}
	return b.DispatchWith(s, Tokens{Rows: tokens.ptr(), Count: count, IDs: ids, Weights: weights})
}

// DispatchWith queues the sending of tokens to their experts.
func (b *ExpertBatch) DispatchWith(s *device.Stream, t Tokens) error {
	r, err := b.dispatchRequest(t)
	if err == nil {
		err = b.send(s, layerCall{b.experts.dispatch, r}, t.SendOnly)
	}
	return b.experts.comm.explain("dispatch", err)
}

func (b *ExpertBatch) dispatchRequest(t Tokens) (layerRequest, error) {
	o := &b.experts.options
	r := layerRequest{Rows: t.Rows, Route: t.Handle, Count: uint32(t.Count), Mode: modeCounted}
	err := b.checkCount(t.Count)
	need := func(role string, at device.Ptr, each, unit int) {
		if err == nil && t.Count > 0 {
			err = b.checkBuffer(role, at, t.Count*each, unit, "which the dispatch overwrites", b.Received, b.Scales, b.Weights)
		}
	}
	switch t.Format {
	case BF16Tokens:
		need("input", t.Rows, o.rowBytes(), unitBytes)
	case CastToFP8:
		r.Mode |= modeFloat8 | modeCasts
		need("input", t.Rows, o.rowBytes(), unitBytes)
	case FP8Tokens:
		r.Mode, r.Scales = r.Mode|modeFloat8, t.Scales
		need("input", t.Rows, o.Hidden, unitBytes)
		need("scales", t.Scales, o.Hidden/scaledValues*4, 4)
	default:
		return r, errmsg.BadArgumentf("there is no token format %d", t.Format)
	}
	if t.Routed {
		r.Mode |= modeRouted
	} else {
		r.IDs, r.Weights = t.IDs, t.Weights
		need("ids", t.IDs, 8*o.TopK, 8)
		need("weights", t.Weights, 4*o.TopK, 4)
	}
	switch {
	case t.Format != BF16Tokens && o.Hidden%scaledValues != 0:
		err = errmsg.BadArgumentf("the option hidden is %d, and FP8 needs a multiple of %d", o.Hidden, scaledValues)
	case t.Scales != 0 && t.Format != FP8Tokens:
		err = errmsg.BadArgumentf("there are scales, but the tokens are not given in FP8")
	case t.Routed && t.IDs|t.Weights != 0:
		err = errmsg.BadArgumentf("the tokens are routed already, so give no ids and no weights")
	}
	return r, err
}

// Combine is [ExpertBatch.CombineWith] for the last dispatch, whatever its count.
func (b *ExpertBatch) Combine(s *device.Stream, dst device.Ptr) error {
	return b.queueCombine(s, Sums{Rows: dst, Count: 1}, 0)
}

// CombineWith queues the weighted sum of each token's outputs. One whose choices are all masked gets zeros. The sums are
// made in float32, and have the same bits in every run; another domain rounds its part to bf16 first.
func (b *ExpertBatch) CombineWith(s *device.Stream, sums Sums) error {
	return b.queueCombine(s, sums, modeCounted)
}

func (b *ExpertBatch) queueCombine(s *device.Stream, sums Sums, mode layerMode) error {
	e := b.experts
	err := b.checkCount(sums.Count)
	need := func(role string, at device.Ptr, each, unit int) {
		if err == nil && sums.Count > 0 {
			err = b.checkBuffer(role, at, sums.Count*each, unit, "which the combine reads", b.Outputs, b.Weights)
		}
	}
	need("output", sums.Rows, e.options.rowBytes(), unitBytes)
	if sums.Weights != 0 {
		mode |= modeReturnsWeights
		need("weights", sums.Weights, 4*e.options.TopK, 4)
	}
	if sums.Unweighted {
		mode |= modeUnweighted
	}
	if err == nil {
		r := layerRequest{Rows: sums.Rows, Weights: sums.Weights, Route: sums.Handle, Count: uint32(sums.Count), Mode: mode}
		err = b.send(s, layerCall{e.combine, r}, sums.SendOnly)
	}
	return e.comm.explain("combine", err)
}

// Receive queues the rest of the batch's call that was SendOnly. No kernel of that call runs between the two, and any
// other call may come between them, except those of this batch.
func (b *ExpertBatch) Receive(s *device.Stream) error {
	return b.experts.comm.explain("receive", b.experts.comm.alone(func() error {
		if b.sent == nil {
			return errmsg.BadArgumentf("the batch has sent nothing that is still to be received")
		}
		err := b.launch(s, *b.sent, modeReceives)
		if err == nil {
			b.sent = nil
		}
		return err
	}))
}

func (b *ExpertBatch) checkCount(count int) error {
	if most := b.experts.options.Tokens; count < 0 || count > most {
		return errmsg.BadArgumentf("there are %d tokens, and the option tokens allows %d", count, most)
	}
	return nil
}

// checkBuffer returns an error unless a buffer is set and aligned, and lies outside some windows that are in use.
func (b *ExpertBatch) checkBuffer(role string, at device.Ptr, bytes, unit int, use string, windows ...*transport.Window) error {
	if at == 0 || at%device.Ptr(unit) != 0 {
		return errmsg.BadArgumentf("the address of the %s, %v, must be set, and a multiple of %d", role, at, unit)
	}
	for _, w := range windows {
		if overlap(at, bytes, w.Ptr(), w.Size()) {
			return errmsg.BadArgumentf("the address of the %s lies in a window of the batch, %s", role, use)
		}
	}
	return nil
}

func (b *ExpertBatch) send(s *device.Stream, call layerCall, only bool) error {
	e := b.experts
	if call.Route != 0 {
		call.Mode |= modeKeeps
		if err := b.checkBuffer("handle", call.Route, e.HandleBytes(), unitBytes, "where it cannot be kept", e.window); err != nil {
			return err
		}
	}
	call.Route, call.Allowed = cmp.Or(call.Route, b.handle), Allowance(e.allowed.Load())
	return e.comm.alone(func() error {
		if b.sent != nil {
			return errmsg.BadArgumentf("the batch's last call has only been sent; receive it first, or use another batch")
		}
		if !only {
			return b.launch(s, call, modeSends|modeReceives)
		}
		err := b.launch(s, call, modeSends)
		if err == nil {
			if b.sent = &call; call.kernel == e.dispatch {
				call.Rows, call.Scales, call.IDs, call.Weights = 0, 0, 0, 0 // they may be freed before the receive
			}
		}
		return err
	})
}

func (b *ExpertBatch) launch(s *device.Stream, call layerCall, parts layerMode) error {
	e, r := b.experts, &call.layerRequest
	if e.closed.Load() {
		return errors.New("the experts have been closed")
	}
	r.Mode |= parts
	l := launch{
		// Across domains a kernel never lets the next one start, so there is nothing to gain from an early launch.
		kernel: call.kernel, blocks: e.options.Blocks, early: !e.networked(), args: []any{argOf(&b.layer), argOf(r)},
		windows: []*transport.Window{e.window}, addresses: []device.Ptr{r.Rows, r.Weights, r.Route},
	}
	for i, address := range []device.Ptr{r.Scales, r.IDs} {
		life := e.comm.team.Transport().LifetimeAt(address)
		l.uses, r.Lifetimes[i] = append(l.uses, life), [16]byte(life.KernelArg())
	}
	return e.comm.startAll(s, []launch{l})
}
