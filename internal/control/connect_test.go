package control

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/jobtest"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/internal/wire"
)

// dialThrough makes rank 0 reach rank 1 through a network.
func dialThrough(t *testing.T, all []MeshConfig, n *jobtest.BadNetwork) {
	through := wire.Endpoint{Addrs: []netip.Addr{wire.Loopback}, Port: n.Carry(t, all[1].Endpoint.Strings()[0]).Port()}
	all[0].Peers = map[int]wire.Endpoint{1: through, 2: all[0].Peers[2]}
}

func TestLinkOutlivesAResetAtAnyPointOfItsLife(t *testing.T) {
	const step = 19 // less than any frame
	for _, size := range []int{2, 3} {
		for direction := range 2 {
			for bytes, spoilt := int64(0), true; spoilt; bytes += step {
				lifetimes := []int64{jobtest.Forever, jobtest.Forever}
				lifetimes[direction] = bytes
				n, all := &jobtest.BadNetwork{Lifetime: jobtest.Lifetimes(lifetimes...)}, configs(t, size, time.Minute)
				dialThrough(t, all, n)
				meshes := connectAll(t, all)
				require.NoError(t, errors.Join(barrier(t.Context(), meshes)...), "a reset after %d bytes", bytes)
				spoilt = n.Spoilt.Load() > 0
				require.True(t, spoilt || bytes > 200, "the handshake alone is longer")
				for _, m := range meshes {
					m.Close()
				}
			}
		}
	}
}

func TestOnlyARanksOwnSecretResumesALink(t *testing.T) {
	all := configs(t, 3, time.Minute)
	meshes := connectAll(t, all)
	call := func(secret []byte, r request) error {
		var answer reply
		conn, err := wire.Dial(t.Context(), all[1].Endpoint.Strings(), secret, r, &answer)
		if err == nil {
			conn.Close()
			require.True(t, answer.Accepted)
		}
		return err
	}
	require.Error(t, call(all[1].Secret, request{Resumes: true}))
	require.Error(t, call(all[1].Secret, request{Link: meshes[0].introduction(1)}))
	require.NoError(t, call(meshes[1].own.Secret, request{Resumes: true}))
}

func TestBootstrapSitsOutAnOutageOnlyForItsLastAllGather(t *testing.T) {
	testenv.FullRunOnly(t)
	t.Parallel()
	for _, gathers := range []bool{false, true} {
		meshes := connectAll(t, configs(t, 2, map[bool]time.Duration{false: time.Hour, true: 12 * time.Second}[gathers]))
		for rank, m := range meshes { // or it would sit the outage out for the all-gather that connected it
			link := m.links[1-rank].conn
			require.Eventually(t, func() bool {
				link.mu.Lock()
				defer link.mu.Unlock()
				return len(link.kept) == 0
			}, time.Minute, time.Millisecond)
		}
		if !gathers {
			meshes[1].StallConnections()
			meshes[0].Close()
			continue
		}
		last := make(chan error)
		go func() { last <- barrier(t.Context(), meshes[1:])[0] }()
		require.Eventually(t, func() bool {
			meshes[0].mu.Lock()
			defer meshes[0].mu.Unlock()
			return len(meshes[0].links[1].inbox) > 0
		}, time.Minute, time.Millisecond)
		meshes[1].StallConnections()
		require.NoError(t, barrier(t.Context(), meshes[:1])[0])
		meshes[0].Close()
		require.NoError(t, <-last)
	}
}

func TestOnlyTheProcessThatHasALinkMayAskForItAgain(t *testing.T) {
	all := configs(t, 3, time.Minute)
	m := newMesh(1, 3, time.Minute)
	m.listen(all[1].Listener, all[1].Endpoint, all[1].Secret)
	defer m.Close()
	ask := func(own string) error {
		link := &introduction{address: address{Secret: []byte(own)}, To: 1}
		conn, err := wire.Dial(t.Context(), all[1].Endpoint.Strings(), all[1].Secret, request{Link: link, Generation: 1}, &reply{})
		if err == nil {
			t.Cleanup(conn.Close)
		}
		return err
	}
	require.NoError(t, ask("first"))
	require.Error(t, ask("other"))
	require.NoError(t, ask("first"))
}

func TestSlowNeighbourIsNotBlamedForAnAddressThatRefuses(t *testing.T) {
	testenv.FullRunOnly(t)
	t.Parallel()
	all := configs(t, 2, 20*time.Second)
	right := all[1].Endpoint.Addrs[0]
	only, err := wire.ListenAt(t.Context(), netip.AddrPortFrom(right, 0).String())
	require.NoError(t, err)
	all[1].Listener, all[1].Endpoint.Port = only, netip.MustParseAddrPort(only.Addr().String()).Port()
	all[0].Peers[1] = wire.Endpoint{Addrs: []netip.Addr{right, right.Next()}, Port: all[1].Endpoint.Port}
	require.NoError(t, errors.Join(jobtest.Each(all, func(c MeshConfig) error {
		time.Sleep(time.Duration(c.Rank) * (tryLimit(c.Timeout) + time.Second))
		m, err := ConnectMesh(t.Context(), c)
		if err == nil {
			t.Cleanup(m.Close)
		}
		return err
	})...))
}
