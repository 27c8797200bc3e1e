package control

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/internal/control/internal/regroup"
)

// Survivors are the ranks that go on after the job has failed. They serve as the bootstrap of one new control plane,
// while the old one is still open.
type Survivors struct {
	Members []int // the old ranks, ascending

	id    regroup.ID
	plane *Plane
}

// Rank returns this rank's new number.
func (s *Survivors) Rank() int { return slices.Index(s.Members, s.plane.Rank()) }

// Size returns the number of survivors.
func (s *Survivors) Size() int { return len(s.Members) }

// ProvenAddrs returns the addresses at which the others have reached this rank.
func (s *Survivors) ProvenAddrs() []netip.Addr { return s.plane.own.Endpoint.Addrs }

// Close does nothing: the connections are the old control plane's.
func (s *Survivors) Close() error { return nil }

// AllGather returns every survivor's bytes, by way of the leader. It works once.
func (s *Survivors) AllGather(ctx context.Context, mine []byte) (all [][]byte, err error) {
	p, leader := s.plane, s.id.Leader
	p.answers.publish(s.topic(topicBlock), mine, nil)
	if leader == p.Rank() {
		all, err = s.collect(ctx, mine)
		p.answers.publish(s.topic(topicBlocks), all, err)
	} else {
		err = p.ask(ctx, leader, s.topic(topicBlocks), &all)
	}
	return all, err
}

func (s *Survivors) collect(ctx context.Context, mine []byte) ([][]byte, error) {
	blocks := make([][]byte, s.Size())
	blocks[s.Rank()] = mine
	asking, ctx := errgroup.WithContext(ctx)
	asking.SetLimit(maxCalling)
	for i, rank := range s.Members {
		if i != s.Rank() {
			asking.Go(func() error { return s.plane.ask(ctx, rank, s.topic(topicBlock), &blocks[i]) })
		}
	}
	if err := asking.Wait(); err != nil {
		return nil, err
	}
	return blocks, nil
}

func (s *Survivors) topic(about topic) topic { return topic(fmt.Sprint(about, " of ", s.id)) }
