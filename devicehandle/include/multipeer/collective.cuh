// Collectives for kernels, over any mix of transports. They are built on <multipeer/device.cuh>
// alone, and take none of a transport's signals or barriers.
#pragma once

#include <multipeer/collective/all_to_all.cuh>
#include <multipeer/collective/large.cuh>
#include <multipeer/collective/small.cuh>

namespace multipeer::collective {

// An independent sequence of collectives. One group of each member uses a lane at a time, and all
// make the same calls with the same sizes, windows and offsets. To use several blocks, give each a
// lane and a share of the buffer.
//
// A call takes in what its group did before. On return the group sees the whole output, and may
// reuse the input. Pieces of different members lie `stride` apart, by default end to end.
class Lane {
 public:
  // Everything that the members' groups did before is then visible to each, as after
  // Handle::barrier.
  template <class Group>
  MULTIPEER_FN Status barrier(const Group& group) const {
    if (!exists()) return Code::bad_channel;
    detail::Call<Group> call(group, w_, index_, kBarrier);
    return outcome(call.agree(w_.team.flush(group)) && call.enter());
  }

  // In place, `dst` is `src`.
  template <class Group>
  MULTIPEER_FN Status broadcast(const Group& group, Place dst, Place src, size_t bytes,
                                int root) const {
    if (root < 0 || root >= w_.team.size()) return Code::bad_rank;
    if (const Status valid = check(dst, bytes, src, bytes); !valid || bytes == 0) return valid;
    detail::Call<Group> call(group, w_, index_, signature(kBroadcast, bytes, root, dst.offset));
    if (bytes > w_.small_bytes)
      return outcome(detail::broadcast_large(call, dst, src, bytes, root));
    return keep(call, {dst, src, 0, 0, static_cast<uint32_t>(bytes), root});
  }

  // Every member gives `bytes`. In place, `src` is the rank's own piece of `dst`.
  template <class Group>
  MULTIPEER_FN Status all_gather(const Group& group, Place dst, Place src, size_t bytes,
                                 size_t stride = 0) const {
    const detail::Slices pieces = pieces_of(bytes, stride);
    if (const Status valid = check(dst, pieces.total, src, bytes); !valid || bytes == 0)
      return valid;
    detail::Call<Group> call(group, w_, index_,
                             signature(kAllGather, bytes, pieces.stride, dst.offset));
    if (bytes <= w_.small_bytes)
      return keep(call, {dst, src, pieces.stride, 0, static_cast<uint32_t>(bytes), -1});
    return outcome(call.enter() && detail::gather_slices(call, dst, src, pieces));
  }

  // Every member has `bytes` for every other. In place, `dst` is `src`.
  template <class Group>
  MULTIPEER_FN Status all_to_all(const Group& group, Place dst, Place src, size_t bytes,
                                 size_t stride = 0) const {
    const detail::Slices pieces = pieces_of(bytes, stride);
    if (const Status valid = check(dst, pieces.total, src, pieces.total); !valid || bytes == 0)
      return valid;
    detail::Call<Group> call(group, w_, index_,
                             signature(kAllToAll, bytes, pieces.stride, dst.offset, src.offset));
    if (bytes <= w_.small_bytes)
      return keep(call, {dst, src, pieces.stride, pieces.stride, static_cast<uint32_t>(bytes), -1});
    return outcome(detail::all_to_all_large(call, dst, src, bytes, pieces.stride));
  }

  // If some member's output or input is too short, all get no_room and their `received` counts, and
  // no data moves. Input and output must not overlap.
  template <class Group>
  MULTIPEER_FN Status all_to_all_v(const Group& group, Place dst, Place src,
                                   const Counts& counts) const {
    if (!counts.send || !counts.received || counts.element_bytes == 0 ||
        counts.part >= counts.parts)
      return Code::bad_argument;
    if (const Status valid = check(dst, times(counts.capacity, counts.element_bytes), src, 0);
        !valid)
      return valid;
    detail::Call<Group> call(
        group, w_, index_,
        signature(kAllToAllV, counts.element_bytes, counts.parts, dst.offset, counts.part));
    bool fits = false;
    if (!detail::all_to_all_v(call, dst, src, counts, fits)) return outcome(false);
    return fits ? Code::ok : Code::no_room;
  }

  // T is float, Half, BFloat16, int32_t or int64_t. The result has the same bits on every member
  // and in every run. In place, `dst` is `src`.
  template <class T, class Group>
  MULTIPEER_FN Status all_reduce(const Group& group, Place dst, Place src, size_t count,
                                 Op op) const {
    const size_t bytes = times(count, sizeof(T));
    if ((dst.offset | src.offset) % sizeof(T) != 0) return Code::bad_argument;
    if (const Status valid = check(dst, bytes, src, bytes); !valid || bytes == 0) return valid;
    detail::Call<Group> call(group, w_, index_,
                             signature(kAllReduce, bytes, kind<T>(op), dst.offset, src.offset));
    if (MULTIPEER_LIKELY(bytes <= w_.small_bytes))
      return reduce<T>(call, op, {dst, src, 0, 0, static_cast<uint32_t>(bytes), -1});
    return outcome(
        detail::reduce_large<T>(call, op, dst, src, detail::Slices::of(bytes, call.size), true));
  }

  // Every member gets `count` elements; `stride` is in elements too. In place, `dst` is the rank's
  // own piece of `src`.
  template <class T, class Group>
  MULTIPEER_FN Status reduce_scatter(const Group& group, Place dst, Place src, size_t count, Op op,
                                     size_t stride = 0) const {
    const detail::Slices pieces = pieces_of(times(count, sizeof(T)), times(stride, sizeof(T)));
    if ((dst.offset | src.offset) % sizeof(T) != 0) return Code::bad_argument;
    if (const Status valid = check(dst, pieces.bytes, src, pieces.total); !valid || count == 0)
      return valid;
    detail::Call<Group> call(
        group, w_, index_,
        signature(kReduceScatter, pieces.bytes, pieces.stride, kind<T>(op), src.offset));
    if (pieces.bytes <= w_.small_bytes)
      return reduce<T>(call, op,
                       {dst, src, 0, pieces.stride, static_cast<uint32_t>(pieces.bytes), -1});
    return outcome(detail::reduce_large<T>(call, op, dst, src, pieces, false));
  }

 private:
  friend class Communicator;

  enum Kind : uint64_t {
    kBarrier,
    kBroadcast,
    kAllGather,
    kAllToAll,
    kAllToAllV,
    kAllReduce,
    kReduceScatter
  };
  static constexpr size_t kTooLong = ~size_t{0};

  MULTIPEER_FN Lane(const detail::Workspace& w, uint32_t index) : w_(w), index_(index) {}

  MULTIPEER_FN bool exists() const { return index_ < w_.lanes; }
  MULTIPEER_FN Status outcome(bool ok) const {
    return MULTIPEER_LIKELY(ok) ? Status() : w_.team.status();
  }

  // A hash of what all members must give alike. Each offset that a peer relies on is part of it.
  template <class... Values>
  MULTIPEER_FN static uint64_t signature(Kind call, Values... values) {
    uint64_t hash = call;
    ((hash = hash * 0xbf58476d1ce4e5b9 + values), ...);
    return hash;
  }
  MULTIPEER_FN static uint64_t number_of(float) { return 0; }
  MULTIPEER_FN static uint64_t number_of(Half) { return 1; }
  MULTIPEER_FN static uint64_t number_of(BFloat16) { return 2; }
  MULTIPEER_FN static uint64_t number_of(int32_t) { return 3; }
  MULTIPEER_FN static uint64_t number_of(int64_t) { return 4; }
  template <class T>
  MULTIPEER_FN static uint64_t kind(Op op) {
    return number_of(T{}) * 4 + static_cast<uint32_t>(op);
  }

  MULTIPEER_FN static size_t times(size_t a, size_t b) {
    return a > kTooLong / b ? kTooLong : a * b;
  }

  MULTIPEER_FN detail::Slices pieces_of(size_t bytes, size_t stride) const {
    constexpr size_t kMost = size_t{1} << 44;  // times any number of members, it does not overflow
    if (stride == 0) stride = bytes;
    return {stride, bytes,
            bytes <= stride && stride < kMost ? (w_.team.size() - 1) * stride + bytes : kTooLong};
  }

  MULTIPEER_FN static bool holds(Place place, size_t bytes) {
    return (place.offset <= place.window.size()) & (bytes <= place.window.size() - place.offset);
  }

  MULTIPEER_FN Status check(Place dst, size_t dst_bytes, Place src, size_t src_bytes) const {
    if (MULTIPEER_LIKELY(exists() & holds(dst, dst_bytes) & holds(src, src_bytes))) return Code::ok;
    return exists() ? Code::bad_window : Code::bad_channel;
  }

  template <class Group>
  MULTIPEER_FN Status keep(detail::Call<Group>& call, const detail::Trade& trade) const {
    return outcome(detail::trade_small(call, trade, detail::Keep{trade}));
  }

  template <class T, class Group>
  MULTIPEER_FN Status reduce(detail::Call<Group>& call, Op op, const detail::Trade& trade) const {
    return outcome(detail::trade_small(call, trade, detail::Reduce<T>{trade, op}));
  }

  const detail::Workspace& w_;
  uint32_t index_;
};

// Made by the Go package collective for a team. Take it as `const __grid_constant__ Communicator`,
// and keep blocks at 512 threads or fewer: otherwise every thread copies it, or spills registers.
class Communicator {
 public:
  MULTIPEER_FN const Handle& team() const { return w_.team; }
  MULTIPEER_FN uint32_t lanes() const { return w_.lanes; }

  // A lane that does not exist gives bad_channel from its calls.
  MULTIPEER_FN Lane lane(uint32_t index) const { return {w_, index}; }

 private:
  detail::Workspace w_;
};

static_assert(sizeof(Communicator) == 224, "the host passes it by value");

}  // namespace multipeer::collective
