package grow

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/multipeer/multipeer/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestATicketKeepsTheAddressesThatFit(t *testing.T) {
	long := slices.Repeat([]netip.Addr{netip.MustParseAddr("2001:db8::1")}, wire.MaxAddrs)
	given := ticket{wire.NewSecret(), wire.Endpoint{Addrs: long, Port: 4242}}
	require.LessOrEqual(t, len(given.text()), MaxTicket)
	read, err := parseTicket(given.text())
	require.NoError(t, err)
	given.door.Addrs = long[:4]
	require.Equal(t, given, read)
}

func FuzzParseTicket(f *testing.F) {
	f.Add(ticket{door: wire.Endpoint{Addrs: []netip.Addr{wire.Loopback, netip.IPv6Loopback()}, Port: 1}}.text())
	f.Fuzz(func(t *testing.T, text string) {
		if read, err := parseTicket(text); err == nil {
			again, err := parseTicket(read.text())
			require.NoError(t, err)
			require.Equal(t, read, again)
		}
	})
}

func TestAnotherSecretOpensNoDoor(t *testing.T) {
	t.Setenv("MULTIPEER_SOCKET_IFNAME", "=lo")
	var d Door
	defer d.Close()
	text, err := d.Ticket(nil, time.Minute)
	require.NoError(t, err)
	forged, err := parseTicket(text)
	require.NoError(t, err)
	forged.secret[0]++
	_, err = Enter(t.Context(), forged.text(), AnyRank, time.Minute, nil)
	require.ErrorIs(t, err, wire.ErrRefused)
	require.Empty(t, d.joiners())
}

func TestJoinersGetTheirWishesAndFreeGPUs(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	hosts := []string{"a", "b"}
	for range 500 {
		all, count, easy, wanted := make([]report, 1+random.IntN(4)), 1+random.IntN(4), 0, map[int]bool{}
		gpus := map[string][]int{}
		for i := range all {
			all[i].Host, all[i].GPU = hosts[random.IntN(2)], random.IntN(4)
			gpus[all[i].Host] = append(gpus[all[i].Host], all[i].GPU)
			for range random.IntN(3) {
				w := wish{Rank: max(random.IntN(12)-4, AnyRank), Host: hosts[random.IntN(2)]}
				all[i].Waiting = append(all[i].Waiting, w)
				if w.Rank == AnyRank {
					easy++
				} else if w.Rank >= len(all) && w.Rank < len(all)+count {
					wanted[w.Rank] = true
				}
			}
		}
		seats, _ := assign(all, count)
		require.Len(t, seats, min(count, easy+len(wanted)))
		seated := map[seat]bool{}
		for rank, p := range places(all, seats) {
			s := seats[rank]
			w := all[s.sponsor].Waiting[s.index]
			require.Equal(t, wanted[rank], w.Rank == rank)
			require.False(t, seated[s])
			require.NotContains(t, gpus[w.Host], p.LocalRank)
			seated[s], gpus[w.Host] = true, append(gpus[w.Host], p.LocalRank)
		}
	}
}

func TestAWaitingJoinerCallsAgainAfterAReset(t *testing.T) {
	t.Setenv("MULTIPEER_SOCKET_IFNAME", "=lo")
	var d Door
	text, err := d.Ticket(nil, time.Minute)
	require.NoError(t, err)
	entered := make(chan error)
	go func() {
		_, err := Enter(t.Context(), text, AnyRank, time.Minute, nil)
		entered <- err
	}()
	var last *joiner
	for range 2 {
		require.Eventually(t, func() bool { return len(d.joiners()) > 0 && !slices.Contains(d.joiners(), last) }, time.Minute, time.Millisecond)
		last = d.joiners()[0]
		last.conn.Drop()
	}
	d.Close()
	require.ErrorContains(t, <-entered, "may have closed or died")
}

func TestAnAdmittedJoinerLearnsThatItsSponsorHasGone(t *testing.T) {
	t.Setenv("MULTIPEER_SOCKET_IFNAME", "=lo")
	var d Door
	defer d.Close()
	text, err := d.Ticket(nil, time.Minute)
	require.NoError(t, err)
	go func() {
		if assert.Eventually(t, func() bool { return len(d.joiners()) > 0 }, time.Minute, time.Millisecond) {
			waiting := d.joiners()[0]
			waiting.send(place{Rank: 1, Size: 2}, nil)
			waiting.conn.Close()
		}
	}()
	j, err := Enter(t.Context(), text, AnyRank, time.Minute, nil)
	require.NoError(t, err)
	defer j.Close()
	wanted, stop := j.WhileWanted(t.Context())
	defer stop()
	<-wanted.Done()
	require.ErrorIs(t, context.Cause(wanted), errCut)
}
