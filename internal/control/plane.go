// Package control is the control plane: the connections over which the ranks of a job agree, and learn of a failure.
//
// A [Mesh] connects each rank to O(log n) others. It runs all-gathers, makes a connection again after a reset or an outage,
// notices a rank that dies or falls silent, and tells all ranks of the job's failure, a [Fault] that names one rank. A bootstrap
// is a Mesh and little else.
//
// A [Plane] is a transport's Mesh, in which any rank can reach this one directly. It adds:
//
//   - steps that fail on all ranks when they fail on one, and the same for a team or a pair alone ([Gather], [Team], [PairConn]);
//   - the search for the rank at fault when a wait times out or a link fails ([Plane.BlameWait], [Plane.BlameLink]);
//   - a way for the survivors of a failure to go on ([Plane.Regroup]).
package control

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/multipeer/multipeer/internal/env"
)

const (
	// faultGrace is the time that the news of a fault is given to cross the mesh.
	faultGrace = 250 * time.Millisecond
	// silenceGrace is that for a rank that has been silent for a whole timeout and a tick: its neighbours must first check on its host.
	silenceGrace = livenessTimeout + hostCheckLimit + faultGrace
)

// Options adjust a control plane. The zero value works.
type Options struct {
	// Timeout bounds Join, and is the silence after which a rank is lost. Zero means MULTIPEER_TIMEOUT.
	Timeout time.Duration
	// Logger gets each step and its duration, at debug level.
	Logger *slog.Logger
}

// A Plane is one rank's part of a transport's control plane. Its methods may be called from any goroutine, but all ranks must
// make the same steps in the same order.
type Plane struct {
	*Mesh
	log     *slog.Logger
	timeout time.Duration

	addresses  [][]byte      // every rank's address, as JSON
	joined     chan struct{} // closed once those are known
	opened     atomic.Uint64 // the direct sessions that this rank has dialed
	answers    answers
	gatherings gatherings
	regrouping *regrouping
	problems   atomic.Pointer[func() Problems]

	handlerMu sync.Mutex
	handlers  map[string]*pairHandler // by service

	life    context.Context // ends when Close begins
	end     context.CancelFunc
	running sync.WaitGroup
}

// Join sets up a control plane. It is collective, and calls boot.AllGather at most once. The caller keeps boot, and may close
// it as soon as Join returns.
func Join(ctx context.Context, boot Bootstrap, opts Options) (*Plane, error) {
	rank, size := boot.Rank(), boot.Size()
	if size < 1 || size > MaxSize || rank < 0 || rank >= size {
		return nil, fmt.Errorf("the bootstrap says rank %d of %d; want a size from 1 to %d and a rank below it", rank, size, MaxSize)
	}
	group := Group{Members: make([]int, size), Timeout: opts.Timeout}
	for i := range group.Members {
		group.Members[i] = i
	}
	if group.Timeout <= 0 {
		group.Timeout, group.Err = env.Timeout.Duration(env.DefaultTimeout)
	}
	p := &Plane{log: opts.Logger, timeout: group.Timeout, handlers: map[string]*pairHandler{}, gatherings: gatherings{byStep: map[stepID]*gathering{}}}
	p.joined = make(chan struct{})
	if p.log == nil {
		p.log = slog.New(slog.DiscardHandler)
	}
	ctx, cancel := context.WithTimeout(ctx, group.Timeout)
	defer cancel()
	var err error
	if p.Mesh, err = MeshOver(ctx, boot, group); err != nil {
		return nil, err
	}
	p.life, p.end = context.WithCancel(context.Background())
	p.regrouping = newRegrouping(p)
	if size == 1 {
		return p, nil
	}
	if err := p.shareAddresses(ctx); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	p.setExplainers(p.explainLateness, p.explainSilence)
	p.running.Go(p.runWatchdog)
	return p, nil
}

// CheckForFault waits briefly for the news of a fault, makes sure that no rank is frozen, and returns the job's fault or nil.
// A rank whose link has failed calls it before it blames anyone, because the news of a death takes longer to arrive.
func (p *Plane) CheckForFault(ctx context.Context) error {
	p.awaitNews(ctx, faultGrace)
	p.checkLiveness()
	return p.Err()
}

// awaitNews gives a fault that is on its way the time to arrive.
func (p *Plane) awaitNews(ctx context.Context, grace time.Duration) {
	select {
	case <-p.Done():
	case <-ctx.Done():
	case <-time.After(grace):
	}
}

// ClosingBarrier reports whether all ranks have called it. It gives up, and blames nobody, when the timeout passes or when
// another rank has left or is in another step. Only Close may follow.
func (p *Plane) ClosingBarrier(timeout time.Duration) (all bool) {
	// A deadline on the step would blame the ranks that are still at work. Leaving ends the step without that.
	giveUp := time.AfterFunc(timeout, p.leave)
	defer giveUp.Stop()
	_, err := p.Mesh.AllGather(context.Background(), closingStep, nil)
	return err == nil
}

// AwaitStopped takes the place of ClosingBarrier when the job has failed. It reports whether each of the peers has called it,
// closed or died within the timeout.
func (p *Plane) AwaitStopped(timeout time.Duration, peers []int) (all bool) {
	p.answers.publish(topicStopped, nil, nil)
	ctx, cancel := context.WithTimeout(p.life, timeout)
	defer cancel()
	for _, peer := range peers {
		if err := p.ask(ctx, peer, topicStopped, nil); err != nil && !isGone(err) {
			return false
		}
	}
	return true
}

// Close leaves the job in good order. It is not collective, returns in bounded time whatever the other ranks do, and may be
// called again. It always returns nil.
func (p *Plane) Close() error {
	p.end()
	p.Mesh.Close()
	p.running.Wait()
	return nil
}
