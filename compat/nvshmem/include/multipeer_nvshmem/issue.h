// Sends a call to where it runs: the calling threads of a kernel, or a stream.
//
// There are three kinds of source file. nvcc compiles kernels and host code. An ordinary compiler
// sees only host code, unless MULTIPEER_HOST_DEVICE is defined: then kernels run on the CPU too.
#pragma once

#include <assert.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

#include "library.h"

#ifdef MULTIPEER_HOST_DEVICE
#include <multipeer/host/toolkit/cuda_bf16.h>
#include <multipeer/host/toolkit/cuda_fp16.h>
using cudaStream_t = CUstream_st*;
#else
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif

#if defined(__CUDACC__) || defined(MULTIPEER_HOST_DEVICE)
#include "collectives.cuh"
#define MULTIPEER_WITH_KERNELS(...) __VA_ARGS__
#else
#define MULTIPEER_WITH_KERNELS(...)
#endif

// MULTIPEER_EITHER chooses an expression by where its function has been called.
#if defined(__CUDA_ARCH__)
#define MULTIPEER_EITHER(in_a_kernel, on_the_host) (in_a_kernel)
#elif defined(MULTIPEER_HOST_DEVICE)
#define MULTIPEER_EITHER(in_a_kernel, on_the_host) \
  (::multipeer::host::detail::Grid::current ? (in_a_kernel) : (on_the_host))
#else
#define MULTIPEER_EITHER(in_a_kernel, on_the_host) (on_the_host)
#endif

#ifdef __CUDACC__
#define MULTIPEER_ANYWHERE __host__ __device__ __forceinline__
#else
#define MULTIPEER_ANYWHERE inline
#endif

namespace multipeer::nvshmem {

using detail::Bits;

// The type of <stdint.h> that has an integer's size and sign.
template <class T>
using Integer = std::conditional_t<std::is_signed_v<T>, std::make_signed_t<Bits<T>>, Bits<T>>;

template <class T>
MULTIPEER_ANYWHERE Bits<T> to_word(T value) {
  Bits<T> word;
  memcpy(&word, &value, sizeof(T));
  return word;
}

template <class T>
MULTIPEER_ANYWHERE T from_word(uint64_t result) {
  const auto word = static_cast<Bits<T>>(result);
  T value;
  memcpy(static_cast<void*>(&value), &word, sizeof(T));
  return value;
}

#ifdef MULTIPEER_HOST_DEVICE

constexpr bool kOnHostDevice = true;

// The host device has no streams, so every call is done on return.
template <class Call>
uint64_t launch(library::Place, const Call& call, bool /*has_result*/, bool /*waits*/) {
  library::connect();
  uint64_t result = 0;
  host::launch(1, 1, 0, [&] { result = perform(this_thread(), call); });
  return result;
}

#else

constexpr bool kOnHostDevice = false;

template <class Call>
uint64_t launch(library::Place place, const Call& call, bool has_result, bool waits) {
  KernelCall packed{index_in<Call>(KernelCalls{}), nullptr, {}};
  static_assert(index_in<Call>(KernelCalls{}) != index_in<void>(KernelCalls{}) &&
                sizeof(call) <= sizeof(packed.bytes));
  memcpy(packed.bytes, &call, sizeof(call));
  return library::launch(place, packed, has_result, waits);
}

#endif

template <class Call>
uint64_t submit(library::Place place, const Call& call, bool has_result) {
  return launch(place, call, has_result, place.own);
}

template <bool kPuts>
uint64_t submit(library::Place place, const Transfer<kPuts>& call, bool) {
  const bool waits = place.own && call.blocks;
  if (library::copy_mapped(place, call.at, call.pe, call.local, call.bytes, kPuts, waits)) return 0;
  return launch(place, call, false, waits);
}

inline uint64_t submit(library::Place place, const PutSignal& call, bool) {
  // Beyond this size the copy engine is worth a launch of its own.
  constexpr size_t kMostByOneBlock = 64 << 10;
  if (call.put.bytes <= kMostByOneBlock) return launch(place, call, false, place.own);
  submit(place, call.put, false);
  return launch(place, call.signal, false, place.own);
}

inline uint64_t submit(library::Place place, const Spread& call, bool) {
  library::spread(place, call);
  return 0;
}

template <class T>
uint64_t submit(library::Place place, const Reduce<T>& call, bool) {
  constexpr uint32_t type = index_in<T>(CommunicatorTypes{});
  if constexpr (type == index_in<void>(CommunicatorTypes{})) {
    return launch(place, call, false, place.own);
  } else {
    library::reduce(place, call, type);
    return 0;
  }
}

// Makes a call from the host, or from one thread of a kernel.
template <class Call>
MULTIPEER_ANYWHERE uint64_t issue(const Call& call, [[maybe_unused]] bool has_result = false) {
  return MULTIPEER_EITHER(perform(this_thread(), call), submit({nullptr, true}, call, has_result));
}

#if defined(__CUDACC__) || defined(MULTIPEER_HOST_DEVICE)

// Has the library fill in this source file's state, for as long as the file's code is loaded.
static const struct StateRegistration {
  library::StateWriter writer;
  explicit StateRegistration(library::StateWriter w) : writer(w) { library::add_writer(writer); }
  ~StateRegistration() { library::remove_writer(writer); }
} state_registration([](const void* state) -> const char* {
#ifdef MULTIPEER_HOST_DEVICE
  memcpy(static_cast<void*>(&multipeer_nvshmem_state), state, sizeof(State));
  return nullptr;
#else
  cudaError_t error = cudaMemcpyToSymbol(multipeer_nvshmem_state, state, sizeof(State));
  if (error == cudaSuccess) error = cudaStreamSynchronize(nullptr);
  if (error == cudaSuccess) return nullptr;
  (void)cudaGetLastError();
  // A file that was not built for this GPU has no kernel that could need the state.
  return error == cudaErrorNoKernelImageForDevice ? nullptr : cudaGetErrorString(error);
#endif
});

#endif

}  // namespace multipeer::nvshmem
