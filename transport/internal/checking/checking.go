// Package checking is the host's side of the checking mode, whose other side is multipeer/detail/checks.cuh.
//
// The gaps around each window, and the windows that were freed last, are filled with a known byte. A small kernel, the
// sweep, looks for other bytes there, before and after each launch. Kernels that were built for the mode also check their
// own calls, and the host tells them their names.
package checking

import (
	"context"
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/backend/driver"
	"github.com/multipeer/multipeer/internal/backend/prebuilt"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/subtransport"
)

//go:generate ../../../internal/backend/prebuilt/generate.sh sweep.cu sm_80

var (
	//go:embed ptx/sweep.sm_80.ptx
	ptx80 []byte

	code = prebuilt.Code{SM80: ptx80}
)

// A moment says when a sweep runs: multipeer::checking::Moment.
type moment uint32

const (
	beforeWork moment = iota
	afterWork
	atFree
	atClose
)

const (
	namesBytes, longestName = 256 << 10, 80
	sweepThreads            = 256
)

// A Checker checks the kernels of one transport. Its methods may be called from any goroutine.
type Checker struct {
	job    *subtransport.Job
	holds  bool // a finding on a stream of the caller's own holds that stream
	detach func()

	// open is held for reading while sweeps are queued. It guards the fields below it, which Start sets.
	open   sync.RWMutex
	handle layout.Handle
	sweep  *device.Kernel // nil before Start and after Stop
	stream *device.Stream // for the sweeps that belong to no launch
	checks *device.Buffer // a layout.Checks
	names  *device.Buffer

	naming    sync.Mutex
	nameAt    map[string]uint32
	namesUsed int

	table
}

// New makes the device compile kernels for the mode. Checks begin with Start.
func New(job *subtransport.Job, holds bool) *Checker {
	c := &Checker{job: job, holds: holds, nameAt: map[string]uint32{}, namesUsed: 1, table: table{slots: map[Memory][]int{}}}
	c.detach = core.Of(job.Device).AddChecker(c)
	return c
}

// Start must be called before kernels can make calls with the handle.
func (c *Checker) Start(handle layout.Handle) (err error) {
	c.open.Lock()
	defer c.open.Unlock()
	dev := c.job.Device
	if c.checks, err = dev.AllocPrivate(layout.ChecksBytes); err != nil {
		return err
	}
	if c.names, err = dev.AllocPrivateHost(namesBytes); err != nil {
		return err
	}
	if c.stream, err = dev.NewStream(); err != nil {
		return err
	}
	module, err := code.Shared(dev)
	if err != nil {
		return err
	}
	c.handle = handle
	c.sweep, err = module.Kernel("mp_check_sweep")
	return errors.Join(err,
		c.checks.Write(0, layout.Bytes(layout.Checks{Names: uint64(c.names.Ptr())})),
		dev.Write(device.Ptr(handle.State+uint64(unsafe.Offsetof(layout.RankState{}.Checks))), layout.Bytes(c.checks.Ptr())))
}

// numberOf returns where a name lies among the names, or 0 if they have no room for it. They are in pinned memory, so
// that a launch needs no other call of the driver.
func (c *Checker) numberOf(name string) uint32 {
	c.naming.Lock()
	defer c.naming.Unlock()
	text := name[:min(len(name), longestName)] + "\x00"
	if c.nameAt[name] == 0 && c.namesUsed+len(text) <= namesBytes {
		c.nameAt[name] = uint32(c.namesUsed)
		c.namesUsed += copy(c.names.Bytes()[c.namesUsed:], text)
	}
	return c.nameAt[name]
}

// Sign implements [core.Checker]. It finds this transport's handles within other arguments too.
func (c *Checker) Sign(name string, args []byte, sizes []int) {
	c.open.RLock()
	defer c.open.RUnlock()
	if c.sweep == nil {
		return
	}
	var h layout.Handle
	view := unsafe.Slice((*byte)(unsafe.Pointer(&h)), unsafe.Sizeof(h))
	for _, size := range sizes {
		for arg := args[:size]; len(arg) >= len(view); arg = arg[8:] {
			copy(view, arg)
			if h.Version == layout.Version && h.WorldSize == c.handle.WorldSize && h.State-c.handle.State < layout.StateBlockBytes {
				binary.NativeEndian.PutUint32(arg[unsafe.Offsetof(h.Kernel):], c.numberOf(name))
			}
		}
		args = args[size:]
	}
}

// Around implements [core.Checker].
func (c *Checker) Around(stream driver.Stream, wrapped bool, name string, queue func() error) error {
	c.open.RLock()
	defer c.open.RUnlock()
	if c.sweep == nil {
		return queue()
	}
	handle := c.handle
	if handle.Kernel = c.numberOf(name); wrapped && c.holds {
		handle = handle.Holding()
	}
	if err := c.queueSweep(stream, handle, beforeWork); err != nil {
		return err
	}
	if err := queue(); err != nil {
		return err
	}
	return c.queueSweep(stream, handle, afterWork)
}

// queueSweep goes to the back end, since a launch through the device would be checked itself.
func (c *Checker) queueSweep(stream driver.Stream, handle layout.Handle, when moment) error {
	threads := uint32(sweepThreads)
	if c.job.Device.Info().Kind == device.Host {
		threads = 1
	}
	first, second := layout.Bytes(handle), layout.Bytes(when)
	err := stream.Launch(*core.Of(c.sweep), driver.Launch{
		Grid: [3]uint32{1, 1, 1}, Block: [3]uint32{threads, 1, 1}, Args: slices.Concat(first, second), Sizes: []int{len(first), len(second)},
	})
	if err != nil {
		return fmt.Errorf("cannot launch the kernel of the checking mode: %w", err)
	}
	return nil
}

// sweepNow returns when a sweep has ended. What it finds becomes the transport's failure.
func (c *Checker) sweepNow(ctx context.Context, when moment) (err error) {
	c.open.RLock()
	started := c.sweep != nil
	if started {
		err = core.Of(c.job.Device).Use(func() error { return c.queueSweep(*core.Of(c.stream), c.handle, when) })
	}
	c.open.RUnlock()
	if err != nil || !started {
		return err
	}
	return c.stream.Drain(ctx)
}

// Stop makes a last sweep, for the kernels that were not launched through the device, and leaves later launches unchecked.
func (c *Checker) Stop(ctx context.Context) {
	_ = c.sweepNow(ctx, atClose) // the transport is closed all the same
	c.detach()
	c.open.Lock()
	defer c.open.Unlock()
	c.sweep = nil
}

// Close frees the checker's memory, and gives back that of the freed windows. It follows Stop, and the end of all kernels.
func (c *Checker) Close() (err error) {
	for _, q := range []*quarantine{&c.ofJob, &c.ofTeams} {
		for _, f := range q.freed {
			err = errors.Join(err, f.giveBack())
		}
	}
	for _, buffer := range []*device.Buffer{c.checks, c.names} {
		if buffer != nil {
			err = errors.Join(err, buffer.Free())
		}
	}
	if c.stream != nil {
		err = errors.Join(err, c.stream.Close())
	}
	return err
}
