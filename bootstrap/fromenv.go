package bootstrap

import (
	"context"
	"errors"
	"fmt"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/env"
)

// ErrNoLauncher is the error of [FromEnv] in a process that no launcher started. Under a launcher that does not
// tell enough to meet, the error is another, so a program may run alone when it gets this one.
var ErrNoLauncher = errors.New("this process is not a rank of a job: start it with multipeer run, mpirun, srun or torchrun, " +
	"or set MULTIPEER_RANK, MULTIPEER_SIZE and MULTIPEER_ADDR; to run it alone, set MULTIPEER_SIZE=1")

var starts = map[env.Launcher]func(context.Context, env.Start) (*connected, error){
	env.ByHand:    startByHand,
	env.Torchrun:  startTorch,
	env.LikeTorch: startTorch,
	env.OpenMPI:   startPMIx,
	env.Hydra:     startHydra,
	env.PMIx:      startPMIx,
	env.PMI:       startOtherPMI,
	env.Flux:      startFlux,
	env.Srun:      startSrun,
}

// Launched reports whether a launcher started this process as a rank, so that [FromEnv] has a job to
// find. It reads only the environment.
func Launched() bool {
	return env.Detect().Launcher != ""
}

// oneAtATime keeps the meetings of a process apart, and guards what it remembers of its launcher.
var oneAtATime = make(chan struct{}, 1)

// FromEnv meets the other ranks of the job that this process was started in. It knows Open MPI and other
// PMIx launchers, MPICH's Hydra, srun with any --mpi, Flux, Cray PALS, LSF, torchrun, RANK with WORLD_SIZE and
// MASTER_ADDR, and the MULTIPEER_* variables; of nested launchers the innermost counts. Under other launchers,
// such as Kubernetes, it meets at MULTIPEER_ADDR, or names the variables that it needs.
//
// It is collective, and returns by ctx's end or MULTIPEER_TIMEOUT, naming the ranks that are missing. It
// may be called after MPI_Init, and more than once: each call gives an independent Bootstrap.
func FromEnv(ctx context.Context) (Bootstrap, error) {
	start := env.Detect()
	if start.Launcher == "" {
		return nil, ErrNoLauncher
	}
	localRank, err := env.LocalRank.Int(unknown, 0, control.MaxSize-1)
	if err != nil {
		return nil, err
	}
	select {
	case oneAtATime <- struct{}{}:
		defer func() { <-oneAtATime }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	join := starts[start.Launcher]
	if start.NumbersOnly {
		join = startNumbered
	}
	c, err := join(ctx, start)
	if err != nil {
		return nil, fmt.Errorf("cannot start under %s: %w", start.Launcher, err)
	}
	if localRank != unknown {
		c.localRank = localRank
	}
	return c, nil
}

// readPlace reads a rank and a size, which must both be set, and a local rank from the first of the
// given variables that is.
func readPlace(rank, size env.Var, localRank ...env.Var) (p place, err error) {
	for _, v := range []env.Var{rank, size} {
		if !v.IsSet() {
			return p, fmt.Errorf("%s is not set; a rank needs both %s and %s", v, rank, size)
		}
	}
	if p.size, err = size.Int(0, 1, control.MaxSize); err != nil {
		return p, err
	}
	if p.rank, err = rank.Int(0, 0, p.size-1); err != nil {
		return p, fmt.Errorf("%w, as %s is %d", err, size, p.size)
	}
	p.localRank, err = env.FirstSet(localRank...).Int(unknown, 0, control.MaxSize-1)
	return p, err
}

func startByHand(ctx context.Context, start env.Start) (*connected, error) {
	if rank, size := start.Numbers(); rank == 0 && size == 1 { // A job of one needs no MULTIPEER_RANK.
		return meetAtAddr(ctx, place{size: 1}, "")
	}
	p, err := readPlace(env.Rank, env.Size)
	if err != nil {
		return nil, err
	}
	return meetAtAddr(ctx, p, "")
}

// meetAtAddr meets at MULTIPEER_ADDR. The job's id is the one that the ranks' launcher gives, or "".
func meetAtAddr(ctx context.Context, p place, job string) (*connected, error) {
	a, err := env.Parse(env.Addr, address{}, parseAddress)
	if err != nil {
		return nil, err
	}
	if !env.Addr.IsSet() && p.size > 1 {
		return nil, fmt.Errorf("%s is not set; give all ranks the host:port at which rank 0 is to listen", env.Addr)
	}
	a.job, p.oneHost = job, a.loopback()
	return meet(ctx, p, a.meet)
}
