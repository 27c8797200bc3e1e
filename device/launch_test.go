package device_test

import (
	"slices"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"

	"github.com/multipeer/multipeer/device"
)

type mixed struct {
	Tag    int8
	Weight float64
	List   [4]uint32
}

type rawArg []byte

func (a rawArg) KernelArg() []byte { return a }

func TestArguments(t *testing.T) {
	everywhere(t, func(r *rig) {
		out := r.alloc(9 * 8)
		r.ok(r.stream.Launch(r.kernel("nothing"), 1, 1))
		r.ok(r.stream.Launch(r.kernel("echo"), 1, 1, out, int8(-1), 1<<40, int16(-3), float32(4), true,
			mixed{-5, 6, [4]uint32{3: 7}}, rawArg{8, 1, 0, 0}))
		assert.Equal(r, []int64{-1, 1 << 40, -3, 4, 1, -5, 6, 7, 264}, result[int64](r, out))
	})
}

func TestBadLaunches(t *testing.T) {
	everywhere(t, func(r *rig) {
		s, add, counter := r.stream, r.kernel("add"), r.alloc(4)
		one := uint32(1)
		r.refuses(s.Launch(add, 1, 1, counter), "launching add: got 1 arguments, but it takes 2")
		r.refuses(s.Launch(add, 1, 1, counter, 1), "argument 2 (int) has 8 bytes, but the parameter has 4")
		r.refuses(s.Launch(add, 1, 1, counter, rawArg{1}), "argument 2 has 1 bytes, but the parameter has 4; give a value of")
		r.refuses(s.Launch(add, 1, 1, &one, one), "argument 1: a *uint32 refers to Go's memory")
		r.refuses(s.Launch(add, 1, 1, struct{ S string }{}, one), "refers to Go's memory")
		r.refuses(s.Launch(add, 1, 1, nil, one), "argument 1: it is nil")
		r.refuses(s.Launch(add, 1, 1, (*device.Buffer)(nil), one), "argument 1: it is nil")
		r.refuses(s.Launch(add, 1, 1, counter, rawArg{}), "is empty")
		r.refuses(s.Launch(nil, 1, 1), "nil kernel")
		r.refuses(s.Launch(add, 0, 1, counter, one), "a grid of")
		r.refuses(s.Launch(add, 1<<32+1, 1, counter, one), "a grid of")
		r.refuses(s.Launch(add, 1, 1025, counter, one), "a block of")
		config := device.LaunchConfig{Grid: device.Dim3{X: 1}, Block: device.Dim3{X: 64, Y: 64}}
		r.refuses(s.LaunchWith(add, config, counter, one), "a block of 4096 threads")
		config.Block.Y, config.SharedMemory = 1, r.dev.Info().MaxSharedMemory+1
		r.refuses(s.LaunchWith(add, config, counter, one), "bytes of shared memory")
		r.refuses(must(r.open().NewStream())(r).Launch(add, 1, 1, counter, one), "another device")
		_, err := r.module.Kernel("ad")
		r.refuses(err, `no kernel "ad" among [add echo hold locate nothing relay reverse store_seven sum]`)

		r.ok(s.Launch(add, 1, 1, counter, one))
		assert.Equal(r, []uint32{1}, result[uint32](r, counter), "only the good launch ran")
	})
}

func TestCoordinates(t *testing.T) {
	everywhere(t, func(r *rig) {
		var want []uint32
		for b := range uint32(2 * 3 * 4) {
			for t := range uint32(5 * 3 * 7) {
				want = append(want, b/6<<20|b/2%3<<16|b%2<<12|t/15<<8|t/5%3<<4|t%5)
			}
		}
		out := r.alloc(4 * len(want))
		config := device.LaunchConfig{Grid: device.Dim3{X: 2, Y: 3, Z: 4}, Block: device.Dim3{X: 5, Y: 3, Z: 7}}
		r.ok(r.stream.LaunchWith(r.kernel("locate"), config, out))
		assert.Equal(r, want, result[uint32](r, out))
	})
}

func TestSharedMemoryAndBarriers(t *testing.T) {
	everywhere(t, func(r *rig) {
		for _, shape := range []struct{ grid, block int }{{1, 1}, {1500, 2}, {3, 32}, {5, 128}, {2, 1024}} {
			in := sequence(shape.grid * shape.block)
			want := make([]uint32, shape.grid)
			for i, v := range in {
				want[i/shape.block] += v
			}
			out := r.alloc(4 * shape.grid)
			r.ok(r.stream.Launch(r.kernel("sum"), shape.grid, shape.block, out, r.upload(in)))
			assert.Equal(r, want, result[uint32](r, out), "%+v", shape)
		}
	})
}

func TestAllTheDynamicSharedMemory(t *testing.T) {
	everywhere(t, func(r *rig) {
		bytes := r.dev.Info().MaxSharedMemory
		words := sequence(bytes / 4)
		data := r.upload(words)
		config := device.LaunchConfig{Grid: device.Dim3{X: 1}, Block: device.Dim3{X: 96}, SharedMemory: bytes, Resident: true}
		r.ok(r.stream.LaunchWith(r.kernel("reverse"), config, data, len(words)))
		slices.Reverse(words)
		assert.Equal(r, words, result[uint32](r, data))
	})
}

func TestResidentBlocksCanWaitForEachOther(t *testing.T) {
	everywhere(t, func(r *rig) {
		relay, token := r.kernel("relay"), r.alloc(4)
		limit := must(relay.MaxResidentBlocks(64, 0))(r)
		config := device.LaunchConfig{Grid: device.Dim3{X: limit + 1}, Block: device.Dim3{X: 64}, Resident: true}
		r.is(r.stream.LaunchWith(relay, config, token), device.ErrNotResident)

		config.Grid.X = min(limit, 48)
		r.ok(r.stream.LaunchWith(relay, config, token))
		assert.Equal(r, []uint32{uint32(config.Grid.X)}, result[uint32](r, token))
	})
}

func TestCompile(t *testing.T) {
	src := device.Source{
		Text:    "\ufeff#include \"lib/twice.cuh\"\r\nextern \"C\" __global__ void k(unsigned* out) { *out = twice(VALUE); } // no newline",
		Defines: map[string]string{"VALUE": "sizeof(\"a b\") + 1"},
		Headers: fstest.MapFS{"lib/twice.cuh": {Data: []byte("__device__ inline unsigned twice(unsigned x) { return 2 * x; }")}},
	}
	everywhere(t, func(r *rig) {
		out := r.alloc(4)
		k := must(must(r.dev.Compile(r.ctx, src))(r).Kernel("k"))(r)
		r.ok(r.stream.Launch(k, 1, 1, out))
		assert.Equal(r, []uint32{10}, result[uint32](r, out))

		_, err := r.dev.Compile(r.ctx, device.Source{Name: "my file.cu", Text: "\nextern \"C\" __global__ void k() { oops(); }"})
		r.fails(err, "oops")
		assert.Regexp(r, `my file.cu[:(]2`, err)
		_, err = r.dev.Compile(r.ctx, device.Source{Text: "\x7fELF\x00"})
		r.refuses(err, "compiled code can only be loaded")
		_, err = r.dev.Compile(r.ctx, device.Source{Defines: map[string]string{"-o x": ""}})
		r.refuses(err, "must be an identifier")
		_, err = r.dev.Load([]byte(kernelsText))
		r.fails(err, "to Compile")
	})
}
