package bench

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/kernels"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/transport"
)

// corruptLastByte returns a hook by which rank 0 changes its input.
func corruptLastByte(r *ranktest.Rank, tr *transport.MultiPeerTransport) func(*kernels.Runner, int) {
	return func(runner *kernels.Runner, bytes int) {
		if at, last := runner.Src.Ptr().Add(bytes-1), []byte{0}; tr.Rank() == 0 {
			require.NoError(r, tr.Device().Read(last, at))
			require.NoError(r, tr.Device().Write(at, []byte{last[0] ^ 1}))
		}
	}
}

func TestASuiteOfAllCollectives(t *testing.T) {
	names := []string{"broadcast", "scatter", "gather", "reduce", "allgather", "reducescatter", "allreduce", "alltoall", "moe"}
	if testing.Short() {
		names = names[6:8]
	}
	suite := NewSuite(names, Options{MinSize: 10_004, MaxSize: 20_008, Tokens: 3, Blocks: 2})
	mixed := job(3, suite[0])
	mixed.Paths = ranktest.Mixed
	mixed.Timeout = 5 * time.Minute // a GPU's driver compiles three modules meanwhile
	ranktest.Everywhere(t, mixed, func(r *ranktest.Rank) {
		all, err := suite.Run(r.Ctx, r.Transport(), nil)
		require.NoError(r, err)
		require.True(r, all.OK, all.Error)
		for i, report := range all.Reports {
			require.Equal(r, names[i], report.Name)
			require.Len(r, report.Rows, map[bool]int{false: 2, true: 4}[report.Name == "moe"])
			assert.Equal(r, report.Name == "allreduce", report.Rows[0].KernelMicroseconds > 0)
			assert.Zero(r, report.Rows[1].KernelMicroseconds)
			assert.Contains(r, []int{1, 2}, report.Rows[1].Blocks)
			assert.Equal(r, report.Name == "moe", report.Rows[1].Algorithm == "")
			assert.NotContains(r, string(report.Figure().SVG()), "NaN")
		}
	})
}

func TestOneWrongByteIsNoticedWhereverItArrives(t *testing.T) {
	ranktest.NoLeaks(t)
	for name, c := range map[string]struct {
		size  env.ByteSize
		wrong int64
	}{
		"broadcast": {13, 3}, "allgather": {13, 3}, "alltoall": {13, 1},
		"reducescatter": {12, floatBytes},
		"allreduce":     {12, 2 * 3 * floatBytes}, // on a stream and in a kernel
	} {
		t.Run(name, func(t *testing.T) {
			o := Options{Name: name, MinSize: c.size, MaxSize: c.size}
			ranktest.Run(t, job(3, o), func(r *ranktest.Rank) {
				tr, o := r.Transport(), o
				o.afterFill = corruptLastByte(r, tr)
				report, err := Run(r.Ctx, tr, o)
				require.NoError(r, err)
				assert.Equal(r, c.wrong, report.Rows[0].Wrong)
				assert.Contains(r, report.Error, name+" of "+c.size.String()+" left")
			})
		})
	}
}

func TestAWrongTokenIsNoticedInBothSteps(t *testing.T) {
	o := Options{Name: "moe", MinSize: 8, MaxSize: 8, Tokens: 2}
	ranktest.Run(t, job(1, o), func(r *ranktest.Rank) {
		tr := r.Transport()
		o.afterFill = corruptLastByte(r, tr)
		report, err := Run(r.Ctx, tr, o)
		require.NoError(r, err)
		assert.Equal(r, []int64{wordBytes, wordBytes}, []int64{report.Rows[0].Wrong, report.Rows[1].Wrong})
		assert.Equal(r, "dispatch of 28 KiB left 8 wrong bytes", report.Error)
	})
}

func TestAWrongValueOrScaleOfFP8IsNoticed(t *testing.T) {
	eightAndOne := []uint16{0x4100, 0x3f80}
	assert.EqualValues(t, 0, wrongFloat8([]byte{0x7e, 0x66}, 8.0/448, eightAndOne))
	assert.EqualValues(t, 1, wrongFloat8([]byte{0x7e, 0x68}, 8.0/448, eightAndOne))
	assert.EqualValues(t, 2, wrongFloat8([]byte{0x7e, 0x66}, 0, eightAndOne))
}

func TestTheRanksViewsOfABatchAgree(t *testing.T) {
	const ranks, tokens = 5, 7
	var deliveries int
	var loads []int
	domains := [][]int{{0, 1, 2}, {3, 4}}
	for rank := range ranks {
		b := newBatch(rank, domains, tokens)
		deliveries, loads = deliveries+len(b.received), append(loads, len(b.rows))
		assert.Len(t, b.ids, tokens*moeTopK)
	}
	b := newBatch(0, domains, tokens)
	assert.InDelta(t, ranks*tokens-1, b.crossings, 1, "nearly every token has an expert in the other domain")
	assert.Equal(t, deliveries, b.deliveries)
	assert.Equal(t, slices.Max(loads), b.capacity)
}

func TestTheMemoryLimit(t *testing.T) {
	for p, pieces := range map[*pattern]int{broadcast: 1 + 4, scatter: 4 + 4, gather: 4 + 4, reduce: 4 + 1, allGather: 4 + 16, reduceScatter: 16 + 4, allReduce: 4 + 4, allToAll: 16 + 16} {
		assert.Equal(t, 10*pieces, p.traffic(4, 10))
	}
	o := Options{Name: "broadcast", MinSize: cacheBytes / 4, MaxSize: cacheBytes / 2}
	ranktest.Run(t, job(1, o), func(r *ranktest.Rank) {
		report, err := Run(r.Ctx, r.Transport(), o)
		require.NoError(r, err)
		assert.Zero(r, report.Rows[0].OfLimit)
		assert.InEpsilon(r, 2*report.Rows[1].GBps/report.MemoryGBps, report.Rows[1].OfLimit, 1e-9)
	})
}
