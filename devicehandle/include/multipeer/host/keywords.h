// CUDA's keywords and built-in variables, for an ordinary C++ compiler.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Compile defines these two itself, to find them again in the preprocessed source.
#ifndef __global__
#define __global__
#endif
#ifndef __shared__
#define __shared__ thread_local  // a block is an OS thread
#endif

#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))

// Empty, because system headers say __attribute__((__noinline__)), which must stay valid.
#define __noinline__

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned nx = 1, unsigned ny = 1, unsigned nz = 1) : x(nx), y(ny), z(nz) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

inline constexpr int warpSize = 32;

inline thread_local uint3 threadIdx;  // set at each switch of fiber
inline thread_local uint3 blockIdx;
inline thread_local dim3 blockDim;
inline thread_local dim3 gridDim;
