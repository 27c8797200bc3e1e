package kernels_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/collective"
	"github.com/multipeer/multipeer/internal/ranktest"
)

func TestCollectivesFromAKernel(t *testing.T) {
	ranktest.Each(t, 3, func(r *ranktest.Rank) {
		g := newRig(r, "collectives.cu", 80<<10) // a third of it is beyond one step
		c, err := collective.New(r.Ctx, g.t.World(), collective.Options{Blocks: groups})
		require.NoError(r, err)
		require.NoError(r, g.memory.Write(0, c.KernelArg()))
		g.run("refusals", 0, 0)
		g.sweep("barrier_completes_puts", 2)
		g.sweep("medley", 12)
	})
}

func TestThreadSanitizerFindsNoRaceInCollectives(t *testing.T) {
	output, err := runProgram(t, "collective_races.cc", nil, "-O1", "-g1", sanitizer)
	require.NoError(t, err, output)
	require.Equal(t, "passed\n", output)
}
