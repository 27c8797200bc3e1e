package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/internal/abi/nvtx"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/transport/internal/grow"
)

// AnyRank lets the job choose the number of a process that calls [Join].
const AnyRank = grow.AnyRank

// growGrace is how long a rank whose context has ended in Grow waits for the others to hear of that.
const growGrace = 5 * time.Second

// jobSettings are those that a joiner takes from the job.
type jobSettings struct {
	Shape       layout.Shape `json:"shape"`
	QueueMapped bool         `json:"queue_mapped,omitempty"`
	Check       bool         `json:"check,omitempty"`
}

// Ticket returns what a process needs in order to [Join] the job: at most 127 letters, digits, "-" and "_". It holds a secret,
// so keep it out of logs and command lines. Any rank can give one, alone. It serves any number of processes, for as long as this
// rank has t open, or a transport that came of t by Shrink or Grow.
func (t *MultiPeerTransport) Ticket() (string, error) {
	ticket, err := t.door.Ticket(t.job.Addrs, t.config.Timeout)
	if err != nil {
		return "", fmt.Errorf("rank %d cannot give a ticket: %w", t.job.Rank, err)
	}
	return ticket, nil
}

// Joiners returns how many processes wait in [Join] with any rank's ticket. It is collective, and all get the same number.
func (t *MultiPeerTransport) Joiners(ctx context.Context) (count int, err error) {
	err = t.world.run(ctx, func(ctx context.Context, members control.Party) error {
		count, err = t.door.Waiting(ctx, members)
		return err
	})
	return count, err
}

// Grow returns a new, connected transport of all ranks and of count processes that call [Join]. The ranks keep their numbers,
// and the joiners follow. It is collective, and waits for the joiners up to Config.Timeout.
//
// The new transport has t's settings and device, and no windows or teams yet. Both work until they are closed, so the
// windows of t can be handed over. If too few joiners come, one fails, or ctx ends, all ranks get an error and t still works.
//
// If an old rank fails at the last moment, some ranks may get an error, and others a new transport that has failed. Each
// shrinks the transport that it has, and no more than one of the two groups has a majority.
func (t *MultiPeerTransport) Grow(ctx context.Context, count int) (*MultiPeerTransport, error) {
	return t.world.Grow(ctx, count)
}

// Grow is [MultiPeerTransport.Grow] for the team's members alone. Their ranks in the new transport are those in the team.
func (tm *Team) Grow(ctx context.Context, count int) (grown *MultiPeerTransport, err error) {
	defer nvtx.Range("Grow")()
	t := tm.transport
	// A step that ends with its context fails the job, so the steps outlast ctx.
	steps, giveUp := context.WithCancelCause(context.WithoutCancel(ctx))
	defer giveUp(nil)
	defer context.AfterFunc(ctx, func() {
		select {
		case <-time.After(growGrace):
			giveUp(context.Cause(ctx))
		case <-steps.Done():
		}
	})()
	err = tm.run(steps, func(steps context.Context, members control.Party) error {
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		defer context.AfterFunc(steps, func() { cancel(context.Cause(steps)) })()
		if deadline, bounded := steps.Deadline(); bounded { // leave the steps time to tell all ranks
			var stop context.CancelFunc
			ctx, stop = context.WithTimeout(ctx, time.Until(deadline)*3/4)
			defer stop()
		}
		grown, err = t.grow(ctx, steps, members, tm.members, count)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("rank %d cannot grow the job: %w", t.job.Rank, err)
	}
	return grown, nil
}

func (t *MultiPeerTransport) grow(ctx, steps context.Context, members control.Party, ranks []int, count int) (*MultiPeerTransport, error) {
	patience, cancel := context.WithTimeout(ctx, t.config.Timeout)
	defer cancel()
	boot, err := t.door.Admit(steps, patience, members, grow.Member{
		Count: count, GPU: t.job.Device.Info().Ordinal, Addrs: t.job.Addrs, Settings: jobSettings{t.job.Shape, t.config.QueueMapped, t.config.Check},
	})
	if err != nil {
		return nil, err
	}
	defer boot.Close()
	grown, setUpErr := connected(ctx, boot, t.config.forSurvivors(ranks, t.job.Device))
	if setUpErr == nil {
		grown.follow(t)
	}
	committing, cancel := context.WithTimeout(ctx, t.config.Timeout)
	defer cancel()
	switch err = boot.Commit(committing, setUpErr); {
	case setUpErr != nil:
		return nil, err
	case control.InStep(err):
		return nil, errors.Join(err, grown.discard())
	case err != nil: // others may have gone on with the new transport, so this rank must not go on with the old one
		t.health.HandOverDevice()
		grown.Abort(err)
	}
	return grown, nil
}

// Join enters a running job, given a rank's [MultiPeerTransport.Ticket], and returns a connected transport. The process needs
// no launcher. It gives up after Config.WaitTimeout and Config.Timeout together, unless the job calls [MultiPeerTransport.Grow].
//
// rank is the number that it asks for, or [AnyRank]. The settings in which all ranks must agree are the job's, unless config
// gives them. By default it opens the first GPU of its host that no other rank has.
func Join(ctx context.Context, ticket string, rank int, config Config) (*MultiPeerTransport, error) {
	t, err := join(ctx, ticket, rank, config)
	if err != nil {
		return nil, fmt.Errorf("cannot join the job: %w", err)
	}
	return t, nil
}

func join(ctx context.Context, ticket string, rank int, config Config) (*MultiPeerTransport, error) {
	if rank != AnyRank && (rank < 1 || rank >= control.MaxSize) {
		return nil, errmsg.BadArgumentf("it asks for the rank %d: give AnyRank, or a number behind those of the job", rank)
	}
	limits, err := config.resolved(control.MaxSize)
	if err != nil {
		return nil, errmsg.BadArgument(err)
	}
	if limits.WaitTimeout != NoTimeout {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limits.WaitTimeout+limits.Timeout)
		defer cancel()
	}
	var job jobSettings
	boot, err := grow.Enter(ctx, ticket, rank, limits.Timeout, &job)
	if err != nil {
		return nil, err
	}
	defer boot.Close()
	config.Channels, config.Signals = cmp.Or(config.Channels, job.Shape.Channels), cmp.Or(config.Signals, job.Shape.Signals)
	config.Barriers, config.StagingBytes = cmp.Or(config.Barriers, job.Shape.Barriers), cmp.Or(config.StagingBytes, job.Shape.StagingBytes)
	config.QueueMapped, config.Check = config.QueueMapped || job.QueueMapped, config.Check || job.Check
	wanted, stop := boot.WhileWanted(ctx)
	t, err := connected(wanted, boot, config)
	stop()
	committing, cancel := context.WithTimeout(ctx, 2*limits.Timeout) // the sponsor may wait for another joiner first
	defer cancel()
	if err = boot.Commit(committing, err); err != nil && t != nil {
		return nil, errors.Join(err, t.discard())
	}
	return t, err
}

// connected is New and Exchange.
func connected(ctx context.Context, boot bootstrap.Bootstrap, config Config) (*MultiPeerTransport, error) {
	t, err := New(ctx, boot, config)
	if err != nil {
		return nil, err
	}
	if err := t.Exchange(ctx); err != nil {
		return nil, errors.Join(err, t.discard())
	}
	return t, nil
}

// follow makes a new transport one more owner of what outlasts the old one.
func (t *MultiPeerTransport) follow(old *MultiPeerTransport) {
	t.deviceOwners, t.door = old.deviceOwners, old.door.Share()
	t.deviceOwners.add()
}
