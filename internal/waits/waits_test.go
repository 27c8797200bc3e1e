package waits

import (
	"context"
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/multipeer/multipeer/internal/errmsg"
)

func TestOneRankAsksTheOthers(t *testing.T) {
	defer goleak.VerifyNone(t)
	forRank := func(peer int) []Wait { return []Wait{{Peer: peer, What: "test"}} }
	withdraw := Offer(&Source{
		Job: "job", Rank: 1, Size: 4,
		State: func() ([]Wait, error) { return forRank(0), errors.New("broken") },
		Relay: func(_ context.Context, rank int) (Rank, error) {
			switch rank {
			case 0:
				return Rank{Rank: 0, Waits: forRank(2)}, nil
			case 2:
				return Rank{Rank: 2, Waits: forRank(NoPeer)}, nil
			}
			return Rank{}, errors.New("refused")
		},
	})
	withdrawOther := OfferSetUp(5, 8, func() string { return "meeting" })
	survey, err := Ask(t.Context(), os.Getpid())
	require.NoError(t, err)
	require.Len(t, survey.Jobs, 2)
	job, meeting := survey.Jobs[0], survey.Jobs[1]
	if job.SettingUp {
		job, meeting = meeting, job
	}
	require.Equal(t, &Job{Size: 4, Ranks: []Rank{
		{Rank: 0, Waits: forRank(2)},
		{Rank: 1, Host: errmsg.Host(), PID: os.Getpid(), Failure: "broken", Waits: forRank(0)},
		{Rank: 2, Waits: forRank(NoPeer)},
		{Rank: 3, Silent: "has closed or died, or cannot be reached"},
	}}, job)
	require.Equal(t, []int{2}, job.Laggards())
	require.Len(t, meeting.Ranks, 1)
	require.Equal(t, "meeting", meeting.Ranks[0].Waits[0].What)

	withdraw()
	withdrawOther()
	sockets, err := findSockets([]int{os.Getpid()})
	require.NoError(t, err)
	require.Empty(t, sockets)
}

func FuzzTableOfSockets(f *testing.F) {
	const line = "00000000: 00000002 00000000 00010000 0001 01 77 " + socketPrefix + "A\n"
	require.Equal(f, map[string]string{"socket:[77]": socketPrefix + "A"}, namesByTarget(line+"0: 2 0 0 1 3 78 @other\n0: 2 0 0 1 3 79\n"))
	f.Add(line)
	f.Fuzz(func(t *testing.T, table string) {
		for _, name := range namesByTarget(table) {
			require.Contains(t, name, socketPrefix)
		}
	})
}
