package control_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/testkit/jobtest"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

// serveCounting answers each number with its negative, and requires that they count up from 0.
func serveCounting(t *testing.T, p *control.Plane) (calls *atomic.Int32) {
	calls = new(atomic.Int32)
	t.Cleanup(p.Serve(t.Context(), "count", time.Hour, func(_ context.Context, conn *control.PairConn) {
		calls.Add(1)
		for want, got := 0, 0; conn.Swap(-want, &got) == nil; want++ {
			assert.Equal(t, want, got)
		}
	}))
	return calls
}

func count(t *testing.T, conn *control.PairConn, from, to int) error {
	for n := from; n < to; n++ {
		var got int
		if err := conn.Swap(n, &got); err != nil {
			return err
		}
		assert.Equal(t, -n, got)
	}
	return nil
}

func TestMessagesArriveOnceAndInOrderThroughResets(t *testing.T) {
	const size, rounds = 4, 20
	planes := join(t, size)
	var calls []*atomic.Int32
	for _, p := range planes {
		calls = append(calls, serveCounting(t, p))
	}
	var resets atomic.Int64
	require.NoError(t, errors.Join(jobtest.Each(planes, func(p *control.Plane) error {
		random := rand.New(rand.NewPCG(uint64(p.Rank()), 0))
		reset := func() { resets.Add(int64(p.ResetConnections(random, 0.3))) } // while the other ranks are at any point
		team := p.Teams("").Of("team", []int{3, 2, 1, 0})
		for round := range rounds {
			block := func(rank int) []byte { return bytes.Repeat([]byte{byte(rank), byte(round)}, 1+round%4*30_000) }
			gather := func(party control.Party) error {
				reset()
				all, err := party.AllGather(t.Context(), "step", block(party.Rank()), nil)
				for rank := range all {
					assert.True(t, bytes.Equal(block(rank), all[rank]))
				}
				return err
			}
			if err := errors.Join(gather(p), team.Run(t.Context(), gather)); err != nil {
				return err
			}
			conn, err := p.CallService(t.Context(), (p.Rank()+1)%size, "count")
			if err != nil {
				return err
			}
			err = count(t, conn, 0, 3)
			reset()
			err = errors.Join(err, count(t, conn, 3, 6))
			if conn.Close(); err != nil {
				return err
			}
		}
		return nil
	})...))
	require.Greater(t, resets.Load(), int64(rounds))
	for rank, p := range planes {
		require.NoError(t, p.Err())
		require.EqualValues(t, rounds, calls[rank].Load())
		require.Eventually(t, func() bool { return p.DirectSessions() == 0 }, time.Minute, time.Millisecond)
	}
}

func TestWhatWasSentBeforeCloseOutlivesAReset(t *testing.T) {
	planes := join(t, 2)
	random := rand.New(rand.NewPCG(0, 0))
	defer planes[0].Serve(t.Context(), "tell", time.Hour, func(_ context.Context, conn *control.PairConn) {
		if conn.Swap(nil, nil) == nil {
			planes[0].ResetConnections(random, 1)
			assert.NoError(t, conn.Swap("last", nil))
		}
	})()
	conn, err := planes[1].CallService(t.Context(), 0, "tell")
	require.NoError(t, err)
	defer conn.Close()
	var last string
	require.NoError(t, errors.Join(conn.Swap(nil, nil), conn.Swap(nil, &last)))
	require.Equal(t, "last", last)
	require.ErrorContains(t, conn.Swap(nil, nil), "EOF")
}

// Rank 0 dials the link and rank 1 the call, so the stalled end is once the one that dials, and once the other.
func TestStalledConnectionsAreReplaced(t *testing.T) {
	testenv.FullRunOnly(t)
	t.Parallel()
	planes := joinWithTimeout(t, 2, 8*time.Second)
	serveCounting(t, planes[0])
	conn, err := planes[1].CallService(t.Context(), 0, "count")
	require.NoError(t, err)
	defer conn.Close()
	planes[1].StallConnections()
	require.NoError(t, count(t, conn, 0, 2))
	require.NoError(t, errors.Join(jobtest.Each(planes, func(p *control.Plane) error { return p.Agree(t.Context(), "on", nil) })...))
}

func TestRankThatCannotRepairForLackOfDescriptorsSaysSo(t *testing.T) {
	testenv.FullRunOnly(t)
	planes := joinWithTimeout(t, 2, 6*time.Second)
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}))
	defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
	planes[0].ResetConnections(rand.New(rand.NewPCG(0, 0)), 1)
	select { // both ranks share the process's limit
	case <-planes[0].Done():
		require.Regexp(t, "^rank 0.*no descriptor left", planes[0].Err())
	case <-planes[1].Done():
		require.Regexp(t, "^rank 1.*no descriptor left", planes[1].Err())
	}
}

func TestEitherEndOfALinkFindsTheOtherDead(t *testing.T) {
	for dead := range 2 {
		planes := joinWithTimeout(t, 2, time.Hour)
		planes[dead].Kill()
		require.NoError(t, planes[dead].Close())
		<-planes[1-dead].Done()
		require.ErrorContains(t, planes[1-dead].Err(), "lost: it died")
	}
}

func TestARankThatClosesDuringAnOutageIsNotTakenForDead(t *testing.T) {
	testenv.FullRunOnly(t)
	t.Parallel()
	for closing := range 2 {
		planes := joinWithTimeout(t, 2, 12*time.Second) // a stalled connection is replaced after more than two seconds
		other := planes[1-closing]
		other.StallConnections()
		require.NoError(t, planes[closing].Close())
		require.Eventually(t, func() bool { return other.Departure() != nil || other.Err() != nil }, time.Minute, time.Millisecond)
		require.NoError(t, other.Err())
	}
}

func TestCloseInAnOutageCanBeCutShort(t *testing.T) {
	testenv.FullRunOnly(t)
	t.Parallel()
	for _, cutShort := range []func(*control.Plane){(*control.Plane).Hurry, func(p *control.Plane) { p.Abort(nil) }} {
		planes := joinWithTimeout(t, 2, time.Hour)
		planes[1].StallConnections()
		planes[1].Hurry()
		go func() {
			assert.Eventually(t, planes[0].SatOutAnOutage, time.Minute, time.Millisecond)
			cutShort(planes[0])
		}()
		require.NoError(t, planes[0].Close())
		require.NoError(t, planes[1].Departure())
	}
}
