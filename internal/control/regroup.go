package control

// This file runs the agreement of package regroup: it carries the ranks' states, keeps the time, and builds the groups.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/multipeer/multipeer/internal/control/internal/regroup"
)

const (
	// maxCalling bounds the descriptors of a rank that calls all others.
	maxCalling = 256
	// A rank that is awaited is called after pauses that double, from firstPause to a longest one that grows with the job.
	firstPause   = time.Millisecond
	longestPause = 50 * time.Millisecond
	pausePerRank = 2 * time.Millisecond
	// stepPeriod is the resolution of the deadlines.
	stepPeriod = 20 * time.Millisecond
)

// A Successor is what the survivors build in place of what has failed. [Plane.Regroup] may build it several times.
type Successor interface {
	// Join makes a new control plane. It is collective, and leaves nothing to discard if it fails.
	Join(ctx context.Context, group *Survivors) (*Plane, error)
	// Connect does the rest. It is collective, and must not succeed on any rank before all have called it.
	Connect(ctx context.Context) error
	// Discard undoes a Join.
	Discard() error
}

// A regrouping is a rank's part in the search for survivors. It answers other ranks even if this one makes no call.
type regrouping struct {
	plane   *Plane
	changed chan struct{} // wakes Regroup

	mu      sync.Mutex
	machine *regroup.Machine
	now     time.Duration // the machine's clock, which runs only during a call
	next    *Plane        // the successor's, from Join to Discard
	group   regroup.Group // of next
	lack    error         // why this rank can make no calls
}

func newRegrouping(p *Plane) *regrouping {
	return &regrouping{plane: p, changed: make(chan struct{}, 1), machine: regroup.New(p.Rank(), p.timeout)}
}

// Regroup finds the ranks that call it after the job has failed and can all reach each other, builds their successor, and
// returns them, ascending. A rank that has died or closed is passed over at once. Any other is waited for: up to the timeout,
// or a quarter of it if the fault points at that rank.
//
// If a rank is lost as the build ends, the successor may have failed already. After an error there is none, and Regroup may
// be called again. Calls must not overlap.
func (p *Plane) Regroup(ctx context.Context, atLeast int, next Successor) ([]int, error) {
	r := p.regrouping
	if r.state().Phase == regroup.Done {
		return nil, errors.New("it has done that before; close the transport")
	}
	suspects := p.suspects()
	r.update(func(m *regroup.Machine) {
		r.lack = nil
		m.Begin(r.now, p.Size(), atLeast, suspects)
	})
	call := &regroupCall{
		regrouping: r, successor: next,
		wakes: make([]chan struct{}, p.Size()), slots: make(chan struct{}, maxCalling), awaited: make([]bool, p.Size()),
	}
	state, err := call.run(ctx)
	if state.Phase != regroup.Done {
		return nil, errors.Join(err, call.discard())
	}
	return slices.Clone(state.Group.Members), nil
}

// suspects returns the rank at fault, and the others of its host if that is lost.
func (p *Plane) suspects() []int {
	if f, ok := errors.AsType[*Fault](p.Err()); ok {
		return append([]int{f.Rank}, f.Lost...)
	}
	return nil
}

// update makes a change under the lock, and wakes Regroup.
func (r *regrouping) update(change func(*regroup.Machine)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(r.machine)
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

func (r *regrouping) state() regroup.State {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.machine.State()
}

// swapStates is both ends of a call.
func (r *regrouping) swapStates(conn *PairConn) error {
	var theirs regroup.State
	err := conn.Swap(r.state(), &theirs)
	if err == nil {
		r.update(func(m *regroup.Machine) { m.Hear(r.now, conn.Peer(), theirs) })
	}
	return err
}

// A regroupCall is one call of Regroup.
type regroupCall struct {
	*regrouping
	successor Successor
	wakes     []chan struct{} // of the goroutine that calls each rank
	slots     chan struct{}   // one is held during each such call
	running   sync.WaitGroup

	awaited []bool // as of the last step
	version int    // the same

	built    chan error // nil unless a build is under way
	stopJoin context.CancelCauseFunc
	failure  error // of the last build
}

// run steps the machine until it is idle or done, and returns its state and its error.
func (c *regroupCall) run(ctx context.Context) (regroup.State, error) {
	defer c.running.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.plane.life, func() { cancel(ErrClosed) })()
	for rank := range c.wakes {
		if c.wakes[rank] = make(chan struct{}, 1); rank != c.plane.Rank() {
			c.running.Go(func() { c.keepCalling(ctx, rank) })
		}
	}
	ticker := time.NewTicker(stepPeriod)
	defer ticker.Stop()
	for last := time.Now(); ; {
		// A process that was suspended must not find all others silent.
		now := time.Now()
		state, broken, err := c.step(ctx, min(now.Sub(last), 5*stepPeriod))
		last = now
		switch {
		case state.Phase == regroup.Idle, state.Phase == regroup.Done:
			return state, err
		case state.Phase == regroup.Building && c.built == nil:
			c.startBuild(ctx, state.Group)
		case broken:
			c.stopJoin(errors.New("a survivor is lost, or has given up"))
		}
		select {
		case <-c.changed:
		case <-ticker.C:
		case c.failure = <-c.built:
			c.endBuild(ctx, state.Group)
		}
	}
}

func (c *regroupCall) step(ctx context.Context, elapsed time.Duration) (state regroup.State, broken bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.machine
	if why := cmp.Or(context.Cause(ctx), c.lack); why != nil && m.State().Phase == regroup.Seeking {
		m.Quit(why)
	}
	c.now += elapsed
	m.Step(c.now)
	state = m.State()
	for rank := range c.wakes {
		if m.Awaits(rank) && (state.Version != c.version || !c.awaited[rank]) {
			select {
			case c.wakes[rank] <- struct{}{}:
			default:
			}
		}
		c.awaited[rank] = m.Awaits(rank)
	}
	c.version = state.Version
	if err = m.Err(); err != nil && c.failure != nil {
		err = fmt.Errorf("%w; its last try failed %w", err, c.failure)
	}
	return state, m.Broken(), err
}

func (c *regroupCall) startBuild(ctx context.Context, g regroup.Group) {
	joining, stop := context.WithCancelCause(ctx)
	built := make(chan error, 1)
	c.built, c.stopJoin = built, stop
	c.running.Go(func() {
		defer stop(nil)
		if err := c.discard(); err != nil {
			c.plane.log.Warn("cannot release what the last try to shrink has made", "error", err)
		}
		next, err := c.successor.Join(joining, &Survivors{Members: g.Members, id: g.ID, plane: c.plane})
		if err == nil {
			c.update(func(*regroup.Machine) { c.next, c.group = next, g })
			// A fault could overtake a step's error, and hide from a rank that it is its own.
			if err = c.successor.Connect(ctx); err != nil && !InStep(err) {
				next.Abort(err)
			}
		}
		built <- err
	})
}

// endBuild tells the machine how a build has ended. A rank whose own step has failed gives up, so that the rest can go on.
func (c *regroupCall) endBuild(ctx context.Context, g regroup.Group) {
	c.built = nil
	if c.failure == nil {
		c.update((*regroup.Machine).Built)
		return
	}
	step, failedInStep := errors.AsType[*StepError](c.failure)
	me := slices.Index(g.Members, c.plane.Rank())
	own := failedInStep && step.Step != "" && (step.Rank == me || slices.Contains(step.Others, me))
	inStep := InStep(c.failure) // then it has failed on all
	c.failure = fmt.Errorf("with the survivors %v numbered from 0: %w", g.Members, c.failure)
	c.plane.log.DebugContext(ctx, "a try to shrink has failed", "err", c.failure)
	c.update(func(m *regroup.Machine) {
		if m.BuildFailed(c.next != nil && !inStep); own {
			m.Quit(errors.New("a step of its own has failed"))
		}
	})
}

func (c *regroupCall) discard() error {
	var joined *Plane
	c.update(func(*regroup.Machine) { joined, c.next = c.next, nil })
	if joined == nil {
		return nil
	}
	return c.successor.Discard()
}

// keepCalling swaps states with one rank at least once a tick, so that this rank knows whether it can reach it.
func (c *regroupCall) keepCalling(ctx context.Context, rank int) {
	period := tickOf(c.plane.timeout)
	longest := min(max(longestPause, time.Duration(c.plane.Size())*pausePerRank), period)
	for pause := firstPause; ; pause = min(2*pause, longest) {
		select {
		case c.slots <- struct{}{}:
		case <-ctx.Done():
			return
		}
		err := c.call(ctx, rank)
		wait := period
		c.update(func(m *regroup.Machine) {
			if m.Awaits(rank) {
				wait = pause
			}
			if lacksDescriptors(err) && len(c.slots) == 1 {
				c.lack = noDescriptors(err)
			}
		})
		<-c.slots
		select {
		case <-time.After(wait):
		case <-c.wakes[rank]:
			pause = firstPause
		case <-ctx.Done():
			return
		}
	}
}

func (c *regroupCall) call(ctx context.Context, rank int) error {
	ctx, cancel := context.WithTimeout(ctx, tryLimit(c.plane.timeout))
	defer cancel()
	conn, err := c.plane.dialDirect(ctx, rank, request{Topic: topicRegroup})
	if err == nil {
		defer conn.Close()
		return c.swapStates(conn)
	}
	if !isGone(err) {
		return err
	}
	// A member that has closed this control plane and answers on the next has kept the successor.
	c.mu.Lock()
	next, g := c.next, c.group
	c.mu.Unlock()
	if member := slices.Index(g.Members, rank); next != nil && member >= 0 {
		if err = next.ask(ctx, member, topicStatus, nil); err == nil {
			c.update(func(m *regroup.Machine) {
				m.Hear(c.now, rank, regroup.State{Version: math.MaxInt, Phase: regroup.Done, Group: g})
			})
		}
	}
	if isGone(err) {
		c.update(func(m *regroup.Machine) { m.Gone(rank) })
	}
	return err
}
