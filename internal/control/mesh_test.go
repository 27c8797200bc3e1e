package control

import (
	"bytes"
	"context"
	"errors"
	"math/bits"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/multipeer/multipeer/internal/testkit/jobtest"
	"github.com/multipeer/multipeer/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func configs(t *testing.T, n int, timeout time.Duration) []MeshConfig {
	peers := map[int]wire.Endpoint{}
	all := make([]MeshConfig, n)
	for rank := range all {
		l, endpoint, err := wire.Listen(t.Context(), []netip.Addr{wire.Loopback})
		require.NoError(t, err)
		t.Cleanup(func() { l.Close() })
		peers[rank] = endpoint
		all[rank] = MeshConfig{Rank: rank, Size: n, Listener: l, Endpoint: endpoint, Peers: peers, Secret: []byte("s"), Timeout: timeout}
	}
	return all
}

func connectAll(t *testing.T, all []MeshConfig) []*Mesh {
	meshes := make([]*Mesh, len(all))
	errs := jobtest.Each(all, func(c MeshConfig) (err error) {
		meshes[c.Rank], err = ConnectMesh(t.Context(), c)
		return err
	})
	require.NoError(t, errors.Join(errs...))
	t.Cleanup(func() { jobtest.Each(meshes, func(m *Mesh) error { m.Close(); return nil }) })
	return meshes
}

func connect(t *testing.T, n int) []*Mesh { return connectAll(t, configs(t, n, time.Minute)) }

func without[T any](items []T, i int) []T { return slices.Delete(slices.Clone(items), i, i+1) }

func barrier(ctx context.Context, meshes []*Mesh) []error {
	return jobtest.Each(meshes, func(m *Mesh) error {
		_, err := m.AllGather(ctx, "barrier", nil)
		return err
	})
}

func TestLinksAreFewSymmetricAndDialedOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.OneOf(rapid.IntRange(3, 40), rapid.IntRange(3, MaxSize)).Draw(t, "size")
		rank := rapid.IntRange(0, size-1).Draw(t, "rank")
		peers := neighbours(rank, size)
		require.LessOrEqual(t, len(peers), 2*bits.Len(uint(size-1)))
		require.NotContains(t, peers, rank)
		for _, peer := range peers {
			require.Contains(t, neighbours(peer, size), rank)
			require.NotEqual(t, slices.Contains(Dialed(rank, size), peer), slices.Contains(Dialed(peer, size), rank))
		}
	})
}

func TestAllGatherOfUnevenBlocks(t *testing.T) {
	block := func(rank, turn int) []byte {
		return bytes.Repeat([]byte{byte(rank), byte(turn)}, (rank*7+turn*3)%5*turn*turn)
	}
	for _, n := range []int{1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 31} {
		errs := jobtest.Each(connect(t, n), func(m *Mesh) error {
			for turn := range 10 {
				all, err := m.AllGather(t.Context(), "step", block(m.Rank(), turn))
				if err != nil {
					return err
				}
				assert.Len(t, all, n)
				for rank, got := range all {
					assert.Equal(t, string(block(rank, turn)), string(got))
				}
			}
			return nil
		})
		require.NoError(t, errors.Join(errs...), "%d ranks", n)
	}
}

func TestRoundLargerThanOneFrame(t *testing.T) {
	sizes := []int{MaxBlock, batchSize / 2, batchSize/2 + 1, 0}
	errs := jobtest.Each(connect(t, len(sizes)), func(m *Mesh) error {
		all, err := m.AllGather(t.Context(), "large", bytes.Repeat([]byte{byte(m.Rank())}, sizes[m.Rank()]))
		for rank, got := range all {
			assert.Equal(t, sizes[rank], bytes.Count(got, []byte{byte(rank)}))
		}
		return err
	})
	assert.NoError(t, errors.Join(errs...))
}

func TestRankThatClosesAtOnceStillDelivers(t *testing.T) {
	for range 10 {
		meshes := connect(t, 11)
		errs := jobtest.Each(meshes, func(m *Mesh) error {
			defer m.Close()
			_, err := m.AllGather(t.Context(), "last", make([]byte, 30000))
			return errors.Join(err, m.Err())
		})
		require.NoError(t, errors.Join(errs...))
	}
}

func TestCloseEndsAPendingCall(t *testing.T) {
	meshes := connect(t, 2)
	time.AfterFunc(10*time.Millisecond, meshes[0].Close)
	require.ErrorIs(t, barrier(t.Context(), meshes[:1])[0], ErrClosed)
	require.ErrorIs(t, barrier(t.Context(), meshes[:1])[0], ErrClosed)
	meshes[0].Abort(errors.New("too late"))
	assert.NoError(t, meshes[0].Err())
}

func TestLinkToTheWrongRankIsRefused(t *testing.T) {
	all := configs(t, 3, time.Minute)
	// Rank 0 is told to find rank 1 at rank 2's port, as if two hosts had one address.
	all[0].Peers = map[int]wire.Endpoint{1: all[0].Peers[2], 2: all[0].Peers[2]}
	errs := jobtest.Each(all, func(c MeshConfig) error {
		_, err := ConnectMesh(t.Context(), c)
		return err
	})
	requireFault(t, errs, 1, "MULTIPEER_SOCKET_IFNAME")
}

func FuzzDecodeBatch(f *testing.F) {
	f.Add(batch{seq: 300, step: "step", blocks: [][]byte{{}, {1, 2}}}.encode()[1:])
	f.Add([]byte{0, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1})
	f.Fuzz(func(t *testing.T, body []byte) {
		b, err := decodeBatch(body, 8)
		if err != nil {
			return
		}
		require.NotEmpty(t, b.blocks)
		require.LessOrEqual(t, len(b.blocks), 8)
		again, err := decodeBatch(b.encode()[1:], 8)
		require.NoError(t, err)
		require.Equal(t, b, again)
	})
}
