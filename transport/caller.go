package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/internal/waits"
	"github.com/multipeer/multipeer/transport/internal/calls"
	"github.com/multipeer/multipeer/transport/internal/health"
)

var errCallsOff = errors.New("host and stream calls are off: enable calls first, on the transport or on the team")

// EnableCalls loads the kernels behind [Team.Enqueue] and [Team.Do]. It is collective, and a second call
// only waits for the other ranks.
//
// Loading can wait for running kernels, so it cannot be left to the first call, which some kernel may be
// waiting for. Nor does Exchange do it: the driver compiles the kernels, which is slow until it has cached them.
func (t *MultiPeerTransport) EnableCalls(ctx context.Context) error { return t.world.EnableCalls(ctx) }

// EnableCalls is [MultiPeerTransport.EnableCalls] among the team's members alone. It serves all teams of those ranks.
func (tm *Team) EnableCalls(ctx context.Context) error {
	return tm.run(ctx, func(ctx context.Context, members control.Party) error {
		if _, err := tm.set.view.ready(); err != nil {
			return err
		}
		if err := members.Agree(ctx, "enable calls", tm.set.caller.load()); err != nil {
			return err
		}
		tm.set.caller.enabled.Store(true)
		return nil
	})
}

// Enqueue queues calls on a stream of the transport's device, in order, and returns without waiting. The
// stream may be being captured: a replay makes the calls anew.
//
// If any call has a bad argument, none is queued. A wait that fails later fails the transport: the
// calls behind it then write nothing, and the stream's Sync returns the error.
func (tm *Team) Enqueue(stream *device.Stream, calls ...Call) error {
	_, err := tm.caller().enqueue(tm, stream, calls, unwatched)
	return err
}

// Do makes calls, in order, and returns when they are done. They wait for no other work, except for earlier calls
// with which they share a channel, signal or barrier: see [Call].
//
// A call cannot be taken back. So if ctx ends first, Do fails the transport, as a wait that times out does.
// [Team.Select] waits for incoming work in a way that can be given up.
func (tm *Team) Do(ctx context.Context, calls ...Call) error { return tm.caller().do(ctx, tm, calls) }

// A caller turns the host and stream calls of a rank's teams into launches of the built-in kernels. The transport has one,
// and so has each space.
type caller struct {
	*callKit
	health callHealth
	shape  layout.Shape
	order  *device.Order // of the resources that calls share: see resourceKind
}

// A callHealth is the [health.Monitor] of a transport, or a [health.Space].
type callHealth interface {
	Abort(reason error)
	Acknowledge() error
	BeginBlockingCall() (end func())
}

// A callKit is what all callers of a rank share.
type callKit struct {
	job          *subtransport.Job
	view         *currentView // says which peers are connected
	windows      *windowSet   // the only ones that calls may name
	blocking     *waits.Calls
	drainTimeout time.Duration // how long Do waits for its kernels after it has aborted them

	loading sync.Mutex
	queuing sync.RWMutex // held for reading while calls are queued, so that stop can wait for those in progress
	enabled atomic.Bool  // the kernels are loaded, and the transport's caller has its order
	kernels *calls.Kernels
	streams streamPool // for Do

	memory      callMemory
	completions completionSet
}

// forSpace returns the caller of a space.
func (c *caller) forSpace(space *health.Space, shape layout.Shape) (*caller, error) {
	own := &caller{callKit: c.callKit, health: space, shape: shape}
	if err := own.allocOrder(); err != nil {
		return nil, err
	}
	return own, nil
}

func (c *caller) allocOrder() (err error) {
	c.order, err = c.job.Device.NewOrder(c.job.Plane.Size() * c.resourcesPerPeer())
	return err
}

// load makes what is still missing.
func (c *caller) load() (err error) {
	c.loading.Lock()
	defer c.loading.Unlock()
	if c.enabled.Load() {
		return nil
	}
	if c.kernels == nil {
		if c.kernels, err = calls.Load(c.job.Device); err != nil {
			return fmt.Errorf("cannot load the kernels of host and stream calls: %w", err)
		}
	}
	if c.order == nil {
		err = c.allocOrder()
	}
	return cmp.Or(err, c.memory.open(c.job.Device))
}

// A watching says how the program learns that calls are done.
type watching int

const (
	unwatched watching = iota // from their stream, if at all
	drained                   // Do waits for their stream, and then asks their completion if they have one
	started                   // from their completion
)

// enqueue returns a completion if the calls are started, or have uploads to give back.
func (c *caller) enqueue(team *Team, stream *device.Stream, list []Call, how watching) (completion *Completion, err error) {
	c.queuing.RLock()
	defer c.queuing.RUnlock()
	onTeam, launches, err := c.prepare(team, stream, list, how)
	if err != nil {
		return nil, err
	}
	for i, launch := range launches {
		if err = launch(stream); err != nil {
			err = errmsg.CannotQueue[*Fault](c.job.Rank, list[i].name(), err)
			break
		}
	}
	if how == started || len(onTeam.uploads) > 0 {
		var markErr error
		completion, markErr = onTeam.newCompletion()
		err = cmp.Or(err, markErr)
	}
	if err != nil {
		return nil, err
	}
	return completion, nil
}

// prepare checks all calls, and returns the launch of each.
func (c *caller) prepare(team *Team, stream *device.Stream, list []Call, how watching) (onTeam *teamCaller, launches []launchFunc, err error) {
	handle, err := team.DeviceHandleOn(stream)
	switch {
	case err != nil:
		return nil, nil, err
	case !c.enabled.Load():
		return nil, nil, errCallsOff
	case stream == nil || stream.Device() != c.job.Device:
		return nil, nil, errmsg.BadArgumentf("rank %d: calls need a stream that was made or wrapped on the transport's device", c.job.Rank)
	}
	onTeam = &teamCaller{caller: c, team: team, handle: handle, lifetime: team.Lifetime(), stream: stream}
	for i, call := range list {
		if call == nil {
			return nil, nil, errmsg.BadArgumentf("rank %d: a call is nil", c.job.Rank)
		}
		onTeam.reportsRefusal = how != unwatched && i == len(list)-1
		launch, err := call.prepare(onTeam)
		if err != nil {
			return nil, nil, errmsg.CannotQueue[*Fault](c.job.Rank, call.name(), errmsg.BadArgument(err))
		}
		launches = append(launches, launch)
	}
	return onTeam, launches, nil
}

func (c *caller) do(ctx context.Context, team *Team, list []Call) error {
	if err := cmp.Or(c.health.Acknowledge(), context.Cause(ctx)); err != nil {
		return err
	}
	stream, err := c.streams.get(c.job.Device)
	if err != nil {
		return cmp.Or(c.health.Acknowledge(), err)
	}
	defer c.streams.put(stream)
	defer c.blocking.Begin(inDo(list)).End()
	end := c.health.BeginBlockingCall()
	completion, queueErr := c.enqueue(team, stream, list, drained)
	if err := stream.Drain(ctx); err != nil {
		c.health.Abort(fmt.Errorf("gave up a blocking call: %w", err))
		// The program may free its buffers as soon as Do returns, so the aborted kernels must end first.
		draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.drainTimeout)
		defer cancel()
		_ = stream.Drain(draining) // the transport's error says more
	}
	if completion != nil && completion.await(endedContext) {
		queueErr = completion.outcome
	}
	end()
	return cmp.Or(c.health.Acknowledge(), queueErr)
}

// awaitQueuing returns when the calls that were being queued have been.
func (c *caller) awaitQueuing() {
	c.queuing.Lock()
	defer c.queuing.Unlock()
}

// stop returns when no more calls can be queued.
func (c *caller) stop() {
	c.queuing.Lock()
	defer c.queuing.Unlock()
	c.enabled.Store(false)
}

// close releases the streams and the kernels. All calls must have ended.
func (c *caller) close() error {
	c.completions.close()
	err := errors.Join(c.streams.close(), c.memory.close())
	if c.kernels != nil {
		err = errors.Join(err, c.kernels.Close())
	}
	if c.order != nil {
		err = errors.Join(err, c.order.Close())
	}
	return err
}

// A streamPool gives each running Do a stream of its own. Two cannot share one, because the first may be waiting
// for what the second does.
type streamPool struct {
	mu        sync.Mutex
	idle, all []*device.Stream
	closed    bool
}

func (p *streamPool) get(dev *device.Device) (*device.Stream, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, ErrClosed
	}
	if last := len(p.idle) - 1; last >= 0 {
		stream := p.idle[last]
		p.idle = p.idle[:last]
		return stream, nil
	}
	stream, err := dev.NewStream()
	if err == nil {
		p.all = append(p.all, stream)
	}
	return stream, err
}

// put takes a stream back. Its user returns any failure of a space, so no Sync has to.
func (p *streamPool) put(stream *device.Stream) {
	watches := &core.Of(stream.Device()).Watches
	watches.Clear(watches.MarksOf(stream))
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, stream)
}

func (p *streamPool) close() (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	for _, stream := range p.all {
		err = errors.Join(err, stream.Close())
	}
	return err
}
