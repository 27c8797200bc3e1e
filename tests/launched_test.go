package tests

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/bootstrap/launchtest"
	"github.com/multipeer/multipeer/internal/check"
	"github.com/multipeer/multipeer/internal/testkit/jobtest"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

func TestTransportUnderLaunchers(t *testing.T) { each(t, jobs(1, 2), testTransport) }

func testTransport(t *testing.T, j job) {
	o := j.play(t, "tests", "-test.v", "-test.run=^TestRank")
	for rank := range j.size() {
		require.Contains(t, o.stdout, fmt.Sprintf("--- PASS: TestRankMovesData/rank%d ", rank))
	}
	require.NotContains(t, o.stderr, "secret", o)
}

func TestCommandUnderLaunchers(t *testing.T) {
	testenv.FullRunOnly(t)
	command := filepath.Join(t.TempDir(), "multipeer")
	out, err := exec.CommandContext(t.Context(), "go", "build", "-o", command, "../cmd/multipeer").CombinedOutput()
	require.NoError(t, err, "%s", out)

	each(t, jobs(1, 2), func(t *testing.T, j job) {
		o := j.run(t, nil, command, "check", "--json")
		require.NoError(t, o.err, o)
		var report check.Report
		require.NoError(t, json.Unmarshal([]byte(o.stdout), &report), "want one document: %v", o)
		requireAllPairsCarried(t, &report, j.size())
	})
}

// Hydra then tells a rank its number, and not the job's size.
func TestHydraWithAPortSaysWhatToSetAndThenJoins(t *testing.T) {
	port, reservation, err := jobtest.ReservePort()
	require.NoError(t, err)
	defer reservation.Close()
	withPort := func(nodes int) []string { return append(hydra(nodes), "-pmi-port") }
	each(t, []job{{launcher{name: "hydra", tools: []string{"mpiexec.hydra"}, command: withPort}, 1}}, func(t *testing.T, j job) {
		o := j.run(t, []string{roleVariable + "=meet"}, self(t))
		require.Error(t, o.err)
		require.Regexp(t, "-pmi-port.*MULTIPEER_SIZE.*MULTIPEER_ADDR", o.stderr)
		o = j.run(t, []string{roleVariable + "=tests", "MULTIPEER_SIZE=2", fmt.Sprint("MULTIPEER_ADDR=127.0.0.1:", port)}, self(t), "-test.run=^TestRankMeets")
		require.NoError(t, o.err, o)
	})
}

// Rank 3 lives, so its launcher sees nothing wrong, but it never comes to the meeting.
func TestAbsentRankIsNamedUnderLaunchers(t *testing.T) {
	testenv.FullRunOnly(t)
	each(t, jobs(2), func(t *testing.T, j job) {
		dir := t.TempDir()
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go func() { // srun of Slurm 22.05 now and then stays after all its tasks have failed
			for ; strings.HasPrefix(j.name, "srun") && ctx.Err() == nil; time.Sleep(time.Second) {
				if ended, _ := filepath.Glob(filepath.Join(dir, "ended?")); len(ended) == j.size() {
					time.AfterFunc(15*time.Second, stop)
					return
				}
			}
		}()
		o := j.runUntil(ctx, t, []string{roleVariable + "=meet", "MULTIPEER_TIMEOUT=6s"}, testdata("without-rank-3.sh"), j.rank, dir, self(t))
		for rank := range 3 {
			said, err := os.ReadFile(filepath.Join(dir, fmt.Sprint("said", rank)))
			require.NoError(t, err, o)
			require.Contains(t, string(said), ": rank 3 did not arrive", "on rank %d", rank)
		}
	})
}

func TestOneRanksFailureFailsTheTestOnAll(t *testing.T) {
	if os.Getenv(roleVariable) != "" {
		launchtest.Run(t, func(t *testing.T, boot bootstrap.Bootstrap) { require.Zero(t, boot.Rank()) })
		return
	}
	pattern := "-test.run=^" + t.Name() + "$"
	each(t, jobs(1)[:1], func(t *testing.T, j job) {
		// The shell hides the status, for which the launcher would kill rank 0 before it speaks.
		o := j.run(t, []string{roleVariable + "=tests"}, "sh", "-c", `"$@" || true`, "sh", self(t), pattern)
		require.Contains(t, o.stdout, "failed on rank 1", o)
		require.NotContains(t, o.stdout, doneMark)
	})
}
