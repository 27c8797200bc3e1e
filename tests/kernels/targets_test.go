package kernels_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/transport"
)

// targetRoom holds several of a queue's slots under smallRings.
const targetRoom = 96 << 10

var targetScenarios = []string{"put_then_flag", "fences", "gets", "every_thread", "strides", "each_atomic", "many_ranks_add", "lists"}

func TestTargetsFencesAndWords(t *testing.T) {
	source := build(t, "targets.cu")
	ranktest.Everywhere(t, ranktest.Job{Ranks: 3, Mode: ranktest.Goroutines, Config: smallRings}, func(r *ranktest.Rank) {
		g := newRig(r, source, targetRoom)
		for seed, scenario := range targetScenarios {
			for again := range sample(2, 1) {
				g.run(scenario, seed+3*again, 12)
			}
		}
	})
}

// Such a window takes the calls out of line even toward a mapped peer.
func TestTargetsInAWindowOfUnevenParts(t *testing.T) {
	source := build(t, "targets.cu")
	ranktest.Everywhere(t, ranktest.Job{Ranks: 2, Mode: ranktest.Goroutines}, func(r *ranktest.Rank) {
		g := newRig(r, source, targetRoom)
		var err error
		size := 2*groups*targetRoom + 256*r.Rank
		g.window, err = g.t.Register(r.Ctx, g.alloc(size).Ptr(), size)
		require.NoError(r, err)
		for seed, scenario := range targetScenarios {
			g.run(scenario, seed, 6)
		}
		require.NoError(r, g.window.Free(r.Ctx))
	})
}

func TestTargetsInAWindowFromAToken(t *testing.T) {
	source := build(t, "targets.cu")
	ranktest.Everywhere(t, ranktest.Job{Ranks: 2, Mode: ranktest.Goroutines}, func(r *ranktest.Rank) {
		const room = 4 << 10
		g := newRig(r, source, room)
		lent, err := g.t.RegisterLocal(g.alloc(2*groups*room).Ptr(), 2*groups*room)
		require.NoError(r, err)
		token, err := lent.Share()
		require.NoError(r, err)
		tokens, err := g.t.AllGather(r.Ctx, token[:])
		require.NoError(r, err)
		if r.Rank == 0 {
			g.window, err = g.t.Open(r.Ctx, transport.Token(tokens[1]))
			require.NoError(r, err)
			g.run("through_a_token", 4, 1)
		}
		r.Barrier()
		require.NoError(r, g.t.Withdraw(r.Ctx, token))
		if r.Barrier(); r.Rank == 0 {
			g.run("through_a_token", 4, 0)
		}
	})
}

func TestAWaitForWordsTimesOut(t *testing.T) {
	source := build(t, "targets.cu")
	ranktest.Everywhere(t, ranktest.Job{Ranks: 2, Mode: ranktest.Goroutines}, func(r *ranktest.Rank) {
		g := newRig(r, source, 4<<10)
		if r.Barrier(); r.Rank == 0 {
			g.run("words_time_out", 0, 0)
		}
		<-g.t.Done()
		require.Regexp(r, `rank 0.*timed out waiting for some rank to write word 1 .*\(wanted 4, saw 0\)`, g.t.Err().Error())
		if r.Barrier(); r.Rank == 1 {
			word := make([]byte, 8)
			require.NoError(r, g.t.Device().Read(word, g.window.Ptr()))
			require.Equal(r, make([]byte, 8), word)
		}
		r.Barrier()
	})
}
