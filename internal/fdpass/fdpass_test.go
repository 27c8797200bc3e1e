package fdpass

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/usersocket"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func start(t *testing.T, uid int) *Server {
	s, err := listen(uid)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

func fileHolding(t *testing.T, text string) int {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Close(fd)) })
	_, err = unix.Write(fd, []byte(text))
	require.NoError(t, err)
	return fd
}

func fetchText(ctx context.Context, ticket Ticket) (string, error) {
	fd, err := Fetch(ctx, ticket)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	text := make([]byte, 64)
	n, err := unix.Pread(fd, text, 0)
	return string(text[:max(n, 0)]), err
}

func dialSilently(t *testing.T, name string) *net.UnixConn {
	conn, err := usersocket.Dial(t.Context(), name, os.Geteuid())
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestManyServersAndOffersAtOnce(t *testing.T) {
	var group errgroup.Group
	for i := range 8 {
		s := start(t, os.Geteuid())
		for j := range 8 {
			want := fmt.Sprint(i, j)
			ticket := s.Offer(fileHolding(t, want))
			for range 3 {
				group.Go(func() error {
					got, err := fetchText(t.Context(), ticket)
					if err == nil && got != want {
						err = fmt.Errorf("fetched %q, want %q", got, want)
					}
					return err
				})
			}
		}
	}
	require.NoError(t, group.Wait())
}

func TestChildrenDoNotInheritTheDescriptor(t *testing.T) {
	fd, err := Fetch(t.Context(), start(t, os.Geteuid()).Offer(fileHolding(t, "x")))
	require.NoError(t, err)
	defer unix.Close(fd)
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
	require.NoError(t, err)
	require.NotZero(t, flags&unix.FD_CLOEXEC)
}

func TestTicketsThatNameNothing(t *testing.T) {
	s := start(t, os.Geteuid())
	ticket := s.Offer(fileHolding(t, "x"))
	for want, bad := range map[string]Ticket{
		"no longer on offer": {Socket: ticket.Socket, Key: "another"},
		"malformed":          {Socket: t.TempDir() + "/socket", Key: ticket.Key},
		"is malformed":       {Socket: ticket.Socket, Key: strings.Repeat("k", maxKey+1)},
	} {
		_, err := Fetch(t.Context(), bad)
		require.ErrorContains(t, err, want)
	}
	s.Withdraw(ticket)
	_, err := Fetch(t.Context(), ticket)
	require.ErrorContains(t, err, "no longer on offer")
	require.NoError(t, s.Close())
	_, err = Fetch(t.Context(), ticket)
	require.ErrorContains(t, err, "network namespace")
}

func TestBothEndsRefuseAnotherUser(t *testing.T) {
	me, other := os.Geteuid(), os.Geteuid()+1
	_, err := fetch(t.Context(), start(t, other).Offer(fileHolding(t, "x")), me)
	require.ErrorContains(t, err, "gave no descriptor")
	_, err = fetch(t.Context(), start(t, me).Offer(fileHolding(t, "x")), other)
	require.ErrorContains(t, err, "as one user")
}

func TestSilentConnectionDelaysNobody(t *testing.T) {
	s := start(t, os.Geteuid())
	ticket := s.Offer(fileHolding(t, "x"))
	dialSilently(t, ticket.Socket)
	ctx, cancel := context.WithTimeout(t.Context(), 15*time.Second)
	defer cancel()
	text, err := fetchText(ctx, ticket)
	require.NoError(t, err)
	require.Equal(t, "x", text)
	require.NoError(t, s.Close())
	require.NoError(t, ctx.Err(), "Close waited for the silent connection")
}

func TestFetchFromAFrozenServerEndsWithItsContext(t *testing.T) {
	name := socketPrefix + rand.Text()
	frozen, err := net.Listen("unix", name)
	require.NoError(t, err)
	defer frozen.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err = Fetch(ctx, Ticket{Socket: name, Key: "k"})
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestNothingIsLeftBehind(t *testing.T) {
	open := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(entries)
	}
	fd := fileHolding(t, "x")
	require.NoError(t, start(t, os.Geteuid()).Close()) // the poller's descriptors stay for good
	before := open()
	s := start(t, os.Geteuid())
	_, err := fetchText(t.Context(), s.Offer(fd))
	require.NoError(t, err)
	require.NoError(t, s.Close())
	require.Equal(t, before, open())
}
