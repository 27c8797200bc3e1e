package tests

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

// ranksPerNode is the same in every job, and the ranks of a node are consecutive.
const ranksPerNode = 2

// A launcher starts a job on this machine. Several nodes are pretended: each has a daemon of the
// launcher and a host identity of its own, and all are reached over loopback.
type launcher struct {
	name    string
	tools   []string
	command func(nodes int) []string
	rank    string // the variable in which it tells a process its rank
	mpi     string // a library that can start under it, or ""
}

var launchers = []launcher{
	{"openmpi", []string{"mpirun.openmpi"}, openMPI, "OMPI_COMM_WORLD_RANK", openMPILibrary},
	{"hydra", []string{"mpiexec.hydra"}, hydra, "PMI_RANK", mpichLibrary},
	{"openmpi5", []string{openMPI5Home + "/bin/mpirun"}, openMPI5, "OMPI_COMM_WORLD_RANK", openMPI5Home + "/lib/" + openMPILibrary},
	{"srun-pmi2", slurmTools, srun("pmi2"), "SLURM_PROCID", mpichLibrary},
	{"srun-pmix", slurmTools, srun("pmix"), "SLURM_PROCID", openMPILibrary},
	{"srun-none", slurmTools, srun("none"), "SLURM_PROCID", ""},
}

var slurmTools = []string{"srun", "/usr/sbin/slurmctld", "/usr/sbin/slurmd", "/usr/sbin/munged"}

func testdata(script string) string {
	path, _ := filepath.Abs(filepath.Join("testdata", script)) // without it the launcher says what it lacks
	return path
}

func hostList(nodes int) string {
	var hosts []string
	for node := range nodes {
		hosts = append(hosts, fmt.Sprintf("127.0.0.%d:%d", 2+node, ranksPerNode))
	}
	return strings.Join(hosts, ",")
}

func openMPI(nodes int) []string {
	command := []string{"mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", fmt.Sprint(nodes * ranksPerNode)}
	if nodes > 1 {
		command = append(command, "--mca", "plm_rsh_agent", testdata("pretend-ssh.sh"), "--host", hostList(nodes))
	}
	return command
}

// openMPI5Home is where .ci/tools puts Open MPI 5, whose launcher is another program than that of version 4.
var openMPI5Home = cmp.Or(os.Getenv("OPENMPI5_HOME"), "/opt/openmpi5")

func openMPI5(nodes int) []string {
	command := []string{
		testdata("own-network.sh"), // Its daemons refuse to use loopback.
		openMPI5Home + "/bin/mpirun", "--allow-run-as-root", "--map-by", ":oversubscribe", "--bind-to", "none", "-n", fmt.Sprint(nodes * ranksPerNode),
	}
	if nodes > 1 {
		command = append(command, "--prtemca", "plm_ssh_agent", testdata("pretend-ssh.sh"), "--host", hostList(nodes))
	}
	return command
}

func hydra(nodes int) []string {
	command := []string{"mpiexec.hydra", "-iface", "lo", "-n", fmt.Sprint(nodes * ranksPerNode)}
	if nodes > 1 {
		command = append(command, "-launcher", "ssh", "-launcher-exec", testdata("pretend-ssh.sh"), "-hosts", hostList(nodes))
	}
	return command
}

func srun(plugin string) func(int) []string {
	return func(nodes int) []string {
		return []string{
			"./with-slurm.sh", "srun", "--mpi=" + plugin, fmt.Sprint("--nodes=", nodes), fmt.Sprint("--ntasks-per-node=", ranksPerNode),
			"sh", "-c", `MULTIPEER_HOST_ID=$SLURMD_NODENAME exec "$@"`, "sh",
		}
	}
}

// onLoopback keeps multipeer, the launchers and the MPI libraries off the machine's other interfaces.
var onLoopback = []string{
	"MULTIPEER_SOCKET_IFNAME=lo",
	"OMPI_MCA_oob_tcp_if_include=lo", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=lo",
	"UCX_TLS=self,sm", // over TCP, MPICH 4.0 hangs in MPI_Finalize now and then
}

// A job is a launcher with the number of nodes that it is given.
type job struct {
	launcher
	nodes int
}

// jobs returns a job for each launcher and each number of nodes. Under -short it takes the last number, and one
// launcher each for PMIx and PMI-1.
func jobs(nodes ...int) (all []job) {
	chosen := launchers
	if testing.Short() {
		chosen, nodes = launchers[:2], nodes[len(nodes)-1:]
	}
	for _, l := range chosen {
		for _, n := range nodes {
			all = append(all, job{l, n})
		}
	}
	return all
}

func (j job) size() int { return j.nodes * ranksPerNode }

// each runs a subtest for each job, all at once, since a launcher mostly waits.
func each(t *testing.T, jobs []job, test func(*testing.T, job)) {
	var running sync.WaitGroup
	for _, j := range jobs {
		running.Go(func() {
			t.Run(fmt.Sprintf("%s-%dx%d", j.name, j.nodes, ranksPerNode), func(t *testing.T) {
				for _, tool := range j.tools {
					testenv.Tool(t, tool)
				}
				test(t, j)
			})
		})
	}
	running.Wait()
}

// An outcome is how a job ended.
type outcome struct {
	stdout, stderr string
	err            error
}

func (o outcome) String() string { return fmt.Sprintf("%v\n%s\n%s", o.err, o.stdout, o.stderr) }

// run runs a program as the job's ranks, with more variables.
func (j job) run(t *testing.T, variables []string, program ...string) outcome {
	t.Helper()
	return j.runUntil(t.Context(), t, variables, program...)
}

// runUntil also stops the launcher when ctx is cancelled.
func (j job) runUntil(ctx context.Context, t *testing.T, variables []string, program ...string) outcome {
	t.Helper()
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	// Not t.TempDir, whose long name leaves no room for the launchers' Unix sockets.
	scratch, err := os.MkdirTemp("", "job")
	require.NoError(t, err)
	defer os.RemoveAll(scratch)
	require.NoError(t, os.Chmod(scratch, 0o755)) // as munged wants it

	words := append(j.command(j.nodes), program...)
	cmd := exec.CommandContext(ctx, words[0], words[1:]...)
	cmd.Env = slices.Concat(os.Environ(), onLoopback, variables, []string{
		"TMPDIR=" + scratch, "HOME=" + scratch, fmt.Sprint(nodesVariable, "=", j.nodes), "GORACE=atexit_sleep_ms=0",
		"MULTIPEER_DEVICE=host", // a launcher starts no MPS for ranks that share a GPU
	})
	// The whole group, since a shell runs its traps only when its command has ended.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	cmd.WaitDelay = 10 * time.Second
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err = cmd.Run()
	o := outcome{stdout.String(), stderr.String(), err}
	require.NotErrorIs(t, ctx.Err(), context.DeadlineExceeded, "the job hung: %v", o)
	return o
}

func self(t *testing.T) string {
	t.Helper()
	binary, err := os.Executable()
	require.NoError(t, err)
	return binary
}

// play has every rank play a role to its end.
func (j job) play(t *testing.T, role string, flags ...string) outcome {
	t.Helper()
	o := j.run(t, []string{roleVariable + "=" + role, mpiVariable + "=" + j.mpi}, append([]string{self(t)}, flags...)...)
	require.NoError(t, o.err, o)
	require.Equal(t, j.size(), strings.Count(o.stdout, doneMark), o)
	return o
}
