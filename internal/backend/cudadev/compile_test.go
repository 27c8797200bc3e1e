package cudadev

import (
	"bytes"
	"context"
	"os"
	"path"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/devicehandle/include"
	"github.com/multipeer/multipeer/internal/backend/driver"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

var program = driver.Source{
	Name: "program.cu",
	Text: `
		#include <cassert>
		#include <cfloat>
		#include <cstddef>
		#include <cstdint>
		#include <cstring>
		#include <math.h>
		#include <stddef.h>
		#include <stdio.h>
		#include <string.h>
		#include "lib/own.cuh"
		static_assert(sizeof(std::uint64_t) == 8 && sizeof(std::size_t) == 8 && INT32_MIN < 0 && 1 + FLT_EPSILON > 1);
		extern "C" __global__ void second(float* p) { std::memset(p, 0, 4); *p = helper(sqrtf(p[1])); }
		extern "C" __global__ void FIRST() { assert(FLT_MAX < INFINITY); printf("%f", M_PI * NAN); }`,
	Headers: []driver.File{{Name: "lib/own.cuh", Text: "__device__ __noinline__ float helper(float x) { return x * x; }"}},
	Defines: []string{"FIRST=first"},
}

func builder(t *testing.T) func(arch int, src driver.Source) ([]byte, error) {
	t.Helper()
	testenv.CUDAHome(t)
	t.Setenv(string(env.CacheDir), "off")
	compiler, err := findCompiler(13)
	require.NoError(t, err)
	return func(arch int, src driver.Source) ([]byte, error) { return Build(t.Context(), compiler, arch, src) }
}

func TestBuildListsOnlyKernels(t *testing.T) {
	build := builder(t)
	const futureGPU = 990
	for _, arch := range []int{80, 90, 100, futureGPU} {
		image, err := build(arch, program)
		require.NoError(t, err)
		assert.Equal(t, arch != futureGPU, bytes.HasPrefix(image, []byte("\x7fELF")), "a cubin for sm_%d", arch)
		names, err := kernelNames(image)
		require.NoError(t, err)
		assert.Equal(t, []string{"first", "second"}, names)
		if arch != futureGPU {
			for _, cut := range []int{1, len(image) / 2} {
				_, err = kernelNames(image[:len(image)-cut])
				require.ErrorContains(t, err, "cut short", "sm_%d less %d bytes", arch, cut)
			}
		}
	}
}

func TestBuildFindsTheToolkitsHeaders(t *testing.T) {
	_, err := builder(t)(90, driver.Source{Name: "half.cu", Text: "#include <cuda_fp16.h>\n__global__ void k(__half* h) { *h = *h + *h; }"})
	require.NoError(t, err)
}

func TestBuildFailures(t *testing.T) {
	build := builder(t)
	_, err := build(90, driver.Source{Name: "bad.cu", Text: "\nint x = y;"})
	require.ErrorContains(t, err, `bad.cu(2): error: identifier "y" is undefined`)
	_, err = build(20, program)
	require.ErrorIs(t, err, driver.ErrNotSupported)

	compiler, err := findCompiler(13)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = Build(ctx, compiler, 90, program)
	require.ErrorIs(t, err, context.Canceled)
}

// Without a GPU the tests of package device compile their kernels with g++ alone, which knows more names than NVRTC.
func TestBuildTakesTheKernelsOfTheDeviceTests(t *testing.T) {
	build := builder(t)
	headers, err := driver.ReadFiles(include.FS, func(string) bool { return true })
	require.NoError(t, err)
	sources, err := driver.ReadFiles(os.DirFS("../../../device/testdata"), func(name string) bool { return path.Ext(name) == ".cu" })
	require.NoError(t, err)
	require.NotEmpty(t, sources)
	for _, source := range sources {
		_, err := build(90, driver.Source{Name: source.Name, Text: source.Text, Headers: headers})
		assert.NoError(t, err)
	}
}

// NVRTC refuses some code that nvcc takes, such as a generic lambda. The calls are in a function that no
// kernel uses, so they are checked and not optimised.
func TestBuildTakesEveryCollective(t *testing.T) {
	headers, err := driver.ReadFiles(include.FS, func(string) bool { return true })
	require.NoError(t, err)
	_, err = builder(t)(90, driver.Source{Name: "collectives.cu", Headers: headers, Text: `
		#include <multipeer/collective.cuh>
		using namespace multipeer;
		static __device__ bool all(const collective::Lane& lane, collective::Place p, const collective::Counts& counts) {
			auto block = this_block();
			return lane.barrier(block) && lane.broadcast(block, p, p, 4, 0) && lane.all_gather(block, p, p, 4) &&
				lane.all_to_all(block, p, p, 4) && lane.all_to_all_v(block, p, p, counts) &&
				lane.all_reduce<float>(block, p, p, 1, Op::sum) && lane.reduce_scatter<float>(block, p, p, 1, Op::sum);
		}
		extern "C" __global__ void none() {}`})
	require.NoError(t, err)
}
