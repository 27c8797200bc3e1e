package control

// This file tells the loss of a host from that of one rank.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/internal/errmsg"
)

const (
	// hostCheckLimit is how long the ranks of a silent rank's host have to show that the host is up.
	hostCheckLimit = time.Second
	maxWitnesses   = 2
)

// hostOf returns the name of a rank's host, and all ranks on it. The job must have more than one rank.
func (p *Plane) hostOf(rank int) (name string, ranks []int) {
	its, _ := p.addressOf(rank) // one that cannot be read is on no other's host
	for other := range p.addresses {
		if a, _ := p.addressOf(other); a.Host == its.Host && a.HostID == its.HostID {
			ranks = append(ranks, other)
		}
	}
	return its.Host, ranks
}

// explainSilence returns the loss of a silent rank's host, if neither this rank nor a witness on a third host gets an answer
// from there. Its words do not depend on which rank has missed which, so all survivors have the same fault.
func (p *Plane) explainSilence(f *Fault) *Fault {
	host, ranks := p.hostOf(f.Rank)
	if len(ranks) == 1 || slices.Contains(ranks, p.Rank()) {
		return f
	}
	_, local := p.hostOf(p.Rank())
	witnesses := slices.DeleteFunc(neighbours(p.Rank(), p.Size()), func(rank int) bool {
		return slices.Contains(ranks, rank) || slices.Contains(local, rank)
	})
	ctx, cancel := context.WithTimeout(p.life, hostCheckLimit)
	defer cancel()
	up := anyOf(ctx, slices.Concat(ranks, witnesses[:min(len(witnesses), maxWitnesses)]), func(ctx context.Context, rank int) bool {
		if slices.Contains(ranks, rank) {
			return p.hostMayBeUp(ctx, rank)
		}
		return p.askWitness(ctx, rank, f.Rank)
	})
	if up || p.life.Err() != nil {
		return f
	}
	return &Fault{Rank: ranks[0], Host: host, Late: f.Late, Lost: ranks, Reason: fmt.Sprintf(
		"lost with its whole host: %s are silent; the host or its network is down", errmsg.Ranks(ranks))}
}

// hostMayBeUp reports whether a rank answers, its host refuses the call, or this rank cannot tell.
func (p *Plane) hostMayBeUp(ctx context.Context, rank int) bool {
	err := p.ask(ctx, rank, topicStatus, nil)
	return err == nil || isGone(err) || lacksDescriptors(err)
}

// askWitness reports whether the witness finds that a rank's host may be up.
func (p *Plane) askWitness(ctx context.Context, witness, rank int) (up bool) {
	conn, err := p.dialDirect(ctx, witness, request{Topic: topicWitness})
	if err != nil {
		return false
	}
	defer conn.Close()
	return conn.Swap(rank, nil) == nil && conn.Swap(nil, &up) == nil && up
}

// bearWitness is the other end of askWitness.
func (p *Plane) bearWitness(ctx context.Context, conn *PairConn) {
	var rank int
	if conn.Swap(nil, &rank) != nil || rank < 0 || rank >= p.Size() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, hostCheckLimit)
	defer cancel()
	_, ranks := p.hostOf(rank)
	_ = conn.Swap(anyOf(ctx, ranks, p.hostMayBeUp), nil) // the asker acts on an error
}

// anyOf tests all ranks at once, and stops when one has passed.
func anyOf(ctx context.Context, ranks []int, passes func(context.Context, int) bool) bool {
	errPassed := errors.New("passed")
	testing, ctx := errgroup.WithContext(ctx)
	for _, rank := range ranks {
		testing.Go(func() error {
			if passes(ctx, rank) {
				return errPassed
			}
			return nil
		})
	}
	return testing.Wait() != nil
}
