package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/multipeer/multipeer/collective"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/kernels"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/transport"
)

// moeSizes returns the bytes of a rank's tokens: by default three batches for decoding and one for training,
// and two small batches on the host device.
func (s *session) moeSizes() []env.ByteSize {
	switch {
	case s.Tokens > 0:
		return []env.ByteSize{env.ByteSize(s.Tokens * tokenBytes)}
	case s.t.Device().Info().Kind == device.Host:
		return []env.ByteSize{4 * tokenBytes, 16 * tokenBytes}
	}
	return []env.ByteSize{tokenBytes, 16 * tokenBytes, 128 * tokenBytes, 4096 * tokenBytes}
}

// A layer is the experts of one batch. The runner's Src holds the tokens, and its Dst their sums.
type layer struct {
	*session
	*batch
	experts *collective.Experts
	given   collective.Tokens
	arrived []uint16 // the rows that the dispatch in bf16 has left
	buffers []*device.Buffer
}

type moeStep func(context.Context, time.Duration) (Row, error)

// moeRows times a dispatch and a combine, and a dispatch in FP8 for each layout.
func (s *session) moeRows(ctx context.Context, bytes int, least time.Duration) (rows []Row, err error) {
	l := &layer{session: s, given: collective.Tokens{Rows: s.runner.Src.Ptr(), Count: bytes / tokenBytes}}
	l.batch = newBatch(s.t.Rank(), s.t.World().Domains(), l.given.Count)
	if l.given.IDs, err = l.upload(layout.Bytes(l.ids...)); err != nil {
		return nil, err
	}
	if l.given.Weights, err = l.upload(layout.Bytes(l.weights...)); err != nil {
		return nil, err
	}
	for i, steps := range [][]moeStep{{l.dispatchRow, l.combineRow, l.castRow}, {l.groupedRow}} {
		l.experts, err = collective.NewExperts(ctx, s.comm, collective.ExpertOptions{
			Experts: moeExperts, TopK: moeTopK, Hidden: moeHidden, Tokens: l.given.Count, Capacity: l.capacity, Grouped: i == 1,
		})
		if err != nil {
			return nil, err
		}
		if err := l.experts.Allow(collective.UnpairedCalls); err != nil { // each is timed by itself
			return nil, err
		}
		for _, step := range steps {
			row, err := step(ctx, least/4)
			if err != nil {
				return nil, err
			}
			rows = append(rows, row)
		}
		if err := l.experts.Close(ctx); err != nil {
			return nil, err
		}
	}
	for _, buffer := range l.buffers {
		err = errors.Join(err, buffer.Free())
	}
	return rows, err
}

// timeDispatch leaves the tokens at their experts, and checks that these have the given rows.
func (l *layer) timeDispatch(ctx context.Context, least time.Duration, format collective.TokenFormat, rows []uint32) (float64, error) {
	r, tokens := l.runner, l.given
	tokens.Format = format
	bytes := tokens.Count * tokenBytes
	ns, err := l.measureGraph(ctx, least, moeTopK*bytes, func() error { return l.experts.DispatchWith(r.Stream, tokens) }, func() error {
		_, err := r.Sweep(ctx, kernels.FillTokens, bytes, r.Src.Ptr(), tokens.Count, tokenWords, l.t.Rank()*tokens.Count)
		if l.afterFill != nil {
			l.afterFill(r, bytes)
		}
		return errors.Join(err, l.t.Device().Fill(l.experts.Received.Ptr(), 0, l.experts.Received.Size()))
	})
	if err != nil {
		return 0, err
	}
	return ns, l.checkRouting(rows)
}

// dispatchRow times a dispatch, which must read each token once and write it once for each rank that has any of
// its experts.
func (l *layer) dispatchRow(ctx context.Context, least time.Duration) (Row, error) {
	ns, err := l.timeDispatch(ctx, least, collective.BF16Tokens, l.rows)
	if err != nil {
		return Row{}, err
	}
	l.arrived = make([]uint16, len(l.received)*moeHidden)
	wrong, err := l.wrongIn(ctx, l.experts.Received, l.received)
	if err := errors.Join(err, l.t.Device().Read(layout.Bytes(l.arrived...), l.experts.Received.Ptr())); err != nil {
		return Row{}, err
	}
	return l.finish(ctx, "dispatch", ns, wrong, l.deliveries, tokenBytes)
}

// castRow times the same with a cast to FP8.
func (l *layer) castRow(ctx context.Context, least time.Duration) (Row, error) {
	return l.float8Row(ctx, least, "fp8 dispatch", l.rows, ascending(len(l.received)), l.deliveries)
}

// groupedRow times that for a layer in which each choice has a row.
func (l *layer) groupedRow(ctx context.Context, least time.Duration) (Row, error) {
	return l.float8Row(ctx, least, "grouped fp8 dispatch", ascending(len(l.rows)), l.rows, l.t.Size()*len(l.ids))
}

func ascending(count int) []uint32 {
	numbers := make([]uint32, count)
	for i := range numbers {
		numbers[i] = uint32(i)
	}
	return numbers
}

// float8Row takes the experts' rows, and for each row of FP8 the one of bf16 that it must match.
func (l *layer) float8Row(ctx context.Context, least time.Duration, step string, rows, originals []uint32, written int) (Row, error) {
	ns, err := l.timeDispatch(ctx, least, collective.CastToFP8, rows)
	if err != nil {
		return Row{}, err
	}
	dev, values, scales := l.t.Device(), make([]byte, len(originals)*moeHidden), make([]float32, len(originals)*moeHidden/scaledValues)
	if err := errors.Join(dev.Read(values, l.experts.Received.Ptr()), dev.Read(layout.Bytes(scales...), l.experts.Scales.Ptr())); err != nil {
		return Row{}, err
	}
	var wrong int64
	for i, scale := range scales {
		at := i * scaledValues
		wrong += wrongFloat8(values[at:][:scaledValues], scale, l.arrived[int(originals[at/moeHidden])*moeHidden+at%moeHidden:])
	}
	return l.finish(ctx, step, ns, wrong, written, float8TokenBytes)
}

// wrongFloat8 counts the values that are further from their originals than FP8 rounds. All should be positive and normal.
func wrongFloat8(values []byte, scale float32, originals []uint16) (wrong int64) {
	for i, bits := range values {
		got, want := scale*math.Float32frombits((uint32(bits)+(127-7)<<3)<<20), math.Float32frombits(uint32(originals[i])<<16)
		if near := got >= want*15/16 && got <= want*17/16; !near {
			wrong++
		}
	}
	return wrong
}

// combineRow times a combine, which must read the output of each choice and write each token's sum.
func (l *layer) combineRow(ctx context.Context, least time.Duration) (Row, error) {
	r, e, bytes := l.runner, l.experts, l.given.Count*tokenBytes
	combine := func() error { return e.Combine(r.Stream, r.Dst.Ptr()) }
	ns, err := l.measureGraph(ctx, least, moeTopK*bytes, combine, func() error {
		_, err := r.Sweep(ctx, kernels.IdentityExperts, len(l.rows)*tokenBytes, e.Outputs.Ptr(), len(l.rows), tokenWords, e.Received.Ptr(), e.Rows.Ptr())
		return err
	})
	if err != nil {
		return Row{}, err
	}
	wrong, err := l.wrongIn(ctx, r.Dst, l.sums)
	if err != nil {
		return Row{}, err
	}
	return l.finish(ctx, "combine", ns, wrong, l.t.Size()*len(l.ids), tokenBytes)
}

// checkRouting returns an error unless the experts got the right assignments. Their kernel does not check them.
func (l *layer) checkRouting(wantedRows []uint32) error {
	routing, offsets, rows := make([]collective.Routing, 1), make([]uint32, len(l.offsets)), make([]uint32, len(l.rows))
	dev, e := l.t.Device(), l.experts
	err := errors.Join(dev.Read(layout.Bytes(routing...), e.Routing.Ptr()),
		dev.Read(layout.Bytes(offsets...), e.Offsets.Ptr()), dev.Read(layout.Bytes(rows...), e.Rows.Ptr()))
	switch {
	case err != nil:
		return err
	case routing[0].Status != devicehandle.OK:
		return fmt.Errorf("the dispatch failed: %v", routing[0].Status)
	case !slices.Equal(offsets, l.offsets) || !slices.Equal(rows, wantedRows):
		return errors.New("the dispatch gave the experts the wrong rows")
	}
	return nil
}

// wrongIn counts the wrong bytes among the rows of bf16 in a window.
func (l *layer) wrongIn(ctx context.Context, got *transport.Window, want []multiple) (int64, error) {
	wanted, err := l.upload(layout.Bytes(want...))
	if err != nil {
		return 0, err
	}
	return l.runner.Sweep(ctx, kernels.VerifyTokens, len(want)*tokenBytes, got.Ptr(), len(want), tokenWords, wanted)
}

// finish makes the row of a step that reads or writes each token, and that many rows at the experts of all ranks.
func (l *layer) finish(ctx context.Context, step string, ns float64, wrong int64, rows, rowBytes int) (row Row, err error) {
	row = newRow(l.given.Count*tokenBytes, ns, kernels.Shape{Blocks: l.comm.Lanes()})
	row.Step, row.Tokens, row.CrossingBytes = step, l.given.Count, l.crossings*rowBytes/l.t.Size()
	if row.Wrong, err = l.sum(ctx, wrong); err != nil {
		return Row{}, err
	}
	return row, l.addLimit(ctx, &row, l.t.Size()*row.Bytes+rows*rowBytes)
}

func (l *layer) upload(data []byte) (device.Ptr, error) {
	buffer, err := l.t.Device().Alloc(max(len(data), 1))
	if err != nil {
		return 0, err
	}
	l.buffers = append(l.buffers, buffer)
	return buffer.Ptr(), buffer.Write(0, data)
}
