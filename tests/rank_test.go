package tests

import (
	"os"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/bootstrap/launchtest"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/check"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

// nodes returns how many nodes the job has. With no launcher the ranks are goroutines on one.
func nodes() int {
	n, _ := strconv.Atoi(os.Getenv(nodesVariable))
	return max(n, 1)
}

// split returns the ranks of rank's node, itself included, and those of other nodes.
func split(rank int) (near, far []int) {
	for peer := range nodes() * ranksPerNode {
		if peer/ranksPerNode == rank/ranksPerNode {
			near = append(near, peer)
		} else {
			far = append(far, peer)
		}
	}
	return near, far
}

// withTransport runs body as every rank, with a transport that is not yet connected.
func withTransport(t *testing.T, body func(*testing.T, *transport.MultiPeerTransport)) {
	launchtest.Run(t, func(t *testing.T, boot bootstrap.Bootstrap) {
		config := transport.Config{DeviceKind: device.Host, Topology: topology.Settings{Networks: []topology.Transport{topology.TCP}}}
		tr, err := transport.New(t.Context(), boot, config)
		require.NoError(t, err)
		defer func() { require.NoError(t, tr.Close()) }()
		body(t, tr)
	})
}

func TestRankMeets(t *testing.T) {
	launchtest.Run(t, func(t *testing.T, boot bootstrap.Bootstrap) {
		require.Equal(t, nodes()*ranksPerNode, boot.Size())
		local, known := bootstrap.LocalRank(boot)
		require.True(t, known)
		require.Equal(t, boot.Rank()%ranksPerNode, local)

		all, err := boot.AllGather(t.Context(), []byte(strconv.Itoa(boot.Rank())))
		require.NoError(t, err)
		for rank := range boot.Size() {
			require.Equal(t, strconv.Itoa(rank), string(all[rank]))
		}
	})
}

func TestRankDiscoversItsPeers(t *testing.T) {
	withTransport(t, func(t *testing.T, tr *transport.MultiPeerTransport) {
		near, far := split(tr.Rank())
		require.Equal(t, topology.Self, tr.Type(tr.Rank()))
		require.Equal(t, []int{slices.Index(near, tr.Rank()), len(near)}, []int{tr.NVLRank(), tr.NVLSize()})
		require.Equal(t, slices.DeleteFunc(near, func(peer int) bool { return peer == tr.Rank() }), tr.NVLPeers())
		require.Equal(t, far, tr.NetworkPeers())
		for _, peer := range tr.NVLPeers() {
			require.Equal(t, []any{topology.NVL, topology.LinkSHM}, []any{tr.Type(peer), tr.Link(peer)})
		}
		for _, peer := range far {
			require.Equal(t, topology.TCP, tr.Type(peer))
			require.Contains(t, tr.Reason(peer), "different hosts")
		}
	})
}

func TestRankHasAHandleOnlyAfterExchange(t *testing.T) {
	withTransport(t, func(t *testing.T, tr *transport.MultiPeerTransport) {
		_, err := tr.DeviceHandle()
		require.ErrorIs(t, err, transport.ErrNotExchanged)
		require.NoError(t, tr.Exchange(t.Context()))
		handle, err := tr.DeviceHandle()
		require.NoError(t, err)
		require.NotZero(t, handle)

		near, _ := split(tr.Rank())
		require.Empty(t, tr.Demotions())
		require.Equal(t, near, tr.NVL().Ranks())
		require.Same(t, tr.Self(), tr.SubTransport(tr.Rank()))
		for _, peer := range tr.NVLPeers() {
			require.Same(t, tr.NVL(), tr.SubTransport(peer))
		}
	})
}

func TestRankMovesData(t *testing.T) {
	withTransport(t, func(t *testing.T, tr *transport.MultiPeerTransport) {
		require.NoError(t, tr.Exchange(t.Context()))
		report, err := check.Run(t.Context(), tr, check.Options{Strict: true})
		require.NoError(t, err)
		requireAllPairsCarried(t, report, tr.Size())
	})
}

func requireAllPairsCarried(t *testing.T, report *check.Report, ranks int) {
	t.Helper()
	require.Len(t, report.Pairs, ranks*ranks)
	for _, pair := range report.Pairs {
		require.True(t, pair.OK && pair.Bytes > 0, "%+v", pair)
	}
}
