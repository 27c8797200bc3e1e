package bootstrap

import (
	"cmp"
	"context"
	"fmt"
	"hash/fnv"
	"slices"
	"strings"

	"github.com/multipeer/multipeer/bootstrap/internal/slurm"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/wire"
)

const (
	slurmLocalRank env.Var = "SLURM_LOCALID"
	slurmJob       env.Var = "SLURM_JOB_ID"
	slurmPorts     env.Var = "SLURM_STEP_RESV_PORTS"

	// Derived ports lie below those that Linux hands out to outgoing connections.
	firstDerivedPort, derivedPorts = 20000, 9000
)

// slurmCounts returns the number of tasks on each node of the step, or nil if Slurm does not tell.
func slurmCounts() ([]int, error) {
	return env.Parse(env.FirstSet("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"), nil, slurm.Counts)
}

func startSrun(ctx context.Context, _ env.Start) (*connected, error) {
	p, a, err := readSrun()
	if err != nil {
		return nil, err
	}
	return meet(ctx, p, a.meet)
}

// readSrun finds a meeting place without help from Slurm: on the node of task 0.
func readSrun() (p place, a address, err error) {
	if p, err = readSrunPlace(); err != nil {
		return p, a, err
	}
	job := slurmJob.Get() + "." + env.SlurmStep().Get()
	id := "Slurm step " + job
	if env.Addr.IsSet() {
		a, err = env.Parse(env.Addr, a, parseAddress)
		a.job = id
		return p, a, err
	}
	list := env.FirstSet("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
	if !list.IsSet() {
		return p, a, fmt.Errorf("SLURM_STEP_NODELIST is not set; give rank 0's host:port in %s", env.Addr)
	}
	hosts, err := env.Parse(list, nil, slurm.Hosts)
	if err != nil {
		return p, a, err
	}
	a.job = id
	if a.host, err = firstTaskHost(hosts); err != nil {
		return p, a, err
	}
	if p.oneHost = len(hosts) == 1; p.oneHost {
		a.host = wire.Loopback.String() // a node's name in Slurm need not resolve
	}
	a.port, err = env.Parse(slurmPorts, derivedPort(job), func(ports string) (int, error) {
		first, _, _ := strings.Cut(strings.ReplaceAll(ports, "-", ","), ",")
		return parsePort(first)
	})
	return p, a, err
}

// firstTaskHost returns the one of a step's hosts that runs task 0. A heterogeneous step lists its hosts sorted, but
// numbers its tasks by component.
func firstTaskHost(step []string) (string, error) {
	for i := 0; ; i++ {
		list := env.FirstSet(env.Var(fmt.Sprint("SLURM_JOB_NODELIST_HET_GROUP_", i)), env.Var(fmt.Sprint("SLURM_JOB_NODELIST_PACK_GROUP_", i)))
		if !list.IsSet() {
			return step[0], nil
		}
		component, err := env.Parse(list, nil, slurm.Hosts)
		if err != nil {
			return "", err
		}
		slices.Sort(component)
		for _, host := range step {
			if _, found := slices.BinarySearch(component, host); found {
				return host, nil
			}
		}
	}
}

func readSrunPlace() (p place, err error) {
	// The step's variables come first: the job's may describe a larger allocation.
	size := env.FirstSet("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS", "SLURM_TASKS_PER_NODE")
	if !strings.HasSuffix(string(size), "PER_NODE") {
		return readPlace(env.SlurmRank, cmp.Or(size, "SLURM_STEP_NUM_TASKS"), slurmLocalRank)
	}
	counts, err := env.Parse(size, nil, slurm.Counts)
	if err != nil {
		return p, err
	}
	for _, count := range counts {
		p.size += count
	}
	if p.rank, err = env.SlurmRank.Int(0, 0, p.size-1); err != nil {
		return p, err
	}
	p.localRank, err = slurmLocalRank.Int(unknown, 0, control.MaxSize-1)
	return p, err
}

// derivedPort gives steps that share a node different ports, with high odds.
func derivedPort(job string) int {
	h := fnv.New32a()
	h.Write([]byte(job))
	return firstDerivedPort + int(h.Sum32()%derivedPorts)
}
