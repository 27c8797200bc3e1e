package env

import (
	"slices"
	"strconv"
)

// A Launcher is one family of environment variables. A process's rank and size come from one alone.
type Launcher string

// The launchers, by the names that messages give them.
const (
	ByHand    Launcher = "MULTIPEER_*"
	Torchrun  Launcher = "torchrun"
	LikeTorch Launcher = "RANK and WORLD_SIZE"
	OpenMPI   Launcher = "Open MPI"
	Hydra     Launcher = "Hydra"
	PMIx      Launcher = "PMIx"
	PMI       Launcher = "PMI"
	Srun      Launcher = "srun"
)

// The launchers' variables for the rank.
const (
	TorchRank   Var = "RANK"
	OpenMPIRank Var = "OMPI_COMM_WORLD_RANK"
	PMIxRank    Var = "PMIX_RANK"
	PMIRank     Var = "PMI_RANK"
	SlurmRank   Var = "SLURM_PROCID"
)

// Detect returns the launcher of this process and its variable for the rank, or two empty strings. The
// cases go from the innermost outwards: a process inherits the variables of every launcher above it, and
// belongs to the last one that ran.
func Detect() (Launcher, Var) {
	likeTorch, master := TorchRank.IsSet() && anySet("WORLD_SIZE"), anySet("MASTER_ADDR")
	switch {
	case anySet(Rank, Size):
		return ByHand, Rank
	case TorchRank.IsSet() && anySet("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"):
		return Torchrun, TorchRank
	case likeTorch && master && anySet("LOCAL_RANK"): // set for each process, by a launcher or a wrapper script
		return LikeTorch, TorchRank
	case OpenMPIRank.IsSet():
		return OpenMPI, OpenMPIRank
	case anySet("MPI_LOCALRANKID") && anySet("PMI_FD", "PMI_PORT"):
		return Hydra, FirstSet(PMIRank, "PMI_ID")
	case PMIxRank.IsSet():
		return PMIx, PMIxRank
	case anySet("PMI_FD"):
		return PMI, PMIRank
	case likeTorch && (master || !UnderSrun()): // these may describe a whole pod, in which mpirun then ran
		return LikeTorch, TorchRank
	case UnderSrun():
		return Srun, SlurmRank
	}
	return "", ""
}

// LauncherRank returns the rank of a process that has not met the others, or -1 if the environment does
// not tell.
func LauncherRank() int {
	_, variable := Detect()
	rank, err := strconv.Atoi(variable.Get())
	if err != nil || rank < 0 {
		return -1
	}
	return rank
}

// OutputRelayed reports whether a launcher carries this process's output elsewhere, and may do so through
// a pseudo-terminal, as Open MPI and srun --unbuffered do. A terminal then says nothing of where the
// output ends.
func OutputRelayed() bool { return anySet(OpenMPIRank, PMIxRank) || UnderSrun() }

// SlurmStep returns the variable with the step's id.
func SlurmStep() Var { return FirstSet("SLURM_STEP_ID", "SLURM_STEPID") }

// UnderSrun tells a task of a step from a batch script or an interactive shell, which also have a
// SLURM_PROCID, and the size of a job whose other ranks nobody starts.
func UnderSrun() bool {
	const firstSpecialStep = 0xfffffff0 // starts the ids of the batch script and of salloc's shell
	step, err := strconv.ParseUint(SlurmStep().Get(), 10, 32)
	return SlurmRank.IsSet() && err == nil && step < firstSpecialStep && !anySet("SLURM_PTY_PORT")
}

// FirstSet returns the first variable that is set. If none is, the result reads as unset too.
func FirstSet(vars ...Var) Var {
	if i := slices.IndexFunc(vars, Var.IsSet); i >= 0 {
		return vars[i]
	}
	return ""
}

func anySet(vars ...Var) bool { return slices.ContainsFunc(vars, Var.IsSet) }
