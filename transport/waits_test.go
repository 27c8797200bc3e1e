package transport_test

import (
	"context"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/waits"
	"github.com/multipeer/multipeer/transport"
)

// Rank 0 waits for rank 1 in every way at once, and rank 1 asks. Among processes, the answer comes over the control plane.
func TestAskingWhatRanksWaitFor(t *testing.T) {
	ranktest.Everywhere(t, withoutTimeout(2), func(r *ranktest.Rank) {
		tr := r.Transport()
		require.NoError(r, tr.EnableCalls(r.Ctx))
		world := tr.World()
		reversed, err := world.Subset([]int{1, 0})
		require.NoError(r, err)
		stream, err := tr.Device().NewStream()
		require.NoError(r, err)
		agree := func() error {
			_, err := transport.AgreeIn(r.Ctx, reversed, 0, nil)
			return err
		}
		if r.Rank == 0 {
			var waiting sync.WaitGroup
			waiting.Go(func() { assert.NoError(r, tr.Barrier(r.Ctx)) })
			waiting.Go(func() { assert.NoError(r, agree()) })
			waiting.Go(func() { assert.NoError(r, world.Do(r.Ctx, transport.Consume{Peer: 1, Slot: 7})) })
			waiting.Go(func() {
				_, err := world.Select(r.Ctx, nil, transport.Wait{Peer: 1, Slot: 8, Value: 1})
				assert.NoError(r, err)
			})
			require.NoError(r, world.Enqueue(stream, transport.Barrier{ID: 3}))
			assert.NoError(r, stream.Sync(r.Ctx))
			waiting.Wait()
			return
		}
		job := awaitWaits(r,
			`the call "Barrier" is waiting for rank 1`, "of the team of rank 1 and rank 0 is waiting for rank 1",
			"Do is waiting for its calls: consume", "a kernel is waiting for signal 7 from rank 1 (wanted 1, saw 0)",
			"Select is waiting for signal 8 from rank 1", "Sync is waiting", "a kernel is waiting for rank 1 at barrier 3")
		require.Empty(r, job.Ranks[1].Waits)
		require.Equal(r, []int{1}, job.Laggards())
		require.NoError(r, world.Do(r.Ctx, transport.Signal{Slot: 7, Value: 1}, transport.Signal{Slot: 8, Value: 1}, transport.Barrier{ID: 3}))
		require.NoError(r, agree())
		require.NoError(r, tr.Barrier(r.Ctx))
	})
}

// awaitWaits asks this process until its job's rank 0 has had a wait with each of the texts for some time.
func awaitWaits(r *ranktest.Rank, texts ...string) *waits.Job {
	var last []*waits.Job
	for ; r.Ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		survey, err := waits.Ask(context.WithoutCancel(r.Ctx), os.Getpid())
		require.NoError(r, err)
		last = survey.Jobs
		for _, job := range last {
			lacks := func(text string) bool {
				return !slices.ContainsFunc(job.Ranks[0].Waits, func(w waits.Wait) bool { return strings.Contains(w.What, text) && w.Age > 0 })
			}
			if !slices.ContainsFunc(texts, lacks) {
				return job
			}
		}
	}
	require.Failf(r, "the waits were not reported", "%+v", last[0])
	return nil
}
