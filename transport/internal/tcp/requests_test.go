package tcp

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/internal/testkit/devicetest"
	"github.com/multipeer/multipeer/socket"
)

// eachSetup runs a test on every device, with and without threads. A short run has threads on every other device.
func eachSetup(t *testing.T, windowBytes int, test func(*testing.T, setup)) {
	devices := 0
	devicetest.Each(t, func(t *testing.T, open func() *device.Device) {
		dev, counts := open(), []int{2, socket.NoThreads}
		if testing.Short() {
			counts = counts[devices%2:][:1]
		}
		devices++
		for _, threads := range counts {
			t.Run(fmt.Sprint("threads=", threads), func(t *testing.T) {
				test(t, setup{Options: socket.Options{Threads: threads, ChunkBytes: minChunk}, dev: dev, windowBytes: windowBytes})
			})
		}
	})
}

func noise(seed byte, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

// On a GPU the blocks share slots of the staging, and calls of the driver.
func TestScatteredBlocksGoThereAndBack(t *testing.T) {
	const block, blocks = 26 << 10, 60
	eachSetup(t, 2*blocks*block, func(t *testing.T, s setup) {
		a, b := s.pair(t)
		mine, theirs := noise(1, s.windowBytes), noise(2, s.windowBytes)
		require.NoError(t, a.window.Write(0, mine))
		require.NoError(t, b.window.Write(0, theirs))
		var writes, reads []queue.Request
		for i, to := range rand.New(rand.NewPCG(3, 4)).Perm(blocks) {
			writes = append(writes, a.request(queue.Write, i*block, to*block, block))
			reads = append(reads, a.request(queue.Read, (blocks+i)*block, to*block, block))
			copy(theirs[to*block:], mine[i*block:][:block])
		}
		copy(mine[blocks*block:], mine[:blocks*block])
		a.run(slices.Concat(writes, reads)...)
		assert.True(t, bytes.Equal(theirs, b.contents()), "there")
		assert.True(t, bytes.Equal(mine, a.contents()), "back")
	})
}

func TestNeighbouringPutsTravelAsOne(t *testing.T) {
	const puts, size, gapAt = 900, 27, 800
	eachSetup(t, 32<<10, func(t *testing.T, s setup) {
		a, b := s.pair(t)
		data, want := noise(1, s.windowBytes), make([]byte, s.windowBytes)
		var requests []queue.Request
		for i := range puts {
			at := i*size + i/gapAt
			r := a.request(queue.Write, 0, at, size)
			r.Inline, r.Loose = true, true
			copy(want[at:], r.Data[:copy(r.Data[:size], data[at:])])
			requests = append(requests, r)
		}
		a.network.proxy.do(func() { a.post(0, append(requests, a.inboxRequest(queue.Read, 0))...) })
		require.Zero(t, a.await(0))
		assert.Equal(t, want, b.contents())
		b.network.proxy.do(func() { assert.EqualValues(t, 3, b.session().landed, "a run ends at its longest, and at the gap") })
	})
}

// A script is random requests of one queue, and their effect on copies of the two windows. It keeps to three
// areas of its own: sources and results here, and targets there.
type script struct {
	*end
	random           *rand.Rand
	mine, theirs     []byte
	sources, results int
	targets          int
}

const areaBytes = 300 << 10

func (s *script) next() queue.Request {
	sizes := []int{4, 8, 1 + s.random.IntN(queue.MaxInline), 1 + s.random.IntN(2*minInline), minInline, minInline + 1, minChunk, 1 + s.random.IntN(areaBytes)}
	size := sizes[s.random.IntN(len(sizes))]
	op := []queue.Op{queue.Write, queue.Write, queue.Write, queue.Read, queue.FetchAdd, queue.FetchAdd}[s.random.IntN(6)]
	if op == queue.FetchAdd {
		op = []queue.Op{queue.FetchAdd, queue.CompareSwap, queue.And, queue.Or, queue.Xor, queue.Swap}[s.random.IntN(6)]
		size = 4 << s.random.IntN(2)
	}
	offset := func() int {
		if size == 4 || size == wordBytes {
			return s.random.IntN(16) * size
		}
		return s.random.IntN(areaBytes - size + 1)
	}
	local, remote := s.results+offset(), s.targets+offset()
	if op == queue.Write {
		local = s.sources + offset()
	}
	r := s.request(op, local, remote, size)
	s.model(&r, s.mine[local:local+size], s.theirs[remote:remote+size])
	return r
}

func (s *script) model(r *queue.Request, local, remote []byte) {
	if r.Op == queue.Write {
		r.Inline = len(local) <= queue.MaxInline && s.random.IntN(2) == 0
		copy(r.Data[:], local)
		copy(remote, local)
		return
	}
	if copy(local, remote); r.Op == queue.Read {
		return
	}
	old := wordOf(remote)
	r.Operand, r.Compare = s.random.Uint64()>>(64-8*len(remote)), old^s.random.Uint64N(2)
	results := map[queue.Op]uint64{queue.FetchAdd: old + r.Operand, queue.And: old & r.Operand, queue.Or: old | r.Operand, queue.Xor: old ^ r.Operand}
	if result, ok := results[r.Op]; ok {
		copy(remote, layout.Bytes(result))
	} else if r.Op == queue.Swap || r.Compare == old {
		copy(remote, layout.Bytes(r.Operand))
	}
}

func (s *script) play(q, rounds int) {
	for range rounds {
		var requests []queue.Request
		for reading := false; len(requests) < 40; {
			r := s.next()
			if r.Fenced = reading && r.Op != queue.Read; r.Fenced || r.Op == queue.Read {
				reading = r.Op == queue.Read
			}
			requests = append(requests, r)
		}
		assert.Zero(s, s.try(q, requests...), s.reported())
	}
	assert.NoError(s, s.drain(s.ctx))
}

func TestRequestsTakeEffectInOrder(t *testing.T) {
	eachSetup(t, 3*testQueues*areaBytes, func(t *testing.T, s setup) {
		a, b := s.pair(t)
		ends, want := []*end{a, b}, [][]byte{noise(0, s.windowBytes), noise(1, s.windowBytes)}
		for i, e := range ends {
			require.NoError(t, e.window.Write(0, want[i]))
		}
		var playing sync.WaitGroup
		for i, e := range ends {
			for q := range testQueues {
				at := 3 * q * areaBytes
				script := script{e, rand.New(rand.NewPCG(uint64(i), uint64(q))), want[i], want[1-i], at, at + areaBytes, at + 2*areaBytes}
				playing.Go(func() { script.play(q, 4) })
			}
		}
		playing.Wait()
		for i, e := range ends {
			assert.True(t, bytes.Equal(want[i], e.contents()), "the window of rank %d", i)
			assert.Empty(t, e.reported())
		}
	})
}

// The transfers are longer than the staging, and than maxPieces pieces.
func TestLongTransfersBothWaysAtOnce(t *testing.T) {
	const size = (maxPieces + 10) * minChunk
	eachSetup(t, 3*size, func(t *testing.T, s setup) {
		a, b := s.pair(t)
		data := [][]byte{noise(0, size), noise(1, size)}
		for i, e := range []*end{a, b} {
			require.NoError(t, e.window.Write(0, data[i]))
		}
		for _, e := range []*end{a, b} {
			e.post(0, e.request(queue.Write, 0, size, size), e.signal(1, 1))
			e.post(1, e.request(queue.Read, 2*size, 0, size))
		}
		for i, e := range []*end{a, b} {
			require.Zero(t, e.await(1))
			e.eventually(func() bool { return wordIn(e.inbox(), 1).Load() == 1 })
			got := e.contents()
			assert.True(t, bytes.Equal(data[1-i], got[size:2*size]), "what was written")
			assert.True(t, bytes.Equal(data[1-i], got[2*size:]), "what was read")
		}
	})
}

func TestSignalWaitsForItsOwnQueuesDataOnly(t *testing.T) {
	eachSetup(t, minChunk, func(t *testing.T, s setup) {
		a, b := s.pair(t)
		p, data := a.scriptedPeer(), noise(0, minChunk)
		p.send(headerOf(0, a.request(queue.Write, 0, 0, len(data))), data)
		p.sendSignal(0, 1, 1)
		p.sendSignal(1, 2, 1)
		b.eventually(func() bool { return wordIn(b.inbox(), 2).Load() == 1 })
		p.sendSignal(1, 2, 2) // a later pass
		b.eventually(func() bool { return wordIn(b.inbox(), 2).Load() == 2 })
		require.Zero(t, wordIn(b.inbox(), 1).Load())

		p.pump(func() bool { return wordIn(b.inbox(), 1).Load() == 1 })
		assert.True(t, bytes.Equal(data, b.contents()))
	})
}

func TestOnePassGivesEveryFlowAChunk(t *testing.T) {
	const flows = 4
	s := setup{Options: socket.Options{Flows: flows, ChunkBytes: minChunk}, dev: devicetest.Host(t), windowBytes: flows * minChunk}
	a, _ := s.pair(t)
	require.Zero(t, a.try(0, a.signal(1, 1))) // opens the sockets
	var unsent int
	a.network.proxy.do(func() {
		a.post(0, a.request(queue.Write, 0, 0, s.windowBytes))
		a.network.takeRequests()
		a.session().serve()
		pipeline := &a.session().queues[0].requests
		unsent = pipeline.tail - pipeline.sending
	})
	assert.Zero(t, unsent)
	assert.Zero(t, a.await(0))
}

func TestAtomicsOfAllLinksAreAtomic(t *testing.T) {
	const adds = 50
	eachSetup(t, (1+testQueues*adds)*wordBytes, func(t *testing.T, s setup) {
		target := s.start(t, 1)
		below, _ := join(s.start(t, 0), target)
		_, above := join(target, s.start(t, 2))
		ends := []*end{below, above, target.reach(target)}
		for q := range testQueues {
			for _, e := range ends {
				var requests []queue.Request
				for i := range adds {
					r := e.request(queue.FetchAdd, (1+q*adds+i)*wordBytes, 0, wordBytes)
					r.Operand = 1
					requests = append(requests, r)
				}
				e.post(q, requests...)
			}
		}
		var olds []uint64
		for _, e := range ends {
			for q := range testQueues {
				require.Zero(t, e.await(q))
			}
			for word := range slices.Chunk(e.contents()[wordBytes:], wordBytes) {
				olds = append(olds, wordOf(word))
			}
		}
		slices.Sort(olds)
		for i, old := range olds {
			require.Equal(t, uint64(i), old)
		}
		assert.Equal(t, []int{0, 1, 2}, target.sub.Peers())
	})
}

func TestBadLocalRequestFailsItsQueue(t *testing.T) {
	for name, c := range map[string]struct {
		spoil func(*queue.Request)
		why   queue.Syndrome
		text  string
	}{
		"opcode": {func(r *queue.Request) { r.Op = 0x0a }, queue.BadRequest, "unknown opcode"},
		"key":    {func(r *queue.Request) { r.LocalKey += 100 }, queue.LocalProtection, "not that of a live window"},
		"bounds": {func(r *queue.Request) { r.Local++ }, queue.LocalProtection, "64 bytes at offset 1 of a window of 64"},
	} {
		t.Run(name, func(t *testing.T) {
			a, _ := setup{dev: devicetest.Host(t), windowBytes: 64}.pair(t)
			r := a.request(queue.Write, 0, 0, 64)
			c.spoil(&r)
			assert.Equal(t, c.why, a.try(0, r, a.signal(1, 1)))
			assert.Equal(t, queue.Flushed, a.await(0))
			require.Len(t, a.reported(), 1)
			assert.Regexp(t, "^rank 1: .*"+c.text, a.reported()[0])
		})
	}
}

func TestNoAllocationInTheSteadyState(t *testing.T) {
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector makes system calls and calls into C allocate")
	}
	eachSetup(t, 4*minChunk, func(t *testing.T, s setup) {
		a, _ := s.pair(t)
		requests := []queue.Request{
			a.request(queue.Write, 0, 0, 2*minChunk), a.request(queue.Write, 0, 0, 100), a.signal(1, 1),
			a.request(queue.FetchAdd, 2*minChunk, 0, wordBytes), a.request(queue.Read, 3*minChunk, 0, minChunk),
		}
		// Buffers grow to the most that they have held, and the runtime allocates for itself now and then.
		const rounds = 50
		a.eventually(func() bool {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			for range rounds {
				if a.try(0, requests...) != 0 {
					t.Fatal(a.reported())
				}
			}
			runtime.ReadMemStats(&after)
			return after.Mallocs == before.Mallocs
		})
	})
}
