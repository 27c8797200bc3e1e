package collective

import (
	"cmp"
	"errors"
	"fmt"
	"structs"
	"unsafe"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/backend/driver"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/transport"
)

var (
	errClosed          = transport.ErrSpaceClosed
	errConcurrentCalls = errors.New("two threads made calls on one communicator at the same time, so the members may have them " +
		"in different orders; make one call after another, or give each thread a communicator")
)

// These mirror guarded.cuh.
const (
	lanesTurn = iota
	listTurn
	flowTurns
)

type lifetimes struct {
	_         structs.HostLayout
	Team      [16]byte
	PointedAt [3][16]byte
}

// A launch is one kernel of a stream call.
type launch struct {
	kernel  *device.Kernel
	blocks  int
	early   bool  // as in device.LaunchConfig
	threads int   // the most that can be of use, or 0
	args    []any // after those that every kernel takes
	things  []int // for which it takes its turn; by default the lanes

	// What a graph must not use after it is freed: the windows in args, up to three addresses, and the lifetimes in its list.
	windows   []*transport.Window
	addresses []device.Ptr
	uses      []*device.Lifetime
}

// argOf gives a struct's bytes to a launch, which would otherwise need reflection to find them.
func argOf[T any](arg *T) driver.Bytes {
	return unsafe.Slice((*byte)(unsafe.Pointer(arg)), unsafe.Sizeof(*arg))
}

func windowsOf(dst, src Place) []*transport.Window {
	return []*transport.Window{dst.Window, src.Window}
}

// submit queues the kernels of one collective, behind the communicator's earlier ones on any stream.
func (c *Communicator) submit(s *device.Stream, kernels ...launch) error {
	return c.alone(func() error { return c.startAll(s, kernels) })
}

// alone calls queue, unless another thread is queueing a collective.
func (c *Communicator) alone(queue func() error) error {
	// Refusing the call is not enough. Other members may accept theirs, and would pair it with this member's next call.
	if c.queueing.Swap(true) {
		c.failFor(errConcurrentCalls)
		return errConcurrentCalls
	}
	defer c.queueing.Store(false)
	return queue()
}

func (c *Communicator) checkQueueing(s *device.Stream) error {
	if c.closed.Load() {
		return errClosed
	}
	if err := c.Err(); err != nil {
		return err
	}
	// There is no handle once the team has been freed.
	if _, err := c.team.DeviceHandle(); err != nil {
		return err
	}
	if s == nil {
		return errmsg.BadArgumentf("the stream is nil")
	}
	return nil
}

func (c *Communicator) startAll(s *device.Stream, kernels []launch) error {
	if err := c.checkQueueing(s); err != nil {
		return err
	}
	if kernels[0].kernel == c.kernels.upload {
		c.mail.uploading.Lock()
		defer c.mail.uploading.Unlock()
	}
	for i := range kernels {
		prepared, err := c.prepareLaunch(s, &kernels[i])
		if err == nil {
			err = prepared.Launch()
		}
		if err == nil {
			continue
		}
		if i > 0 {
			c.failFor(fmt.Errorf("could queue only a part of a collective: %w", err))
		}
		return err
	}
	return nil
}

var lanesOnly = []int{lanesTurn}

func (c *Communicator) prepareLaunch(s *device.Stream, l *launch) (*device.Prepared, error) {
	team := c.team.Lifetime()
	checked := lifetimes{Team: [16]byte(team.KernelArg())}
	uses := append(append(make([]*device.Lifetime, 0, 6), team), l.uses...)
	for _, w := range l.windows {
		if w != nil {
			uses = append(uses, w.Lifetime())
		}
	}
	for i, address := range l.addresses {
		life := c.team.Transport().LifetimeAt(address)
		uses, checked.PointedAt[i] = append(uses, life), [16]byte(life.KernelArg())
	}
	config := device.LaunchConfig{Grid: device.Dim3{X: l.blocks}, Block: device.Dim3{X: min(c.kernels.threads, cmp.Or(l.threads, gpuThreads))}, Uses: uses, Early: l.early}
	turn := device.Turn{Order: c.order, Things: l.things, Ends: l.blocks}
	if l.things == nil {
		turn.Things = lanesOnly
	}
	return s.Prepare(l.kernel, config, append(append(make([]any, 0, 5), c, argOf(&checked), turn), l.args...)...)
}

func (c *Communicator) explain(what string, err error) error {
	return errmsg.CannotQueue[*transport.Fault](c.team.Transport().Rank(), what, err)
}
