package control

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/jobtest"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

// kill ends a rank as a signal would: its sockets close, and it says nothing.
func kill(m *Mesh) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closed = true
	m.stopServing()
	for _, l := range m.links {
		l.conn.end(net.ErrClosed)
	}
}

// freeze stops a rank, with its sockets open, for the rest of the test.
func freeze(t *testing.T, m *Mesh) {
	m.mu.Lock()
	t.Cleanup(m.mu.Unlock)
}

func requireFault(t *testing.T, errs []error, rank int, reason string) {
	t.Helper()
	for i, err := range errs {
		f, ok := errors.AsType[*Fault](err)
		require.True(t, ok, "survivor %d: %v", i, err)
		require.Equal(t, rank, f.Rank, "survivor %d: %v", i, err)
		require.Contains(t, f.Error(), reason, "survivor %d", i)
	}
}

// awaitFaults waits until each rank knows of a fault, and closes the rank as soon as it does.
func awaitFaults(meshes []*Mesh) []error {
	return jobtest.Each(meshes, func(m *Mesh) error {
		<-m.Done()
		defer m.Close()
		return m.Err()
	})
}

func deadline(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func TestDeathReachesAllSurvivors(t *testing.T) {
	for _, c := range []struct{ size, victim int }{{2, 0}, {2, 1}, {3, 0}, {24, 0}, {24, 13}} {
		meshes := connect(t, c.size)
		survivors := without(meshes, c.victim)
		time.AfterFunc(5*time.Millisecond, func() { kill(meshes[c.victim]) })
		requireFault(t, barrier(t.Context(), survivors), c.victim, "lost")
		requireFault(t, barrier(t.Context(), survivors), c.victim, "lost")
		requireFault(t, awaitFaults(survivors), c.victim, "lost")
	}
}

func TestSurvivorsThatExitAtOnceAreNotBlamed(t *testing.T) {
	meshes := connect(t, 24)
	kill(meshes[5])
	errs := jobtest.Each(without(meshes, 5), func(m *Mesh) error {
		<-m.Done()
		kill(m)
		return m.Err()
	})
	requireFault(t, errs, 5, "lost")
}

func TestAbortOutrunsTheExit(t *testing.T) {
	meshes := connect(t, 12)
	cause := errors.New("disk full")
	meshes[7].Abort(cause)
	kill(meshes[7])
	require.ErrorIs(t, meshes[7].Err(), cause)
	requireFault(t, awaitFaults(meshes), 7, "disk full")
}

func TestSilenceIsLossButIdlenessIsNot(t *testing.T) {
	testenv.FullRunOnly(t)
	const timeout = time.Second
	all := configs(t, 6, timeout)
	all[2].Timeout = time.Hour // it must still send heartbeats often enough for the others
	meshes := connectAll(t, all)
	time.Sleep(timeout * 3 / 2)
	require.NoError(t, errors.Join(barrier(t.Context(), meshes)...))
	freeze(t, meshes[0])
	requireFault(t, awaitFaults(meshes[1:]), 0, "silent for 1s")
}

func TestDepartureIsNoFaultButEndsCollectives(t *testing.T) {
	meshes := connect(t, 20)
	meshes[9].Close()
	meshes[9].Close()
	survivors := without(meshes, 9)
	requireFault(t, barrier(t.Context(), survivors), 9, `left the job before "barrier"`)
	errs := jobtest.Each(survivors, func(m *Mesh) error {
		defer m.Close()
		assert.Eventually(t, func() bool { return m.Departure() != nil }, time.Minute, time.Millisecond)
		if err := m.Err(); err != nil {
			t.Errorf("leaving is no fault, but: %v", err)
		}
		return m.Departure()
	})
	requireFault(t, errs, 9, "left the job")
}

func TestDeadlineNamesTheLateRank(t *testing.T) {
	meshes := connect(t, 16)
	errs := barrier(deadline(t, 300*time.Millisecond), without(meshes, 11))
	requireFault(t, errs, 11, `"barrier"`)
	require.ErrorIs(t, errs[0], context.DeadlineExceeded)
	requireFault(t, barrier(t.Context(), meshes[11:12]), 11, `"barrier"`)
}

func TestDeadlineNamesAFrozenRank(t *testing.T) {
	testenv.FullRunOnly(t)
	meshes := connect(t, 8)
	freeze(t, meshes[3])
	requireFault(t, barrier(deadline(t, 300*time.Millisecond), without(meshes, 3)), 3, "did not answer")
}

func TestCancelledRankIsAtFault(t *testing.T) {
	meshes := connect(t, 5)
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(10*time.Millisecond, cancel)
	require.ErrorIs(t, barrier(ctx, meshes[2:3])[0], context.Canceled)
	requireFault(t, awaitFaults(meshes), 2, "gave up")
}

func TestDifferentCollectivesFailOnAll(t *testing.T) {
	errs := jobtest.Each(connect(t, 9), func(m *Mesh) error {
		step := "exchange"
		if m.Rank() == 4 {
			step = "new window"
		}
		_, err := m.AllGather(t.Context(), step, nil)
		return err
	})
	for _, err := range errs {
		for _, part := range []string{"rank 4", `"exchange"`, `"new window"`} {
			require.ErrorContains(t, err, part)
		}
	}
}

func TestBlockOverTheLimitFailsOnAll(t *testing.T) {
	errs := jobtest.Each(connect(t, 3), func(m *Mesh) error {
		_, err := m.AllGather(t.Context(), "large", make([]byte, m.Rank()/2*(MaxBlock+1)))
		return err
	})
	requireFault(t, errs, 2, "limit")
}

func TestMalformedMessageIsAFault(t *testing.T) {
	for _, message := range [][]byte{{}, {99}, {kindBatch}, {kindNotice, '{'}} {
		meshes := connect(t, 2)
		meshes[1].mu.Lock()
		meshes[1].broadcast(message)
		meshes[1].mu.Unlock()
		requireFault(t, awaitFaults(meshes[:1]), 1, "malformed")
	}
}

func TestRankThatFailsToConnect(t *testing.T) {
	connectWithout := func(ctx context.Context, all []MeshConfig, rank int) []error {
		return jobtest.Each(without(all, rank), func(c MeshConfig) error {
			_, err := ConnectMesh(ctx, c)
			return err
		})
	}
	t.Run("frozen", func(t *testing.T) {
		errs := connectWithout(deadline(t, time.Second), configs(t, 12, time.Minute), 11)
		requireFault(t, errs, 11, "no connection")
	})
	t.Run("dead", func(t *testing.T) {
		all := configs(t, 12, time.Minute)
		go func() {
			for {
				conn, err := all[11].Listener.Accept()
				if err != nil {
					return
				}
				conn.Close()
			}
		}()
		requireFault(t, connectWithout(t.Context(), all, 11), 11, "cannot be reached")
	})
}

func TestEitherOfTwoRanksFindsTheOtherDeadBeforeTheyLink(t *testing.T) {
	for dead := range 2 {
		all := configs(t, 2, time.Hour)
		go func() {
			if conn, err := all[dead].Listener.Accept(); err == nil {
				all[dead].Listener.Close()
				conn.Close()
			}
		}()
		_, err := ConnectMesh(t.Context(), all[1-dead])
		requireFault(t, []error{err}, dead, "cannot be reached")
	}
}

// Rank 1 is absent only because rank 2 has ended the all-gather of addresses on it.
func TestLinkingAdoptsTheParentsFault(t *testing.T) {
	parents, all := connect(t, 3), configs(t, 3, time.Hour)
	parents[2].Abort(errors.New("interrupted"))
	all[0].parent = parents[0]
	_, err := ConnectMesh(t.Context(), all[0])
	requireFault(t, []error{err}, 2, "interrupted")
}
