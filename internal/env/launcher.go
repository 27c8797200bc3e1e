package env

import (
	"slices"
	"strconv"
)

const (
	torchRank Var = "RANK"
	ompiRank  Var = "OMPI_COMM_WORLD_RANK"
	pmixRank  Var = "PMIX_RANK"
	pmiRank   Var = "PMI_RANK"
	slurmRank Var = "SLURM_PROCID"
)

// LauncherRank returns the rank that the innermost launcher gave this process, or -1 if the environment
// does not tell. It serves a process that has not met the others, and follows the order of launchers
// in package bootstrap.
func LauncherRank() int {
	rank, err := strconv.Atoi(rankVariable().Get())
	if err != nil || rank < 0 {
		return -1
	}
	return rank
}

func rankVariable() Var {
	plain, master := torchRank.IsSet() && anySet("WORLD_SIZE"), anySet("MASTER_ADDR")
	switch {
	case anySet(Rank, Size):
		return Rank
	case torchRank.IsSet() && anySet("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"),
		plain && master && anySet("LOCAL_RANK"):
		return torchRank
	case ompiRank.IsSet():
		return ompiRank
	case anySet("MPI_LOCALRANKID") && anySet("PMI_FD", "PMI_PORT"):
		return firstSet(pmiRank, "PMI_ID")
	case pmixRank.IsSet():
		return pmixRank
	case anySet("PMI_FD"):
		return pmiRank
	case plain && (master || !underSrun()):
		return torchRank
	case underSrun():
		return slurmRank
	}
	return ""
}

// OutputRelayed reports whether a launcher carries this process's output elsewhere, and may do so through
// a pseudo-terminal, as Open MPI and srun --unbuffered do. A terminal then says nothing of where the
// output ends.
func OutputRelayed() bool { return anySet(ompiRank, pmixRank) || underSrun() }

// underSrun holds in a task of a step, and not in a batch script or an interactive shell.
func underSrun() bool {
	const firstSpecialStep = 0xfffffff0
	step, err := strconv.ParseUint(firstSet("SLURM_STEP_ID", "SLURM_STEPID").Get(), 10, 32)
	return slurmRank.IsSet() && err == nil && step < firstSpecialStep && !anySet("SLURM_PTY_PORT")
}

func anySet(vars ...Var) bool { return slices.ContainsFunc(vars, Var.IsSet) }

func firstSet(first, second Var) Var {
	if first.IsSet() {
		return first
	}
	return second
}
