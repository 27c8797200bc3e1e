package usersocket

import (
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// ask returns the length of the answer. It polls, so that it is often interrupted in the middle of a read.
func ask(ctx context.Context, name string) (n int, err error) {
	conn, err := Dial(ctx, name, os.Geteuid())
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	answer := make([]byte, 1)
	failed := raw.Read(func(fd uintptr) bool {
		for range 200 {
			if n, err = unix.Read(int(fd), answer); !errors.Is(err, unix.EAGAIN) {
				return true
			}
		}
		return false
	})
	return n, errors.Join(failed, err)
}

func TestAnAnswerIsReadBeforeTheHangUpThatFollowsIt(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(16)) // more threads than cores, on a small machine
	s, err := Listen("@multipeer-test-", os.Geteuid(), func(_ context.Context, conn *net.UnixConn) {
		_, _ = conn.Write([]byte{1}) // the reader reports its absence
	})
	require.NoError(t, err)
	defer s.Close()
	var group errgroup.Group
	for range 4 {
		group.Go(func() error {
			for range 2500 {
				if n, err := ask(t.Context(), s.Name); n != 1 {
					return errors.Join(errors.New("no answer"), err)
				}
			}
			return nil
		})
	}
	require.NoError(t, group.Wait())
}
