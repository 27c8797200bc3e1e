// What nvcc gives every kernel without an #include, for an ordinary C++ compiler. Compile includes
// it itself. The folder toolkit has the headers that a kernel names, such as <cuda_fp16.h>.
#pragma once

#include <assert.h>

#include "multipeer/host/cuda/atomics.h"
#include "multipeer/host/cuda/integers.h"
#include "multipeer/host/cuda/maths.h"
#include "multipeer/host/cuda/rounding.h"
#include "multipeer/host/cuda/vectors.h"
#include "multipeer/host/cuda/warp.h"
#include "multipeer/host/runtime.h"

// The host's clock ticks once a nanosecond.
inline long long clock64() { return static_cast<long long>(multipeer::host::now_ns()); }

// As on a GPU, it sleeps for a millisecond at most.
inline void __nanosleep(unsigned ns) {
  const long long end = clock64() + min(ns, 1'000'000u);
  do {
    multipeer::host::yield();
  } while (clock64() < end);
}

[[noreturn]] inline void __trap() { __builtin_trap(); }

#ifndef __clang__
inline void __builtin_assume(bool) {}
#endif

// Loads and stores with hints for the GPU's caches.
#define MULTIPEER_HOST_LOAD(name) \
  template <class T>              \
  T name(const T* p) {            \
    return *p;                    \
  }
#define MULTIPEER_HOST_STORE(name)             \
  template <class T>                           \
  void name(T* p, std::remove_cv_t<T> value) { \
    *p = value;                                \
  }
MULTIPEER_HOST_LOAD(__ldg)
MULTIPEER_HOST_LOAD(__ldca)
MULTIPEER_HOST_LOAD(__ldcg)
MULTIPEER_HOST_LOAD(__ldcs)
MULTIPEER_HOST_LOAD(__ldlu)
MULTIPEER_HOST_STORE(__stwb)
MULTIPEER_HOST_STORE(__stcg)
MULTIPEER_HOST_STORE(__stcs)
MULTIPEER_HOST_STORE(__stwt)
#undef MULTIPEER_HOST_LOAD
#undef MULTIPEER_HOST_STORE

template <class T>
T __ldcv(const T* p) {
  asm volatile("" ::: "memory");
  return *p;
}
