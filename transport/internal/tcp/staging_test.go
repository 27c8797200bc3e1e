package tcp

import (
	"bytes"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// A passMover moves nothing, and is done with a pass's copies at its end.
type passMover struct {
	stream
	passes atomic.Uint64
}

func (m *passMover) Download([]byte, uint64) uint64 { return m.passes.Load() + 1 }
func (m *passMover) Progress() *atomic.Uint64       { return &m.passes }

func TestPipelinesTakeTurnsAtAtomicsOnTheGPU(t *testing.T) {
	const passes = 60
	mover := &passMover{}
	s := &staging{up: mover}
	s.word.carve(make([]byte, wordBytes), 1, wordBytes)
	var (
		pipelines [3]inPipeline
		polls     [3]arrival
		served    [3]int
	)
	for i := range polls {
		polls[i] = arrival{header: header{op: opFetchAdd}, target: span{region: &region{}, size: wordBytes}}
	}
	for range passes {
		for i := range pipelines {
			for s.update(&pipelines[i], &polls[i]) { // each always has another
				served[i]++
			}
		}
		mover.passes.Add(1)
	}
	assert.Positive(t, slices.Min(served[:]), served)
	assert.InDelta(t, slices.Min(served[:]), slices.Max(served[:]), 1, served)
}

func TestShortBodiesFillTheirHoldersShareOfSlots(t *testing.T) {
	var set slotSet
	set.carve(make([]byte, 8<<12), 8, 4<<10)
	for _, want := range []int{4 * 4, 2 * 4} {
		var h holder
		taken := 0
		for new(lease).take(&set, 1000, &h) {
			taken++
		}
		assert.Equal(t, want, taken)
	}
}

func TestLeasesNeverOverlapAndAllSlotsComeBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			sets    [2]slotSet
			holders [2]holder
			leases  [20]lease
		)
		sets[1].carve(sets[0].carve(make([]byte, 12<<10), 6, 1<<10), 6, 1<<10)
		release := func(i int) {
			require.Equal(t, len(leases[i].bytes), bytes.Count(leases[i].bytes, []byte{byte(i)}))
			leases[i].release()
		}
		for _, i := range rapid.SliceOf(rapid.IntRange(0, len(leases)-1)).Draw(t, "leases") {
			release(i)
			if leases[i].take(&sets[i%2], rapid.IntRange(1, 1<<10).Draw(t, "size"), &holders[i/10]) {
				copy(leases[i].bytes, bytes.Repeat([]byte{byte(i)}, 1<<10))
			}
		}
		for i := range leases {
			release(i)
		}
		require.Equal(t, [2]holder{}, holders)
		require.Equal(t, []int{6, 6}, []int{len(sets[0].free), len(sets[1].free)})
	})
}
