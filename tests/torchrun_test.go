//go:build torchrun

// PyTorch is too large to install for every run, so these tests have a build tag.

package tests

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// freePort is for PyTorch's store, which must be told a port and opens it itself.
func freePort(t *testing.T) int {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, l.Close())
	return l.Addr().(*net.TCPAddr).Port
}

// torchrun starts one agent for each node, and each rank as the arguments of prefix.
func torchrun(t *testing.T, flags string, prefix ...string) launcher {
	t.Helper()
	const agents = `
		for node in $(seq 0 $(($0 - 1))); do
			MULTIPEER_HOST_ID=node$node OMP_NUM_THREADS=1 torchrun --nnodes "$0" --node-rank "$node" %s "$@" &
			started="$started $!"
		done
		for agent in $started; do wait "$agent" || exit; done`
	flags += fmt.Sprintf(" --nproc-per-node %d --master-addr 127.0.0.1 --master-port %d --no-python", ranksPerNode, freePort(t))
	return launcher{name: "torchrun", tools: []string{"torchrun", "python"}, command: func(nodes int) []string {
		return append([]string{"sh", "-c", fmt.Sprintf(agents, flags), fmt.Sprint(nodes)}, prefix...)
	}}
}

func TestTransportUnderTorchrun(t *testing.T) {
	each(t, []job{{torchrun(t, ""), 1}, {torchrun(t, ""), 2}}, testTransport)
}

func TestTorchrunRestartsTheRanks(t *testing.T) {
	failFirstLife := []string{"sh", "-c", `"$@" && [ "$TORCHELASTIC_RESTART_COUNT" = 1 ] && echo second life`, "sh"}
	each(t, []job{{torchrun(t, "--max-restarts 1", failFirstLife...), 1}}, func(t *testing.T, j job) {
		o := j.run(t, []string{roleVariable + "=meet"}, self(t))
		require.NoError(t, o.err, o)
		require.Equal(t, j.size(), strings.Count(o.stdout, "second life"), o)
	})
}

// With plain variables, init_process_group opens a store at MASTER_PORT in rank 0.
func TestProgramHasOpenedPyTorchsStore(t *testing.T) {
	const program = `
import os, subprocess, sys, torch.distributed as dist
os.environ.pop("TORCHELASTIC_USE_AGENT_STORE")
os.environ.pop("TORCHELASTIC_RUN_ID")
os.environ.update(MASTER_PORT=sys.argv[1], GLOO_SOCKET_IFNAME="lo")
dist.init_process_group("gloo")
subprocess.run(sys.argv[2:], check=True)
dist.barrier()
dist.destroy_process_group()`
	each(t, []job{{torchrun(t, "", "python", "-c", program, fmt.Sprint(freePort(t))), 1}}, testTransport)
}
