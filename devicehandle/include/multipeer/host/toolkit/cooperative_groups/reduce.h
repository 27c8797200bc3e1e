// <cooperative_groups/reduce.h> for the host device.
#pragma once

#include "multipeer/host/toolkit/cooperative_groups.h"

namespace cooperative_groups {

#define MULTIPEER_HOST_FUNCTOR(name, result)        \
  template <class T>                                \
  struct name {                                     \
    T operator()(T a, T b) const { return result; } \
  };
MULTIPEER_HOST_FUNCTOR(plus, a + b)
MULTIPEER_HOST_FUNCTOR(less, b < a ? b : a)
MULTIPEER_HOST_FUNCTOR(greater, a < b ? b : a)
MULTIPEER_HOST_FUNCTOR(bit_and, (a & b))
MULTIPEER_HOST_FUNCTOR(bit_or, a | b)
MULTIPEER_HOST_FUNCTOR(bit_xor, a ^ b)
#undef MULTIPEER_HOST_FUNCTOR

template <class T, class Combine = plus<T>>
T inclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  for (unsigned step = 1; step < group.size(); step *= 2) {
    const T before = group.shfl_up(value, step);
    if (step <= group.thread_rank()) value = combine(value, before);
  }
  return value;
}

template <class T, class Combine = plus<T>>
T exclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  value = group.shfl_up(inclusive_scan(group, value, combine), 1);
  return group.thread_rank() ? value : T{};
}

// Sums of floats are taken in the order of a GPU's.
template <class T, class Combine>
T reduce(const coalesced_group& group, T value, Combine combine) {
  return group.shfl(inclusive_scan(group, value, combine), group.size() - 1);
}

template <unsigned kThreads, class Parent, class T, class Combine>
T reduce(const thread_block_tile<kThreads, Parent>& tile, T value, Combine combine) {
  for (unsigned bit = kThreads / 2; bit; bit /= 2)
    value = combine(value, tile.shfl_xor(value, bit));
  return value;
}

}  // namespace cooperative_groups
