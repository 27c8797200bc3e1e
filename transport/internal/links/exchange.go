package links

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/topology"
)

// callsAtOnce is how many pair connections a rank dials at a time. That hides the round trips of a large job,
// and floods no listener.
const callsAtOnce = 16

// A request tells all other ranks which links a rank wants.
type request struct {
	Accepts   bool  `json:"accepts,omitempty"` // false for a rank that can have no link
	Peers     []int `json:"peers"`             // all if null
	Spare     bool  `json:"spare,omitempty"`
	RDMALinks bool  `json:"rdma_links,omitempty"`
}

func (r *request) lists(peer int) bool { return r.Peers == nil || slices.Contains(r.Peers, peer) }

// Exchange links the peers that either end asks for, and settles the executors of atomics. It is collective,
// and fails on all ranks if localErr is not nil on one. A job with no link takes one step.
func (s *Set) Exchange(ctx context.Context, localErr error) (err error) {
	mine := request{Peers: s.options.Peers, Spare: s.options.Spare, RDMALinks: s.options.RDMALinks}
	if localErr == nil && (s.canLink() || s.tables.Atomic != 0) {
		mine.Accepts, s.stopAccepting = true, s.Plane.Accept(s.life, s.Timeout, s.answer)
	}
	if s.requests, err = control.Gather(ctx, s.Plane, "Exchange", mine, localErr); err != nil {
		return err
	}
	if !s.InJob() {
		return nil
	}
	// A call returns only after both ends have recorded their link. So after the next step, all have.
	sample := s.sample()
	err = s.callEach(ctx, func(peer int) bool { return s.startsPairwise(peer) || slices.Contains(sample, peer) }, s.callToLink)
	if err := s.Plane.Agree(ctx, "connect network peers", err); err != nil {
		return err
	}
	if err := s.linkPooled(ctx); err != nil {
		return err
	}
	if s.tables.Atomic != 0 {
		if err := s.settleAtomics(ctx); err != nil {
			return err
		}
		if err := s.linkProxies(ctx); err != nil {
			return err
		}
	}
	if s.stopAccepting != nil {
		s.stopAccepting()
	}
	return s.Plane.Agree(ctx, "write the peer tables", errors.Join(s.closeUnused(), s.shareLocks(ctx), s.writeTables()))
}

// required reports whether Exchange fails unless it links this rank and a peer. Both ends come to the same answer,
// here and in the next two methods.
func (s *Set) required(peer int) bool {
	if s.nvlRank(peer) >= 0 {
		return s.options.QueueMapped
	}
	// A program has no cause to list a peer that it expects to be mapped.
	return s.demotedMapping(peer) || s.requests[s.Rank].lists(peer) || s.requests[peer].lists(s.Rank)
}

// wanted reports whether Exchange tries to link this rank and a peer.
func (s *Set) wanted(peer int) bool {
	return s.required(peer) || s.nvlRank(peer) < 0 && s.options.Spare && s.requests[peer].Spare
}

// isPairwise reports whether a pair gets a link of its own over RDMA, and not a pooled one. It does if a program has
// named it, since it will then be used.
func (s *Set) isPairwise(peer int) bool {
	mine, theirs := &s.requests[s.Rank], &s.requests[peer]
	named := s.nvlRank(peer) >= 0 || slices.Contains(mine.Peers, peer) || slices.Contains(theirs.Peers, s.Rank)
	return named || mine.RDMALinks && theirs.RDMALinks
}

func (s *Set) demotedMapping(peer int) bool { return s.planned.Pair(s.Rank, peer).Demoted }

func (s *Set) startsPairwise(peer int) bool {
	pair, _ := s.planned.Network(s.Rank, peer)
	return s.wanted(peer) && isRDMA(pair.Transport) && s.isPairwise(peer)
}

// closeUnused closes the side links to executors that were given up, and then the networks without a link.
func (s *Set) closeUnused() error {
	err := s.closeIdleSides()
	inUse := map[topology.Transport]bool{topology.TCP: s.Executor(s.Rank).Kind == topology.ExecutorProxy}
	for _, l := range s.all() {
		inUse[l.kind] = true
	}
	return errors.Join(err, s.closeSpacesExcept(inUse), s.pool.closeExcept(inUse))
}

// callEach calls the chosen ones of the rank's callees.
func (s *Set) callEach(ctx context.Context, chosen func(peer int) bool, call func(ctx context.Context, peer int) error) error {
	// A call that hangs must fail while there is still time to tell all ranks which it was.
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/8*7)
		defer cancel()
	}
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(callsAtOnce)
	for _, peer := range s.callees() {
		if chosen(peer) {
			calls.Go(func() error { return call(ctx, peer) })
		}
	}
	return calls.Wait()
}

// callees returns this rank and the half of the job that follows it, from near to far. The other half calls this rank.
func (s *Set) callees() (peers []int) {
	size := len(s.requests)
	for ahead := 0; 2*ahead <= size; ahead++ {
		if peer := (s.Rank + ahead) % size; 2*ahead != size || s.Rank < peer {
			peers = append(peers, peer)
		}
	}
	return peers
}

// Connect returns why kernels cannot reach a peer, or nil if they can.
func (s *Set) Connect(peer int) error {
	if s.nvlRank(peer) >= 0 || s.Network(peer) != "" {
		return nil
	}
	for _, rank := range []int{s.Rank, peer} {
		if !s.requests[rank].Spare {
			return fmt.Errorf("cannot connect rank %d: rank %d has no spare link; list the peer in Config.Peers, or raise Config.SparePeers above 0", peer, rank)
		}
	}
	return s.unreachable(peer)
}

// unreachable returns the error for a pair that has no network left.
func (s *Set) unreachable(peer int) error {
	reason := s.Plan().Reason(s.Rank, peer)
	if s.nvlRank(peer) >= 0 {
		_, reason = s.Plan().Network(s.Rank, peer)
		reason = "Config.QueueMapped needs a network, and " + reason
	}
	return fmt.Errorf("cannot reach rank %d: %s", peer, reason)
}
