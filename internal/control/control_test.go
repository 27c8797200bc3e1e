package control

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/multipeer/multipeer/bootstrap"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// each runs f for every item at once, and returns the errors by index.
func each[T any](items []T, f func(T) error) []error {
	errs := make([]error, len(items))
	var wg sync.WaitGroup
	for i, item := range items {
		wg.Go(func() { errs[i] = f(item) })
	}
	wg.Wait()
	return errs
}

func joinOver(ctx context.Context, t testing.TB, boots []bootstrap.Bootstrap) ([]*Plane, []error) {
	planes := make([]*Plane, len(boots))
	return planes, each(boots, func(b bootstrap.Bootstrap) error {
		p, err := Join(ctx, b, Options{Timeout: 30 * time.Second})
		if err == nil {
			planes[b.Rank()] = p
			t.Cleanup(func() { assert.NoError(t, p.Close()) })
		}
		return err
	})
}

func join(t testing.TB, n int) []*Plane {
	planes, errs := joinOver(t.Context(), t, bootstrap.InProcess(n))
	require.NoError(t, errors.Join(errs...))
	return planes
}

func TestGatherReturnsValuesByRank(t *testing.T) {
	for _, n := range []int{1, 2, 3, 8, 13} {
		each(join(t, n), func(p *Plane) error {
			squares, err := Gather(t.Context(), p, "squares", p.Rank()*p.Rank(), nil)
			assert.NoError(t, err)
			assert.Len(t, squares, p.Size())
			for rank, square := range squares {
				assert.Equal(t, rank*rank, square)
			}
			return nil
		})
	}
}

func TestStepThatFailsOnSomeRanksFailsOnAll(t *testing.T) {
	planes := join(t, 5)
	cause := errors.New("out of\x1b[2J memory")
	errs := each(planes, func(p *Plane) error {
		return p.Agree(t.Context(), "allocate", map[int]error{2: cause, 4: cause}[p.Rank()])
	})
	for rank, err := range errs {
		require.Error(t, err)
		assert.Regexp(t, `^rank 2 \(.*\): allocate: out of \[2J memory \(rank 4 failed too\)$`, err.Error())
		assert.Equal(t, rank == 2 || rank == 4, errors.Is(err, cause))
	}
	errs = each(planes, func(p *Plane) error { return p.Agree(t.Context(), "fall back", nil) })
	assert.NoError(t, errors.Join(errs...), "the plane outlives a failed step")
}
