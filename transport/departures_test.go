package transport_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/transport"
)

// afterOthersClose runs body on rank 0, once ranks 1 and 2 have each taken its put and closed. Rank 3 stays.
func afterOthersClose(t *testing.T, setUp, body func(*callRig)) {
	ranktest.Run(t, ranktest.Job{Ranks: 4}, func(r *ranktest.Rank) {
		g := newCallRig(r, 64)
		setUp(g)
		for _, peer := range []int{1, 2} {
			r.Barrier()
			switch r.Rank {
			case 0:
				g.do(transport.Put{Peer: peer, Dst: g.dst, Src: g.src, Bytes: 64}, transport.Signal{Peer: peer, Value: 1})
			case peer:
				g.do(transport.Wait{Peer: 0, Value: 1})
				g.tr.SetCloseTimeout(2 * time.Second) // it waits half of that for the others, if it has a registered buffer
				_ = g.tr.Close()                      // on a busy machine the release can outlast that, and still goes on
			}
		}
		r.Barrier()
		if r.Rank == 0 {
			body(g)
		}
		r.Barrier()
	})
}

func TestAFlushFailsAfterAPutToAClosedRank(t *testing.T) {
	for _, last := range []transport.Call{transport.Flush{}, transport.Barrier{}} {
		afterOthersClose(t, func(*callRig) {}, func(g *callRig) {
			alone := g.subset(0)
			g.do(transport.Put{Peer: 3, Dst: g.dst, Src: g.src, Bytes: 64}, transport.Signal{Peer: 2, Value: 2},
				transport.Get{Peer: 2, Dst: g.dst, Src: g.src, Bytes: 64})
			require.NoError(g, alone.Do(g.Ctx, last), "all puts have arrived")
			require.Equal(g, dataOf(2, 64), read[byte](g.Rank, g.tr, uint64(g.dst.Ptr()), 64))

			g.do(transport.Put{Peer: 2, Channel: 5, Dst: g.dst, Src: g.src, Bytes: 64})
			require.Regexp(g, "^rank 2.*: closed its transport too early: on rank 0 .* after a put on channel 5 to rank 2", alone.Do(g.Ctx, last))
		})
	}
}

func TestAKernelsFlushFailsOnlyTowardTheClosedRank(t *testing.T) {
	const source = `#include <multipeer/device.cuh>
		using namespace multipeer;
		extern "C" __global__ void put_and_flush(Handle strict, Window w, Code* codes) {
			const Handle h = strict.lenient();
			const auto block = this_block();
			codes[0] = h.peer(1).channel(0).put(block, w, 0, w, 0, 8).code();
			codes[1] = h.peer(2).flush(block).code();
			codes[2] = h.peer(1).flush(block).code();
			codes[3] = h.flush(block).code();

			const Target closed(h, 2, w), open(h, 3, w);
			char* own = w.data();
			const auto flushed = [&](Status put) { return put ? h.flush(block).code() : Code::bad_argument; };
			codes[4] = flushed(closed.put_value(0, 1));
			codes[5] = flushed(closed.put(block, 0, own, 8));
			codes[6] = flushed(closed.put_strided(block, 0, 2, own, 1, 8));
			codes[7] = flushed(closed.put_signal(block, 8, own, 8, Flag::add(0)));
			codes[8] = flushed(closed.get(block, own, 0, 8));
			codes[9] = flushed(open.put_value(0, 1));
		}`
	afterOthersClose(t, func(*callRig) {}, func(g *callRig) {
		module, err := g.tr.Device().Compile(g.Ctx, device.Source{Text: source})
		require.NoError(g, err)
		kernel, err := module.Kernel("put_and_flush")
		require.NoError(g, err)
		require.NoError(g, g.stream.Launch(kernel, 1, 64, g.world, g.src, g.dst.Ptr()))
		require.NoError(g, g.stream.Sync(g.Ctx))
		const ok, lost = devicehandle.OK, devicehandle.Unconnected
		require.Equal(g, []devicehandle.Status{ok, ok, lost, ok, lost, lost, lost, lost, ok, ok},
			read[devicehandle.Status](g.Rank, g.tr, uint64(g.dst.Ptr()), 10))
	})
}

func TestAClosedRanksRegisteredBufferIsOutOfReach(t *testing.T) {
	var windows [4]*transport.Window
	afterOthersClose(t, func(g *callRig) { windows[g.Rank.Rank], _ = g.register(64) }, func(g *callRig) {
		g.do(transport.Put{Peer: 3, Dst: windows[0], Src: g.src, Bytes: 64}, transport.Flush{})
		err := g.world.Do(g.Ctx, transport.Get{Peer: 1, Dst: g.src, Src: windows[0], Bytes: 64})
		require.ErrorContains(g, err, "registered buffer of rank 1, which has closed its transport")
		require.Equal(g, dataOf(0, 64), read[byte](g.Rank, g.tr, uint64(g.src.Ptr()), 64))
	})
}
