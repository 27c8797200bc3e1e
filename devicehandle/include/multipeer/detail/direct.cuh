// Puts and gets on mapped peers: copies between windows.
#pragma once

#include <multipeer/detail/bulk_pipeline.cuh>
#include <multipeer/window.cuh>

namespace multipeer::detail {

// A place in some rank's part of a window.
struct Place {
  const Window& window;
  size_t offset;
  int32_t rank;  // or kHere

  static constexpr int32_t kHere = -1;

  MULTIPEER_FN char* pointer() const {
    return (rank == kHere ? window.data() : base_of(window, rank)) + offset;
  }
};

// Units that a thread holds in a copy of one round.
constexpr uint32_t kOneRoundDepth = 2;

// A copy small enough to sit in the group's registers. After a wait's acquire, every load goes to
// L2. Here the data, the peer's address and the failure word make that trip together.
template <class Unit, class Group>
MULTIPEER_FN bool copy_in_one_round(const Group& group, const Watch& watch, Place to, Place from,
                                    uint32_t bytes) {
  const uint32_t first = group.rank() * sizeof(Unit), stride = group.size() * sizeof(Unit);
  const char* src = from.pointer();
  char* dst = to.pointer();
  group.sync();
  Unit held[kOneRoundDepth] = {};
  MULTIPEER_UNROLL
  for (uint32_t k = 0; k < kOneRoundDepth; ++k) {
    if (first + k * stride < bytes) held[k] = load<Unit>(src + first + k * stride);
  }
  if (!group.all(watch.healthy())) return false;
  MULTIPEER_UNROLL
  for (uint32_t k = 0; k < kOneRoundDepth; ++k) {
    if (first + k * stride < bytes) store(dst + first + k * stride, held[k]);
  }
  return true;
}

// Opens with a barrier, and returns to all threads whether the rank is healthy. The copy is done
// once they have passed another.
template <class Group>
MULTIPEER_FN bool copy_between(const Group& group, const Watch& watch, Place to, Place from,
                               size_t bytes) {
  const size_t grain = to.offset | from.offset | bytes;
  const size_t units = kOneRoundDepth * group.size();
  if (grain % 16 == 0 && bytes <= units * 16) {
    return copy_in_one_round<Vector>(group, watch, to, from, static_cast<uint32_t>(bytes));
  }
  if (grain % 8 == 0 && bytes <= units * 8) {
    return copy_in_one_round<uint64_t>(group, watch, to, from, static_cast<uint32_t>(bytes));
  }

  DirectRoute route{{}, from.pointer(), to.pointer(), bytes};
  bool ok = group.all(watch.healthy());
  if (ok && !try_bulk(group, route, ok, bytes, route.src, route.dst)) {
    copy({group.rank(), group.size()}, {route.src, route.dst, nullptr, bytes, 0}, Identity{});
  }
  return ok;
}

// Returns when the group's earlier stores are visible everywhere. The barrier puts them before the
// leader's fence, which is cumulative.
template <class Group>
MULTIPEER_FN Status flush(const Group& group, const Watch& watch) {
  group.sync();
  if (group.is_leader()) fence();
  return watch.settle(group, watch.healthy());
}

}  // namespace multipeer::detail
