package queue_test

import (
	"encoding/hex"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/internal/testkit/linktest"
)

const depth = layout.MinQueueDepth

func openHost(tb testing.TB) *device.Device {
	tb.Helper()
	dev, err := device.Open(device.Options{Kind: device.Host})
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, dev.Close()) })
	return dev
}

// newRing returns the second of two rings, and what a kernel finds of it in a peer's state.
func newRing(tb testing.TB) (*queue.Ring, *linktest.Poster) {
	tb.Helper()
	dev := openHost(tb)
	rings, err := queue.NewRings(dev, 2, depth)
	require.NoError(tb, err)
	memory, err := queue.NewMemory(dev, layout.DefaultShape(), queue.Pinned, 2)
	require.NoError(tb, err)
	want := layout.Region{Remote: 0x1000, Keys: [layout.MaxRails]layout.Keys{{Local: 1, Remote: 2}}}
	require.NoError(tb, memory.Describe(want, rings.Queues()))
	region, posters := linktest.Posters(memory)
	require.Equal(tb, want, region)
	return rings.All[1], posters[1]
}

func requests() *rapid.Generator[queue.Request] {
	return rapid.Custom(func(t *rapid.T) queue.Request {
		r := queue.Request{
			Op:        rapid.SampledFrom([]queue.Op{queue.Write, queue.Read, queue.FetchAdd, queue.CompareSwap}).Draw(t, "op"),
			Signalled: rapid.Bool().Draw(t, "signalled"), Fenced: rapid.Bool().Draw(t, "fenced"),
			Remote: rapid.Uint64().Draw(t, "remote"), RemoteKey: rapid.Uint32().Draw(t, "remote key"),
		}
		if r.Inline = r.Op == queue.Write && rapid.Bool().Draw(t, "inline"); r.Inline {
			r.Length = uint32(copy(r.Data[:], rapid.SliceOfN(rapid.Byte(), 1, queue.MaxInline).Draw(t, "data")))
			return r
		}
		r.Local, r.LocalKey = rapid.Uint64().Draw(t, "local"), rapid.Uint32().Draw(t, "local key")
		r.Length = rapid.Uint32Range(1, layout.MaxRequestBytes).Draw(t, "length")
		if r.Op == queue.FetchAdd || r.Op == queue.CompareSwap {
			r.Length, r.Remote = 8, r.Remote&^7
			r.Operand, r.Compare = rapid.Uint64().Draw(t, "operand"), rapid.Uint64().Draw(t, "compare")
		}
		return r
	})
}

func TestRequestsComeOutAsTheyWentIn(t *testing.T) {
	ring, poster := newRing(t)
	rapid.Check(t, func(t *rapid.T) {
		batch := rapid.SliceOfN(requests(), 0, depth).Draw(t, "batch")
		for i := range batch {
			batch[i].Index = poster.Post(batch[i])
		}
		var got queue.Request
		for i, want := range batch {
			require.Equal(t, len(batch)-i, ring.Pending())
			ready, err := ring.Next(&got)
			require.NoError(t, err)
			require.True(t, ready)
			require.Equal(t, want, got)
		}
		ready, _ := ring.Next(&got)
		require.False(t, ready)
	})
}

// The bytes are what infiniband/mlx5dv.h makes of this write, but for its index and queue number.
func TestAWriteInTheVendorsBytes(t *testing.T) {
	ring, poster := newRing(t)
	text := "00000008 00000003 00000008 00000000 11223344 55667788 99aabbcc 00000000 00001000 01020304 00007f00 00001000"
	var block [queue.BlockBytes]byte
	_, err := hex.Decode(block[:], []byte(strings.ReplaceAll(text, " ", "")))
	require.NoError(t, err)
	block[4], block[5], block[6] = byte(poster.Number>>16), byte(poster.Number>>8), byte(poster.Number)
	poster.PostBlock(block)

	var got queue.Request
	_, err = ring.Next(&got)
	require.NoError(t, err)
	assert.Equal(t, queue.Request{
		Op: queue.Write, Signalled: true, Length: 4096,
		Remote: 0x1122334455667788, RemoteKey: 0x99aabbcc, Local: 0x7f0000001000, LocalKey: 0x01020304,
	}, got)
}

func TestMalformedRequestsAreRefused(t *testing.T) {
	write := queue.Request{Op: queue.Write, Length: 1}
	for want, test := range map[string]struct {
		queue.Request
		spoil int // a byte to change, unless 0
	}{
		"is marked as request 1 ":   {write, 2},
		"is marked as request 0 of": {write, 4},
		"counts 2 segments":         {write, 7},
		"unknown opcode 0x9":        {write, 3},
		"moves 0 bytes":             {Request: queue.Request{Op: queue.Read}},
		"moves 1073741825 bytes":    {Request: queue.Request{Op: queue.Write, Length: layout.MaxRequestBytes + 1}},
		"moves 2147483652 bytes":    {Request: queue.Request{Op: queue.Read, Inline: true, Length: 4}},
		"has 0 inline bytes":        {Request: queue.Request{Op: queue.Write, Inline: true}},
		"has 29 inline bytes":       {Request: queue.Request{Op: queue.Write, Inline: true, Length: 29}},
		"unknown opcode 0xf3":       {Request: queue.Request{Op: queue.And, Length: 8}},
		"atomic on 4 bytes":         {Request: queue.Request{Op: queue.FetchAdd, Length: 4}},
		"atomic on 8 bytes at 0x4":  {Request: queue.Request{Op: queue.CompareSwap, Length: 8, Remote: 4}},
	} {
		ring, poster := newRing(t)
		block := linktest.Encode(test.Request, poster.Number)
		if test.spoil != 0 {
			block[test.spoil] ^= 1
		}
		poster.PostBlock(block)
		ready, err := ring.Next(new(queue.Request))
		assert.True(t, ready)
		assert.ErrorContains(t, err, want)
	}
}

// What the decoder accepts is a request that a kernel could have made.
func FuzzNext(f *testing.F) {
	ring, poster := newRing(f)
	for _, r := range []queue.Request{{Op: queue.Read, Length: 9}, {Op: queue.Write, Inline: true, Length: 13}, {Op: queue.FetchAdd, Length: 8}} {
		block := linktest.Encode(r, 0)
		f.Add(block[:])
	}
	index := uint16(0)
	f.Fuzz(func(t *testing.T, raw []byte) {
		var block [queue.BlockBytes]byte
		copy(block[:], raw)
		own := linktest.Encode(queue.Request{Index: index}, poster.Number)
		copy(block[:3], own[:])
		copy(block[4:7], own[4:])
		index = poster.PostBlock(block) + 1
		var first, second queue.Request
		if _, err := ring.Next(&first); err != nil {
			return
		}
		first.Index = poster.Post(first)
		index++
		_, err := ring.Next(&second)
		require.NoError(t, err)
		require.Equal(t, first, second)
	})
}

func TestIndicesWrapAndNothingIsAllocated(t *testing.T) {
	ring, poster := newRing(t)
	ctx := t.Context()
	var got queue.Request
	wrong := 0
	allocations := testing.AllocsPerRun(1<<16+3*depth, func() {
		posted := poster.Post(queue.Request{Op: queue.Write, Inline: true, Length: 8, Signalled: true})
		ready, badRequest := ring.Next(&got)
		ring.Complete(got.Index)
		if index, why, err := poster.Await(ctx); !ready || badRequest != nil || index != posted || why != 0 || err != nil {
			wrong++
		}
	})
	assert.Zero(t, wrong)
	assert.Zero(t, allocations)
}

func TestAFailureFlushesWhatFollows(t *testing.T) {
	ring, poster := newRing(t)
	for range depth {
		poster.Post(queue.Request{Op: queue.Read, Length: 1})
	}
	var first queue.Request
	_, err := ring.Next(&first)
	require.NoError(t, err)
	ring.Fail(first.Index, queue.RemoteAccess)
	ring.Flush()
	assert.Zero(t, ring.Pending())
	for want := range uint16(depth) {
		index, why, err := poster.Await(t.Context())
		require.NoError(t, err)
		assert.Equal(t, []any{want, []queue.Syndrome{queue.RemoteAccess, queue.Flushed}[min(want, 1)]}, []any{index, why})
	}
}

func TestDepthsThatNoQueueCanHave(t *testing.T) {
	for _, depth := range []int{0, 8, 48, 1 << 16} {
		_, err := queue.NewRings(openHost(t), 1, depth)
		assert.ErrorContains(t, err, "a power of two from 16 to 32768")
	}
}

func TestPacerSpinsOnlyAfterWork(t *testing.T) {
	patient := queue.NewPacer(time.Hour)
	assert.Equal(t, 10*time.Millisecond, patient.Idle(), "before any work")
	patient.Worked()
	for start := time.Now(); time.Since(start) < time.Millisecond; {
		require.Zero(t, patient.Idle())
	}

	brief := queue.NewPacer(time.Millisecond)
	brief.Worked()
	for sleep := time.Duration(0); sleep < 10*time.Millisecond; brief.Pause() {
		next := brief.Idle()
		require.GreaterOrEqual(t, next, sleep, "sleeps only grow")
		sleep = next
	}
	brief.Worked()
	assert.Zero(t, brief.Idle())
}

func TestRouseEndsASleepAndMakesAPacerSpin(t *testing.T) {
	pacer, woken := queue.NewPacer(time.Hour), make(chan struct{}, 1)
	wake := func() { woken <- struct{}{} }
	require.Positive(t, pacer.Idle())
	pacer.Sleep(time.Hour, func(time.Duration) { queue.Rouse() }, wake)
	require.Len(t, woken, 1)
	pacer.Sleep(time.Hour, func(time.Duration) { t.Error("it slept through an earlier Rouse") }, wake)
	assert.Zero(t, pacer.Idle())
	assert.Zero(t, pacer.Idle())
}
