// Package collective has barrier, broadcast, all-gather, reduce-scatter, all-reduce and all-to-all for a
// team, over any mix of transports, and the dispatch and combine of [Experts].
//
// A [Communicator] queues them on a stream, where a graph can capture them. It is also an argument for
// kernels of one's own, which call the same collectives through <multipeer/collective.cuh>.
//
// A refused argument or option matches [device.ErrBadArgument].
package collective

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/badarg"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/transport"
)

// Options adjust a communicator. The zero Options work, and a team's members must give the same.
type Options struct {
	// Blocks is the most blocks that a stream call takes from the rank's other kernels, up to 1,024. By
	// default it is 64, or on the host device the rank's share of the CPUs. It is lowered until the
	// blocks of all ranks that share a GPU fit it together: see [Communicator.Lanes].
	Blocks int
}

// A Communicator runs the collectives of one team. All members make the same calls in the same order,
// and each rank's calls must follow one another, as on one stream. Calls that should run at the same
// time need a communicator each, and their blocks must fit the GPU together.
//
// It takes none of the transport's signals or barriers, and sends no message on a channel.
type Communicator struct {
	team    *transport.Team
	kernels *kernels
	window  *transport.Window
	arg     workspace
	closed  atomic.Bool
}

// New makes a communicator for a team, which must outlive it.
//
// Like [transport.MultiPeerTransport.NewWindow] it is collective over the whole job, and an error on one
// rank is an error on all. Each rank gives its own team, so one call serves all teams of a split. A rank
// that has none gives the team of itself alone, from [transport.Team.Subset].
func New(ctx context.Context, team *transport.Team, o Options) (*Communicator, error) {
	if team == nil {
		return nil, badarg.Errorf("a communicator needs a team; a rank that is in none must give the team of itself alone")
	}
	c := &Communicator{team: team}
	if err := c.open(ctx, o); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot make a communicator: %w", err), c.Close(ctx))
	}
	return c, nil
}

// open fails on all ranks at the same step, so all or none then have a window to free.
func (c *Communicator) open(ctx context.Context, o Options) error {
	t, domains := c.team.Transport(), c.team.Domains()
	mine, err := c.prepare(ctx, o)
	offers, err := gather(ctx, t, mine, err)
	if err != nil {
		return err
	}
	lanes, err := agreedLanes(c.team, offers)
	c.arg = newWorkspace(c.team.Size(), len(domains), lanes)
	sizes, err := gather(ctx, t, c.arg.bytes(), err)
	if err != nil {
		return err
	}
	if c.window, err = t.NewWindow(ctx, slices.Max(sizes)); err != nil {
		return err
	}
	c.arg.Window = c.window.Handle()
	if c.arg.Team, err = c.team.DeviceHandle(); err == nil {
		part := func(member int) device.Ptr { return c.window.PeerPtr(c.team.ToWorld(member)) }
		err = t.Device().Write(c.window.Ptr(), tables(c.team.Size(), domains, part))
	}
	_, err = gather(ctx, t, true, err)
	return err
}

// prepare does the rank's own part of the set-up.
func (c *Communicator) prepare(ctx context.Context, o Options) (mine offer, err error) {
	t := c.team.Transport()
	if o.Blocks < 0 || o.Blocks > maxBlocks {
		return mine, badarg.Errorf("the option blocks is %d; use 1 to %d, or 0 for the default", o.Blocks, maxBlocks)
	}
	if _, err := c.team.DeviceHandle(); err != nil {
		return mine, err
	}
	for member := range c.team.Size() {
		if err := t.Connect(ctx, c.team.ToWorld(member)); err != nil {
			return mine, err
		}
	}
	if c.kernels, err = loadKernels(t.Device()); err != nil {
		return mine, err
	}
	return offer{Team: digest(c.team), Blocks: o.Blocks, Lanes: lanesFor(t, o, c.kernels.fit)}, nil
}

// Lanes returns the number of independent sequences of collectives that a kernel can run, which is also
// the most blocks of a stream call. It is the same on all members.
func (c *Communicator) Lanes() int { return int(c.arg.Lanes) }

// Blocks returns the grid of a stream call that takes that many bytes from each member for each other.
// It suits a kernel of one's own too, in which block i takes lane i and its share of the bytes.
func (c *Communicator) Blocks(bytes int) int { return c.arg.blocks(bytes) }

// Handle returns the communicator as a kernel takes it. After Close, it is one on which every device call
// gives a status.
func (c *Communicator) Handle() devicehandle.Communicator {
	if c.closed.Load() {
		return devicehandle.Communicator{}
	}
	return devicehandle.Communicator(layout.Bytes(c.arg))
}

// KernelArg returns the bytes of [Communicator.Handle], so that c itself can be given to a launch.
func (c *Communicator) KernelArg() []byte { return c.Handle().KernelArg() }

// Close waits for the kernels that the ranks have launched, and frees the communicator's memory. Like New
// it is collective over the whole job. A second call does nothing, and it may be left out: the memory goes
// with the transport, and the code with the device.
func (c *Communicator) Close(ctx context.Context) error {
	if c.closed.Swap(true) || c.kernels == nil {
		return nil
	}
	return release(ctx, c.team.Transport(), c.kernels.module, c.window)
}

// release gives up what a set-up has made, however far it came.
func release(ctx context.Context, t *transport.MultiPeerTransport, module *device.Module, window *transport.Window) error {
	if module == nil {
		return nil
	}
	if window == nil {
		return module.Close()
	}
	if err := window.Free(ctx); err != nil {
		return err
	}
	// Unloading can wait for the kernels of other ranks in this process, so none may launch more yet.
	return errors.Join(module.Close(), t.Barrier(ctx))
}
