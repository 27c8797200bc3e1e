package device

import (
	"fmt"
	"math"
	"slices"

	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/backend/driver"
	"github.com/multipeer/multipeer/internal/errmsg"
)

// A Dim3 is the size of a grid or a block. A Y or Z of 0 means 1.
type Dim3 struct{ X, Y, Z int }

// A LaunchConfig is the shape of a launch.
type LaunchConfig struct {
	Grid, Block Dim3
	// SharedMemory is each block's dynamic shared memory in bytes. It may be over 48 KiB.
	SharedMemory int
	// Resident refuses, with [ErrNotResident], a grid whose blocks cannot all run at once. Set it when
	// blocks wait for each other or for a peer's: one that has not started cannot answer.
	Resident bool
	// Early lets a kernel that was built for sm_90 or later start before the one before it has ended. It must then execute
	// PTX's griddepcontrol.wait before it touches memory. Other kernels start as usual.
	Early bool
	// Uses lists the lifetimes of what the kernel names only within other arguments. See [Freeable].
	Uses []*Lifetime
}

// Launch queues a kernel, with grid blocks of block threads.
//
// An argument is a number, a bool, a [Ptr], a [*Buffer], a struct or array of plain values laid out
// as in C, or a value whose method KernelArg() []byte gives its bytes, or a [StreamArg]. Their count and
// sizes must match the kernel's parameters: Go's int is C++'s size_t or long, and int32 is its int. An
// integer for a floating-point parameter is refused, and so is the reverse.
func (s *Stream) Launch(k *Kernel, grid, block int, args ...any) error {
	return s.LaunchWith(k, LaunchConfig{Grid: Dim3{X: grid}, Block: Dim3{X: block}}, args...)
}

// LaunchWith is [Stream.Launch] with all its options.
func (s *Stream) LaunchWith(k *Kernel, c LaunchConfig, args ...any) error {
	p, err := s.Prepare(k, c, args...)
	if err != nil {
		return err
	}
	return p.Launch()
}

// A Prepared is a launch whose arguments have been checked and copied, so that it costs little more than the driver's call.
type Prepared struct {
	stream *Stream
	kernel *Kernel
	launch driver.Launch
	args   *arguments
	needs  []*core.Resource
}

// Prepare does all of [Stream.LaunchWith] that need not be done again to repeat the launch.
func (s *Stream) Prepare(k *Kernel, c LaunchConfig, args ...any) (*Prepared, error) {
	if k == nil {
		return nil, errmsg.BadArgumentf("launching a nil kernel")
	}
	p := &Prepared{stream: s, kernel: k, launch: driver.Launch{SharedMemory: c.SharedMemory, Early: c.Early}}
	if err := p.prepare(c, args); err != nil {
		return nil, k.explain(err)
	}
	return p, nil
}

func (k *Kernel) explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("launching %s: %w", k.name, err)
}

func (p *Prepared) prepare(c LaunchConfig, args []any) (err error) {
	k, l := p.kernel, &p.launch
	if !k.module.SameDevice(p.stream.res) {
		return errmsg.BadArgumentf("it was loaded on another device than the stream's")
	}
	if l.Grid, err = c.Grid.check("grid", Dim3{math.MaxInt32, math.MaxUint16, math.MaxUint16}); err != nil {
		return err
	}
	if l.Block, err = c.Block.check("block", Dim3{1024, 1024, 64}); err != nil {
		return err
	}
	if err := k.checkBlock(volume(l.Block), c.SharedMemory); err != nil {
		return err
	}
	if p.args, err = p.stream.encode(args); err != nil {
		return err
	}
	p.args.use(c.Uses...)
	l.Args, l.Sizes = p.args.bytes, p.args.sizes
	for _, checker := range p.stream.dev.checkers() {
		checker.Sign("kernel "+k.name, l.Args, l.Sizes)
	}
	p.needs = slices.Concat(p.args.buffers, p.args.checks, []*core.Resource{k.module})
	if err := k.checkArgs(args, l.Sizes); err != nil || !c.Resident {
		return err
	}
	return k.checkResident(*l)
}

// Launch queues the kernel once more. It refuses a module or a [*Buffer] that has been closed since.
func (p *Prepared) Launch() error {
	return p.kernel.explain(p.stream.submitClaiming(p.args.claims, p.needs, p.queue))
}

// queue launches the kernel, and keeps what its arguments commit it to. It needs the stream's lock.
func (p *Prepared) queue() error {
	s, a, l := p.stream, p.args, p.launch
	launch := func() error { return s.drv().Launch(p.kernel.drv(), l) }
	checking := len(s.dev.checkers()) > 0
	if checking {
		if err := a.checkAlive(); err != nil {
			return err
		}
	}
	if s.captured != nil {
		err := launch()
		if err == nil {
			s.captured.add(s.dev, a)
		}
		return err
	}
	if len(a.checks) > 0 && (s.wrapped || s.exposed.Load()) {
		capture, active, err := s.drv().Capturing()
		if err == nil && active {
			if l.Args, err = a.prepareForOwner(s.dev, p.kernel); err == nil {
				return s.captureInOrder(a.claims, capture, launch)
			}
		}
		if err != nil {
			return err
		}
	}
	defer s.dev.watches().Mark(s, a.scopes...)
	if checking {
		return s.queueInOrder(a.claims, func() error { return s.queueChecked(s.dev.checkers(), "kernel "+p.kernel.name, p.launchNow) })
	}
	return s.queueInOrder(a.claims, launch)
}

func (p *Prepared) launchNow() error { return p.stream.drv().Launch(p.kernel.drv(), p.launch) }

func (d Dim3) check(what string, limit Dim3) ([3]uint32, error) {
	if d.X < 1 || d.X > limit.X || d.Y < 0 || d.Y > limit.Y || d.Z < 0 || d.Z > limit.Z {
		return [3]uint32{}, errmsg.BadArgumentf("a %s of %v: want from {1 1 1} to %v", what, d, limit)
	}
	return [3]uint32{uint32(d.X), uint32(max(d.Y, 1)), uint32(max(d.Z, 1))}, nil
}

func volume(d [3]uint32) int { return int(d[0]) * int(d[1]) * int(d[2]) }

func (k *Kernel) checkResident(l driver.Launch) error {
	limit, err := k.MaxResidentBlocks(volume(l.Block), l.SharedMemory)
	if err != nil || volume(l.Grid) <= limit {
		return err
	}
	return fmt.Errorf("%w: it has %d, and there is room for %d of %d threads; use fewer or smaller blocks",
		ErrNotResident, volume(l.Grid), limit, volume(l.Block))
}
