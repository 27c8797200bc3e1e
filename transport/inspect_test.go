package transport_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/testkit/stub"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/transport"
)

func inspect(r *ranktest.Rank, tr *transport.MultiPeerTransport) *transport.Snapshot {
	r.Helper()
	s, err := tr.Inspect()
	require.NoError(r, err)
	return s
}

// inspectStuckKernel has rank 0 of two swap data once, and then wait for a second message.
func inspectStuckKernel(r *ranktest.Rank) {
	const message = 20 << 10
	tr := r.New(r.Config())
	_, err := tr.Inspect()
	require.ErrorIs(r, err, transport.ErrNotExchanged)
	require.NoError(r, tr.Exchange(r.Ctx))
	d, peer := newPeerRig(r, tr, 2*message), 1-r.Rank
	d.run("swap_halves", peer)
	if r.Rank == 0 {
		d.startLongWait(peer)
		s := inspect(r, tr)
		require.Len(r, s.Waits, 1)
		require.Equal(r, transport.LongWait{
			Peer: 1, What: "in recv, waiting for rank 1 to send on channel 0", Want: 2, Seen: 1, Age: s.Waits[0].Age,
		}, s.Waits[0])
		require.Equal(r, transport.PeerCounters{Peer: 0, Type: "self"}, s.Peers[0])
		c := s.Peers[1]
		room := uint32(message + 8)
		if tr.Queued(1) != nil {
			room = c.Channels[0].SentBytes // it may be padded to the end of a page
			require.Contains(r, []uint32{message + layout.Align, layout.MinPageBytes}, room)
		}
		require.Equal(r, []transport.ChannelCounters{{Sent: 1, Received: 1, SentBytes: room, ReceivedBytes: room}}, c.Channels)
		require.Equal(r, []transport.SignalCounters{{Value: 1, Consumed: 1}}, c.Signals)
		require.Equal(r, tr.Queued(1) != nil, c.Posted >= 4 && c.Completed > 0 && c.Completed <= c.Posted, "%+v", c)
		require.Regexp(r, `(?s)^rank 0 has 1 long wait.*for \S+ a kernel is in recv.*with rank 1 by.*channel 0: sent 1 \(\d{5} bytes\).*signal 0: 1`, s)
	}
	r.Barrier()
	if r.Rank == 1 {
		d.run("send_only", 0)
	} else {
		require.Equal(r, devicehandle.OK, d.outcome())
		d.startLongWait(peer)
		tr.Abort(errors.New("enough"))
		require.Equal(r, devicehandle.Aborted, d.outcome())
		require.Len(r, inspect(r, tr).Waits, 1, "what was pending at the failure")
	}
	r.Barrier()
	require.NoError(r, tr.Close())
	_, err = tr.Inspect()
	require.ErrorIs(r, err, transport.ErrClosed)
}

func TestInspectWhileAKernelIsStuck(t *testing.T) {
	ranktest.Everywhere(t, withoutTimeout(2), inspectStuckKernel)
}

func TestInspectThroughTheStubDriver(t *testing.T) {
	testenv.FullRunOnly(t)
	c := newCluster(t, stub.HGX(2)).fill(1, 0, 1).allPeers()
	for _, p := range c.ranks {
		p.config.StagingBytes = 64 << 10
	}
	c.run(inspectStuckKernel)
}

func TestInspectListsSecondPaths(t *testing.T) {
	job := apart(2, func(_ int, c *transport.Config) { c.QueueMapped = true })
	job.Paths = ranktest.Mapped
	ranktest.Run(t, job, func(r *ranktest.Rank) {
		d := newPeerRig(r, r.Transport(), 64)
		d.run("swap_queued", 1-r.Rank)
		peers := inspect(r, d.tr).Peers
		require.Len(r, peers, 4)
		require.Empty(r, peers[1-r.Rank].Channels)
		require.Len(r, peers[3-r.Rank].Channels, 1)
		require.Equal(r, d.tr.Queued(0).Type(), peers[3-r.Rank].Type)
	})
}
