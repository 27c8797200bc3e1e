package control

// This file carries the envelopes of a team's step. The members form a tree, whose root is the lowest rank. Each member
// collects its children's reports, calls its parent with the envelopes of its whole subtree, and passes the answer down. The
// connections last for that one step.
//
// A member may give up at any time, and all members must still get the same outcome. Until a member has sent its envelopes
// up, the step cannot succeed anywhere, so that member decides by itself that it has failed. Afterwards it can only send a
// withdrawal after them. That climbs until it meets a member that can decide, or the root's answer on its way down.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/multipeer/multipeer/internal/errmsg"
)

// fanOut is the most children of a member, and so bounds the descriptors of a step.
const fanOut = 8

// placeInTree returns the parent and children of one of the ascending ranks. The root's parent is -1. A subtree is a run of the
// ranks that begins with its root, so reports are joined by appending them.
func placeInTree(ranks []int, rank int) (parent int, children []int) {
	for parent = -1; ; {
		root, rest := ranks[0], ranks[1:]
		for subtree := range slices.Chunk(rest, max((len(rest)+fanOut-1)/fanOut, 1)) {
			if root == rank {
				children = append(children, subtree[0])
			} else if subtree[0] <= rank {
				ranks = subtree
			}
		}
		if root == rank {
			return parent, children
		}
		parent = root
	}
}

// A treeStep is a member's own part in one step.
type treeStep struct {
	*teamCall
	id        stepID
	name      string
	gathering *gathering
	parent    int
	children  []int
}

// carry returns all members' envelopes, by ascending rank.
func (c *teamCall) carry(ctx context.Context, step string, envelope []byte) ([][]byte, error) {
	p := c.plane
	s := &treeStep{teamCall: c, id: stepID{c.sequence.id, c.sequence.calls, c.steps}, name: step}
	s.parent, s.children = placeInTree(c.ranks, p.Rank())
	s.gathering = p.gatherings.at(s.id)
	defer p.gatherings.leave(s.id, len(s.children))

	outcome := s.collect(ctx, envelope)
	switch {
	case s.parent < 0:
	case outcome.Failure != nil:
		s.gathering.decide(outcome) // the children need not wait for the parent
		s.consult(context.WithoutCancel(ctx), outcome)
	default:
		outcome = s.consult(ctx, outcome)
	}
	outcome = s.gathering.decide(outcome)
	s.gathering.awaitDeliveries(c.working)

	switch {
	case outcome.Failure == nil && len(outcome.envelopes) == len(c.ranks):
		return outcome.envelopes, nil
	case outcome.Failure == nil:
		p.Abort(fmt.Errorf("%s: %w", step, errMalformed))
	case c.working.Err() == nil && p.Err() == nil:
		return nil, &givenUpError{outcome.Failure, context.Cause(ctx)}
	}
	return nil, p.closedErr()
}

// collect returns the report for the parent: the envelopes of the subtree, or a failure.
func (s *treeStep) collect(ctx context.Context, envelope []byte) report {
	g := s.gathering
	if ctx.Err() != nil {
		g.withdraw(s.gaveUp(ctx))
	}
	departed, checks := s.plane.departed, (<-chan time.Time)(nil)
	for {
		reports, missing, failure := g.take(s.children)
		switch {
		case failure != nil:
			return report{Failure: failure}
		case len(missing) == 0:
			return s.join(envelope, reports)
		}
		waits := s.waitFor(missing...)
		select {
		case <-g.changed:
		case <-ctx.Done():
			g.withdraw(s.explainEnd(ctx, waits))
		case <-s.working.Done():
			g.withdraw(s.gaveUp(s.working))
		case <-departed: // Only the first departure is made known, so from now on any child may have left.
			departed, checks = nil, time.After(0)
		case <-checks:
			s.checkOnChildren(ctx, missing)
			checks = time.After(watchdogPeriod)
		}
	}
}

// join appends the children's envelopes to this member's, if all are in the same step.
func (s *treeStep) join(envelope []byte, reports []report) report {
	joined, me := report{Step: s.name, Order: s.order, envelopes: [][]byte{envelope}}, s.plane.Rank()
	for i, r := range reports {
		odd := &Fault{Rank: s.children[i], Host: r.Host}
		switch {
		case r.Step != s.name:
			odd.Reason = fmt.Sprintf("called %q where rank %d called %q; a team's members must make the same calls in the same order", r.Step, me, s.name)
		case r.Order != s.order:
			odd.Reason = fmt.Sprintf("called %q on a team with the members in another order than rank %d's; all members must give the same team", s.name, me)
		default:
			joined.envelopes = append(joined.envelopes, r.envelopes...)
			continue
		}
		return report{Failure: odd}
	}
	return joined
}

func (s *treeStep) checkOnChildren(ctx context.Context, children []int) {
	ctx, cancel := context.WithTimeout(ctx, searchLimit)
	defer cancel()
	for _, child := range children {
		if isGone(s.plane.ask(ctx, child, topicStatus, nil)) {
			s.gathering.withdraw(s.left(child))
		}
	}
}

// consult gives the parent a report, and returns the step's outcome.
func (s *treeStep) consult(ctx context.Context, up report) report {
	p := s.plane
	// The parent must hear of this member even if ctx has ended, and its listener answers whatever its program is doing.
	dialing, cancel := context.WithTimeout(s.working, p.timeout)
	defer cancel()
	conn, err := p.dial(dialing, s.parent, request{Step: &s.id})
	if err != nil {
		grace := faultGrace
		if errors.Is(err, errUnreachable) || errors.Is(err, context.DeadlineExceeded) {
			grace = tickOf(p.timeout) + silenceGrace // the parent's host may be lost
		}
		if p.awaitNews(s.working, grace); isGone(err) {
			return report{Failure: s.left(s.parent)}
		}
		return report{Failure: p.ownFault(fmt.Sprintf("%s: %v", s.name, err), err)}
	}
	defer conn.Close()
	defer context.AfterFunc(s.working, conn.Close)()

	up.Host = errmsg.Host()
	conn.endAfter(p.timeout)
	var outcome report
	if err = up.send(conn); err == nil {
		outcome, err = s.awaitOutcome(ctx, conn, up.Failure != nil)
	}
	if outcome.JobFault != nil {
		p.declare(outcome.JobFault)
	}
	if err == nil {
		return outcome
	}
	// A parent that has left had no outcome, or it would have passed it on. Any other may have one that this member cannot learn.
	if up.Failure == nil && s.working.Err() == nil && !p.HasLeft(s.working, s.parent) {
		p.Blame(s.parent, fmt.Sprintf("lost: its connection to rank %d failed in %q: %v", p.Rank(), s.name, err))
	}
	return report{Failure: s.left(s.parent)}
}

// awaitOutcome reads the parent's answer. Meanwhile it passes on the first withdrawal, which is this member's or a child's.
func (s *treeStep) awaitOutcome(ctx context.Context, conn *session, failed bool) (outcome report, err error) {
	if failed {
		return receiveReport(conn, len(s.ranks)) // the answer to a failure comes at once
	}
	conn.endAfter(0)
	received := make(chan struct{})
	go func() {
		defer close(received)
		outcome, err = receiveReport(conn, len(s.ranks))
	}()
	var why *Fault
	waits := s.waitFor(s.parent)
	select {
	case <-received:
		return outcome, err
	case why = <-s.gathering.withdrawals:
	case <-ctx.Done():
		why = s.explainEnd(ctx, waits)
	}
	conn.endAfter(s.plane.timeout)
	_ = report{Failure: why}.send(conn) // the reader reports a broken connection, after any answer that has come
	<-received
	return outcome, err
}

// waitFor records whom this member waits for, so that a search for a late rank can pass through it.
func (s *treeStep) waitFor(peers ...int) (waits []Wait) {
	for _, peer := range peers {
		waits = append(waits, Wait{Peer: peer, Text: fmt.Sprintf("the call %q of the team of %s is waiting for rank %d", s.name, errmsg.Ranks(s.members), peer)})
	}
	s.gathering.setWaits(waits)
	return waits
}

// explainEnd returns why this member gives up when its context has ended. After a deadline that is the rank that keeps it waiting.
func (s *treeStep) explainEnd(ctx context.Context, waits []Wait) *Fault {
	if !errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return s.gaveUp(ctx)
	}
	cause := *s.plane.findCause(status{Host: errmsg.Host(), TeamSteps: waits})
	cause.Late = true
	return &cause
}

// gaveUp names this member, unless the job's failure has ended ctx: the others may hear of that only afterwards.
func (s *treeStep) gaveUp(ctx context.Context) *Fault {
	if f, failed := errors.AsType[*Fault](s.plane.Err()); failed {
		return f
	}
	f := s.plane.ownFault(fmt.Sprintf("gave up in %q: %v", s.name, context.Cause(ctx)), nil)
	f.Late = errors.Is(ctx.Err(), context.DeadlineExceeded)
	return f
}

func (s *treeStep) left(rank int) *Fault {
	return &Fault{Rank: rank, Reason: fmt.Sprintf("left the job before %q", s.name)}
}
