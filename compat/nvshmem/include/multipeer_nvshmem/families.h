// The API's families of functions, each for all its types and in all its forms.
#pragma once

#include "issue.h"

// ---- The types: each list calls F(name, type, the type of our own that stands for it).

#define MULTIPEER_INTEGER(F, name, T) F(name, T, multipeer::nvshmem::Integer<T>)

// clang-format off
#define MULTIPEER_BITWISE_ATOMIC_TYPES(F)                                                     \
  MULTIPEER_INTEGER(F, uint, unsigned) MULTIPEER_INTEGER(F, ulong, unsigned long)             \
  MULTIPEER_INTEGER(F, ulonglong, unsigned long long)                                         \
  MULTIPEER_INTEGER(F, int32, int32_t) MULTIPEER_INTEGER(F, uint32, uint32_t)                 \
  MULTIPEER_INTEGER(F, int64, int64_t) MULTIPEER_INTEGER(F, uint64, uint64_t)
#define MULTIPEER_SIGNED_TYPES(F)                                                             \
  MULTIPEER_INTEGER(F, int, int) MULTIPEER_INTEGER(F, long, long)                             \
  MULTIPEER_INTEGER(F, longlong, long long)
#define MULTIPEER_ATOMIC_TYPES(F)                                                             \
  MULTIPEER_BITWISE_ATOMIC_TYPES(F) MULTIPEER_SIGNED_TYPES(F)                                 \
  MULTIPEER_INTEGER(F, size, size_t) MULTIPEER_INTEGER(F, ptrdiff, ptrdiff_t)
#define MULTIPEER_WAIT_TYPES(F)                                                               \
  MULTIPEER_ATOMIC_TYPES(F)                                                                   \
  MULTIPEER_INTEGER(F, short, short) MULTIPEER_INTEGER(F, ushort, unsigned short)
#define MULTIPEER_BITWISE_TYPES(F)                                                            \
  MULTIPEER_BITWISE_ATOMIC_TYPES(F) MULTIPEER_INTEGER(F, size, size_t)                        \
  MULTIPEER_INTEGER(F, uchar, unsigned char) MULTIPEER_INTEGER(F, ushort, unsigned short)     \
  MULTIPEER_INTEGER(F, int8, int8_t) MULTIPEER_INTEGER(F, uint8, uint8_t)                     \
  MULTIPEER_INTEGER(F, int16, int16_t) MULTIPEER_INTEGER(F, uint16, uint16_t)
#define MULTIPEER_FLOAT_TYPES(F) F(float, float, float) F(double, double, double)
#define MULTIPEER_HALF_TYPES(F)                                                               \
  F(half, __half, multipeer::Half) F(bfloat16, __nv_bfloat16, multipeer::BFloat16)
#define MULTIPEER_NUMBER_TYPES(F)                                                             \
  MULTIPEER_BITWISE_TYPES(F) MULTIPEER_SIGNED_TYPES(F)                                        \
  MULTIPEER_INTEGER(F, char, char) MULTIPEER_INTEGER(F, schar, signed char)                   \
  MULTIPEER_INTEGER(F, short, short) MULTIPEER_FLOAT_TYPES(F) MULTIPEER_HALF_TYPES(F)
#define MULTIPEER_ALL_TYPES(F) MULTIPEER_NUMBER_TYPES(F) MULTIPEER_INTEGER(F, ptrdiff, ptrdiff_t)
// clang-format on

// ---- The forms. R is void, or int for a function that always returns 0. `params` is in
// parentheses, and the rest is an expression for the call's struct.

#define MULTIPEER_UNPACK(...) __VA_ARGS__

#define MULTIPEER_PLAIN(R, function, params, ...) \
  MULTIPEER_ANYWHERE R function params {          \
    using namespace multipeer::nvshmem;           \
    return static_cast<R>(issue(__VA_ARGS__));    \
  }

#define MULTIPEER_ON_STREAM(R, function, params, ...)                   \
  inline R function(MULTIPEER_UNPACK params, cudaStream_t stream) {     \
    using namespace multipeer::nvshmem;                                 \
    return static_cast<R>(submit({stream, false}, __VA_ARGS__, false)); \
  }

#define MULTIPEER_IN_KERNEL(R, function, params, ...)     \
  MULTIPEER_WITH_KERNELS(MULTIPEER_FN R function params { \
    using namespace multipeer::nvshmem;                   \
    return static_cast<R>(__VA_ARGS__);                   \
  })

#define MULTIPEER_BY_GROUPS(R, prefix, params, ...)                                           \
  MULTIPEER_IN_KERNEL(R, prefix##_warp, params, perform(multipeer::this_warp(), __VA_ARGS__)) \
  MULTIPEER_IN_KERNEL(R, prefix##_block, params, perform(multipeer::this_block(), __VA_ARGS__))

#define MULTIPEER_ALL_FORMS(R, name, params, ...)                          \
  MULTIPEER_PLAIN(R, nvshmem_##name, params, __VA_ARGS__)                  \
  MULTIPEER_ON_STREAM(R, nvshmemx_##name##_on_stream, params, __VA_ARGS__) \
  MULTIPEER_BY_GROUPS(R, nvshmemx_##name, params, __VA_ARGS__)

// ---- Puts and gets

#define MULTIPEER_TRANSFER(put, get, nbi, T, unit, blocks)                                   \
  MULTIPEER_ALL_FORMS(void, put##nbi, (T * dst, const T* src, size_t count, int pe),         \
                      Put{dst, pe, src, count * (unit), blocks})                             \
  MULTIPEER_ALL_FORMS(void, get##nbi, (T * dst, const T* src, size_t count, int pe),         \
                      Get{src, pe, dst, count * (unit), blocks})                             \
  MULTIPEER_ALL_FORMS(                                                                       \
      void, put##_signal##nbi,                                                               \
      (T * dst, const T* src, size_t count, uint64_t* flag, uint64_t value, int op, int pe), \
      PutSignal{{dst, pe, src, count * (unit), blocks}, {flag, pe, op, value}})

#define MULTIPEER_TRANSFERS(put, get, T, unit)  \
  MULTIPEER_TRANSFER(put, get, , T, unit, true) \
  MULTIPEER_TRANSFER(put, get, _nbi, T, unit, false)

#define MULTIPEER_STRIDED(put, get, T, W)                                                    \
  MULTIPEER_ALL_FORMS(                                                                       \
      void, put,                                                                             \
      (T * dst, const T* src, ptrdiff_t dst_step, ptrdiff_t src_step, size_t count, int pe), \
      Strided<W, true>{dst, pe, src, dst_step, src_step, count})                             \
  MULTIPEER_ALL_FORMS(                                                                       \
      void, get,                                                                             \
      (T * dst, const T* src, ptrdiff_t dst_step, ptrdiff_t src_step, size_t count, int pe), \
      Strided<W, false>{src, pe, dst, src_step, dst_step, count})

#define MULTIPEER_SIZED(bits, W)                              \
  MULTIPEER_TRANSFERS(put##bits, get##bits, void, (bits) / 8) \
  MULTIPEER_STRIDED(iput##bits, iget##bits, void, W)

#define MULTIPEER_TYPED(name, T, As)                                                   \
  MULTIPEER_TRANSFERS(name##_put, name##_get, T, sizeof(T))                            \
  MULTIPEER_STRIDED(name##_iput, name##_iget, T, Bits<T>)                              \
  MULTIPEER_PLAIN(void, nvshmem_##name##_p, (T * dst, T value, int pe),                \
                  PutValue<Bits<T>>{dst, pe, to_word(value)})                          \
  MULTIPEER_ON_STREAM(void, nvshmemx_##name##_p_on_stream, (T * dst, T value, int pe), \
                      PutValue<Bits<T>>{dst, pe, to_word(value)})                      \
  MULTIPEER_ANYWHERE T nvshmem_##name##_g(const T* src, int pe) {                      \
    using namespace multipeer::nvshmem;                                                \
    return from_word<T>(issue(GetValue<Bits<T>>{src, pe}, true));                      \
  }                                                                                    \
  inline T nvshmemx_##name##_g_on_stream(const T* src, int pe, cudaStream_t stream) {  \
    using namespace multipeer::nvshmem;                                                \
    return from_word<T>(submit({stream, false}, GetValue<Bits<T>>{src, pe}, true));    \
  }

MULTIPEER_TRANSFERS(putmem, getmem, void, 1)
MULTIPEER_SIZED(8, uint8_t)
MULTIPEER_SIZED(16, uint16_t)
MULTIPEER_SIZED(32, uint32_t)
MULTIPEER_SIZED(64, uint64_t)
MULTIPEER_SIZED(128, multipeer::detail::Vector)
MULTIPEER_ALL_TYPES(MULTIPEER_TYPED)

MULTIPEER_PLAIN(void, nvshmemx_signal_op, (uint64_t* flag, uint64_t value, int op, int pe),
                SetSignal{flag, pe, op, value})
MULTIPEER_ON_STREAM(void, nvshmemx_signal_op_on_stream,
                    (uint64_t* flag, uint64_t value, int op, int pe),
                    SetSignal{flag, pe, op, value})

inline void nvshmemx_quiet_on_stream(cudaStream_t stream) {
  multipeer::nvshmem::submit({stream, false}, multipeer::nvshmem::Quiet{}, false);
}

// ---- Atomics

#define MULTIPEER_ATOMIC(R, function, T, params, update, value, expected)                          \
  MULTIPEER_ANYWHERE R function params {                                                           \
    using namespace multipeer::nvshmem;                                                            \
    constexpr bool fetches = !std::is_void_v<R>;                                                   \
    return static_cast<R>(from_word<T>(issue(                                                      \
        Atomic<Bits<T>>{at, pe, Update::update, fetches, to_word<T>(value), to_word<T>(expected)}, \
        fetches)));                                                                                \
  }

// One function that fetches nothing, and one that does.
#define MULTIPEER_UPDATES(prefix, quiet, fetching, T, update)                           \
  MULTIPEER_ATOMIC(void, prefix##quiet, T, (T * at, T value, int pe), update, value, 0) \
  MULTIPEER_ATOMIC(T, prefix##fetching, T, (T * at, T value, int pe), update, value, 0)

#define MULTIPEER_EXCHANGES(name, T, As)                           \
  MULTIPEER_UPDATES(nvshmem_##name##_atomic, _set, _swap, T, swap) \
  MULTIPEER_ATOMIC(T, nvshmem_##name##_atomic_fetch, T, (const T* at, int pe), add, 0, 0)

#define MULTIPEER_COUNTERS(name, T, As)                                                  \
  MULTIPEER_UPDATES(nvshmem_##name##_atomic, _add, _fetch_add, T, add)                   \
  MULTIPEER_ATOMIC(void, nvshmem_##name##_atomic_inc, T, (T * at, int pe), add, 1, 0)    \
  MULTIPEER_ATOMIC(T, nvshmem_##name##_atomic_fetch_inc, T, (T * at, int pe), add, 1, 0) \
  MULTIPEER_ATOMIC(T, nvshmem_##name##_atomic_compare_swap, T,                           \
                   (T * at, T expected, T value, int pe), compare_swap, value, expected)

#define MULTIPEER_MASKS(name, T, As)                                    \
  MULTIPEER_UPDATES(nvshmem_##name##_atomic, _and, _fetch_and, T, band) \
  MULTIPEER_UPDATES(nvshmem_##name##_atomic, _or, _fetch_or, T, bor)    \
  MULTIPEER_UPDATES(nvshmem_##name##_atomic, _xor, _fetch_xor, T, bxor)

MULTIPEER_ATOMIC_TYPES(MULTIPEER_EXCHANGES)
MULTIPEER_FLOAT_TYPES(MULTIPEER_EXCHANGES)
MULTIPEER_ATOMIC_TYPES(MULTIPEER_COUNTERS)
MULTIPEER_BITWISE_ATOMIC_TYPES(MULTIPEER_MASKS)

// ---- Waits and tests

#define MULTIPEER_LIST(As, value, values)                                                   \
  WaitAll<As> {                                                                             \
    reinterpret_cast<As*>(at), count, skip, cmp, value, reinterpret_cast<const As*>(values) \
  }

#define MULTIPEER_SEARCHES(prefix, suffix, T, waits, last, ...)                                \
  MULTIPEER_IN_KERNEL(size_t, prefix##_any##suffix,                                            \
                      (T * at, size_t count, const int* skip, int cmp, last),                  \
                      find_any<waits>(__VA_ARGS__))                                            \
  MULTIPEER_IN_KERNEL(size_t, prefix##_some##suffix,                                           \
                      (T * at, size_t count, size_t* indices, const int* skip, int cmp, last), \
                      find_some<waits>(__VA_ARGS__, indices))

#define MULTIPEER_LISTS(name, suffix, T, last, ...)                                   \
  MULTIPEER_SEARCHES(nvshmem_##name##_wait_until, suffix, T, true, last, __VA_ARGS__) \
  MULTIPEER_SEARCHES(nvshmem_##name##_test, suffix, T, false, last, __VA_ARGS__)      \
  MULTIPEER_IN_KERNEL(void, nvshmem_##name##_wait_until_all##suffix,                  \
                      (T * at, size_t count, const int* skip, int cmp, last),         \
                      perform(multipeer::this_thread(), __VA_ARGS__))                 \
  MULTIPEER_IN_KERNEL(int, nvshmem_##name##_test_all##suffix,                         \
                      (T * at, size_t count, const int* skip, int cmp, last),         \
                      is_met(test_all(world(), words_of(__VA_ARGS__))))               \
  MULTIPEER_ON_STREAM(void, nvshmemx_##name##_wait_until_all##suffix##_on_stream,     \
                      (T * at, size_t count, const int* skip, int cmp, last), __VA_ARGS__)

#define MULTIPEER_WAITS(name, T, As)                                                            \
  MULTIPEER_IN_KERNEL(void, nvshmem_##name##_wait_until, (T * at, int cmp, T value),            \
                      wait_for(at, cmp, value))                                                 \
  MULTIPEER_IN_KERNEL(int, nvshmem_##name##_test, (T * at, int cmp, T value),                   \
                      is_met(test_word(world(), at, compare_of(cmp), value)))                   \
  MULTIPEER_ON_STREAM(void, nvshmemx_##name##_wait_until_on_stream, (T * at, int cmp, T value), \
                      WaitAll<As>{reinterpret_cast<As*>(at), 1, nullptr, cmp, value, nullptr})  \
  MULTIPEER_LISTS(name, , T, T value, MULTIPEER_LIST(As, value, 0))                             \
  MULTIPEER_LISTS(name, _vector, T, T* values, MULTIPEER_LIST(As, 0, values))

MULTIPEER_WAIT_TYPES(MULTIPEER_WAITS)

MULTIPEER_IN_KERNEL(uint64_t, nvshmem_signal_wait_until, (uint64_t* flag, int cmp, uint64_t value),
                    wait_for(flag, cmp, value))
MULTIPEER_ON_STREAM(void, nvshmemx_signal_wait_until_on_stream,
                    (uint64_t* flag, int cmp, uint64_t value),
                    WaitAll<uint64_t>{flag, 1, nullptr, cmp, value, nullptr})

MULTIPEER_ANYWHERE uint64_t nvshmem_signal_fetch(uint64_t* flag) {
  return multipeer::nvshmem::issue(multipeer::nvshmem::ReadSignal{flag}, true);
}

// ---- Collectives. A sync is a barrier too.

#define MULTIPEER_BARRIERS(of_team, of_all)                                     \
  MULTIPEER_ALL_FORMS(int, of_team, (nvshmem_team_t team), Barrier{team})       \
  MULTIPEER_PLAIN(void, nvshmem_##of_all, (), Barrier{NVSHMEM_TEAM_WORLD})      \
  MULTIPEER_BY_GROUPS(void, nvshmemx_##of_all, (), Barrier{NVSHMEM_TEAM_WORLD}) \
  inline void nvshmemx_##of_all##_on_stream(cudaStream_t stream) {              \
    nvshmemx_##of_team##_on_stream(NVSHMEM_TEAM_WORLD, stream);                 \
  }

MULTIPEER_BARRIERS(barrier, barrier_all)
MULTIPEER_BARRIERS(team_sync, sync_all)
#define nvshmem_sync nvshmem_team_sync

#define MULTIPEER_SPREADS(broadcast, collect, all_to_all, T, unit)                                 \
  MULTIPEER_ALL_FORMS(int, broadcast,                                                              \
                      (nvshmem_team_t team, T * dst, const T* src, size_t count, int root),        \
                      Spread{Spread::kBroadcast, team, dst, src, count * (unit), root})            \
  MULTIPEER_ALL_FORMS(int, collect, (nvshmem_team_t team, T * dst, const T* src, size_t count),    \
                      Spread{Spread::kCollect, team, dst, src, count * (unit), 0})                 \
  MULTIPEER_ALL_FORMS(int, all_to_all, (nvshmem_team_t team, T * dst, const T* src, size_t count), \
                      Spread{Spread::kAllToAll, team, dst, src, count * (unit), 0})

#define MULTIPEER_TYPED_SPREADS(name, T, As) \
  MULTIPEER_SPREADS(name##_broadcast, name##_fcollect, name##_alltoall, T, sizeof(T))

#define MULTIPEER_REDUCTIONS(prefix, T, As, op)                                      \
  MULTIPEER_ALL_FORMS(int, prefix##_reduce,                                          \
                      (nvshmem_team_t team, T * dst, const T* src, size_t count),    \
                      Reduce<As>{{multipeer::Op::op, false, team, dst, src, count}}) \
  MULTIPEER_ALL_FORMS(int, prefix##_reducescatter,                                   \
                      (nvshmem_team_t team, T * dst, const T* src, size_t count),    \
                      Reduce<As>{{multipeer::Op::op, true, team, dst, src, count}})

#define MULTIPEER_NUMBER_REDUCTIONS(name, T, As) \
  MULTIPEER_REDUCTIONS(name##_sum, T, As, sum)   \
  MULTIPEER_REDUCTIONS(name##_prod, T, As, prod) \
  MULTIPEER_REDUCTIONS(name##_min, T, As, min)   \
  MULTIPEER_REDUCTIONS(name##_max, T, As, max)

#define MULTIPEER_BITWISE_REDUCTIONS(name, T, As) \
  MULTIPEER_REDUCTIONS(name##_and, T, As, band)   \
  MULTIPEER_REDUCTIONS(name##_or, T, As, bor)     \
  MULTIPEER_REDUCTIONS(name##_xor, T, As, bxor)

MULTIPEER_SPREADS(broadcastmem, fcollectmem, alltoallmem, void, 1)
MULTIPEER_ALL_TYPES(MULTIPEER_TYPED_SPREADS)
MULTIPEER_NUMBER_TYPES(MULTIPEER_NUMBER_REDUCTIONS)
MULTIPEER_BITWISE_TYPES(MULTIPEER_BITWISE_REDUCTIONS)

MULTIPEER_IN_KERNEL(int, nvshmemx_double2_maxloc_reduce_block,
                    (nvshmem_team_t team, double2* dst, const double2* src, size_t count),
                    perform(multipeer::this_block(),
                            Reduce<Located>{{multipeer::Op::max, false, team, dst, src, count}}))
