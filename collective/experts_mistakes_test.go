package collective

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/transport"
)

var smallLayer = ExpertOptions{Experts: 6, TopK: 1, Hidden: 16, Tokens: 4, Capacity: 7}

// send queues a dispatch of four tokens that all choose one expert.
func (g *expertRig) send(expert int64) error {
	g.load(&tokenBatch{ids: []int64{expert, expert, expert, expert}, weights: make([]float32, 4)})
	return g.experts.Dispatch(g.stream, g.tokens, 4, g.ids, g.weights)
}

func (g *expertRig) awaitFault(reason string) *transport.Fault {
	g.Helper()
	_ = g.stream.Sync(g.Ctx) // the transport has the same error
	<-g.t.Done()
	fault, ok := errors.AsType[*transport.Fault](g.t.Err())
	require.True(g, ok)
	require.Contains(g, fault.Reason, reason)
	return fault
}

// requireFault requires that rank 1 is at fault.
func (g *expertRig) requireFault(reason string) {
	g.Helper()
	require.Equal(g, 1, g.awaitFault(reason).Rank)
}

func TestAMistakeWithALayerFailsTheTransport(t *testing.T) {
	// Each rank's tokens go to its own experts, unless the case says otherwise.
	good := func(g *expertRig) error { return g.send(int64(2 * g.Rank.Rank)) }
	combine := func(g *expertRig) error { return g.experts.Combine(g.stream, g.sums) }
	type step = func(*expertRig) error
	with := func(t Tokens, handle int) step {
		return func(g *expertRig) error {
			t := t
			t.Handle = g.handle(handle)
			return g.experts.DispatchWith(g.stream, t)
		}
	}
	routed := Tokens{Routed: true}
	for name, c := range map[string]struct {
		all, rank1, others []step
		reason             string
	}{
		"skewed routing": {
			all:    []step{func(g *expertRig) error { return g.send(3) }},
			reason: "its experts were chosen 12 times in one dispatch, and the layer's capacity is 7",
		},
		"no such expert": {
			rank1: []step{func(g *expertRig) error { return g.send(6) }}, others: []step{good},
			reason: "gave a dispatch ids that are no expert's (4 of them); use 0 to 5",
		},
		"second dispatch": {all: []step{good}, rank1: []step{good}, reason: "made a second dispatch before the combine of the first"},
		"first combine":   {rank1: []step{combine}, reason: "made a combine with no dispatch before it"},
		"second combine":  {all: []step{good, combine}, rank1: []step{combine}, reason: "made a combine with no dispatch before it"},
		"empty handle":    {rank1: []step{with(routed, 0)}, reason: "a handle that holds no routing"},
		"another handle": {
			all: []step{with(Tokens{}, 0), with(Tokens{}, 1)}, rank1: []step{with(routed, 0)}, others: []step{with(routed, 1)},
			reason: "called dispatch(layer 1, a handle, routed, routing 1), but ranks 0, 2 called dispatch(layer 1, a handle, routed, routing 2)",
		},
		"another count": {
			all: []step{good}, rank1: []step{func(g *expertRig) error { return g.experts.CombineWith(g.stream, Sums{Rows: g.sums, Count: 3}) }},
			reason: "given 3 rows and the routing of 4 tokens",
		},
		"replayed send": {
			all: []step{func(g *expertRig) (err error) {
				g.graph, err = g.stream.Capture(func() error { return g.experts.DispatchWith(g.stream, Tokens{SendOnly: true}) })
				g.Barrier()
				return errors.Join(err, g.stream.Replay(g.graph))
			}},
			rank1: []step{func(g *expertRig) error { return g.stream.Replay(g.graph) }}, reason: "sent or received out of turn",
		},
		"another call": {
			rank1: []step{func(g *expertRig) error { return g.comm.Barrier(g.stream) }}, others: []step{good},
			reason: "called barrier(), but ranks 0, 2 called dispatch(layer 1)",
		},
	} {
		t.Run(name, func(t *testing.T) {
			ranktest.Everywhere(t, ranktest.Job{Ranks: 3, Mode: ranktest.Goroutines}, func(r *ranktest.Rank) {
				g := newExpertRig(r, smallLayer)
				for _, steps := range [][]step{c.all, map[bool][]step{true: c.rank1, false: c.others}[r.Rank == 1]} {
					for _, step := range steps {
						require.NoError(r, step(g))
					}
					_ = g.stream.Sync(r.Ctx) // the transport has the same error
					r.Barrier()
				}
				g.requireFault(c.reason)
			})
		})
	}
}

func TestAMemberThatNeverReceivesIsNamed(t *testing.T) {
	job := ranktest.Job{Ranks: 2, Mode: ranktest.Goroutines, Paths: ranktest.Mapped}
	job.Config = func(rank int) transport.Config {
		return transport.Config{WaitTimeout: []time.Duration{time.Second, time.Minute}[rank]}
	}
	ranktest.Everywhere(t, job, func(r *ranktest.Rank) {
		g := newExpertRig(r, smallLayer)
		// These fail only with the transport.
		_, _ = g.experts.DispatchWith(g.stream, Tokens{}), g.experts.CombineWith(g.stream, Sums{SendOnly: r.Rank == 1})
		g.requireFault("timed out")
	})
}

// Block 0 waits for one member after another, so the blocks that wait for it must outlast several deadlines.
func TestARankIsNotNamedForWaitingOnSeveralLateMembers(t *testing.T) {
	const deadline = time.Second
	job := ranktest.Job{Ranks: 4, Mode: ranktest.Goroutines, Paths: ranktest.Networked}
	job.Config = func(rank int) transport.Config {
		if rank == 0 {
			return transport.Config{WaitTimeout: deadline}
		}
		return transport.Config{WaitTimeout: time.Minute}
	}
	ranktest.Everywhere(t, job, func(r *ranktest.Rank) {
		g := newExpertRig(r, smallLayer)
		if r.Rank != 1 {
			time.Sleep([]time.Duration{2: deadline * 3 / 2, 3: deadline * 3 / 4}[r.Rank])
			_ = g.experts.DispatchWith(g.stream, Tokens{}) // it fails only with the transport
		}
		// On a busy machine one of the late members may be named before the absent one.
		require.Contains(r, []int{1, 2, 3}, g.awaitFault("timed out").Rank)
	})
}

func TestADispatchThatFailsMidwayLeavesNoTokenOfTheLastBatch(t *testing.T) {
	ranktest.Everywhere(t, ranktest.Job{Ranks: 3, Mode: ranktest.Goroutines}, func(r *ranktest.Rank) {
		g := newExpertRig(r, smallLayer)
		require.NoError(r, errors.Join(g.send(int64(2*r.Rank)), g.experts.Combine(g.stream, g.sums), g.stream.Sync(r.Ctx)))
		r.Barrier()
		require.NoError(r, g.send(3))
		g.requireFault("the layer's capacity is 7")
		received, offsets := g.experts.Received, g.experts.Offsets
		g.requireHolds(received.Ptr(), bytes.Repeat([]byte{0xff}, received.Size()), "received rows")
		g.requireHolds(offsets.Ptr(), make([]byte, offsets.Size()), "offsets")
	})
}

func TestACombineThatFailsMidwayGivesNaN(t *testing.T) {
	ranktest.Everywhere(t, ranktest.Job{Ranks: 3, Mode: ranktest.Goroutines}, func(r *ranktest.Rank) {
		g := newExpertRig(r, smallLayer)
		require.NoError(r, g.send(int64(2*r.Rank)))
		require.NoError(r, g.stream.Sync(r.Ctx))
		if r.Barrier(); r.Rank == 1 {
			require.NoError(r, g.comm.Barrier(g.stream))
		} else {
			require.NoError(r, g.experts.Combine(g.stream, g.sums))
		}
		g.requireFault("but ranks 0, 2 called combine(layer 1)")
		if r.Rank != 1 {
			g.requireHolds(g.sums, bytes.Repeat([]byte{0xff}, 2*smallLayer.Tokens*smallLayer.Hidden), "sums")
		}
	})
}

// Only block 0 compares the members' calls, so the others must not leave what they have moved before it has.
func TestNoBlockOfCallsThatDifferLeavesNumbers(t *testing.T) {
	o := ExpertOptions{Experts: 2, TopK: 1, Hidden: 2048, Tokens: 96}
	for _, call := range []string{"dispatch", "combine"} {
		t.Run(call, func(t *testing.T) {
			ranktest.Everywhere(t, ranktest.Job{Ranks: 2, Mode: ranktest.Goroutines}, func(r *ranktest.Rank) {
				g := newExpertRig(r, o)
				ids := slices.Repeat([]int64{int64(1 - r.Rank)}, o.Tokens)
				zeros := slices.Repeat([][]float32{make([]float32, o.Hidden)}, o.Tokens)
				batch := &tokenBatch{rows: zeros, ids: ids, weights: make([]float32, o.Tokens)}
				for i := range 2 {
					g.wait(g.experts.DispatchWith(g.stream, g.given(batch, Tokens{Handle: g.handle(i)})))
				}
				r.Barrier()
				output := g.sums
				if call == "combine" {
					require.NoError(r, g.experts.CombineWith(g.stream, Sums{Rows: g.sums, Count: o.Tokens, Handle: g.handle(r.Rank)}))
				} else {
					output = g.experts.Received.Ptr()
					require.NoError(r, g.experts.DispatchWith(g.stream, Tokens{Rows: g.tokens.ptr(), Count: o.Tokens, Routed: true, Handle: g.handle(r.Rank)}))
				}
				_ = g.awaitFault("routing 2") // either rank may be named
				r.Barrier()
				g.requireHolds(output, bytes.Repeat([]byte{0xff}, 2*o.Tokens*o.Hidden), "rows")
			})
		})
	}
}

func TestUnpairedCallsUseTheLastDispatch(t *testing.T) {
	ranktest.Everywhere(t, ranktest.Job{Ranks: 2, Mode: ranktest.Goroutines}, func(r *ranktest.Rank) {
		o := ExpertOptions{Experts: 4, TopK: 2, Hidden: 8, Tokens: 6}
		g := newExpertRig(r, o)
		require.ErrorContains(r, g.experts.Allow(4), "cannot allow 4; give failed routing (1), unpaired calls (2), both or none")
		require.NoError(r, g.experts.Allow(UnpairedCalls))
		g.dispatch(&newBatches(o, 2, 3, routers["any"])[r.Rank])
		batches := newBatches(o, 2, 1, routers["any"])
		g.verifyLayer(batches, BF16Tokens, "after another dispatch")
		require.NoError(r, g.dev.Fill(g.sums, 1, 2*o.Tokens*o.Hidden))
		require.NoError(r, g.experts.Combine(g.stream, g.sums))
		require.NoError(r, g.stream.Sync(r.Ctx))
		g.requireHolds(g.sums, toBF16(batches[r.Rank].combined(o)...), "the sums of a second combine")
	})
}
