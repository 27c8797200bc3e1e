package main

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/stub"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

func TestProgramsOfAServer(t *testing.T) {
	testenv.FullRunOnly(t)
	r := newPluginRig(t, "api_allocator", "api_batches", "api_groups", "nccl_api")
	t.Run("batches", func(t *testing.T) { r.run(t, []string{"MULTIPEER_DEVICE=host"}, r.path("api_batches")) })
	t.Run("groups", func(t *testing.T) { r.run(t, []string{"MULTIPEER_DEVICE=host"}, r.path("api_groups")) })

	for _, ranks := range []string{"processes", "thread"} {
		for path, p2p := range map[string]string{"mapped": "on", "tcp": "off"} {
			t.Run("NCCL's API/"+ranks+"/"+path, func(t *testing.T) {
				r.run(t, []string{"MULTIPEER_DEVICE=host", "MULTIPEER_P2P=" + p2p}, r.path("bin/with-multipeer"), r.path("nccl_api"), ranks)
			})
		}
	}

	t.Run("NVSHMEM's API", r.testNVSHMEM)

	// The stub driver itself fails the test for a leak.
	t.Run("allocator", func(t *testing.T) {
		process := stub.Start(t, stub.NVL72(1)).Process(0)
		t.Setenv("LD_LIBRARY_PATH", r.path("lib"))
		r.run(t, process.Env(), r.path("api_allocator"))
		calls := process.Calls()
		require.Contains(t, calls[:slices.Index(calls, "cuMemUnmap")], "cuCtxSynchronize", "kernels may still use a freed tensor")
	})
}
