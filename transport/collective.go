package transport

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/waits"
	"github.com/multipeer/multipeer/transport/internal/health"
)

// AllGather returns every rank's bytes, by rank. It is collective, and runs on the control plane:
// it suits results and addresses, up to about 16 MiB a rank, in lengths that may differ. It needs no
// Exchange.
func (t *MultiPeerTransport) AllGather(ctx context.Context, mine []byte) ([][]byte, error) {
	return t.world.allGather(ctx, mine, nil)
}

// Barrier returns when all ranks have called it. It runs on the control plane, and does not wait for
// kernels. It needs no Exchange.
func (t *MultiPeerTransport) Barrier(ctx context.Context) error {
	return t.collectives.run(ctx, func(ctx context.Context) error {
		return t.job.Plane.Agree(ctx, "Barrier", nil)
	})
}

// A sequencer makes a rank's collective calls run one at a time, so that their steps on the control plane do
// not interleave. What only those calls and Close use needs no other lock. The calls of teams run beside them.
type sequencer struct {
	health  *health.Monitor
	plane   *control.Plane
	timeout time.Duration // of each call, or NoTimeout
	locked  chan struct{} // a mutex whose wait a context can end
	running *waits.Call   // that of the mutex's holder

	teamCalls sync.RWMutex // held for reading by each, so that stop can wait for them
}

func newSequencer(health *health.Monitor, plane *control.Plane, timeout time.Duration) *sequencer {
	return &sequencer{health: health, plane: plane, timeout: timeout, locked: make(chan struct{}, 1)}
}

// run makes a collective call, under a context that also ends at the timeout and when the transport fails or is
// closed. It does not start the call on a transport that has failed or is closed.
func (s *sequencer) run(ctx context.Context, call func(context.Context) error) error {
	return s.runWithin(ctx, s.timeout, call)
}

// runWithin is run with another timeout.
func (s *sequencer) runWithin(ctx context.Context, timeout time.Duration, call func(context.Context) error) error {
	ctx, cancel := s.bound(ctx, timeout)
	defer cancel()
	if err := s.lock(ctx); err != nil {
		s.health.Abort(fmt.Errorf("gave up a collective call before it began: %w", err))
		return s.health.Acknowledge()
	}
	defer s.unlock()
	return s.whileHealthy(func() error { return call(ctx) })
}

// runBeside is run for a call of a team, which may run beside those of other teams and of the job.
func (s *sequencer) runBeside(ctx context.Context, team *control.Team, call func(context.Context, control.Party) error) error {
	ctx, cancel := s.bound(ctx, s.timeout)
	defer cancel()
	s.teamCalls.RLock()
	defer s.teamCalls.RUnlock()
	return s.whileHealthy(func() error {
		return team.Run(ctx, func(members control.Party) error {
			defer s.health.Calls.Begin(inSteps(team.Pending, "a collective call of a team is under way")).End()
			return call(ctx, members)
		})
	})
}

// bound returns a context that also ends at the timeout, and when the transport fails or is closed.
func (s *sequencer) bound(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	life := s.health.Life()
	unwatch := context.AfterFunc(life, func() { cancel(context.Cause(life)) })
	stopTimer := context.CancelFunc(func() {})
	if timeout != NoTimeout {
		ctx, stopTimer = context.WithTimeout(ctx, timeout)
	}
	return ctx, func() {
		stopTimer()
		unwatch()
		cancel(nil)
	}
}

// whileHealthy makes a call unless the transport has failed. A failure during the call replaces the call's error.
func (s *sequencer) whileHealthy(call func() error) error {
	if err := s.health.Acknowledge(); err != nil {
		return err
	}
	if err := call(); err != nil {
		return cmp.Or(s.health.Acknowledge(), err)
	}
	return nil
}

func (s *sequencer) lock(ctx context.Context) error {
	select {
	case s.locked <- struct{}{}:
		s.running = s.health.Calls.Begin(inSteps(s.plane.Pending, "a collective call of the job is under way"))
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (s *sequencer) unlock() {
	s.running.End()
	<-s.locked
}

// stop waits for the running calls. The transport must have failed or be closed, for that is what ends them, and what
// keeps others from starting.
func (s *sequencer) stop() {
	s.locked <- struct{}{}
	s.teamCalls.Lock()
	defer s.teamCalls.Unlock()
}
