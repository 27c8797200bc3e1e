package collective

// Programs repeat their calls from step to step, and working out a launch takes about as long as the driver's part of it. So a
// communicator keeps the launches of its recent calls.

import (
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
)

// keptLaunches bounds that memory to about 2 MiB.
const keptLaunches = 1024

// A request holds all on which a launch depends. A window's handle changes when another window takes its address.
type request struct {
	stream *device.Stream
	team   devicehandle.Handle
	task   task
}

type plannedLaunch struct {
	*device.Prepared
	method method
	blocks int
}

// queue queues a call whose buffers have been checked.
func (c *Communicator) queue(s *device.Stream, work *task, dst, src Place) error {
	work.Dst, work.Src = dst.arg(), src.arg()
	return c.alone(func() error {
		if err := c.checkQueueing(s); err != nil {
			return err
		}
		team, err := c.Team().DeviceHandleOn(s)
		if err != nil {
			return err
		}
		key := request{s, team, *work}
		l, known := c.launches[key]
		if !known || work.Scale != 0 { // the memory of a scale may be another window's by now
			if l, err = c.plan(s, *work, dst, src, c.choose(work)); err != nil {
				return err
			}
			if len(c.launches) >= keptLaunches {
				clear(c.launches)
			}
			c.launches[key] = l
		}
		c.notePlan(l.method, l.blocks)
		return l.Launch()
	})
}

func (c *Communicator) choose(work *task) choice {
	if work.Call == barrier {
		return choice{large, 1, line, false}
	}
	return c.model.choose(work.Call, work.Bytes, work.form())
}

func (c *Communicator) plan(s *device.Stream, work task, dst, src Place, how choice) (plannedLaunch, error) {
	threads := 0
	work.Algorithm, work.Share = how.algorithm, how.share
	if how.quick && how.algorithm == oneStep && c.model.domains == 1 {
		how.quick = work.Bytes != 0 && (dst.ptr()|src.ptr()|device.Ptr(work.Bytes))%8 == 0
		threads = roundUp(how.share/8, 32)
	}
	early := how.quick && c.model.domains == 1 // across domains a kernel never lets the next one start
	l := launch{threads: threads, early: early, kernel: c.kernels.forTask(&work, how), blocks: how.blocks, args: []any{argOf(&work)}, windows: windowsOf(dst, src)}
	if work.Scale != 0 {
		l.addresses = []device.Ptr{work.Scale}
	}
	prepared, err := c.prepareLaunch(s, &l)
	return plannedLaunch{prepared, c.methodOf(&work, dst, src), how.blocks}, err
}
