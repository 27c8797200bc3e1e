package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/jobtest"
)

func closeAtEnd(t *testing.T, ranks []Bootstrap) []Bootstrap {
	t.Cleanup(func() {
		assert.NoError(t, errors.Join(jobtest.Each(slices.DeleteFunc(ranks, func(b Bootstrap) bool { return b == nil }), Bootstrap.Close)...))
	})
	return ranks
}

// meetByID brings the given ranks of a job together over loopback.
func meetByID(ctx context.Context, t *testing.T, size int, present ...int) ([]Bootstrap, []error) {
	setVariables(t, "MULTIPEER_SOCKET_IFNAME=lo")
	root, err := Listen()
	require.NoError(t, err)
	ranks := closeAtEnd(t, make([]Bootstrap, size))
	return ranks, jobtest.Each(present, func(rank int) (err error) {
		if rank == 0 {
			ranks[0], err = root.Meet(ctx, size)
		} else {
			ranks[rank], err = Join(ctx, root.ID(), rank, size)
		}
		return err
	})
}

func subsets(t *testing.T, lists ...[]int) ([]Bootstrap, []error) {
	ranks := closeAtEnd(t, make([]Bootstrap, len(lists)))
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	return ranks, jobtest.Each(InProcess(len(lists)), func(parent Bootstrap) (err error) {
		defer parent.Close()
		ranks[parent.Rank()], err = Subset(ctx, parent, lists[parent.Rank()])
		return err
	})
}

// everyKind runs a test of the contract on three ranks of each implementation.
func everyKind(t *testing.T, test func(t *testing.T, ranks []Bootstrap)) {
	t.Run("in process", func(t *testing.T) { test(t, InProcess(3)) })
	t.Run("unique id", func(t *testing.T) {
		ranks, errs := meetByID(t.Context(), t, 3, 0, 1, 2)
		require.NoError(t, errors.Join(errs...))
		test(t, ranks)
	})
	t.Run("subset", func(t *testing.T) {
		list := []int{0, 1, 2}
		ranks, errs := subsets(t, list, list, list, nil)
		require.NoError(t, errors.Join(errs...))
		test(t, ranks[:3])
	})
}

func gatherNothing(ctx context.Context, ranks ...Bootstrap) []error {
	return jobtest.Each(ranks, func(b Bootstrap) error {
		_, err := b.AllGather(ctx, nil)
		return err
	})
}

func TestAllGather(t *testing.T) {
	everyKind(t, func(t *testing.T, ranks []Bootstrap) {
		jobtest.Each(ranks, func(b Bootstrap) error {
			defer b.Close() // a rank that is done takes nothing from the others
			local, ok := LocalRank(b)
			assert.True(t, ok)
			assert.Equal(t, b.Rank(), local)
			for turn := range 50 {
				mine := []byte(strings.Repeat(fmt.Sprint(turn), b.Rank()))
				all, err := b.AllGather(t.Context(), mine)
				clear(mine)
				assert.Equal(t, fmt.Sprintf("[ %d %[1]d%[1]d]", turn), fmt.Sprintf("%s", all), err)
				for _, block := range all {
					clear(block)
				}
			}
			return nil
		})
	})
}

func TestRankThatLeavesIsNamed(t *testing.T) {
	everyKind(t, func(t *testing.T, ranks []Bootstrap) {
		time.AfterFunc(10*time.Millisecond, func() { ranks[0].Close() })
		for range 2 {
			for _, err := range gatherNothing(t.Context(), ranks[1:]...) {
				require.Error(t, err)
				assert.Regexp(t, "^rank 0.*left the job", err.Error())
			}
		}
		assert.ErrorIs(t, gatherNothing(t.Context(), ranks[0])[0], ErrClosed)
	})
}

func TestRankThatIsLateIsNamed(t *testing.T) {
	everyKind(t, func(t *testing.T, ranks []Bootstrap) {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		for _, err := range gatherNothing(ctx, ranks[0], ranks[2]) {
			require.ErrorIs(t, err, context.DeadlineExceeded)
			assert.Regexp(t, "^rank 1", err.Error())
		}
	})
}

func TestSubsetsAreRenumberedAndIndependent(t *testing.T) {
	odd, even := []int{3, 1}, []int{0, 2, 4}
	ranks, errs := subsets(t, even, odd, even, odd, even, nil, []int{6})
	require.NoError(t, errors.Join(errs...))
	assert.Nil(t, ranks[5])
	assert.Equal(t, 1, ranks[6].Size())
	require.NoError(t, ranks[0].Close())
	jobtest.Each([]int{1, 3}, func(global int) error {
		all, err := ranks[global].AllGather(t.Context(), []byte{byte(global)})
		assert.Equal(t, [][]byte{{3}, {1}}, all, err)
		local, _ := LocalRank(ranks[global])
		assert.Equal(t, global, local)
		return nil
	})
}

func TestBadSubsetFailsOnAll(t *testing.T) {
	for want, list := range map[string][]int{"lists 2": {0, 1, 2}, "twice": {1, 1}, "not list itself": {0}, "another list": {1, 0}} {
		_, errs := subsets(t, []int{0, 1}, list)
		for _, err := range errs {
			assert.ErrorContains(t, err, want)
		}
	}
}

func TestUniqueID(t *testing.T) {
	setVariables(t, "MULTIPEER_SOCKET_IFNAME=lo")
	root, err := Listen()
	require.NoError(t, err)
	require.NoError(t, root.Close())
	require.NoError(t, root.Close())
	_, err = root.Meet(t.Context(), 2)
	require.ErrorContains(t, err, "closed")

	text, err := root.ID().MarshalText()
	require.NoError(t, err)
	var id UniqueID
	require.NoError(t, id.UnmarshalText(fmt.Appendf(nil, " %s\r\n", text)))
	assert.Equal(t, root.ID(), id)
	require.Error(t, id.UnmarshalText(text[1:]))

	for at, want := range map[int]string{0: "not made by multipeer", 2: "version", 40: "damaged"} {
		spoilt := id
		spoilt[at]++
		_, err := Join(t.Context(), spoilt, 1, 2)
		require.ErrorContains(t, err, want)
	}
	_, err = Join(t.Context(), id, 0, 2)
	require.ErrorContains(t, err, "Root.Meet")
	_, err = Join(t.Context(), id, 2, 2)
	assert.ErrorContains(t, err, "rank 2 of 2")
}

func FuzzUniqueID(f *testing.F) {
	f.Setenv("MULTIPEER_SOCKET_IFNAME", "lo")
	root, err := Listen()
	require.NoError(f, err)
	require.NoError(f, root.Close())
	f.Add(root.id[:idChecksum])
	f.Fuzz(func(t *testing.T, raw []byte) {
		var id, again UniqueID
		copy(id[:], raw)
		copy(id[idChecksum:], id.checksum())
		if again.UnmarshalText([]byte(id.text())) == nil {
			require.Equal(t, id, again)
			where, err := id.root(tokenAlone())
			require.NoError(t, err)
			require.NotEmpty(t, where.Addrs)
		}
	})
}

func countSockets() (n int) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + entry.Name()); strings.HasPrefix(target, "socket:") {
			n++
		}
	}
	return n
}

func TestNoSocketOutlivesAMeeting(t *testing.T) {
	before := countSockets()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, errs := meetByID(ctx, t, 4, 0, 1, 3)
	require.NotContains(t, errs, nil)
	assert.Equal(t, before, countSockets(), "after a failure")

	ranks, errs := meetByID(t.Context(), t, 4, 0, 1, 2, 3)
	require.NoError(t, errors.Join(errs...))
	assert.Equal(t, before+4*(3+1), countSockets(), "only the links, and the listeners that restore them")
	jobtest.Each(ranks, Bootstrap.Close)
	assert.Equal(t, before, countSockets(), "after Close")
}
