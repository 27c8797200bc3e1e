package kernels

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
)

func TestEachGPUGetsPTXWithEveryKernel(t *testing.T) {
	const oldest, recent = `CUDA 12\.2.*\n\.version 8\.2\n\.target `, `CUDA 12\.9.*\n\.version 8\.8\n\.target `
	names, barriers := mainModule.names, BarrierModule.names
	for _, c := range []struct {
		ptx   []byte
		head  string
		names []Name
	}{
		{code.SM80, oldest + "sm_80", names},
		{code.SM90, oldest + "sm_90", names},
		{barrierCode.SM80, oldest + "sm_80", barriers},
		{barrierCode.SM90Recent, recent + "sm_90", barriers},
		{allReduceCode.SM80, oldest + "sm_80", AllReduceModule.names},
	} {
		assert.Regexp(t, `^.*`+c.head+`\n`, string(c.ptx[:200]))
		var entries []Name
		for _, match := range regexp.MustCompile(`\.entry (\w+)`).FindAllSubmatch(c.ptx, -1) {
			entries = append(entries, Name(match[1]))
		}
		assert.ElementsMatch(t, c.names, entries)
	}
}

func TestOnlyTheRecentBarrierHasTheReleaseFence(t *testing.T) {
	fence := regexp.MustCompile(`fence\.release\.sys`)
	assert.True(t, fence.Match(barrierCode.SM90Recent))
	assert.False(t, fence.Match(barrierCode.SM80))
}

func TestPatternAndStatuses(t *testing.T) {
	const bytes = 3<<20 + 5
	ranktest.Everywhere(t, ranktest.Job{Ranks: 1, Mode: ranktest.Goroutines}, func(r *ranktest.Rank) {
		tr := r.Transport()
		runner, err := NewRunner(r.Ctx, tr, bytes+8)
		require.NoError(r, err)
		require.NoError(r, runner.Fill(r.Ctx, bytes+8, 0))
		wrong := func(seed uint64) float64 {
			n, err := runner.Verify(r.Ctx, bytes, seed)
			require.NoError(r, err)
			return float64(n)
		}
		const unrelated = bytes * 255 / 256
		assert.InEpsilon(r, unrelated, wrong(0), 0.001, "nothing has arrived")

		shape := CopyShape(tr.Device().Info(), 2)
		put, err := runner.Run(r.Ctx, Put, shape, runner.Dst, runner.Src, 0, bytes, 1, 0)
		require.NoError(r, err)
		assert.Positive(r, put.Elapsed)
		assert.Zero(r, wrong(0))
		assert.InEpsilon(r, unrelated, wrong(1), 0.001, "another pair's data")

		require.NoError(r, runner.Stream.Copy(runner.Dst.Ptr(), runner.Src.Ptr().Add(8), bytes))
		assert.InEpsilon(r, unrelated, wrong(0), 0.001, "shifted by a word")

		// With several blocks, the message would be that of whichever is refused first.
		shape.Blocks = 1
		_, err = runner.Run(r.Ctx, Put, shape, runner.Dst, runner.Src, 0, 3*bytes, 1, 0)
		require.EqualError(r, err, errmsg.Rank(0, errmsg.Host())+": a kernel's call was refused (bad_window): "+
			"put of 9437199 bytes from offset 0 of a window of 3145744 bytes to offset 0 of one of 3145744 bytes at rank 0, on channel 0; "+
			"stay within the window, put a flag, a value or an atomic on a multiple of its size, and use this transport's windows")
	})
}
