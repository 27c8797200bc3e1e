package control_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/testkit/jobtest"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/internal/wire"
)

type member struct {
	*control.Plane
	teams *control.Teams
}

func joinTeams(t *testing.T, n int) (members []member) {
	t.Helper()
	for _, p := range join(t, n) {
		members = append(members, member{p, p.Teams("")})
	}
	return members
}

func pick(all []member, ranks ...int) (some []member) {
	for _, rank := range ranks {
		some = append(some, all[rank])
	}
	return some
}

// roundUp makes a call of two steps, and checks that each gives the members' ranks.
func (m member) roundUp(ctx context.Context, step string, ranks ...int) error {
	return m.teams.Of("", ranks).Run(ctx, func(party control.Party) error {
		for range 2 {
			all, err := control.Gather(ctx, party, step, m.Rank(), nil)
			if err != nil {
				return err
			}
			if !slices.Equal(all, ranks) || ranks[party.Rank()] != m.Rank() {
				return fmt.Errorf("member %d of %v got %v", party.Rank(), ranks, all)
			}
		}
		return nil
	})
}

func requireTeamWorks(t *testing.T, all []member, ranks ...int) {
	t.Helper()
	require.NoError(t, errors.Join(jobtest.Each(pick(all, ranks...), func(m member) error {
		return errors.Join(m.roundUp(t.Context(), "next", ranks...), m.Err())
	})...))
}

// awaitWaiting returns when each member waits for one other, and no report is on its way: then no two wait for each other.
func awaitWaiting(t *testing.T, members ...member) {
	t.Helper()
	assert.Eventually(t, func() bool {
		awaited := map[int]int{}
		for _, m := range members {
			waits := m.TeamWaits()
			if len(waits) != 1 {
				return false
			}
			if back, waitsToo := awaited[waits[0].Peer]; waitsToo && back == m.Rank() {
				return false
			}
			awaited[m.Rank()] = waits[0].Peer
		}
		return true
	}, time.Minute, time.Millisecond)
}

func TestOverlappingTeamsWorkAtOnceAndLeaveNothing(t *testing.T) {
	const size = 14 // a team of more than nine has a tree of three levels
	all, random := joinTeams(t, size), rand.New(rand.NewPCG(1, 2))
	require.NoError(t, all[size-1].Close(), "a rank that has left is not missed")
	var running sync.WaitGroup
	for members := 1; members < size; members++ {
		ranks := random.Perm(size - 1)[:members]
		running.Go(func() {
			assert.NoError(t, errors.Join(jobtest.Each(pick(all, ranks...), func(m member) error { return m.roundUp(t.Context(), "step", ranks...) })...))
		})
	}
	running.Wait()
	for _, m := range all {
		require.Zero(t, m.Gatherings())
	}
}

func TestErrorOfAMemberReachesTheOthers(t *testing.T) {
	all, cause := joinTeams(t, 5), errors.New("no memory")
	for _, err := range jobtest.Each(pick(all, 4, 1, 3), func(m member) error {
		return m.teams.Of("", []int{4, 1, 3}).Run(t.Context(), func(party control.Party) error {
			err := party.Agree(t.Context(), "allocate", map[int]error{3: cause, 4: cause}[m.Rank()])
			assert.NoError(t, party.Agree(t.Context(), "fall back", nil))
			return err
		})
	}) {
		require.True(t, control.InStep(err))
		require.Regexp(t, `^rank 3 .*: allocate: no memory \(rank 4 failed too\)$`, err)
	}
}

func TestMembersThatDifferGetAnErrorAndGoOn(t *testing.T) {
	all := joinTeams(t, 4)
	for want, odd := range map[string]func(member) error{
		`^rank 3 .*called "free" where rank 1 called "make"`: func(m member) error { return m.roundUp(t.Context(), "free", 1, 2, 3) },
		`^rank 3 .*members in another order than rank 1's`:   func(m member) error { return m.roundUp(t.Context(), "make", 3, 2, 1) },
	} {
		for _, err := range jobtest.Each(all[1:], func(m member) error {
			if m.Rank() == 3 {
				return odd(m)
			}
			return m.roundUp(t.Context(), "make", 1, 2, 3)
		}) {
			require.Regexp(t, want, err)
			require.False(t, control.InStep(err))
		}
		requireTeamWorks(t, all, 1, 2, 3)
	}
}

// expiring is a context whose deadline passes when the test says so.
type expiring struct{ context.Context }

func (e expiring) Err() error {
	if e.Context.Err() != nil {
		return context.DeadlineExceeded
	}
	return nil
}

func TestLateMemberIsNamedAndToldWhenItComes(t *testing.T) {
	ranks := []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}
	all := joinTeams(t, len(ranks))
	for _, late := range []int{0, 3, 4} { // the root, a parent and its child
		ctx, expire := context.WithCancel(t.Context())
		others := slices.Delete(slices.Clone(all), late, late+1)
		go func() {
			defer expire()
			awaitWaiting(t, others...)
		}()
		errs := jobtest.Each(others, func(m member) error { return m.roundUp(expiring{ctx}, "make", ranks...) })
		for _, err := range append(errs, all[late].roundUp(t.Context(), "make", ranks...)) {
			require.Regexp(t, fmt.Sprintf(`^rank %d .*is late, and waits for no other rank: on rank \d+ the call "make" of the team of rank 0, rank 1,`, late), err)
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
		requireTeamWorks(t, all, ranks...)
	}
	for _, m := range all {
		require.Zero(t, m.Gatherings())
	}
}

func TestTeamsInDifferentOrdersAreADeadlock(t *testing.T) {
	all := joinTeams(t, 3)
	ctx, expire := context.WithCancel(t.Context())
	go func() {
		defer expire()
		awaitWaiting(t, all...)
	}()
	errs := jobtest.Each(all, func(m member) error { return m.roundUp(expiring{ctx}, "make", m.Rank(), (m.Rank()+1)%3) })
	for _, err := range errs {
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
	require.ErrorContains(t, errors.Join(errs...), "is in a deadlock")
}

func TestAllMembersHaveOneOutcomeWheneverOneGivesUp(t *testing.T) {
	ranks := []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}
	all, random := joinTeams(t, len(ranks)), rand.New(rand.NewPCG(3, 4))
	for range 20 {
		quitter, after := random.IntN(len(ranks)), time.Duration(random.Int64N(int64(8*time.Millisecond)))
		errs := jobtest.Each(all, func(m member) error {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			if m.Rank() == quitter {
				defer time.AfterFunc(after, cancel).Stop()
			}
			return m.roundUp(ctx, "make", ranks...)
		})
		for _, err := range errs {
			if errs[quitter] == nil {
				require.NoError(t, err)
			} else {
				require.Regexp(t, fmt.Sprintf(`^rank %d .*gave up in "make": context canceled`, quitter), err)
			}
		}
	}
	requireTeamWorks(t, all, ranks...)
}

func TestMemberThatLeavesFailsTheCallAndOneThatDiesTheJob(t *testing.T) {
	for _, gone := range []int{1, 3} {
		for _, dies := range []bool{false, true} {
			all := joinTeams(t, 4)
			others := slices.Delete(slices.Clone(all), gone, gone+1)[1:]
			go func() {
				if awaitWaiting(t, others...); dies {
					all[gone].Kill()
				} else {
					assert.NoError(t, all[gone].Close())
				}
			}()
			for _, err := range jobtest.Each(others, func(m member) error { return m.roundUp(t.Context(), "make", 1, 2, 3) }) {
				require.Regexp(t, fmt.Sprintf(`^rank %d[^:]*: %s`, gone, map[bool]string{false: `left the job before "make"`, true: "lost"}[dies]), err)
				_, isFault := errors.AsType[*control.Fault](err)
				require.Equal(t, dies, isFault)
			}
		}
	}
}

// The member's call to its parent runs out of time before the job has found out why.
func TestMemberThatCannotCallItsParentTakesTheJobsFault(t *testing.T) {
	testenv.FullRunOnly(t)
	t.Parallel()
	const timeout = 4 * time.Second
	socket, nowhere, err := wire.Listen(t.Context(), []netip.Addr{wire.Loopback}) // which accepts nobody
	require.NoError(t, err)
	defer socket.Close()
	planes := joinWithTimeout(t, 3, timeout)
	planes[1].Reroute(0, nowhere)
	defer time.AfterFunc(timeout+time.Second, func() { planes[2].Blame(0, "is lost") }).Stop()
	err = member{planes[1], planes[1].Teams("")}.roundUp(t.Context(), "step", 0, 1)
	require.Regexp(t, "^rank 0.*is lost", err)
}
