package checking

// This file keeps the table of the memory that no kernel may touch.

import (
	"context"
	"errors"
	"sync"
	"time"
	"unsafe"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/layout"
)

// A quarantine keeps at most so many freed windows, of so many bytes together.
const maxFreedWindows, maxFreedBytes = 64, 32 << 20

// Memory is that of a window with a gap of [layout.GapBytes] on either side of each part.
type Memory interface {
	// PartPtr returns the address of a rank's part, or 0 if it is not mapped.
	PartPtr(rank int) device.Ptr
	SizeAt(rank int) int
}

// A table hands out the entries of layout.Checks.
type table struct {
	mu             sync.Mutex
	slots          map[Memory][]int
	spare          []int
	used           int
	serial         uint32
	ofJob, ofTeams quarantine
	warnOnce       sync.Once
}

// A quarantine holds freed windows back from reuse, oldest first. The job's windows have their own, because all ranks must
// give them back to the heap in the same order.
type quarantine struct {
	freed []freedWindow
	bytes int
}

type freedWindow struct {
	Memory
	giveBack func() error
}

// FillGaps fills those of this rank's part. All members must have done so before any calls Watch.
func (c *Checker) FillGaps(m Memory) error {
	dev, start, size := c.job.Device, m.PartPtr(c.job.Rank), m.SizeAt(c.job.Rank)
	return errors.Join(dev.Fill(start.Add(-layout.GapBytes), layout.GapFill, layout.GapBytes), dev.Fill(start.Add(size), layout.GapFill, layout.GapBytes))
}

// Watch makes the sweeps look at the gaps of the given ranks' parts, as far as they are mapped.
func (c *Checker) Watch(m Memory, ranks []int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, rank := range ranks {
		if err := c.list(m, rank, layout.PartLive); err != nil {
			return err
		}
	}
	return nil
}

// list writes an entry's stamp last, since kernels may be reading the table. The caller holds mu.
func (c *Checker) list(m Memory, rank int, state uint32) error {
	slot := c.used
	switch last := len(c.spare) - 1; {
	case m.PartPtr(rank) == 0:
		return nil
	case last >= 0:
		slot, c.spare = c.spare[last], c.spare[:last]
	case slot == layout.WatchedParts:
		c.warnOnce.Do(func() {
			c.job.Log.Warn("the checking mode has no room for more windows, and leaves the gaps of later ones unchecked")
		})
		return nil
	default:
		c.used++
	}
	c.slots[m] = append(c.slots[m], slot)
	c.serial++
	entry := layout.WatchedPart{Start: uint64(m.PartPtr(rank)), Bytes: uint64(m.SizeAt(rank)), Rank: int32(rank)}
	return errors.Join(c.checks.Write(layout.WatchedPartOffset(slot), layout.Bytes(entry)), c.stamp(slot, c.serial<<2|state),
		c.checks.Write(int(unsafe.Offsetof(layout.Checks{}.PartsUsed)), layout.Bytes(uint32(c.used))))
}

func (c *Checker) stamp(slot int, stamp uint32) error {
	return c.checks.Write(layout.WatchedPartOffset(slot)+int(unsafe.Offsetof(layout.WatchedPart{}.Stamp)), layout.Bytes(stamp))
}

// Unwatch makes a sweep of everything, and then returns when no sweep reads the window's parts any more. It is for a window
// that is being freed, and also makes room for that in its quarantine.
func (c *Checker) Unwatch(ctx context.Context, m Memory, ofJob bool) error {
	if err := c.sweepNow(ctx, atFree); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.unlist(m)
	q, size := c.quarantine(ofJob), m.SizeAt(c.job.Rank)
	var oldest []freedWindow
	for size <= maxFreedBytes && (len(q.freed) >= maxFreedWindows || q.bytes+size > maxFreedBytes) {
		f := q.freed[0]
		oldest, q.freed, q.bytes = append(oldest, f), q.freed[1:], q.bytes-f.SizeAt(c.job.Rank)
		err = errors.Join(err, c.unlist(f.Memory))
	}
	if err = errors.Join(err, c.awaitSweeps(ctx)); err != nil {
		q.freed = append(q.freed, oldest...) // for Close
		return err
	}
	for _, f := range oldest {
		err = errors.Join(err, f.giveBack())
	}
	return err
}

func (c *Checker) quarantine(ofJob bool) *quarantine {
	if ofJob {
		return &c.ofJob
	}
	return &c.ofTeams
}

func (c *Checker) unlist(m Memory) (err error) {
	for _, slot := range c.slots[m] {
		err = errors.Join(err, c.stamp(slot, 0))
	}
	c.spare = append(c.spare, c.slots[m]...)
	delete(c.slots, m)
	return err
}

// awaitSweeps returns at a moment when no sweep is running. A sweep waits for no other kernel.
func (c *Checker) awaitSweeps(ctx context.Context) error {
	for running := make([]uint64, 1); ; time.Sleep(100 * time.Microsecond) {
		if err := c.checks.Read(int(unsafe.Offsetof(layout.Checks{}.Sweeps)), layout.Bytes(running...)); err != nil || running[0] == 0 {
			return err
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
}

// Keeps reports whether a window is small enough for a quarantine.
func (c *Checker) Keeps(m Memory) bool { return m.SizeAt(c.job.Rank) <= maxFreedBytes }

// Keep follows Unwatch, once no member uses the window. It watches this rank's part until it calls giveBack.
func (c *Checker) Keep(m Memory, ofJob bool, giveBack func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	q, size := c.quarantine(ofJob), m.SizeAt(c.job.Rank)
	q.freed, q.bytes = append(q.freed, freedWindow{m, giveBack}), q.bytes+size
	if err := c.job.Device.Fill(m.PartPtr(c.job.Rank), layout.GapFill, size); err != nil {
		return err
	}
	return c.list(m, c.job.Rank, layout.PartFreed)
}
