// What differs between compilers. NVRTC has no standard library, so the device library uses none.
#pragma once

#include <multipeer/detail/types.h>

// On a GPU, a MULTIPEER_OUTLINE function is not inlined, which keeps its code and registers out of
// its callers. MULTIPEER_COLD does the same for a function that is rarely called.
#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define MULTIPEER_CUDA 1
#define MULTIPEER_FN __device__ __forceinline__
#define MULTIPEER_COLD inline __device__ __noinline__
#define MULTIPEER_OUTLINE MULTIPEER_COLD
#define MULTIPEER_ASSUME(fact) \
  if (!(fact)) __builtin_unreachable()
#define MULTIPEER_UNROLL _Pragma("unroll")
#define MULTIPEER_NO_UNROLL _Pragma("unroll 1")
#else
#include <multipeer/host/runtime.h>
#include <string.h>
#define MULTIPEER_CUDA 0
#define MULTIPEER_FN inline
#define MULTIPEER_COLD inline __attribute__((cold))
#define MULTIPEER_OUTLINE inline
#define MULTIPEER_ASSUME(fact) static_cast<void>(0)
#define MULTIPEER_UNROLL
#define MULTIPEER_NO_UNROLL
#endif

// Whether the code is being built by at least this version of CUDA, and for sm_90 or later too.
#define MULTIPEER_CUDA_AT_LEAST(major, minor) \
  (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= (major) * 100 + (minor))
#define MULTIPEER_SM90_AND_CUDA(major, minor) \
  (__CUDA_ARCH__ >= 900 && MULTIPEER_CUDA_AT_LEAST(major, minor))

// As 1, this builds the checking mode into a kernel. All files of a program must agree on it.
#ifndef MULTIPEER_CHECK
#define MULTIPEER_CHECK 0
#endif

#define MULTIPEER_LIKELY(condition) __builtin_expect(static_cast<bool>(condition), 1)

namespace multipeer::detail {

constexpr bool kChecking = MULTIPEER_CHECK;

template <class T>
MULTIPEER_FN constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MULTIPEER_FN constexpr T round_up(T value, T unit) {
  return (value + unit - 1) / unit * unit;
}

MULTIPEER_FN uint64_t address(const void* p) { return reinterpret_cast<uint64_t>(p); }

// Whether a counter that may wrap has reached `mark`. The two must be less than half its range
// apart.
MULTIPEER_FN bool reached(uint32_t counter, uint32_t mark) {
  return static_cast<int32_t>(counter - mark) >= 0;
}
MULTIPEER_FN bool reached(uint64_t counter, uint64_t mark) {
  return static_cast<int64_t>(counter - mark) >= 0;
}

MULTIPEER_FN uint32_t big_endian(uint32_t x) {
  return x << 24 | (x & 0xff00) << 8 | (x >> 8 & 0xff00) | x >> 24;
}
MULTIPEER_FN uint64_t big_endian(uint64_t x) {
  return uint64_t{big_endian(static_cast<uint32_t>(x))} << 32 |
         big_endian(static_cast<uint32_t>(x >> 32));
}

}  // namespace multipeer::detail
