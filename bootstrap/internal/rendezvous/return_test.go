package rendezvous

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/jobtest"
	"github.com/multipeer/multipeer/internal/wire"
)

func TestMeetingOutlivesAResetAtAnyPoint(t *testing.T) {
	const step = 23 // less than any frame
	for direction := range 2 {
		for bytes, spoilt := int64(0), true; spoilt && !t.Failed(); bytes += step {
			j, ctx := newJob(t), t.Context()
			lifetimes := []int64{jobtest.Forever, jobtest.Forever}
			lifetimes[direction] = bytes
			n := &jobtest.BadNetwork{Lifetime: jobtest.Lifetimes(lifetimes...)}
			root := j.host(ctx, rank(0, 3))
			direct := j.join(ctx, rank(1, 3))
			far := Root{Addrs: []string{n.Carry(t, j.root.Addrs[0]).String()}, Secret: j.root.Secret}
			allSay(t, "", root, direct, j.start(func() (Result, error) { return Join(ctx, rank(2, 3), At(far)) }))
			spoilt = n.Spoilt.Load() > 0
			require.True(t, spoilt || bytes > 100, "the handshake and the last message are longer")
		}
	}
}

func TestMemberThatComesBackIsTheSameMember(t *testing.T) {
	j, ctx := newJob(t), t.Context()
	root := j.host(ctx, rank(0, 2))
	v := &visit{Rank: rank(1, 2), id: "one", root: j.root}
	first, err := v.dial(ctx)
	require.NoError(t, err)
	defer first.Close()
	second, err := v.dial(ctx)
	require.NoError(t, err)
	for first.ReceiveJSON(&rootMessage{}) == nil { //nolint:revive // until the root drops it
	}

	v.tries = 0 // a try that was delayed must not replace a later one
	_, err = v.dial(ctx)
	require.True(t, wire.Interrupted(err), "%v", err)

	_, err = v.await(ctx, second, memberMessage{Error: "still here"})
	require.ErrorContains(t, err, "still here")
	allSay(t, "^rank 1 .*still here", root)
}

func TestRootBehindAProxyIsFoundDead(t *testing.T) {
	j := newJob(t)
	listener := wire.NewListener(j.listener, j.root.Secret.Key)
	defer listener.Close()
	n := &jobtest.BadNetwork{Lifetime: jobtest.Lifetimes(jobtest.Forever)}
	j.root.Addrs = []string{n.Carry(t, j.root.Addrs[0]).String()}
	member := j.join(t.Context(), rank(1, 2))
	conn := (<-listener.Arrivals()).Conn
	require.NoError(t, conn.SendJSON(rootMessage{}))
	require.NoError(t, conn.ReceiveJSON(&memberMessage{}))
	require.NoError(t, j.listener.Close())
	conn.Close()
	allSay(t, "^rank 0: lost", member)
}

func TestMemberThatWasAwayHearsOfAFailure(t *testing.T) {
	j, ctx := newJob(t), t.Context()
	root := j.host(ctx, rank(0, 3))
	socket, endpoint, err := wire.Listen(ctx, []netip.Addr{wire.Loopback})
	require.NoError(t, err)
	defer socket.Close()
	v := &visit{Rank: rank(1, 3), id: "one", root: j.root}
	conn, err := v.dial(ctx)
	require.NoError(t, err)
	require.NoError(t, conn.SendJSON(memberMessage{Endpoint: &endpoint}))
	conn.Close()
	probe, err := socket.Accept() // so the root has seen the connection end
	require.NoError(t, err)
	defer probe.Close()

	broken := rank(2, 3)
	broken.Err = errors.New("no GPU")
	allSay(t, "no GPU", j.join(ctx, broken))
	_, err = v.await(within(t, 10*time.Second), conn, memberMessage{Endpoint: &endpoint})
	require.ErrorContains(t, err, "no GPU")
	allSay(t, "^rank 2 .*no GPU", root)
}
