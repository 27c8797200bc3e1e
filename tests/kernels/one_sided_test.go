package kernels_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/ranktest"
)

func TestOneSided(t *testing.T) {
	source := build(t, "one_sided.cu")
	for _, ranks := range []int{1, 3} {
		t.Run(fmt.Sprint(ranks), func(t *testing.T) {
			ranktest.Each(t, ranks, func(r *ranktest.Rank) {
				g := newRig(r, source, 512<<10)
				g.sweep("put_then_notify", 24)
				g.run("flush_then_packet", 0, 0)
				g.sweep("get_all", 4)
				g.sweep("comparisons", 1)
				g.sweep("polls", 1)
				g.sweep("many_adders", 300)
				g.sweep("many_putters", 4)
				g.sweep("barriers", 12)
			})
		})
	}
}

// Signals, barriers and channels carry on from replay to replay, with no reset. A window made after
// the capture moves nothing that the graph points to.
func TestGraphReplay(t *testing.T) {
	const replays = 5
	source := build(t, "one_sided.cu")
	ranktest.Each(t, 2, func(r *ranktest.Rank) {
		g := newRig(r, source, 64<<10)
		graph, err := g.stream.Capture(func() error {
			return errors.Join(g.start(g.stream, "put_then_notify", 0, 12), g.start(g.stream, "many_adders", 1, 10))
		})
		require.NoError(r, err)
		_, err = g.t.NewWindow(r.Ctx, 1<<20)
		require.NoError(r, err)

		for range replays {
			require.NoError(r, g.stream.Replay(graph))
		}
		g.finish("replays", 2*replays)
	})
}
