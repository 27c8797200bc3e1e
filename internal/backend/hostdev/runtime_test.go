package hostdev

import (
	"bufio"
	"context"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/devicehandle/include"
	"github.com/multipeer/multipeer/internal/backend/driver"
	"github.com/multipeer/multipeer/internal/testkit/abitest"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

// headers returns a folder with the embedded headers, so that Go's test cache follows them.
func headers(t *testing.T) string {
	t.Helper()
	files, err := driver.ReadFiles(include.FS, func(string) bool { return true })
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, driver.WriteFiles(dir, files))
	return dir
}

func buildRuntimeTest(t *testing.T, compiler string, flags ...string) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), "test")
	flags = append(flags, "-std=c++17", "-Wall", "-Wextra", "-Werror", "-pthread", "-I", headers(t), "testdata/runtime_test.cc", "-o", program)
	out, err := exec.CommandContext(t.Context(), testenv.Tool(t, compiler), flags...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return program
}

// output returns what a program prints, followed by its error.
func output(t *testing.T, command ...string) string {
	out, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput()
	if err != nil {
		return string(out) + err.Error()
	}
	return string(out)
}

// firstComplaint returns the first line that a program writes to stderr, and kills it.
func firstComplaint(t *testing.T, command ...string) string {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	stderr, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	line, err := bufio.NewReader(stderr).ReadString('\n')
	cancel()
	require.Error(t, cmd.Wait())
	require.NoError(t, err)
	return line
}

func TestRuntime(t *testing.T) {
	t.Parallel()
	t.Run("native", func(t *testing.T) {
		t.Parallel()
		program := buildRuntimeTest(t, "g++", "-O2")
		assert.Equal(t, "passed\n", output(t, program))
		assert.Empty(t, output(t, program, "any_block_makes_room"))
		assert.Contains(t, firstComplaint(t, program, "endless_turn"),
			"kernel spinner: one thread keeps the others from running, in block (2, 0, 0), thread (5, 0, 0)")
		assert.Contains(t, firstComplaint(t, program, "wait_for_failed_block"), "block (1, 0, 0), thread (1, 0, 0); other blocks still run")
	})
	if testing.Short() {
		return // Each further build takes two seconds.
	}
	t.Run("ThreadSanitizer", func(t *testing.T) {
		t.Parallel()
		program := buildRuntimeTest(t, "g++", "-O1", "-g", "-fsanitize=thread")
		assert.Equal(t, "passed\n", output(t, program))
		for _, mistake := range []string{"missing_barrier", "wrong_barrier"} {
			assert.Regexp(t, "SUMMARY: ThreadSanitizer: data race .*runtime_test.cc", output(t, program, mistake), mistake)
		}
	})
	if runtime.GOARCH != "arm64" {
		t.Run("arm64", func(t *testing.T) {
			t.Parallel()
			emulator := testenv.Tool(t, "qemu-aarch64")
			assert.Equal(t, "passed\n", output(t, emulator, buildRuntimeTest(t, "aarch64-linux-gnu-g++", "-O2", "-static")))
		})
	}
}

func TestABI(t *testing.T) {
	t.Parallel()
	abitest.Check(t, abitest.Header{Include: []string{"multipeer/host/runtime.h"}, Dirs: []string{headers(t)}, Prelude: "using namespace multipeer::host;"},
		abitest.Struct[launchRequest]("LaunchRequest", "grid", "grid", "block", "block", "sharedBytes", "shared_bytes", "args", "args", "kernel", "kernel"),
		abitest.Struct[kernelEntry]("KernelEntry", "name", "name", "run", "run", "paramSizes", "param_sizes",
			"paramKinds", "param_kinds", "paramCount", "param_count"),
		abitest.Struct[moduleTable]("ModuleTable", "version", "version", "kernelCount", "kernel_count", "kernels", "kernels"),
		abitest.Const("kModuleVersion", moduleVersion),
		abitest.Const("kResidentBlocks", residentBlocks),
		abitest.Const("detail::Block::kMaxThreads", maxBlock))
}
