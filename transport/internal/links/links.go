// Package links connects a rank to the peers that it reaches through queues, and writes the tables that kernels read.
//
// All links are made in Exchange, each by the best network that the plan allows and that works on both ends. The
// two ends of a pairwise link set it up over a pair connection. A pooled link is only a table entry until its first use.
package links

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/topology"
)

// Options say which links a rank wants, and how to make them.
type Options struct {
	// Peers are the network peers to connect in Exchange: all if nil. Those that list this rank join them.
	Peers []int
	// Spare also links the rank to all others that set it.
	Spare bool
	// RDMALinks gives an RDMA pair a pairwise link if both its ends set it.
	RDMALinks bool
	// QueueMapped also links the rank to itself and its mapped peers. All ranks must agree on it.
	QueueMapped bool
	// Open starts a network. It is called for one at a time: in Exchange, and later for [SpaceOptions.Over].
	Open func(topology.Transport) (subtransport.Network, error)
}

// A Set is one rank's links. Its methods may be called from any goroutine.
type Set struct {
	*subtransport.Job
	options Options
	pool    networks
	planned *topology.Plan // before any network has failed
	plan    atomic.Pointer[topology.Plan]

	life context.Context // ends the pair connections
	stop context.CancelFunc

	nvlRanks []int
	standIns standIns
	settling sync.Mutex // a network settles one buffer at a time

	// AllocTables sets these.
	tables      Tables
	tableMemory *device.Buffer
	mapped      []layout.Peer // the peer table before any link is in it

	// Exchange sets these.
	stopAccepting func()                              // nil for a rank that can have no link
	requests      []request                           // by rank
	pairwise      []link                              // the ordinary links that are not pooled
	spaces        map[topology.Transport]*pooledSpace // the transport's own
	lockMemory    *device.Buffer

	unreached atomic.Pointer[error] // why a peer could not link to this rank's executor, in this round

	mu            sync.Mutex
	links         map[int]link
	sides         map[int][]link      // by peer; for atomics alone
	executors     []topology.Executor // by rank; nil if the GPUs execute all atomics
	others        map[*Space]struct{}
	windows       map[*Table]struct{}
	registrations map[*Registration]struct{}
	demotions     []topology.Demotion
}

// A link is the way to one peer through one network.
type link struct {
	kind topology.Transport
	peer int
	// One of these is set.
	own    subtransport.Link
	pooled *pooledSpace
}

// Region is [subtransport.Link.Region].
func (l link) Region(local subtransport.Registration, remote json.RawMessage) (layout.Region, error) {
	if l.own != nil {
		return l.own.Region(local, remote)
	}
	return l.pooled.network.Region(l.peer, local, remote)
}

// Executors is [subtransport.Link.Executors].
func (l link) Executors() [2]topology.Executor {
	if l.own != nil {
		return l.own.Executors()
	}
	return l.pooled.network.Executors(l.peer)
}

// entry returns the link as the transport's kernels know it.
func (l link) entry() layout.Peer {
	entry := layout.Peer{Type: subtransport.PeerType(l.kind)}
	if l.own != nil {
		l.own.Memory().Fill(&entry)
	} else {
		l.pooled.Pairs().Fill(l.peer, &entry)
	}
	return entry
}

// Close releases what only this link holds.
func (l link) Close() error {
	if l.own == nil {
		return nil
	}
	return l.own.Close()
}

// New returns a set with no links, for a plan whose mapped pairs are settled. Its pair connections end with life.
func New(life context.Context, job *subtransport.Job, plan *topology.Plan, options Options) *Set {
	s := &Set{
		Job: job, options: options, planned: plan, nvlRanks: plan.NVLRanks(job.Rank),
		pool:   networks{open: options.Open, byKind: map[topology.Transport]subtransport.Network{}, errs: map[topology.Transport]error{}},
		spaces: map[topology.Transport]*pooledSpace{},
		links:  map[int]link{}, sides: map[int][]link{}, others: map[*Space]struct{}{},
		windows: map[*Table]struct{}{}, registrations: map[*Registration]struct{}{},
	}
	s.standIns = standIns{spaces: map[topology.Transport]*Space{}, late: map[topology.Transport]bool{}, proven: map[int]bool{}, links: map[int]link{}}
	s.life, s.stop = context.WithCancel(life)
	s.plan.Store(plan)
	return s
}

// Plan returns the plan, with this rank's demotions so far.
func (s *Set) Plan() *topology.Plan { return s.plan.Load() }

// Demotions lists the networks that have failed for this rank's pairs. In each, A is this rank.
func (s *Set) Demotions() []topology.Demotion {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedStableFunc(slices.Values(s.demotions), func(a, b topology.Demotion) int { return a.B - b.B })
}

// Network returns the network that links a peer, or "" if none does.
func (s *Set) Network(peer int) topology.Transport {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.links[peer].kind
}

// InJob reports whether any rank could have a link. All ranks agree on it.
func (s *Set) InJob() bool {
	return slices.ContainsFunc(s.requests, func(r request) bool { return r.Accepts })
}

// canLink reports whether the rank could ever have a link that carries more than atomics.
func (s *Set) canLink() bool { return s.options.QueueMapped || len(s.nvlRanks) < s.Plan().Size() }

// nvlRank returns a rank's place among those that this one maps, or -1.
func (s *Set) nvlRank(peer int) int {
	if i, mapped := slices.BinarySearch(s.nvlRanks, peer); mapped {
		return i
	}
	return -1
}

// all returns the ordinary links and the side links.
func (s *Set) all() []link {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := slices.Collect(maps.Values(s.links))
	for _, sides := range s.sides {
		all = append(all, sides...)
	}
	return all
}

// Drain returns when all that the rank's kernels have queued has reached the peers. Side links need no
// draining, because an atomic is done when its call returns.
func (s *Set) Drain(ctx context.Context) error { return s.drain(ctx, func(int) bool { return true }) }

// drain is Drain for the peers that chosen picks.
func (s *Set) drain(ctx context.Context, chosen func(peer int) bool) error {
	var errs []error
	for _, l := range s.pairwise {
		if !chosen(l.peer) {
			continue
		}
		if err := l.own.Drain(ctx); err != nil {
			errs = append(errs, fmt.Errorf("its data has not all reached rank %d: %w", l.peer, err))
		}
	}
	for _, network := range s.pool.opened() {
		if pooled, ok := network.(subtransport.Pooled); ok {
			errs = append(errs, pooled.Drain(ctx, chosen))
		}
	}
	return errors.Join(errs...)
}

// AwaitRepairs is that of each [subtransport.Repairer].
func (s *Set) AwaitRepairs(ctx context.Context) {
	for _, network := range s.pool.opened() {
		if r, ok := network.(subtransport.Repairer); ok {
			r.AwaitRepairs(ctx)
		}
	}
}

// Stop ends the pair connections, so that no link is added. It may be called again.
func (s *Set) Stop() {
	s.stop()
	if s.stopAccepting != nil {
		s.stopAccepting()
	}
}

// Close releases the links, the windows' registrations and the networks. The rank's kernels have ended.
func (s *Set) Close() error {
	s.Stop()
	// Links go first, so that a peer's last put finds the rank gone, and not a bad key.
	var errs []error
	for _, l := range s.all() {
		errs = append(errs, l.Close())
	}
	for _, network := range s.pool.opened() {
		if pooled, ok := network.(subtransport.Pooled); ok {
			pooled.Leave()
		}
	}
	s.mu.Lock()
	others := slices.Collect(maps.Keys(s.others))
	s.mu.Unlock()
	for _, space := range others {
		errs = append(errs, space.Close())
	}
	errs = append(errs, s.closeSpacesExcept(nil), s.freeStandIns())
	for r := range s.registrations {
		errs = append(errs, r.Close())
	}
	return errors.Join(append(errs, s.pool.closeExcept(nil))...)
}

// closeSpacesExcept closes the transport's spaces on the networks that are not in use.
func (s *Set) closeSpacesExcept(inUse map[topology.Transport]bool) (err error) {
	for kind, space := range s.spaces {
		if !inUse[kind] {
			err = errors.Join(err, space.Close())
			delete(s.spaces, kind)
		}
	}
	return err
}
