package collective

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/ranktest"
)

// sibling is collective. It returns a rig with the same communicator, and another stream and window.
func (g *rig) sibling() *rig {
	sibling := *g
	var err error
	sibling.stream, err = g.t.Device().NewStream()
	require.NoError(g, err)
	sibling.data, err = g.t.NewWindow(g.Ctx, g.data.Size())
	require.NoError(g, err)
	return &sibling
}

// Rank 1 lags, so that both of rank 0's calls are queued before the first can end.
func TestCallsOnTwoStreamsRunInTheOrderOfTheirQueueing(t *testing.T) {
	onEach(t, []string{"aa", "ab"}, func(r *ranktest.Rank) {
		a := newRig(r, r.Transport().World(), roomFor(r.Size, longestPiece))
		b := a.sibling()
		for _, size := range []int{256, longestPiece} {
			first := trial{call: allReduce, t: Int32, bytes: size, inPlace: true, seed: 1}
			second := trial{call: allReduce, t: Int32, bytes: size, inPlace: true, seed: 2}
			r.Barrier()
			graphA, graphB := a.capture(func() error { return a.start(first) }), b.capture(func() error { return b.start(second) })
			for _, queue := range []func() error{
				func() error { return errors.Join(a.start(first), b.start(second)) },
				func() error { return errors.Join(a.stream.Replay(graphA), b.stream.Replay(graphB)) },
			} {
				checkA, checkB := a.arm(first), b.arm(second)
				a.lag(1)
				b.wait(queue())
				a.wait(nil)
				checkA()
				checkB()
			}
		}
	})
}

func TestACallWhileAnotherGoroutineQueuesOneFailsTheTransport(t *testing.T) {
	ranktest.Run(t, onHosts("aa"), func(r *ranktest.Rank) {
		g := newRig(r, r.Transport().World(), 16)
		if r.Barrier(); r.Rank == 1 {
			g.queueing.Store(true)
			require.ErrorIs(r, g.Communicator.Barrier(g.stream), errConcurrentCalls)
		}
		require.ErrorContains(r, g.failure(nil), errConcurrentCalls.Error())
	})
}

func TestAGraphIsRefusedOnceWhatItUsesIsFreed(t *testing.T) {
	for name, free := range map[string]func(g, counts *rig) error{
		"window":       func(g, _ *rig) error { return g.data.Free(g.Ctx) },
		"counts":       func(_, counts *rig) error { return counts.data.Free(counts.Ctx) },
		"team":         func(g, _ *rig) error { g.team.Free(); return nil }, //nolint:unparam // the table fixes its type
		"communicator": func(g, _ *rig) error { return g.Close(g.Ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			onEach(t, []string{"aa"}, func(r *ranktest.Rank) {
				team, err := r.Transport().World().Subset([]int{1, 0})
				require.NoError(r, err)
				g := newRig(r, team, varyingRoom)
				counts := g.sibling()
				graph := g.capture(func() error { return g.AllToAllV(g.stream, g.at(outputAt), g.at(inputAt), counts.counts(1)) })
				g.wait(g.stream.Replay(graph))
				require.NoError(r, free(g, counts))
				require.ErrorContains(r, g.stream.Replay(graph), "has been freed")
			})
		})
	}
}

// The host never sees the replays of a framework's graph. This launch has the arguments of such a one.
func TestAKernelWritesNothingOnceItsWindowIsFreed(t *testing.T) {
	onEach(t, []string{"a"}, func(r *ranktest.Rank) {
		g := newRig(r, r.Transport().World(), 256)
		g.write(0, []byte{1})
		src, old := g.at(0), g.sibling().data
		work := task{Dst: Place{Window: old}.arg(), Src: src.arg(), Call: broadcast, Bytes: 1, Count: 1, Share: line, Algorithm: oneStep}
		replay := launch{kernel: g.kernels.packets.general, blocks: 1, args: []any{work}}
		require.NoError(r, old.Free(r.Ctx))
		next := g.sibling().data
		require.Equal(r, old.Ptr(), next.Ptr())
		require.ErrorContains(r, g.failure(g.submit(g.stream, replay)), "has been freed")
		g.requireUntouched(next)
	})
}
