package device_test

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/device"
)

func TestCloseTakesEverythingWithIt(t *testing.T) {
	everywhere(t, func(r *rig) {
		survivor := must(r.open().Alloc(1))(r)
		k, b, event := r.kernel("nothing"), r.alloc(1), must(r.dev.NewEvent())(r)
		graph := must(r.stream.Capture(func() error { return r.stream.Launch(k, 1, 1) }))(r)
		r.ok(r.dev.Close())

		r.is(b.Fill(1), device.ErrClosed)
		r.is(r.dev.Fill(b.Ptr(), 1, 1), device.ErrClosed)
		r.is(r.stream.Launch(k, 1, 1), device.ErrClosed)
		r.is(r.stream.Sync(r.ctx), device.ErrClosed)
		r.is(event.Sync(r.ctx), device.ErrClosed)
		_, err := r.dev.Alloc(1)
		r.is(err, device.ErrClosed)
		_, err = r.module.Kernel("nothing")
		r.is(err, device.ErrClosed)
		r.ok(errors.Join(b.Free(), event.Close(), graph.Close(), r.module.Close(), r.stream.Close(), r.dev.Close()))
		r.ok(survivor.Fill(1))
	})
}

func TestFreeLetsQueuedKernelsFinish(t *testing.T) {
	everywhere(t, func(r *rig) {
		add, freed, kept := r.kernel("add"), r.alloc(4), r.alloc(4)
		release := r.hold(1, 1)
		r.ok(r.stream.Launch(add, 1, 1, freed, uint32(1)))
		r.ok(r.stream.Launch(add, 1, 1, kept, uint32(1)))
		release()
		r.ok(errors.Join(freed.Free(), r.module.Close()))
		assert.Equal(r, []uint32{1}, result[uint32](r, kept))
		r.is(r.stream.Launch(add, 1, 1, kept, uint32(1)), device.ErrClosed)
	})
}

func TestCloseWhileInUse(t *testing.T) {
	everywhere(t, func(r *rig) {
		k := r.kernel("store_seven")
		var group errgroup.Group
		for range 4 {
			group.Go(func() error {
				for {
					b, err := r.dev.Alloc(4)
					if err == nil {
						err = errors.Join(b.Fill(1), r.stream.Launch(k, 1, 1, b), r.stream.Sync(r.ctx), b.Free())
					}
					if err != nil {
						return err
					}
				}
			})
		}
		time.Sleep(20 * time.Millisecond)
		r.ok(r.dev.Close())
		r.is(group.Wait(), device.ErrClosed)
	})
}

func TestTheHostLeavesNothingBehind(t *testing.T) {
	held := func() (descriptors, libraries int) {
		maps := string(must(os.ReadFile("/proc/self/maps"))(t))
		return len(must(os.ReadDir("/proc/self/fd"))(t)), strings.Count(maps, "multipeer-kernels")
	}
	r := onHost(t)
	assert.Eventually(t, func() bool { _, n := held(); return n == 0 }, time.Minute, time.Millisecond)
	other := onHost(t)
	words := other.alloc(8)
	descriptors, _ := held()

	// On the host Close does not wait: the kernel keeps its code and memory for as long as it runs.
	r.ok(r.stream.Launch(r.kernel("hold"), 1, 2, words.Ptr()))
	r.ok(r.stream.Launch(r.kernel("add"), 1, 1, r.alloc(4), uint32(1)))
	r.ok(r.dev.Close())
	_, libraries := held()
	assert.Positive(t, libraries)

	r.ok(words.Write(4, []byte{1}))
	assert.Eventually(t, func() bool { d, n := held(); return d <= descriptors && n == 0 }, time.Minute, time.Millisecond)
}
