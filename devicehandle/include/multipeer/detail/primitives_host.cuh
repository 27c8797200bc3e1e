// The primitives on the CPU; the GPU's headers document them. Ordering rests on release stores
// and acquire loads alone, because ThreadSanitizer does not follow stand-alone fences.
#pragma once

#include <multipeer/detail/platform.cuh>

namespace multipeer::detail {

template <class T>
inline T load(const void* p) {
  T value;
  __builtin_memcpy(&value, p, sizeof(T));
  return value;
}

template <class T>
inline void store(void* p, T value) {
  __builtin_memcpy(p, &value, sizeof(T));
}

template <class T>
inline T load_early(const T* p) {
  return load<T>(p);
}

inline void prefetch(const void*) {}

template <class T>
inline T* in_global(T* p) {
  return p;
}

template <class T>
inline T* keep_in_register(T* p) {
  return p;
}

template <class T>
inline T load_relaxed(const T* p) {
  return __atomic_load_n(p, __ATOMIC_RELAXED);
}

template <class T>
inline T load_acquire(const T* p) {
  return __atomic_load_n(p, __ATOMIC_ACQUIRE);
}

template <class T>
inline void store_relaxed(T* p, T value) {
  __atomic_store_n(p, value, __ATOMIC_RELAXED);
}

template <class T>
inline void store_release(T* p, T value) {
  __atomic_store_n(p, value, __ATOMIC_RELEASE);
}

inline void add_release(uint64_t* p, uint64_t value) {
  __atomic_fetch_add(p, value, __ATOMIC_RELEASE);
}

inline void store_after_fence(uint8_t* p, uint8_t value) { store_release(p, value); }
inline void store_after_fence(uint16_t* p, uint16_t value) { store_release(p, value); }
inline void store_after_fence(uint32_t* p, uint32_t value) { store_release(p, value); }
inline void store_after_fence(uint64_t* p, uint64_t value) { store_release(p, value); }
inline void add_after_fence(uint32_t* p, uint32_t value) {
  __atomic_fetch_add(p, value, __ATOMIC_RELEASE);
}
inline void add_after_fence(uint64_t* p, uint64_t value) { add_release(p, value); }
template <class T>
inline T load_before_fence(const T* p) {
  return load_acquire(p);
}
inline uint32_t load_cached(const uint32_t* p) { return load_relaxed(p); }
inline void store_local(uint32_t* p, uint32_t value) { store_relaxed(p, value); }
inline void unlock(uint32_t* p, uint32_t value) { store_release(p, value); }
inline uint64_t load_local(const uint64_t* p) { return load_relaxed(p); }
inline uint64_t acquire_local(const uint64_t* p) { return load_acquire(p); }
inline void release_local(uint64_t* p, uint64_t value) { store_release(p, value); }

inline void add_local(uint64_t* p, uint64_t value) {
  __atomic_fetch_add(p, value, __ATOMIC_RELAXED);
}
inline void add_local(uint32_t* p, uint32_t value) {
  __atomic_fetch_add(p, value, __ATOMIC_RELAXED);
}

inline void max_local(uint64_t* p, uint64_t value) {
  uint64_t old = load_relaxed(p);
  while (old < value &&
         !__atomic_compare_exchange_n(p, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

inline uint64_t fetch_add_local(uint64_t* p, uint64_t value) {
  return __atomic_fetch_add(p, value, __ATOMIC_RELAXED);
}

inline bool claim(uint32_t* p, uint32_t value) {
  uint32_t zero = 0;
  return __atomic_compare_exchange_n(p, &zero, value, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}

inline int32_t claim_bit(uint32_t* p) {
  for (uint32_t taken = load_relaxed(p); taken != ~0u;) {
    const int32_t bit = __builtin_ctz(~taken);
    taken = __atomic_fetch_or(p, 1u << bit, __ATOMIC_ACQUIRE);
    if (!(taken >> bit & 1)) return bit;
  }
  return -1;
}

inline void release_bit(uint32_t* p, int32_t bit) {
  __atomic_fetch_and(p, ~(1u << bit), __ATOMIC_RELEASE);
}

inline uint64_t fetch_add(uint64_t* p, uint64_t value) {
  return __atomic_fetch_add(p, value, __ATOMIC_ACQ_REL);
}
inline uint64_t exchange(uint64_t* p, uint64_t value) {
  return __atomic_exchange_n(p, value, __ATOMIC_ACQ_REL);
}

inline uint64_t compare_swap(uint64_t* p, uint64_t expected, uint64_t value) {
  __atomic_compare_exchange_n(p, &expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  return expected;
}

template <class T>
inline T fetch_update(AtomicOp op, T* p, T value) {
  return op == AtomicOp::add    ? __atomic_fetch_add(p, value, __ATOMIC_ACQ_REL)
         : op == AtomicOp::band ? __atomic_fetch_and(p, value, __ATOMIC_ACQ_REL)
         : op == AtomicOp::bor  ? __atomic_fetch_or(p, value, __ATOMIC_ACQ_REL)
         : op == AtomicOp::bxor ? __atomic_fetch_xor(p, value, __ATOMIC_ACQ_REL)
                                : __atomic_exchange_n(p, value, __ATOMIC_ACQ_REL);
}

template <class T>
inline void update(AtomicOp op, T* p, T value) {
  fetch_update(op, p, value);
}

template <class T>
inline T update_if(T* p, T expected, T value) {
  __atomic_compare_exchange_n(p, &expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  return expected;
}

inline Vector load_halves(const Vector* p) {
  return {load_relaxed(&p->low), load_relaxed(&p->high)};
}

inline void load_halves_if(bool wanted, const Vector* p, Vector& v) {
  if (wanted) v = load_halves(p);
}

inline void store_halves(Vector* p, Vector v) {
  store_relaxed(&p->low, v.low);
  store_relaxed(&p->high, v.high);
}

inline void fence() {
#ifndef __SANITIZE_THREAD__
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

inline void release_fence() { fence(); }

inline void release_to_register(uint64_t* p, uint64_t value) {
  __atomic_store_n(p, value, __ATOMIC_SEQ_CST);  // which leaves the CPU's store buffer at once
}

// A barrier lets threads go that have returned, as on a GPU. But their share of a copy would then
// be left out with no sign.
inline bool after_whole_group(unsigned threads, bool all) {
  host::detail::Block::current().require_arrivals(threads);
  return all;
}

inline bool warp_barrier(unsigned threads, bool vote = true) {
  return after_whole_group(threads, host::warp_barrier(vote));
}

inline bool named_barrier(unsigned id, unsigned threads, bool vote = true) {
  return after_whole_group(threads, host::barrier(id, threads, vote));
}

inline bool block_barrier(unsigned threads, bool vote = true) {
  return named_barrier(0, threads, vote);
}

// A block's threads take turns, so none has company.
struct Companions {
  Companions(uint64_t /*key*/, uint32_t /*most*/) {}
  uint32_t size() const { return 1; }
  uint32_t rank() const { return 0; }
  bool is_last() const { return true; }
  bool any(bool vote) const { return vote; }
  uint64_t from_last(uint64_t value) const { return value; }
};

inline uint64_t now_ns() { return host::now_ns(); }

inline bool time_to_check() { return true; }
inline void pause(uint32_t polls) { host::yield(polls); }
inline void sleep_briefly() {}

// The CPU stands in for the bulk copy engine, so that its pipeline runs on every machine.
#define MULTIPEER_BULK_COPY 1

inline bool bulk_reaches(const void*) { return true; }
inline bool bulk_stages_in(const void*) { return true; }
inline void bulk_fence() {}
inline void bulk_fence_global() {}
inline void release_shared(uint64_t* p, uint64_t value) { store_release(p, value); }
inline uint64_t acquire_shared(const uint64_t* p) { return load_acquire(p); }
inline void mbarrier_init(uint64_t*) {}
inline void mbarrier_invalidate(uint64_t*) {}
inline void bulk_await_load(uint64_t*, uint32_t) {}

inline void bulk_load(void* stage, const void* src, uint32_t bytes, uint64_t*) {
  __builtin_memcpy(stage, src, bytes);
}

inline void bulk_store(void* dst, const void* stage, uint32_t bytes) {
  __builtin_memcpy(dst, stage, bytes);
}

template <int kPending>
inline void bulk_await_stages() {}
template <int kPending>
inline void bulk_await_stores() {}

}  // namespace multipeer::detail
