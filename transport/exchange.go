package transport

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/abi/nvtx"
	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport/internal/heap"
	"github.com/multipeer/multipeer/transport/internal/links"
	"github.com/multipeer/multipeer/transport/internal/mapped"
)

// Exchange connects this rank to its peers. It is collective, and when it returns on one rank, that
// rank's kernels may use every connected peer. A second call does nothing.
//
// Each mapped pair writes and reads through its mapping, and each RDMA pair through its NICs. A pair
// that fails is demoted to its next transport on both ends, with a warning: see
// [MultiPeerTransport.Demotions]. That is an error where none is left, as when a rank insists on one.
//
// After an error the transport has failed, on all ranks, and only needs closing.
func (t *MultiPeerTransport) Exchange(ctx context.Context) error {
	defer nvtx.Range("Exchange")()
	return t.collectives.runWithin(ctx, t.config.Timeout, func(ctx context.Context) error {
		if t.view.Load().exchanged {
			return nil
		}
		v, err := t.connect(ctx)
		if err != nil {
			t.health.Poll() // if the job has failed, that error says more
			t.health.Fail(err)
			return err
		}
		t.view.Store(v)
		t.logOutcome(v)
		return nil
	})
}

func (t *MultiPeerTransport) connect(ctx context.Context) (*view, error) {
	v := &view{rank: t.job.Rank, plan: t.view.Load().plan, exchanged: true}
	var own subtransport.Connector
	v.self, own = mapped.Self(&t.job)
	v.nvl, t.mapper = mapped.New(&t.job, t.config.Sharing)
	t.connectors = []subtransport.Connector{own, t.mapper}
	v.subs = []SubTransport{v.self, v.nvl}

	// Connecting the rank to itself is not collective, so a later step tells the other ranks of its error.
	_, localErr := own.Connect(ctx, v.plan)
	var err error
	if v.demotions, err = t.mapper.Connect(ctx, v.plan); err != nil {
		return nil, err
	}
	if err := agreeOnMappings(ctx, t.job.Plane, v); err != nil {
		return nil, err
	}

	t.links = t.newLinks(v)
	if localErr == nil && t.config.Peers == nil {
		localErr = v.plan.Check(t.job.Rank) // before any memory is spent on the others
	}
	if localErr == nil {
		localErr = t.openParts(v)
	}
	v.links = t.links
	return v, t.links.Exchange(ctx, localErr)
}

// openParts allocates what kernels, teams and windows need on the device. It is not collective.
func (t *MultiPeerTransport) openParts(v *view) (err error) {
	if err := t.makeHandle(v); err != nil {
		return err
	}
	lifetimeAt := func(address uint64) *core.Lifetime { return core.Of(t.windows.lifetimeAt(device.Ptr(address))) }
	if t.lifetimes, err = core.Of(t.job.Device).NewLifetimes(lifetimeAt); err != nil {
		return fmt.Errorf("cannot allocate the table of lifetimes: %w", err)
	}
	gapBytes := 0
	if t.checker != nil {
		if err := t.checker.Start(v.handle); err != nil {
			return fmt.Errorf("cannot start the checking mode: %w", err)
		}
		gapBytes = layout.GapBytes
	}
	t.heap = heap.New(&t.job, t.mapper, t.links, gapBytes)
	t.stopTokens = t.heap.Serve()
	t.windows.open(t.heap, t.links, t.lifetimes, t.checker, v.handle.State)
	return t.teams.open(t.lifetimes)
}

// A mappingOutcome is what a rank tells all others of its mapped pairs.
type mappingOutcome struct {
	Demoted []int `json:"demoted,omitempty"` // the higher ranks whose mapping has failed
	Native  bool  `json:"native,omitempty"`  // all ranks reach this one with native atomics
}

// agreeOnMappings takes this rank's failed mappings out of v's plan. It then gathers those of all ranks, which decide
// the job's NVL domains and whether atomics need queues. It is collective.
func agreeOnMappings(ctx context.Context, plane *control.Plane, v *view) error {
	planned := v.plan
	v.plan, v.nvlRanks = planned.Demote(v.demotions...), v.nvl.Ranks()
	mine := mappingOutcome{Native: v.plan.NativeAtomics(v.rank)}
	for _, d := range v.demotions {
		if d.B > v.rank {
			mine.Demoted = append(mine.Demoted, d.B)
		}
	}
	all, err := control.Gather(ctx, plane, "settle mappings", mine, nil)
	if err != nil {
		return err
	}
	var demotions []topology.Demotion
	for rank, outcome := range all {
		for _, peer := range outcome.Demoted {
			demotions = append(demotions, topology.Demotion{A: rank, B: peer})
		}
		v.queuesAtomics = v.queuesAtomics || !outcome.Native
	}
	v.domains = sync.OnceValue(planned.Demote(demotions...).Domains)
	return nil
}

// logOutcome logs what Exchange has connected, with one warning for each cause of demotion.
func (t *MultiPeerTransport) logOutcome(v *view) {
	type cause struct {
		from topology.Transport
		text string
	}
	var causes []cause
	peers := map[cause][]int{}
	for _, d := range t.Demotions() {
		c := cause{d.From, d.Cause}
		if peers[c] = append(peers[c], d.B); len(peers[c]) == 1 {
			causes = append(causes, c)
		}
	}
	for _, c := range causes {
		if c.from == "" {
			t.job.Log.Warn("a planned mapping failed, and the pair is demoted to the network", "peers", peers[c], "cause", c.text)
		} else {
			t.job.Log.Warn(links.DemotionWarning, "network", c.from, "peers", peers[c], "cause", c.text)
		}
	}
	confined := slices.DeleteFunc(t.NetworkPeers(), func(peer int) bool { return !v.plan.Confined(v.rank, peer) || v.pair(peer).Demoted })
	if len(confined) > 0 {
		t.job.Log.Warn("a container or cgroup hides the GPUs of ranks on this host, so they cannot use NVLink or PCIe between them",
			"remedy", errmsg.FixConfinement, "peers", confined)
	}
	linked := slices.DeleteFunc(t.NetworkPeers(), func(peer int) bool { return !t.Connected(peer) })
	t.job.Log.Info("connected", "size", t.Size(), "device", t.job.Device.Info().Name,
		"mapped_peers", len(v.nvlRanks)-1, "network_peers", len(linked), "inbox_bytes", t.job.Shape.InboxBytes(),
		"atomics", t.AtomicExecutor(t.job.Rank))
}
