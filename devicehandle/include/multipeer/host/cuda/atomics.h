// CUDA's atomics and fences. They take just the types that a GPU's take, and all scopes are the
// system's.
#pragma once

#include "multipeer/host/cuda/bits.h"
#include "multipeer/host/cuda/vectors.h"
#include "multipeer/host/runtime.h"

namespace multipeer::host::detail {

// A run of atomics that change nothing is probably a wait, as for a lock.
MULTIPEER_HOST_UNTRACED inline void note_atomic(bool changed) {
  static thread_local unsigned unchanged;
  unchanged = changed ? 0 : unchanged + 1;
  if (unchanged % 64 == 63) yield();
}

// Replaces *p by change(*p), and returns what it was. It acquires and releases, because
// ThreadSanitizer does not follow the fences that a kernel puts around it.
template <class T, class Change>
T update(T* p, Change change) {
  using Word = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  auto* word = reinterpret_cast<Word*>(p);
  Word old = __atomic_load_n(word, __ATOMIC_RELAXED), next;
  do {
    next = bits_as<Word>(static_cast<T>(change(bits_as<T>(old))));
  } while (
      !__atomic_compare_exchange_n(word, &old, next, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
  note_atomic(next != old);
  return bits_as<T>(old);
}

}  // namespace multipeer::host::detail

// Templates, so that only those which a kernel calls are compiled.
#define MULTIPEER_HOST_SCOPE(name, T, result, ...)                                             \
  template <class = void>                                                                      \
  T name(T* p, __VA_ARGS__) {                                                                  \
    return multipeer::host::detail::update(p, [=]([[maybe_unused]] T old) { return result; }); \
  }
#define MULTIPEER_HOST_SCOPES(name, ...)          \
  MULTIPEER_HOST_SCOPE(name, __VA_ARGS__)         \
  MULTIPEER_HOST_SCOPE(name##_block, __VA_ARGS__) \
  MULTIPEER_HOST_SCOPE(name##_system, __VA_ARGS__)
#define MULTIPEER_HOST_ATOMIC(name, T, result) MULTIPEER_HOST_SCOPES(name, T, result, T v)
#define MULTIPEER_HOST_INTEGER_ATOMIC(name, result) \
  MULTIPEER_HOST_ATOMIC(name, int, result)          \
  MULTIPEER_HOST_ATOMIC(name, unsigned, result)     \
  MULTIPEER_HOST_ATOMIC(name, unsigned long long, result)
#define MULTIPEER_HOST_CAS(T) \
  MULTIPEER_HOST_SCOPES(atomicCAS, T, old == expected ? v : old, T expected, T v)

MULTIPEER_HOST_INTEGER_ATOMIC(atomicAdd, 0ull + old + v)
MULTIPEER_HOST_INTEGER_ATOMIC(atomicExch, v)
MULTIPEER_HOST_INTEGER_ATOMIC(atomicMin, v < old ? v : old)
MULTIPEER_HOST_INTEGER_ATOMIC(atomicMax, v > old ? v : old)
MULTIPEER_HOST_INTEGER_ATOMIC(atomicAnd, (old & v))
MULTIPEER_HOST_INTEGER_ATOMIC(atomicOr, old | v)
MULTIPEER_HOST_INTEGER_ATOMIC(atomicXor, old ^ v)
MULTIPEER_HOST_ATOMIC(atomicAdd, float, old + v)
MULTIPEER_HOST_ATOMIC(atomicAdd, double, old + v)
MULTIPEER_HOST_ATOMIC(atomicSub, int, 0u + old - v)
MULTIPEER_HOST_ATOMIC(atomicSub, unsigned, old - v)
MULTIPEER_HOST_ATOMIC(atomicExch, float, v)
MULTIPEER_HOST_ATOMIC(atomicMin, long long, v < old ? v : old)
MULTIPEER_HOST_ATOMIC(atomicMax, long long, v > old ? v : old)
MULTIPEER_HOST_ATOMIC(atomicInc, unsigned, old >= v ? 0 : old + 1)
MULTIPEER_HOST_ATOMIC(atomicDec, unsigned, old == 0 || old > v ? v : old - 1)
MULTIPEER_HOST_CAS(unsigned short)
MULTIPEER_HOST_CAS(int)
MULTIPEER_HOST_CAS(unsigned)
MULTIPEER_HOST_CAS(unsigned long long)
#undef MULTIPEER_HOST_SCOPE
#undef MULTIPEER_HOST_SCOPES
#undef MULTIPEER_HOST_ATOMIC
#undef MULTIPEER_HOST_INTEGER_ATOMIC
#undef MULTIPEER_HOST_CAS

// As on a GPU, each element is added atomically by itself.
inline float2 atomicAdd(float2* p, float2 v) {
  return {atomicAdd(&p->x, v.x), atomicAdd(&p->y, v.y)};
}
inline float4 atomicAdd(float4* p, float4 v) {
  return {atomicAdd(&p->x, v.x), atomicAdd(&p->y, v.y), atomicAdd(&p->z, v.z),
          atomicAdd(&p->w, v.w)};
}

inline void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence() {
#ifndef MULTIPEER_HOST_TSAN
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}
inline void __threadfence_system() { __threadfence(); }
