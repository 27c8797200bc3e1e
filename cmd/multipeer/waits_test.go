package main

import (
	"fmt"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/testkit/jobtest"
)

// askUntil asks a process until the answer matches, and returns the submatches.
func askUntil(t *testing.T, pid int, pattern string) (found []string) {
	t.Helper()
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		got := start(t, fmt.Sprint("waits ", pid)).wait()
		found = regexp.MustCompile(pattern).FindStringSubmatch(got.stdout)
		assert.NotNil(c, found, "%+v", got)
	}, time.Minute, 100*time.Millisecond)
	return found
}

func TestWaitsNamesAStoppedRank(t *testing.T) {
	p := start(t, "check -n 2 --for 1h")
	defer p.wait()
	defer p.Process.Signal(unix.SIGINT) //nolint:errcheck // wait would hang if it failed
	found := askUntil(t, p.Process.Pid, `(?s)^A job of 2 rank.*\nrank 0 \S+ process (\d+):.*\nrank 1 \S+ process (\d+):`)
	first, _ := strconv.Atoi(found[1])
	second, _ := strconv.Atoi(found[2])
	require.Len(t, start(t, "waits --json", found[1]).wait().document(t, exitOK)["jobs"], 1)
	if testing.Short() {
		return
	}
	require.NoError(t, unix.Kill(second, unix.SIGSTOP))
	defer unix.Kill(second, unix.SIGCONT) //nolint:errcheck // as above
	askUntil(t, first, `(?s)\n  for \S+ .*rank 1.*\nrank 1: does not answer.*\nWaited for, and waiting for no rank: rank 1\n`)
}

func TestWaitsBeforeTheRanksHaveMet(t *testing.T) {
	port, reservation, err := jobtest.ReservePort()
	require.NoError(t, err)
	defer reservation.Close()
	p := start(t, fmt.Sprintf("MULTIPEER_RANK=0 MULTIPEER_SIZE=3 MULTIPEER_TOKEN=t MULTIPEER_ADDR=127.0.0.1:%d check", port))
	defer p.wait()
	defer p.Process.Signal(unix.SIGINT) //nolint:errcheck // wait would hang if it failed
	askUntil(t, p.Process.Pid, `(?s)^Still setting up, of 3 rank.*the meeting of the ranks is waiting for rank 1 and rank 2\n`)
}

func TestWaitsWithNothingToAsk(t *testing.T) {
	for arg, status := range map[string]int{"x": exitUsage, "0": exitUsage, "99999999": exitUsage, fmt.Sprint(unix.Getpid()): exitFailure} {
		got := start(t, "waits", arg).wait()
		assert.Equal(t, status, got.status, "%s: %+v", arg, got)
	}
}
