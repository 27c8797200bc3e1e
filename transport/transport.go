package transport

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/abi/nvtx"
	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/probe"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/internal/waits"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport/internal/checking"
	"github.com/multipeer/multipeer/transport/internal/grow"
	"github.com/multipeer/multipeer/transport/internal/health"
	"github.com/multipeer/multipeer/transport/internal/heap"
	"github.com/multipeer/multipeer/transport/internal/links"
)

// A MultiPeerTransport is one rank's connections to all ranks of its job.
type MultiPeerTransport struct {
	config Config // with the defaults filled in
	job    subtransport.Job

	// The transport sets these parts up and closes them. Each names what it depends on, and none refers back to
	// the transport.
	health      *health.Monitor
	view        *currentView
	collectives *sequencer
	windows     *windowSet
	caller      *caller
	teams       *teamSet
	spaces      *spaceSet
	inspector   *inspector
	world       *Team
	checker     *checking.Checker // nil unless Config.Check
	stopAnswers func()            // see offerWaits

	// Exchange makes these, and the sequencer guards them. After a failed Exchange only some exist.
	connectors []subtransport.Connector // best first
	mapper     subtransport.Mapper
	links      *links.Set
	heap       *heap.Heap
	stopTokens func() // ends the heap's answers to other ranks
	lifetimes  *core.Lifetimes
	rankState  *device.Buffer // the kernels' states, followed by the list of mapped ranks

	deviceOwners *deviceOwners
	door         *grow.Door

	closeOnce    sync.Once
	closeTimeout time.Duration
	releasing    *releaseProgress
	closeErr     error // valid once the release is done
}

// New meets the other ranks, opens the device, and plans how each pair of ranks will communicate.
// It is collective. The caller keeps boot, and may close it once New has returned.
func New(ctx context.Context, boot bootstrap.Bootstrap, config Config) (*MultiPeerTransport, error) {
	if boot == nil {
		return nil, errmsg.BadArgumentf("transport.New needs a Bootstrap: see bootstrap.FromEnv")
	}
	defer nvtx.Range("New")()
	config, configErr := config.resolved(boot.Size())
	configErr = errmsg.BadArgument(configErr)
	ctx, cancel := context.WithTimeout(ctx, config.Timeout)
	defer cancel()

	log := config.Logger.With("rank", boot.Rank())
	if err := nvtx.Err(); err != nil {
		log.Warn("the profiler in NVTX_INJECTION64_PATH gets no ranges", "error", err)
	}
	start := time.Now()
	withdraw := waits.OfferSetUp(boot.Rank(), boot.Size(), func() string { return "New is waiting for all ranks to call it" })
	plane, err := control.Join(ctx, boot, control.Options{Timeout: config.Timeout, Logger: log})
	log.Debug("collective step", "step", "meet", "took", time.Since(start), "err", err)
	if err != nil {
		withdraw()
		return nil, errors.Join(configErr, err)
	}
	t := assemble(config, subtransport.Job{
		Rank: plane.Rank(), Device: config.Device, Plane: plane, Shape: config.shape(), Timeout: config.Timeout, Log: log,
		Spin: config.ProxySpin, System: probe.Of(&config.Topology), HasLeft: plane.HasLeft,
	})
	withdraw() // only now, so that the process keeps its socket
	if err := t.discover(ctx, boot, configErr); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

// assemble makes a transport's parts, and gives each what it depends on.
func assemble(config Config, job subtransport.Job) *MultiPeerTransport {
	t := &MultiPeerTransport{config: config, job: job, closeTimeout: min(maxCloseTimeout, config.Timeout), releasing: newReleaseProgress()}
	t.door = new(grow.Door)
	t.health = health.New(job.Plane)
	t.job.Fail, t.job.Exhausted = t.health.LinkFailed, t.health.Exhausted
	t.view = &currentView{health: t.health}
	t.collectives = newSequencer(t.health, job.Plane, config.WaitTimeout)
	t.windows = newWindowSet(&t.job, t.health, t.view)
	kit := &callKit{job: &t.job, view: t.view, windows: t.windows, blocking: &t.health.Calls, drainTimeout: t.closeTimeout}
	t.caller = &caller{callKit: kit, health: t.health, shape: job.Shape}
	t.spaces = &spaceSet{job: &t.job, health: t.health, open: map[*Space]struct{}{}}
	t.teams = &teamSet{
		job: &t.job, health: t.health, view: t.view, collectives: t.collectives, sequences: job.Plane.Teams(""),
		caller: t.caller, onFailure: config.OnFailure,
	}
	t.inspector = &inspector{job: &t.job, health: t.health, queueMapped: config.QueueMapped}
	t.world = &Team{set: t.teams, transport: t, members: progression(0, 1, t.Size()), rank: job.Rank, isWhole: true}
	t.stopAnswers = offerWaits(&t.job, t.health)
	return t
}

// discover opens the device, gathers every rank's facts, and publishes the plan.
func (t *MultiPeerTransport) discover(ctx context.Context, boot bootstrap.Bootstrap, configErr error) error {
	defer t.health.Calls.Begin(inSteps(t.job.Plane.Pending, "New is opening the device, or reading the machine's facts")).End()
	localRank, err := compareSettings(ctx, &t.job, &t.config, configErr)
	if err != nil {
		return err
	}
	if known, ok := bootstrap.LocalRank(boot); ok {
		localRank = known
	}
	mine, err := t.openDevice(ctx, localRank)
	if err == nil {
		t.job.Addrs, err = ownAddrs(boot)
	}
	if _, ofVariable := errors.AsType[*env.Error](err); ofVariable {
		err = errmsg.BadArgument(err)
	}
	facts, err := control.Gather(ctx, t.job.Plane, "gather facts", mine, err)
	if err != nil {
		return err
	}
	plan, err := topology.NewPlan(facts)
	if err != nil {
		return err
	}
	if t.job.Facts = &facts[t.job.Rank]; mine.Confidential {
		t.job.Log.Warn("the GPU is in a mode of confidential computing, which multipeer has not been tried in: " +
			"there is no RDMA, and the host memory that kernels poll moves by page faults, so waits and tcp will be slow")
	}
	for rank := range facts { // containers may differ in Host, and still share a GPU
		if rank != t.job.Rank && (facts[rank].Host == mine.Host || facts[rank].GPU == mine.GPU) {
			t.job.Neighbours++
		}
		if plan.SharesHostMemory(t.job.Rank, rank) {
			t.job.Nearby = append(t.job.Nearby, rank)
		}
	}
	t.view.Store(&view{rank: t.job.Rank, plan: plan, nvlRanks: plan.NVLRanks(t.job.Rank), domains: sync.OnceValue(plan.Domains)})
	return nil
}

// openDevice makes the rank's device ready, and returns its facts.
func (t *MultiPeerTransport) openDevice(ctx context.Context, localRank int) (_ topology.Facts, err error) {
	if t.job.Device == nil {
		if t.config.DeviceKind != device.Host {
			// NVML is slow to start, so it starts while the GPU's context is made. Gather then gets the same result.
			go func() { _, _ = t.job.System.NVML() }()
		}
		done := t.job.Time("open the device")
		t.job.Device, err = device.Open(device.Options{Kind: t.config.DeviceKind, GPU: t.config.GPU, LocalRank: localRank})
		if done(); err != nil {
			return topology.Facts{}, fmt.Errorf("cannot open its device: %w", err)
		}
		t.deviceOwners = new(deviceOwners)
	}
	if t.config.Check {
		t.checker = checking.New(&t.job, t.config.OnFailure == EndProcess)
	}
	if err := t.health.AllocPage(t.job.Device); err != nil {
		return topology.Facts{}, err
	}
	defer t.job.Time("ask NVML and sysfs")()
	return topology.Gather(ctx, t.job.Device, t.config.Topology)
}
