// Loads, stores, atomics and fences on a GPU. Whatever a peer reads or writes is ordered at system
// scope, so ranks on one GPU run the same instructions as ranks on two.
#pragma once

#include <multipeer/detail/platform.cuh>

namespace multipeer::detail {

// ---- Plain accesses, aligned to their type, to memory that may hold objects of another type.

template <class T>
MULTIPEER_FN T load(const void* p) {
  T value;
  memcpy(&value, __builtin_assume_aligned(p, alignof(T)), sizeof(T));
  return value;
}

template <class T>
MULTIPEER_FN void store(void* p, T value) {
  *static_cast<T*>(p) = value;
}

template <>
MULTIPEER_FN Vector load<Vector>(const void* p) {
  ulonglong2 v = *static_cast<const ulonglong2*>(p);
  return {v.x, v.y};
}

template <>
MULTIPEER_FN void store<Vector>(void* p, Vector value) {
  *static_cast<ulonglong2*>(p) = {value.low, value.high};
}

// Loads from global memory that the compiler issues in the order written.
MULTIPEER_FN uint64_t load_early(const uint64_t* p) {
  uint64_t value;
  asm volatile("ld.relaxed.cta.global.u64 %0, [%1];" : "=l"(value) : "l"(p) : "memory");
  return value;
}

MULTIPEER_FN Vector load_early(const Vector* p) {
  Vector v;
  asm volatile("ld.relaxed.cta.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(v.low), "=l"(v.high)
               : "l"(p)
               : "memory");
  return v;
}

MULTIPEER_FN void prefetch(const void* p) { asm volatile("prefetch.global.L1 [%0];" ::"l"(p)); }

// Tells the compiler that memory is not shared or local, which it cannot see in a loaded pointer.
template <class T>
MULTIPEER_FN T* in_global(T* p) {
  __builtin_assume(__isGlobal(p));
  return p;
}

// Makes the compiler keep a pointer in a register, where it would otherwise compute it again at
// every use.
template <class T>
MULTIPEER_FN T* keep_in_register(T* p) {
  asm("" : "+l"(p));
  return p;
}

// ---- Atomic accesses to global memory.

#define MULTIPEER_LOAD(name, type, op, reg)                             \
  MULTIPEER_FN type name(const type* p) {                               \
    type value;                                                         \
    asm volatile(op " %0, [%1];" : "=" reg(value) : "l"(p) : "memory"); \
    return value;                                                       \
  }
#define MULTIPEER_STORE(name, type, op, reg)                       \
  MULTIPEER_FN void name(type* p, type value) {                    \
    asm volatile(op " [%0], %1;" ::"l"(p), reg(value) : "memory"); \
  }

MULTIPEER_LOAD(load_relaxed, uint32_t, "ld.relaxed.sys.global.u32", "r")
MULTIPEER_LOAD(load_acquire, uint16_t, "ld.acquire.sys.global.u16", "h")
MULTIPEER_LOAD(load_acquire, uint32_t, "ld.acquire.sys.global.u32", "r")
MULTIPEER_LOAD(load_acquire, uint64_t, "ld.acquire.sys.global.u64", "l")
MULTIPEER_STORE(store_relaxed, uint32_t, "st.relaxed.sys.global.u32", "r")
MULTIPEER_STORE(store_relaxed, uint64_t, "st.relaxed.sys.global.u64", "l")
MULTIPEER_STORE(store_release, uint32_t, "st.release.sys.global.u32", "r")
MULTIPEER_STORE(store_release, uint64_t, "st.release.sys.global.u64", "l")
MULTIPEER_STORE(add_release, uint64_t, "red.release.sys.global.add.u64", "l")

// These have release order only if the thread has passed a fence since the accesses to be released.
MULTIPEER_STORE(store_after_fence, uint16_t, "st.relaxed.sys.global.u16", "h")
MULTIPEER_STORE(store_after_fence, uint32_t, "st.relaxed.sys.global.u32", "r")
MULTIPEER_STORE(store_after_fence, uint64_t, "st.relaxed.sys.global.u64", "l")
MULTIPEER_STORE(add_after_fence, uint32_t, "red.relaxed.sys.global.add.u32", "r")
MULTIPEER_STORE(add_after_fence, uint64_t, "red.relaxed.sys.global.add.u64", "l")

// These have acquire order only for the accesses after the thread's next fence.
MULTIPEER_LOAD(load_before_fence, uint16_t, "ld.relaxed.sys.global.u16", "h")
MULTIPEER_LOAD(load_before_fence, uint32_t, "ld.relaxed.sys.global.u32", "r")
MULTIPEER_LOAD(load_before_fence, uint64_t, "ld.relaxed.sys.global.u64", "l")

// For words that only this rank's kernels use, so GPU scope is enough. load_cached may be served by
// the L1 cache: it sees every store of its own block, and any other store that happens before it.
MULTIPEER_LOAD(load_cached, uint32_t, "ld.relaxed.cta.global.u32", "r")
MULTIPEER_STORE(store_local, uint32_t, "st.relaxed.gpu.global.u32", "r")
MULTIPEER_STORE(unlock, uint32_t, "st.release.gpu.global.u32", "r")
MULTIPEER_LOAD(load_local, uint64_t, "ld.relaxed.gpu.global.u64", "l")
MULTIPEER_LOAD(acquire_local, uint64_t, "ld.acquire.gpu.global.u64", "l")
MULTIPEER_STORE(release_local, uint64_t, "st.release.gpu.global.u64", "l")
MULTIPEER_STORE(add_local, uint32_t, "red.relaxed.gpu.global.add.u32", "r")
MULTIPEER_STORE(add_local, uint64_t, "red.relaxed.gpu.global.add.u64", "l")
MULTIPEER_STORE(max_local, uint64_t, "red.relaxed.gpu.global.max.u64", "l")

#undef MULTIPEER_LOAD
#undef MULTIPEER_STORE

// PTX has no registers of one byte.
MULTIPEER_FN uint8_t load_before_fence(const uint8_t* p) {
  uint16_t value;
  asm volatile("ld.relaxed.sys.global.u8 %0, [%1];" : "=h"(value) : "l"(p) : "memory");
  return static_cast<uint8_t>(value);
}

MULTIPEER_FN uint8_t load_acquire(const uint8_t* p) {
  uint16_t value;
  asm volatile("ld.acquire.sys.global.u8 %0, [%1];" : "=h"(value) : "l"(p) : "memory");
  return static_cast<uint8_t>(value);
}

MULTIPEER_FN void store_after_fence(uint8_t* p, uint8_t value) {
  asm volatile("st.relaxed.sys.global.u8 [%0], %1;" ::"l"(p), "h"(uint16_t{value}) : "memory");
}

// Sets a word of this rank from 0 to `value`, with acquire order. Returns false if it was not 0.
MULTIPEER_FN bool claim(uint32_t* p, uint32_t value) {
  uint32_t old;
  asm volatile("atom.acquire.gpu.global.cas.b32 %0, [%1], 0, %2;"
               : "=r"(old)
               : "l"(p), "r"(value)
               : "memory");
  return old == 0;
}

// Adds to a word of this rank, with no order, and returns its old value.
MULTIPEER_FN uint64_t fetch_add_local(uint64_t* p, uint64_t value) {
  uint64_t old;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(p), "l"(value)
               : "memory");
  return old;
}

// Sets a clear bit of a word of this rank, with acquire order, and returns its number or -1.
MULTIPEER_FN int32_t claim_bit(uint32_t* p) {
  uint32_t taken;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(taken) : "l"(p) : "memory");
  while (taken != ~0u) {
    const int32_t bit = __ffs(~taken) - 1;
    asm volatile("atom.acquire.gpu.global.or.b32 %0, [%1], %2;"
                 : "=r"(taken)
                 : "l"(p), "r"(1u << bit)
                 : "memory");
    if (!(taken >> bit & 1)) return bit;
  }
  return -1;
}

MULTIPEER_FN void release_bit(uint32_t* p, int32_t bit) {
  asm volatile("red.release.gpu.global.and.b32 [%0], %1;" ::"l"(p), "r"(~(1u << bit)) : "memory");
}

// Read-modify-writes with acquire order. Each returns the old value.
MULTIPEER_FN uint64_t fetch_add(uint64_t* p, uint64_t value) {
  asm volatile("atom.acquire.sys.global.add.u64 %0, [%1], %0;" : "+l"(value) : "l"(p) : "memory");
  return value;
}

MULTIPEER_FN uint64_t exchange(uint64_t* p, uint64_t value) {
  asm volatile("atom.acquire.sys.global.exch.b64 %0, [%1], %0;" : "+l"(value) : "l"(p) : "memory");
  return value;
}

MULTIPEER_FN uint64_t compare_swap(uint64_t* p, uint64_t expected, uint64_t value) {
  asm volatile("atom.acquire.sys.global.cas.b64 %0, [%1], %2, %0;"
               : "+l"(value)
               : "l"(p), "l"(expected)
               : "memory");
  return value;
}

// Relaxed read-modify-writes, which a fence before or after them orders. `update` fetches nothing.
#define MULTIPEER_RELAXED ".relaxed.sys.global."
#define MULTIPEER_ATOM(op, reg) \
  asm volatile("atom" MULTIPEER_RELAXED op " %0, [%1], %0;" : "+" reg(value) : "l"(p) : "memory")
#define MULTIPEER_RED(op, reg) \
  asm volatile("red" MULTIPEER_RELAXED op " [%0], %1;" ::"l"(p), reg(value) : "memory")
#define MULTIPEER_UPDATES(bits, reg)                                                               \
  MULTIPEER_FN uint##bits##_t fetch_update(AtomicOp op, uint##bits##_t* p, uint##bits##_t value) { \
    if (op == AtomicOp::add) MULTIPEER_ATOM("add.u" #bits, reg);                                   \
    if (op == AtomicOp::band) MULTIPEER_ATOM("and.b" #bits, reg);                                  \
    if (op == AtomicOp::bor) MULTIPEER_ATOM("or.b" #bits, reg);                                    \
    if (op == AtomicOp::bxor) MULTIPEER_ATOM("xor.b" #bits, reg);                                  \
    if (op == AtomicOp::swap) MULTIPEER_ATOM("exch.b" #bits, reg);                                 \
    return value;                                                                                  \
  }                                                                                                \
  MULTIPEER_FN void update(AtomicOp op, uint##bits##_t* p, uint##bits##_t value) {                 \
    if (op == AtomicOp::add) MULTIPEER_RED("add.u" #bits, reg);                                    \
    if (op == AtomicOp::band) MULTIPEER_RED("and.b" #bits, reg);                                   \
    if (op == AtomicOp::bor) MULTIPEER_RED("or.b" #bits, reg);                                     \
    if (op == AtomicOp::bxor) MULTIPEER_RED("xor.b" #bits, reg);                                   \
    if (op == AtomicOp::swap) MULTIPEER_ATOM("exch.b" #bits, reg);                                 \
  }                                                                                                \
  MULTIPEER_FN uint##bits##_t update_if(uint##bits##_t* p, uint##bits##_t expected,                \
                                        uint##bits##_t value) {                                    \
    asm volatile("atom.relaxed.sys.global.cas.b" #bits " %0, [%1], %2, %0;"                        \
                 : "+" reg(value)                                                                  \
                 : "l"(p), reg(expected)                                                           \
                 : "memory");                                                                      \
    return value;                                                                                  \
  }

MULTIPEER_UPDATES(32, "r")
MULTIPEER_UPDATES(64, "l")

#undef MULTIPEER_RELAXED
#undef MULTIPEER_ATOM
#undef MULTIPEER_RED
#undef MULTIPEER_UPDATES

// Two relaxed accesses in one instruction. Each half is atomic; the pair is not.
MULTIPEER_FN Vector load_halves(const Vector* p) {
  Vector v;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(v.low), "=l"(v.high)
               : "l"(p)
               : "memory");
  return v;
}

// Leaves `v` as it is unless `wanted`. With a condition in C++ the compiler would select between
// the two values, and so wait for each load before it starts the next.
MULTIPEER_FN void load_halves_if(bool wanted, const Vector* p, Vector& v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2]; }"
      : "+l"(v.low), "+l"(v.high)
      : "l"(p), "r"(uint32_t{wanted})
      : "memory");
}

MULTIPEER_FN void store_halves(Vector* p, Vector v) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(p), "l"(v.low), "l"(v.high)
               : "memory");
}

MULTIPEER_FN void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// The release half of a fence. Where PTX has such a fence, it does not invalidate L1.
MULTIPEER_FN void release_fence() {
#if MULTIPEER_SM90_AND_CUDA(12, 8)
  asm volatile("fence.release.sys;" ::: "memory");
#else
  fence();
#endif
}

// A release store to another device's register. An ordinary store may be merged with another to the
// same address, and so be lost. PTX rules that out only for mmio stores, which CUDA 12 has only
// with relaxed order, hence the fence. Before CUDA 12.2 there are none, and a volatile store is the
// nearest thing.
MULTIPEER_FN void release_to_register(uint64_t* p, uint64_t value) {
  release_fence();
#if MULTIPEER_CUDA_AT_LEAST(12, 2)
  asm volatile("st.mmio.relaxed.sys.global.u64 [%0], %1;" ::"l"(p), "l"(value) : "memory");
#else
  asm volatile("st.volatile.global.u64 [%0], %1;" ::"l"(p), "l"(value) : "memory");
#endif
}

}  // namespace multipeer::detail
