package kernels_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/devicehandle/include"
	"github.com/multipeer/multipeer/internal/testenv"
)

// sanitized builds races.cc under ThreadSanitizer, with one replacement in the host's primitives, and
// runs it.
func sanitized(t *testing.T, from, to string) (output string, err error) {
	compiler, dir := testenv.Tool(t, "g++"), t.TempDir()
	require.NoError(t, os.CopyFS(dir, include.FS))
	primitives := filepath.Join(dir, "multipeer/detail/primitives_host.cuh")
	text, err := os.ReadFile(primitives)
	require.NoError(t, err)
	require.Contains(t, string(text), from)
	require.NoError(t, os.WriteFile(primitives, []byte(strings.ReplaceAll(string(text), from, to)), 0o600))

	program := filepath.Join(dir, "races")
	built, err := exec.CommandContext(t.Context(), compiler, "-std=c++17", "-O1", "-g1", "-fsanitize=thread", "-pthread",
		"-Wall", "-Wextra", "-Werror", "-I", dir, "-o", program, "testdata/races.cc").CombinedOutput()
	if strings.Contains(string(built), "cannot find") && strings.Contains(string(built), "tsan") {
		testenv.Missing(t, "libtsan")
	}
	require.NoError(t, err, "%s", built)

	// Older sanitizers cannot place their shadow memory under a recent kernel's address randomisation.
	run := exec.CommandContext(t.Context(), program)
	if exec.CommandContext(t.Context(), "setarch", "-R", "true").Run() == nil {
		run = exec.CommandContext(t.Context(), "setarch", "-R", program)
	}
	run.Env = append(os.Environ(), "TSAN_OPTIONS=halt_on_error=1")
	raw, err := run.CombinedOutput()
	return string(raw), err
}

func TestThreadSanitizerFindsNoRace(t *testing.T) {
	t.Parallel()
	output, err := sanitized(t, "", "")
	require.NoError(t, err, output)
	require.Equal(t, "passed\n", output)
}

func TestThreadSanitizerNoticesAWeakenedRelease(t *testing.T) {
	t.Parallel()
	output, err := sanitized(t, "__ATOMIC_RELEASE", "__ATOMIC_RELAXED")
	require.Error(t, err)
	require.Contains(t, output, "ThreadSanitizer: data race")
}
