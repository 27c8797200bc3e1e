package bootstrap

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/env"

	"github.com/multipeer/multipeer/internal/testkit/jobtest"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

const (
	srunVariables    = " SLURM_PROCID=5 SLURM_STEP_ID=0 SLURM_NTASKS=8 SLURM_JOB_ID=1"
	openMPIVariables = " OMPI_COMM_WORLD_RANK=3 PMIX_RANK=3"
	hydraVariables   = " PMI_FD=99 PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0"
	podVariables     = " RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1"
	torchVariables   = podVariables + " LOCAL_RANK=1 TORCHELASTIC_RUN_ID=none"
)

func TestInnermostLauncherWins(t *testing.T) {
	for variables, want := range map[string]string{
		"":                              "",
		"SLURM_PROCID=0 SLURM_NTASKS=8": "", // a batch script
		"SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290": "", // salloc's shell
		srunVariables + " SLURM_PTY_PORT=1 SLURM_PROCID=0":       "",
		"MULTIPEER_ADDR=a:1 RANK=0":                              "",
		srunVariables:                                            "srun",
		srunVariables + " PMIX_RANK=5":                           "PMIx",
		srunVariables + " PMI_FD=99":                             "PMI",
		srunVariables + " PMI_FD=99" + openMPIVariables:          "Open MPI",
		srunVariables + " PMIX_RANK=5" + hydraVariables:          "Hydra",
		srunVariables + podVariables:                             "RANK and WORLD_SIZE",
		srunVariables + torchVariables:                           "torchrun",
		openMPIVariables + torchVariables:                        "torchrun",
		openMPIVariables + podVariables:                          "Open MPI",
		openMPIVariables + podVariables + " LOCAL_RANK=0":        "RANK and WORLD_SIZE",
		srunVariables + torchVariables + " MULTIPEER_RANK=0":     "MULTIPEER_*",
	} {
		setVariables(t, variables)
		assert.Equal(t, want, string(env.Detect().Launcher), variables)
		assert.Equal(t, want != "", Launched(), variables)
	}
}

func TestBadVariableIsNamed(t *testing.T) {
	const two = "MULTIPEER_RANK=0 MULTIPEER_SIZE=2 "
	for variables, want := range map[string]string{
		"":                                  ErrNoLauncher.Error(),
		"MULTIPEER_RANK=0" + srunVariables:  "MULTIPEER_SIZE is not set",
		"MULTIPEER_SIZE=2":                  "MULTIPEER_RANK is not set",
		"MULTIPEER_RANK=2 MULTIPEER_SIZE=2": `MULTIPEER_RANK="2"`,
		"MULTIPEER_RANK=0 MULTIPEER_SIZE=0": `MULTIPEER_SIZE="0"`,
		two:                                 "MULTIPEER_ADDR is not set",
		two + "MULTIPEER_ADDR=localhost":    `MULTIPEER_ADDR="localhost"`,
		two + "MULTIPEER_ADDR=localhost:0":  `MULTIPEER_ADDR="localhost:0"`,
		two + "MULTIPEER_ADDR=::1:7000":     "[fd00::1]:7000",
		two + "MULTIPEER_ADDR=localhost:1 MULTIPEER_TIMEOUT=30": `MULTIPEER_TIMEOUT="30"`,
		two + "MULTIPEER_ADDR=localhost:1 MULTIPEER_DEBUG=loud": `MULTIPEER_DEBUG="loud"`,
		"RANK=0 WORLD_SIZE=2":                           "MASTER_ADDR",
		podVariables + " MASTER_PORT=99999":             `MASTER_PORT="99999"`,
		srunVariables + " SLURM_STEP_NODELIST=a[1-":     `SLURM_STEP_NODELIST="a[1-"`,
		srunVariables + " SLURM_STEP_TASKS_PER_NODE=2x": `SLURM_STEP_TASKS_PER_NODE="2x"`,
		"PMI_PORT=a:1 MPI_LOCALRANKID=0":                "-pmi-port",
		openMPIVariables + " MULTIPEER_PMIX_LIB=/none":  "MULTIPEER_PMIX_LIB",
	} {
		setVariables(t, variables)
		boot, err := FromEnv(t.Context())
		require.ErrorContains(t, err, want, variables)
		assert.True(t, boot == nil) //nolint:testifylint // Nil would accept a nil pointer in the interface
	}
}

func TestJobOfOneNeedsNoAddress(t *testing.T) {
	setVariables(t, "MULTIPEER_RANK=0 MULTIPEER_SIZE=1")
	before := countSockets()
	boot, err := FromEnv(t.Context())
	require.NoError(t, err)
	defer boot.Close()
	all, err := boot.AllGather(t.Context(), []byte("x"))
	require.NoError(t, err)
	assert.Equal(t, [][]byte{[]byte("x")}, all)
	assert.Equal(t, before, countSockets())
}

func TestSrunReadsTheStepBeforeTheJob(t *testing.T) {
	const job = srunVariables + " SLURM_LOCALID=1 SLURM_JOB_NODELIST=b04-[01-16] SLURM_TASKS_PER_NODE=4(x16)"
	setVariables(t, job+" SLURM_STEP_NODELIST=b04-[09-12] SLURM_STEP_TASKS_PER_NODE=2(x3),1")
	p, a, err := readSrun()
	require.NoError(t, err)
	assert.Equal(t, place{rank: 5, size: 7, localRank: 1}, p)
	assert.Equal(t, "b04-09", a.host)

	setVariables(t, job+" SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=6")
	p, next, err := readSrun()
	require.NoError(t, err)
	assert.Equal(t, 6, p.size)
	assert.NotEqual(t, a.port, next.port, "steps of one job")

	setVariables(t, job+" SLURM_STEP_RESV_PORTS=12000-12003,12007")
	_, a, err = readSrun()
	require.NoError(t, err)
	assert.Equal(t, "b04-01:12000", a.String())
}

func TestAHeterogeneousStepMeetsOnItsFirstComponent(t *testing.T) {
	const components = " SLURM_JOB_NODELIST_#_GROUP_0=n[3-4] SLURM_JOB_NODELIST_#_GROUP_1=n[1-2]"
	for step, want := range map[string]string{"n[1-4]": "n3", "n[1,4]": "n4", "n[1-2]": "n1"} {
		for _, word := range []string{"HET", "PACK"} {
			setVariables(t, srunVariables+strings.ReplaceAll(components, "#", word)+" SLURM_STEP_NODELIST="+step)
			_, a, err := readSrun()
			require.NoError(t, err)
			assert.Equal(t, want, a.host, step)
		}
	}
}

func byHand(addr string, size int) string {
	return fmt.Sprintf("MULTIPEER_RANK=# MULTIPEER_SIZE=%d MULTIPEER_ADDR=%s ", size, addr)
}

func TestRanksStartedByHandInAnyOrder(t *testing.T) {
	ranks := rankProcesses(t, 4, byHand(fmt.Sprint("localhost:", reservePort(t)), 4)+"MULTIPEER_TOKEN=t"+srunVariables)
	ranks[1].Env = append(ranks[1].Env, "MULTIPEER_HOST_ID=b")
	ranks[3].Env = append(ranks[3].Env, "MULTIPEER_HOST_ID=b")
	for i, err := range jobtest.Each(ranks, func(p *process) error {
		if p == ranks[0] {
			time.Sleep(100 * time.Millisecond)
		}
		return p.Run()
	}) {
		require.NoError(t, err, "%s", &ranks[i].stderr)
		assert.Equal(t, "[0 0 1 1]", ranks[i].stdout.String())
		assert.Empty(t, ranks[i].stderr.String())
	}
}

func TestInheritedListenerOverIPv6(t *testing.T) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv6loopback})
	if err != nil {
		t.Skip("this host has no IPv6:", err)
	}
	defer l.Close()
	file, err := l.File()
	require.NoError(t, err)
	defer file.Close()
	ranks := rankProcesses(t, 3, byHand(l.Addr().String(), 3)+"MULTIPEER_DEBUG=info MULTIPEER_LISTEN_FD=3")
	ranks[0].ExtraFiles = []*os.File{file}
	requireLocalRanks(t, "[0 1 2]", ranks)
	for _, p := range ranks {
		assert.Contains(t, p.stderr.String(), "addrs=[::1]", "the address that reached the root, though 127.0.0.1 sorts first")
	}
}

func TestFilterOverridesTheAddressThatReachedTheRoot(t *testing.T) {
	ranks := rankProcesses(t, 2, byHand(fmt.Sprint("127.0.0.2:", reservePort(t)), 2)+"MULTIPEER_DEBUG=info MULTIPEER_SOCKET_IFNAME=lo")
	requireLocalRanks(t, "[0 1]", ranks)
	assert.Contains(t, ranks[0].stderr.String(), "addrs=[127.0.0.1]")
}

func requireAllFail(t *testing.T, want string, ranks []*process) {
	t.Helper()
	for i, err := range jobtest.Each(ranks, (*process).Run) {
		require.Error(t, err)
		assert.Regexp(t, want, ranks[i].stderr.String())
	}
}

func TestBadFilterOnOneRankFailsAll(t *testing.T) {
	ranks := rankProcesses(t, 3, byHand(fmt.Sprint("127.0.0.1:", reservePort(t)), 3))
	ranks[2].Env = append(ranks[2].Env, "MULTIPEER_SOCKET_IFNAME=no-such")
	requireAllFail(t, "rank 2 .*MULTIPEER_SOCKET_IFNAME", ranks)
}

func TestTwoProcessesClaimRankZero(t *testing.T) {
	testenv.FullRunOnly(t)
	variables := byHand(fmt.Sprint("127.0.0.1:", reservePort(t)), 2) + "MULTIPEER_RANK=0"
	requireAllFail(t, "two processes claim rank 0", rankProcesses(t, 2, variables))
}

func TestPortThatAnotherProgramHolds(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	requireAllFail(t, "rank 0: cannot listen at .*in use.*MULTIPEER_ADDR", rankProcesses(t, 1, byHand(l.Addr().String(), 2)))
}

func TestOpenMPIWithoutLibpmixMeetsAtAnAddress(t *testing.T) {
	requireLocalRanks(t, "[0 1]", rankProcesses(t, 2, fmt.Sprint(
		"OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=2 MULTIPEER_PMIX_LIB=/none MULTIPEER_ADDR=127.0.0.1:", reservePort(t))))
}
