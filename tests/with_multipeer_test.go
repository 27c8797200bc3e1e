package tests

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWithMultipeerStartsNothingWithoutItsLibrary(t *testing.T) {
	script, err := os.ReadFile("../compat/with-multipeer")
	require.NoError(t, err)
	prefix := t.TempDir()
	require.NoError(t, os.MkdirAll(filepath.Join(prefix, "lib/multipeer"), 0o777))
	require.NoError(t, os.Mkdir(filepath.Join(prefix, "bin"), 0o777))
	require.NoError(t, os.WriteFile(filepath.Join(prefix, "bin/with-multipeer"), script, 0o666))
	expect := func(status int, want string, args ...string) {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), "sh", append([]string{filepath.Join(prefix, "bin/with-multipeer")}, args...)...)
		output, _ := cmd.CombinedOutput() // the status tells
		assert.Equal(t, status, cmd.ProcessState.ExitCode(), args)
		assert.Regexp(t, want, string(output), args)
	}
	expect(1, `^with-multipeer: .*libnccl.so.2 is missing.*\n$`, "echo", "ran")

	require.NoError(t, os.WriteFile(filepath.Join(prefix, "lib/multipeer/libnccl.so.2"), nil, 0o666))
	expect(0, `(?m)^/.*/lib/multipeer/libnccl.so.2`, "--", "printenv", "LD_PRELOAD")
	expect(0, `^usage: `, "--help")
	expect(2, `^usage: `, "-n", "2", "true")
	expect(2, `^usage: `, "--")
}
