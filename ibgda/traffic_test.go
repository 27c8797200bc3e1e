package ibgda_test

import (
	"context"
	"encoding/binary"
	"runtime/debug"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/ibgda"
	"github.com/multipeer/multipeer/internal/cuda"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/internal/stubnic"
	"github.com/multipeer/multipeer/internal/subtransport/linktest"
	"github.com/multipeer/multipeer/internal/sysfs"
	"github.com/multipeer/multipeer/topology"
)

var (
	addOne = queue.Request{Op: queue.FetchAdd, Length: 8, Operand: 1}
	put    = queue.Request{Op: queue.Write, Local: 8, Remote: 8, Length: 10_000}
)

func TestFullRingsPastTheIndexWrap(t *testing.T) {
	eachKind(t, func(g *rig) {
		g.ranks[0].options.Doorbell = ibgda.DoorbellCPU
		k := g.kernel()
		first, rounds := binary.NativeEndian.Uint64(k.remote.bytes), 1<<16/int(k.Depth)+2
		for range rounds {
			last := k.start(slices.Repeat([]queue.Request{addOne}, int(k.Depth))...)
			k.finish(last, 0)
		}
		require.NoError(g, g.ranks[0].link.Drain(g.ctx))
		assert.EqualValues(g, rounds*int(k.Depth), binary.NativeEndian.Uint64(k.remote.bytes)-first)
	})
}

func TestDrainWaitsForTheNICAndConsumesNothing(t *testing.T) {
	eachKind(t, func(g *rig) {
		k, r := g.kernel(), g.ranks[0]
		require.NoError(g, r.link.Drain(g.ctx), "of an unused link")
		for range k.CompletionDepth + 1 { // into the second lap, whose owner bit differs
			k.do(addOne)
		}
		r.nics.Give(stubnic.All, stubnic.Stalled)
		first, second := k.start(addOne), k.start(put)
		soon, cancel := context.WithTimeout(g.ctx, 20*time.Millisecond)
		defer cancel()
		require.ErrorIs(g, r.link.Drain(soon), context.DeadlineExceeded)

		r.nics.Heal(stubnic.All, stubnic.Stalled)
		require.NoError(g, r.link.Drain(g.ctx))
		assert.Equal(g, k.local.bytes[8:10_008], k.remote.bytes[8:10_008])
		k.finish(first, 0)
		k.finish(second, 0)
	})
}

func TestAFailedRequestFailsItsQueue(t *testing.T) {
	for name, c := range map[string]struct {
		why   queue.Syndrome
		spoil func(*kernel, *queue.Request)
	}{
		"past the peer's window": {queue.RemoteAccess, func(_ *kernel, r *queue.Request) { r.Remote = windowBytes - 1 }},
		"past the own window":    {queue.LocalProtection, func(_ *kernel, r *queue.Request) { r.Local = windowBytes - 1 }},
		"deregistered":           {queue.RemoteAccess, func(k *kernel, _ *queue.Request) { require.NoError(k.g, k.remote.registration.Close()) }},
		"peer gone":              {queue.NoAnswer, func(k *kernel, _ *queue.Request) { require.NoError(k.g, k.g.ranks[1].link.Close()) }},
	} {
		t.Run(name, func(t *testing.T) {
			eachKind(t, func(g *rig) {
				k, bad := g.kernel(), put
				before := slices.Clone(k.remote.bytes)
				c.spoil(k, &bad)
				k.finish(k.start(bad), c.why)
				k.finish(k.start(addOne), queue.Flushed)
				require.ErrorContains(g, g.ranks[0].link.Drain(g.ctx), "has failed")
				assert.True(g, slices.Equal(before, k.remote.bytes))
				if g.kind == topology.Verbs {
					require.Len(g, g.ranks[0].failures, 1)
					assert.ErrorContains(g, <-g.ranks[0].failures, "a request through mlx5_0 failed")
				}
			})
		})
	}
}

func TestTheProxyReportsWhatItCannotPost(t *testing.T) {
	for cause, spoil := range map[string]func(*kernel){
		"ibv_post_send":  func(k *kernel) { k.g.ranks[0].nics.Fail("ibv_post_send", 1, syscall.EIO); k.start(put) },
		"ibv_poll_cq":    func(k *kernel) { k.g.ranks[0].nics.Fail("ibv_poll_cq", 1, syscall.EIO); k.start(put) },
		"unknown opcode": func(k *kernel) { k.start(queue.Request{Op: 0x7f, Length: 8}) },
	} {
		t.Run(cause, func(t *testing.T) {
			k := newRig(t, topology.Verbs, sysfs.InfiniBand).kernel()
			k.do(addOne)
			spoil(k)
			k.finish(1, queue.BadRequest)
			assert.ErrorContains(t, <-k.g.ranks[0].failures, cause)
		})
	}
}

// Each request then takes three posts, so the queue pair is full long before the ring is empty.
func TestTheProxySplitsWhatTheNICCannotCarry(t *testing.T) {
	g := newRig(t, topology.Verbs, sysfs.InfiniBand)
	g.ranks[0].nics.Give(stubnic.All, stubnic.ShortMessages)
	k := g.kernel()
	k.exercise()
	before := g.ranks[0].nics.Sent("mlx5_0")
	k.do(slices.Repeat([]queue.Request{put}, int(k.Depth))...)
	assert.Equal(t, 3*int(k.Depth), g.ranks[0].nics.Sent("mlx5_0")-before)
}

func TestTheProxyFlushesForGPUsThatReorder(t *testing.T) {
	reordering := func(t *testing.T) *rig {
		g := newRig(t, topology.Verbs, sysfs.InfiniBand)
		g.ranks[1].driver.ReorderWrites()
		g.ranks[1].nics.Give(stubnic.All, stubnic.ReorderingGPU)
		return g
	}
	flushes := func(r *rank) int {
		return len(slices.DeleteFunc(r.driver.Calls(), func(call string) bool { return call != "cuFlushGPUDirectRDMAWrites" }))
	}
	t.Run("before flags and after reads", func(t *testing.T) {
		g := reordering(t)
		require.NoError(t, g.connect())
		g.verify()
		assert.Equal(t, g.ranks[1].nics.Sent("mlx5_0")+4, g.ranks[0].nics.Sent("mlx5_0"), "one more read on each queue")
		assert.Equal(t, 1+4, flushes(g.ranks[1]), "one to try it, and one on each queue")
		assert.Zero(t, flushes(g.ranks[0]))
	})
	t.Run("or refuses", func(t *testing.T) {
		g := reordering(t)
		g.ranks[1].driver.Fail("cuFlushGPUDirectRDMAWrites", 0, cuda.ErrNotSupported)
		require.ErrorContains(t, g.connect(), "nor can flush them")
	})
}

// The other tests prove something only if the stand-in objects to such kernels.
func TestTheStandInRejectsBadKernels(t *testing.T) {
	spoiled := func(spoil func(block *[queue.BlockBytes]byte)) func(*kernel) {
		return func(k *kernel) {
			request := k.aim(put)
			request.Index = 1
			block := linktest.Encode(request, k.Number)
			spoil(&block)
			k.ring(k.PostBlock(block), put.Op)
		}
	}
	for rule, misbehave := range map[string]func(*kernel){
		"before its record":     func(k *kernel) { k.ring(1, put.Op); k.Post(k.aim(put)) },
		"not in its slot":       spoiled(func(b *[queue.BlockBytes]byte) { b[2]++ }),
		"another queue pair":    spoiled(func(b *[queue.BlockBytes]byte) { b[6]++ }),
		"miscounts":             spoiled(func(b *[queue.BlockBytes]byte) { b[7]++ }),
		"empty data segment":    spoiled(func(b *[queue.BlockBytes]byte) { clear(b[32:36]) }),
		"may overtake its data": func(k *kernel) { k.g.ranks[1].nics.Give(stubnic.All, stubnic.ReorderingGPU); k.do(put, addOne) },
	} {
		t.Run(rule, func(t *testing.T) {
			k := newRig(t, topology.IBGDA, sysfs.InfiniBand).kernel()
			k.do(addOne)
			misbehave(k)
			nics := k.g.ranks[0].nics
			require.Eventually(t, func() bool { return len(nics.Broken()) > 0 }, time.Minute, time.Millisecond)
			assert.Contains(t, nics.Broken()[0], rule)
		})
	}
}

func TestTheProxyDoesNotAllocate(t *testing.T) {
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("under the race detector, pools forget some of what they get")
	}
	k := newRig(t, topology.Verbs, sysfs.InfiniBand).kernel()
	request := k.aim(addOne)
	request.Signalled = true
	// AllocsPerRun counts for all goroutines.
	assert.Zero(t, testing.AllocsPerRun(200, func() {
		k.Post(request)
		_, _, _ = k.Await(k.g.ctx)
	}))
}
