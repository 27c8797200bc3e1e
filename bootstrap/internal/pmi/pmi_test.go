package pmi

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// launcher returns a client's descriptor on which the given replies are waiting.
func launcher(t *testing.T, replies string, hangUp bool) int {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	t.Cleanup(func() { unix.Close(fds[0]); unix.Close(fds[1]) })
	_, err = unix.Write(fds[1], []byte(replies))
	require.NoError(t, err)
	if hangUp {
		require.NoError(t, unix.Shutdown(fds[1], unix.SHUT_WR))
	}
	return fds[0]
}

func read(ctx context.Context, fd int) (string, error) {
	c, err := Connect(ctx, fd, true)
	if err != nil {
		return "", err
	}
	return c.Read(ctx, "key")
}

const initReplies = "cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=k\n"

func TestDialects(t *testing.T) {
	for _, replies := range []string{
		initReplies + "cmd=barrier_out\ncmd=get_result rc=0 msg=success value=v\n",
		initReplies + "rc=0 cmd=barrier_out\nvalue=v  cmd=get_result \r\n",
	} {
		got, err := read(t.Context(), launcher(t, replies, false))
		require.NoError(t, err)
		assert.Equal(t, "v", got)
	}
}

func TestBadLaunchers(t *testing.T) {
	for replies, want := range map[string]string{
		"":                                      "hung up",
		"HTTP/1.1 400 Bad Request\n":            "not PMI-1",
		"cmd=maxes\n":                           `"response_to_init" was due`,
		strings.Repeat("x", 3*maxLine):          "a line of over",
		initReplies + "cmd=barrier_out rc=-1\n": "barrier_out",
		initReplies + "cmd=barrier_out\ncmd=get_result rc=-1 msg=no such key\n": "no such key",
	} {
		_, err := read(t.Context(), launcher(t, replies, true))
		require.ErrorContains(t, err, want)
	}
	_, err := read(t.Context(), -1)
	assert.ErrorContains(t, err, "PMI_FD")
}

func TestSilentLauncher(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	defer cancel()
	_, err := read(ctx, launcher(t, initReplies, false))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestAWaitingRankAsksSeldomAndNotInStepWithTheOthers(t *testing.T) {
	var times [2][]time.Duration
	for rank := range times {
		for waited := time.Duration(0); waited < 2*time.Minute; {
			waited += lookupPause(len(times[rank]))
			times[rank] = append(times[rank], waited)
		}
		assert.Less(t, len(times[rank]), 40)
	}
	assert.NotEqual(t, times[0], times[1])
}

func TestPostRefusesWhatALauncherWouldMangle(t *testing.T) {
	c, err := Connect(t.Context(), launcher(t, initReplies, false), true)
	require.NoError(t, err)
	for _, value := range []string{"a b", "a=b", strings.Repeat("x", maxValue+1)} {
		assert.ErrorContains(t, c.Post(t.Context(), "key", value), "cannot carry")
	}
}

func FuzzParseReply(f *testing.F) {
	f.Add("cmd=get_result rc=-1 msg=no such key value=a=b")
	f.Fuzz(func(t *testing.T, line string) {
		r, err := parseReply(line)
		if err != nil {
			return
		}
		require.NotEmpty(t, r["cmd"])
		var again strings.Builder
		for key, value := range r {
			fmt.Fprintf(&again, "%s=%s ", key, value)
		}
		reordered, err := parseReply(again.String())
		require.NoError(t, err)
		require.Equal(t, r, reordered)
	})
}
