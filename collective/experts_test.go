package collective

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/transport"
)

func TestExpertsMatchASerialComputation(t *testing.T) {
	ranktest.NoLeaksWithoutGPU(t)
	for hosts, o := range map[string]ExpertOptions{
		"a":      {Experts: 3, TopK: 2, Hidden: 8, Tokens: 5},
		"aa":     {Experts: 9, TopK: 5, Hidden: 40, Tokens: 600},
		"ab":     {Experts: 2500, TopK: 9, Hidden: 16, Tokens: 300}, // too many to count in shared memory
		"aaaa":   {Experts: 2500, TopK: 2, Hidden: 8, Tokens: 30},
		"aaa":    {Experts: 100, TopK: 4, Hidden: 1152, Tokens: 12, Grouped: true, Alignment: 3},
		"aaaaa":  {Experts: 7, TopK: 3, Hidden: 2176, Tokens: 9}, // the last rank has no expert
		"aabb":   {Experts: 8, TopK: 3, Hidden: 384, Tokens: 20, Blocks: 1},
		"abacab": {Experts: 12, TopK: 4, Hidden: 128, Tokens: 10, Grouped: true, Alignment: 8},
	} {
		if testing.Short() && o.Alignment == 0 {
			continue
		}
		onEach(t, []string{hosts}, func(r *ranktest.Rank) {
			g := newExpertRig(r, o)
			for seed, name := range []string{"any", "any", "all masked", "one expert", "any", "any"} {
				format := TokenFormat(seed % 3)
				if o.Hidden%scaledValues != 0 {
					format = BF16Tokens
				}
				if seed == 5 && o.Tokens < 100 {
					g.comm.kernels.threads = max(g.comm.kernels.threads, 96) // several warps, on the host device too
				}
				g.verifyLayer(newBatches(o, r.Size, uint64(seed), routers[name]), format, fmt.Sprint(name, " ", seed))
			}
		})
	}
}

// Two batches go forward in halves, with other calls between the halves. They then go backward, each in the other's buffers.
func TestBatchesInFlightAndTheirHandles(t *testing.T) {
	ranktest.NoLeaksWithoutGPU(t)
	onEach(t, []string{"aaa", "aabab"}, func(r *ranktest.Rank) {
		o := ExpertOptions{Experts: 10, TopK: 3, Hidden: 128, Tokens: 9, Grouped: true, Alignment: 2, Batches: 2}
		g := newExpertRig(r, o)
		all := [][]tokenBatch{newBatches(o, r.Size, 1, routers["any"]), newBatches(o, r.Size, 2, routers["any"])}
		sums := func(i int) Sums { return Sums{Rows: g.sums, Count: len(all[i][r.Rank].rows), Handle: g.handle(i)} }
		for i, b := range g.experts.Batches {
			g.wait(b.DispatchWith(g.stream, g.given(&all[i][r.Rank], Tokens{Format: CastToFP8, Handle: g.handle(i), SendOnly: true})))
		}
		for i, b := range g.experts.Batches {
			want, half := arrivalAt(o, all[i], r.Rank), sums(i)
			g.wait(b.Receive(g.stream))
			g.batch, half.SendOnly = b, true
			g.requireArrival(&want, CastToFP8, "forward")
			g.write(b.Outputs.Ptr(), toBF16(want.outputs...))
			g.wait(errors.Join(b.CombineWith(g.stream, half), g.comm.Barrier(g.stream)))
		}
		for i, b := range g.experts.Batches {
			g.wait(b.Receive(g.stream))
			g.requireHolds(g.sums, toBF16(all[i][r.Rank].combined(o)...), "forward sums")
		}

		for i, batches := range all {
			for _, b := range batches {
				slices.Reverse(b.rows)
			}
			mine, want, back := batches[r.Rank], arrivalAt(o, batches, r.Rank), sums(i)
			g.batch = g.experts.Batches[1-i]
			g.wait(g.batch.DispatchWith(g.stream, g.given(&mine, Tokens{Handle: g.handle(i), Routed: true})))
			g.requireArrival(&want, BF16Tokens, "backward")

			returned := make([]float32, len(mine.ids))
			for k, id := range mine.ids {
				if id >= 0 {
					returned[k] = mine.weights[k] + 8
				}
			}
			for a := range want.weights {
				want.weights[a] += 8
			}
			g.write(g.batch.Outputs.Ptr(), toBF16(want.outputs...))
			g.write(g.batch.Weights.Ptr(), layout.Bytes(want.weights...))
			back.Unweighted, back.Weights, mine.weights = true, g.weights, slices.Repeat([]float32{1}, len(mine.ids))
			g.wait(g.batch.CombineWith(g.stream, back))
			g.requireHolds(g.sums, toBF16(mine.combined(o)...), "backward sums")
			g.requireHolds(g.weights, layout.Bytes(returned...), "returned weights")
		}
	})
}

// 256 + 1 rounds to 256 in bf16, so the sum shows where it was rounded.
func TestAnotherDomainReturnsOneSum(t *testing.T) {
	ranktest.Everywhere(t, onHosts("abb"), func(r *ranktest.Rank) {
		g := newExpertRig(r, ExpertOptions{Experts: 3, TopK: 3, Hidden: 8, Tokens: 1})
		row := func(x float32) []float32 { return slices.Repeat([]float32{x}, 8) }
		g.dispatch(&tokenBatch{rows: [][]float32{row(0)}, ids: []int64{0, 1, 2}, weights: []float32{1, 1, 1}})
		g.write(g.batch.Outputs.Ptr(), toBF16(slices.Repeat(row([]float32{-256, 256, 1}[r.Rank]), r.Size)))
		g.wait(g.batch.Combine(g.stream, g.sums))
		g.requireHolds(g.sums, toBF16(row(float32(min(r.Rank, 1)))), "sums")
	})
}

func TestFailedRoutingThatIsAllowedIsAStatusOnAllAndMovesNothing(t *testing.T) {
	ranktest.Everywhere(t, ranktest.Job{Ranks: 3, Mode: ranktest.Goroutines}, func(r *ranktest.Rank) {
		o := ExpertOptions{Experts: 6, TopK: 2, Hidden: 16, Tokens: 8, Capacity: 7}
		g := newExpertRig(r, o)
		require.NoError(r, g.experts.Allow(FailedRouting))
		crowd := newBatches(o, 3, 1, routers["one expert"])
		needed := len(arrivalAt(o, crowd, 2).rows)
		require.Equal(r, Routing{Status: devicehandle.NoRoom, Needed: uint32(needed)}, g.dispatch(&crowd[r.Rank]))

		few := o
		few.Tokens = 1
		bad := newBatches(few, 3, 1, routers["any"])
		for _, id := range []int64{6, -2, 1 << 32} {
			bad[0].ids[1] = id
			require.Equal(r, devicehandle.BadArgument, g.dispatch(&bad[r.Rank]).Status)
		}
		require.NoError(r, g.experts.Combine(g.stream, g.sums))
		require.NoError(r, g.stream.Sync(r.Ctx))
		g.requireHolds(g.sums, bytes.Repeat([]byte{0xff}, 2*o.Hidden*len(bad[r.Rank].rows)), "the sums of a batch that was not routed")
		for _, w := range []*transport.Window{g.experts.Received, g.experts.Offsets, g.experts.Rows} {
			g.requireHolds(w.Ptr(), make([]byte, w.Size()), "untouched buffers")
		}
		g.verifyLayer(newBatches(few, 3, 1, routers["any"]), BF16Tokens, "afterwards")
	})
}

func TestAGraphOfALayerTakesNewRouting(t *testing.T) {
	ranktest.Everywhere(t, ranktest.Job{Ranks: 3, Mode: ranktest.Goroutines}, func(r *ranktest.Rank) {
		o := ExpertOptions{Experts: 12, TopK: 4, Hidden: 64, Tokens: 30}
		g := newExpertRig(r, o)
		g.comm.kernels.threads = gpuThreads // on the host device too
		graph, err := g.stream.Capture(func() error {
			require.NoError(r, g.experts.Dispatch(g.stream, g.tokens, o.Tokens, g.ids, g.weights))
			return g.experts.Combine(g.stream, g.sums)
		})
		require.NoError(r, err)
		for round := range uint64(3) {
			batches := make([]tokenBatch, r.Size)
			for rank := range batches {
				batches[rank] = newBatches(o, 1, 10*round+uint64(rank), routers["any"])[0]
			}
			want := arrivalAt(o, batches, r.Rank)
			g.load(&batches[r.Rank])
			g.write(g.experts.Outputs.Ptr(), toBF16(want.outputs...))
			r.Barrier()
			require.NoError(r, g.stream.Replay(graph))
			require.NoError(r, g.stream.Sync(r.Ctx))
			g.requireArrival(&want, BF16Tokens, "replay")
			g.requireHolds(g.sums, toBF16(batches[r.Rank].combined(o)...), "replayed sums")
		}
	})
}

func TestBadExpertArgumentsAreNamed(t *testing.T) {
	ranktest.Run(t, ranktest.Job{Ranks: 2}, func(r *ranktest.Rank) {
		good := ExpertOptions{Experts: 3, TopK: 2, Hidden: 8, Tokens: 4}
		g := newExpertRig(r, good)
		first, count := g.experts.Local()
		want := [][2]int{{0, 2}, {2, 1}}[r.Rank]
		require.Equal(r, want[0], first)
		require.Equal(r, want[1], count)

		for _, test := range []struct {
			spoil func(*ExpertOptions)
			want  string
		}{
			{func(o *ExpertOptions) { o.Hidden = 12 }, "rank 1 (" + errmsg.Host() + "): the option hidden is 12; use a multiple of 8"},
			{func(o *ExpertOptions) { o.TopK = 0 }, "rank 1 (" + errmsg.Host() + "): the option top-k is 0"},
			{func(o *ExpertOptions) { o.Capacity = -1 }, "rank 1 (" + errmsg.Host() + "): the option capacity is -1"},
			{func(o *ExpertOptions) { o.Alignment = 2 }, "alignment is 2, which needs the option grouped"},
			{func(o *ExpertOptions) { o.Blocks = -1 }, "the option blocks is -1"},
			{func(o *ExpertOptions) { o.Experts = 4 }, "rank 1's are (experts 4, top-k "},
		} {
			o := good
			if r.Rank == 1 {
				test.spoil(&o)
			}
			_, err := NewExperts(r.Ctx, g.comm, o)
			require.ErrorContains(r, err, test.want)
			if r.Rank == 1 {
				require.ErrorIs(r, err, device.ErrBadArgument)
			}
		}
		start := Place{Window: g.tokens.Window}
		require.ErrorContains(r, g.experts.Dispatch(g.stream, start, 5, g.ids, g.weights), "the option tokens allows 4")
		require.ErrorContains(r, g.experts.Dispatch(g.stream, g.tokens, 5, g.ids, g.weights), "does not fit")
		require.ErrorContains(r, g.experts.Dispatch(g.stream, start, 1, 0, g.weights), "the address of the ids")
		require.ErrorContains(r, g.experts.Combine(g.stream, g.sums.Add(2)), "a multiple of 16")
		require.ErrorContains(r, g.experts.Dispatch(g.stream, Place{Window: g.experts.Received}, 1, g.ids, g.weights), "which the dispatch overwrites")
		require.ErrorContains(r, g.experts.Combine(g.stream, g.experts.Outputs.Ptr()), "which the combine reads")
		for want, t := range map[string]Tokens{
			"FP8 needs a multiple of 128": {Format: CastToFP8},
			"no token format 3":           {Format: 3},
			"not given in FP8":            {Scales: g.scales},
			"give no ids and no weights":  {Routed: true, IDs: g.ids},
			"the address of the handle":   {Handle: g.handles.Add(8)},
			"there are -1 tokens":         {Count: -1},
		} {
			require.ErrorContains(r, g.experts.DispatchWith(g.stream, t), want)
		}
		require.ErrorContains(r, g.experts.Receive(g.stream), "has sent nothing")
		require.NoError(r, g.experts.DispatchWith(g.stream, Tokens{SendOnly: true}))
		require.ErrorContains(r, g.experts.Combine(g.stream, g.sums), "receive it first")
		g.wait(g.experts.Receive(g.stream))
		require.NoError(r, g.experts.Close(r.Ctx))
		require.ErrorContains(r, g.experts.Combine(g.stream, g.sums), "closed")
	})
}
