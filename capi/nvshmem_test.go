package main

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

const pes = 3

// runPEs runs a scenario of compat/nvshmem/testdata/api.cu, and returns each PE's status and output.
func (r pluginRig) runPEs(t *testing.T, scenario string, settings ...string) (statuses [pes]int, outputs [pes]string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	id := filepath.Join(t.TempDir(), "id")
	var all sync.WaitGroup
	for pe := range pes {
		all.Go(func() {
			cmd := exec.CommandContext(ctx, r.path("nvshmem_api"), scenario, strconv.Itoa(pe), id)
			cmd.Env = append(os.Environ(), settings...)
			output, _ := cmd.CombinedOutput() // the status tells
			statuses[pe], outputs[pe] = cmd.ProcessState.ExitCode(), string(output)
		})
	}
	all.Wait()
	return statuses, outputs
}

func (r pluginRig) testNVSHMEM(t *testing.T) {
	const source = "../compat/nvshmem/testdata/api.cu"
	home := r.path("lib/multipeer/nvshmem")
	r.run(t, nil, testenv.Tool(t, "g++"), "-std=c++17", "-Wall", "-Wextra", "-Werror", "-pthread", "-DMULTIPEER_HOST_DEVICE",
		"-o", r.path("nvshmem_api"), "-x", "c++", source, "-I", home+"/include", "-L", home+"/lib", "-lnvshmem_host", "-lnvshmem_device",
		"-Wl,-rpath,"+home+"/lib")

	for path, p2p := range map[string]string{"mapped": "on", "tcp": "off"} {
		t.Run(path, func(t *testing.T) {
			statuses, outputs := r.runPEs(t, "all", "MULTIPEER_P2P="+p2p, "MULTIPEER_SHM=off")
			require.Equal(t, [pes]int{}, statuses, outputs)
		})
	}

	for scenario, want := range map[string]struct {
		statuses [pes]int
		cause    string // as PE 0 prints it
		settings []string
	}{
		"address":   {[pes]int{1, 1, 1}, `rank 1 .*is not symmetric`, nil},
		"pe":        {[pes]int{1, 1, 1}, `rank 1 .*bad_rank`, []string{"MULTIPEER_P2P=off"}},
		"sizes":     {[pes]int{1, 1, 1}, `PE 1 called nvshmem_malloc\(16\), but PE 0 called nvshmem_malloc\(8\)`, nil},
		"death":     {[pes]int{1, 9, 1}, `rank 1 `, nil},
		"exit":      {[pes]int{42, 42, 42}, `rank 1 .*nvshmem_global_exit\(42\)`, nil},
		"leave":     {[pes]int{}, `^$`, nil},
		"host-exit": {[pes]int{}, `^$`, nil},
	} {
		t.Run(scenario, func(t *testing.T) {
			statuses, outputs := r.runPEs(t, scenario, want.settings...)
			assert.Equal(t, want.statuses, statuses, outputs)
			assert.Regexp(t, want.cause, outputs[0])
			for _, output := range outputs {
				assert.NotContains(t, output, "has gone on")
			}
		})
	}
}
