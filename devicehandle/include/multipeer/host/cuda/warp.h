// CUDA's calls among the lanes of a warp. Lanes that have returned, or that a partial warp lacks,
// take no part.
#pragma once

#include <unwind.h>

#include "multipeer/host/runtime.h"

namespace multipeer::host::detail {

inline unsigned lane() { return Block::current().lane(); }

template <class T>
Gathered gather(unsigned mask, T value) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  Gathered gathered;
  Block::current().meet(mask, bits, gathered);
  return gathered;
}

template <class T>
T value_of(unsigned mask, T value, unsigned source) {
  static_assert(sizeof value <= 8);
  const Gathered gathered = gather(mask, value);
  memcpy(static_cast<void*>(&value), &gathered.values[source % warpSize], sizeof value);
  return value;
}

inline unsigned lanes_with(const Gathered& gathered, uint64_t value) {
  unsigned lanes = 0;
  for (unsigned i = 0; i < warpSize; i++) lanes |= unsigned{gathered.values[i] == value} << i;
  return lanes & gathered.lanes;
}

template <class T, class Combine>
T combine_lanes(unsigned mask, T value, Combine combine) {
  const Gathered gathered = gather(mask, value);
  for (unsigned rest = gathered.lanes & ~(1u << lane()); rest; rest &= rest - 1) {
    value = combine(value, static_cast<T>(gathered.values[__builtin_ctz(rest)]));
  }
  return value;
}

// What a warp's call makes of a T: small integers become int. The 16-bit floats add themselves.
template <class T, class = void>
struct LaneValue {};
template <class T>
struct LaneValue<T, std::enable_if_t<std::is_arithmetic_v<T> || std::is_enum_v<T>>> {
  using Type = decltype(+T());
};
template <class T>
using InLane = typename LaneValue<T>::Type;

// Hashes the calls that have led here, which tells two uses of one function apart.
inline uint64_t call_path() {
  uint64_t hash = 0;
  _Unwind_Backtrace(
      [](_Unwind_Context* frame, void* state) {
        uint64_t& sum = *static_cast<uint64_t*>(state);
        sum = (sum ^ _Unwind_GetIP(frame)) * 0x9e3779b97f4a7c15;
        return Block::starts_fibers(_Unwind_GetRegionStart(frame)) ? _URC_END_OF_STACK
                                                                   : _URC_NO_REASON;
      },
      &hash);
  return hash;
}

}  // namespace multipeer::host::detail

// `source` is the lane to read, where `first` and `last` bound the caller's segment of the warp.
#define MULTIPEER_HOST_SHUFFLE(name, Operand, source)                                             \
  template <class T>                                                                              \
  multipeer::host::detail::InLane<T> name(unsigned mask, T value, Operand operand,                \
                                          int width = warpSize) {                                 \
    using namespace multipeer::host::detail;                                                      \
    [[maybe_unused]] const unsigned own = lane(), first = own & -width, last = first + width - 1, \
                                    n = operand % 32u;                                            \
    return value_of<InLane<T>>(mask, value, source);                                              \
  }
MULTIPEER_HOST_SHUFFLE(__shfl_sync, int, first + (n & (width - 1)))
MULTIPEER_HOST_SHUFFLE(__shfl_up_sync, unsigned, own >= first + n ? own - n : own)
MULTIPEER_HOST_SHUFFLE(__shfl_down_sync, unsigned, own + n <= last ? own + n : own)
MULTIPEER_HOST_SHUFFLE(__shfl_xor_sync, int, (own ^ n) <= last ? own ^ n : own)
#undef MULTIPEER_HOST_SHUFFLE

inline unsigned __ballot_sync(unsigned mask, int vote) {
  using namespace multipeer::host::detail;
  return lanes_with(gather(mask, vote != 0), true);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T, class Value = multipeer::host::detail::InLane<T>>
unsigned __match_any_sync(unsigned mask, T value) {
  using namespace multipeer::host::detail;
  const Gathered gathered = gather<Value>(mask, value);
  return lanes_with(gathered, gathered.values[lane()]);
}

template <class T, class Value = multipeer::host::detail::InLane<T>>
unsigned __match_all_sync(unsigned mask, T value, int* same) {
  using namespace multipeer::host::detail;
  const Gathered gathered = gather<Value>(mask, value);
  *same = lanes_with(gathered, gathered.values[lane()]) == gathered.lanes;
  return *same ? gathered.lanes : 0;
}

inline int __uni_sync(unsigned mask, int vote) {
  int same;
  __match_all_sync(mask, vote != 0, &same);
  return same;
}

#define MULTIPEER_HOST_REDUCE(name, T, result)                                                   \
  template <class = void>                                                                        \
  T name(unsigned mask, T value) {                                                               \
    return multipeer::host::detail::combine_lanes(mask, value, [](T a, T b) { return result; }); \
  }
MULTIPEER_HOST_REDUCE(__reduce_add_sync, int, 0u + a + b)
MULTIPEER_HOST_REDUCE(__reduce_min_sync, int, a < b ? a : b)
MULTIPEER_HOST_REDUCE(__reduce_max_sync, int, a > b ? a : b)
MULTIPEER_HOST_REDUCE(__reduce_add_sync, unsigned, a + b)
MULTIPEER_HOST_REDUCE(__reduce_min_sync, unsigned, a < b ? a : b)
MULTIPEER_HOST_REDUCE(__reduce_max_sync, unsigned, a > b ? a : b)
MULTIPEER_HOST_REDUCE(__reduce_and_sync, unsigned, (a & b))
MULTIPEER_HOST_REDUCE(__reduce_or_sync, unsigned, a | b)
MULTIPEER_HOST_REDUCE(__reduce_xor_sync, unsigned, a ^ b)
#undef MULTIPEER_HOST_REDUCE

// The lanes that reach this call, by the same calls, before they wait for anything else.
inline unsigned __activemask() {
  using namespace multipeer::host::detail;
  return Block::current().lanes_at(call_path());
}
