// Multicast: one call that writes to, or reduces over, the parts of all ranks.
#pragma once

#include <multipeer/detail/switch.cuh>
#include <multipeer/detail/total.cuh>
#include <multipeer/handle.cuh>

namespace multipeer {

// One channel to every member of a handle, this rank included. Its calls are one-sided, and are
// ordered in each member's channel as a put or a get is.
//
// They work on any windows over any transports, and use the NVSwitch where they can. Source and
// destination must be the same bytes, or not overlap.
class Multicast {
 public:
  MULTIPEER_FN Multicast(const Handle& handle, uint32_t channel) : h_(handle), channel_(channel) {}

  // Whether the switch serves this window as the destination of a put, or the source of a reduce.
  // It then takes all whole vectors of 16 bytes, if both offsets are multiples of 16.
  MULTIPEER_FN bool in_switch(const Window& window) const {
    return detail::kHasMultimem && detail::multicast_among(data(window), h_.size());
  }

  // Copies from this rank's part of `src` to every member's part of `dst`. On return the source may
  // be reused, and the group sees its own rank's copy. Another member sees the data after a later
  // signal, message, flush or barrier.
  template <class Group>
  MULTIPEER_FN Status put(const Group& group, const Window& dst, size_t dst_offset,
                          const Window& src, size_t src_offset, size_t bytes) const {
    const detail::Move m{detail::Move::kPut, data(src), data(dst), src_offset, dst_offset, bytes};
    if (const Status entered = enter(group, m); !entered) return fail_or_refuse(entered.code(), m);
    const size_t done = in_switch(dst) ? detail::put_by_switch(group, m) : 0;
    if (done == bytes) return leave(group);

    const bool in_place = dst.data() + dst_offset == src.data() + src_offset;
    for (int i = in_place; i < h_.size(); ++i) {
      const Status put = member(i).channel(channel_).put_async(group, dst, dst_offset + done, src,
                                                               src_offset + done, bytes - done);
      if (!put) return put;
    }
    // Queues may still be reading the source. One flush waits for them all.
    return h_.nvl_size() < h_.size() ? h_.flush(group) : leave(group);
  }

  // Reduces `count` elements of every member's part of `src` into this rank's part of `dst`. The
  // members must have published them, by a barrier or a signal. On return the group sees the
  // result.
  //
  // The result has the same bits with and without the switch, except for a sum of floating-point
  // numbers. Its order and rounding are not fixed, so it can also differ from rank to rank.
  template <class T, class Group>
  MULTIPEER_FN Status reduce(const Group& group, const Window& dst, size_t dst_offset,
                             const Window& src, size_t src_offset, size_t count, Op op) const {
    static_assert(detail::kOneOf<T, float, Half, BFloat16, int32_t, uint32_t, int64_t, uint64_t>,
                  "want float, Half, BFloat16, or an integer of 32 or 64 bits from <stdint.h>");
    const size_t bytes = detail::least(count, ~size_t{0} / sizeof(T)) * sizeof(T);
    const detail::Move m{detail::Move::kGet, data(dst), data(src), dst_offset, src_offset, bytes};
    if (op > Op::max) {
      return detail::refuse(h_, Code::bad_argument,
                            "multicast reduce with operation {}; use sum, min or max", op);
    }
    if ((dst_offset | src_offset) % sizeof(T) != 0) return fail_or_refuse(Code::bad_argument, m);
    if (const Status entered = enter(group, m); !entered) return fail_or_refuse(entered.code(), m);
    size_t done = in_switch(src) ? detail::reduce_by_switch<T>(group, m, op) : 0;

    const size_t vectors = (dst_offset | src_offset) % 16 == 0 ? bytes / 16 * 16 : 0;
    Status status;
    while (status && done < vectors)
      status = reduce_tile<T, detail::Vector>(group, m, op, done, vectors);
    while (status && done < bytes) status = reduce_tile<T, T>(group, m, op, done, bytes);
    return status ? leave(group) : fail_or_refuse(status.code(), m);
  }

 private:
  MULTIPEER_FN static const detail::WindowData& data(const Window& window) {
    return detail::Access::data(window);
  }

  // Members count from this rank, so that the ranks do not all start with the same one.
  MULTIPEER_FN Peer member(int i) const {
    return h_.peer(h_.rank() + i - (h_.rank() + i < h_.size() ? 0 : h_.size()), nullptr);
  }
  MULTIPEER_FN detail::ChannelData channel_to(int i) const {
    return detail::Access::data(member(i).channel(channel_));
  }

  // Ends a call that has not succeeded. It passes on a failure of the transport, and refuses the
  // call for any other code.
  MULTIPEER_FN Code fail_or_refuse(Code code, const detail::Move& m) const {
    if (!detail::is_refusal(code)) return code;
    return detail::refuse(
        h_, code,
        m.way == detail::Move::kPut
            ? "multicast put of {} bytes from offset {} of a window of {} bytes to "
              "offset {} of one of {} bytes, on channel {}"
            : "multicast reduce of {} bytes to offset {} of a window of {} bytes from "
              "offset {} of one of {} bytes, on channel {}",
        m.bytes, m.near_offset, m.near.bytes, m.far_offset, m.far.bytes, channel_);
  }

  // Checks a call before it touches any member's memory. This is also the call's opening barrier.
  template <class Group>
  MULTIPEER_FN Status enter(const Group& group, const detail::Move& m) const {
    const detail::ChannelData own = channel_to(0);
    if (own.status != Code::ok) return own.status;
    if (!detail::holds(m.near, own.watch.rank, m.near_offset, m.bytes) ||
        !detail::holds(m.far, own.watch.rank, m.far_offset, m.bytes) ||
        detail::form_of(m.far) == detail::Form::opened)
      return Code::bad_window;
    if (m.overlaps_in_part()) return Code::bad_argument;

    bool connected = true, within = true;
    for (int i = group.rank(); i < h_.size(); i += group.size()) {
      const detail::ChannelData to = channel_to(i);
      connected &= to.status == Code::ok;
      const size_t there = detail::bytes_at(m.far, to.watch.peer);
      within &= (there != 0 || m.far.bytes == 0) && detail::fits(there, m.far_offset, m.bytes);
      if (!to.mapped()) continue;
      to.mark_unfenced(this_thread());
      detail::check_registered_buffer(to, m.far);
    }
    if (MULTIPEER_LIKELY(group.all(connected & within & own.watch.healthy()))) return Code::ok;
    if (!group.all(within)) return Code::bad_window;
    return group.all(connected) ? own.watch.failure() : Code::unconnected;
  }

  template <class Group>
  MULTIPEER_FN static Status leave(const Group& group) {
    group.sync();
    return Code::ok;
  }

  // Reduces as much of [done, end) as the group can hold in registers, and moves `done` past it.
  //
  // A NIC can write only to registered memory, so a network member's elements are first fetched
  // into the destination. That is safe even if the destination is the source, because this rank's
  // own elements are read first.
  template <class T, class Unit, class Group>
  MULTIPEER_FN Status reduce_tile(const Group& group, const detail::Move& m, Op op, size_t& done,
                                  size_t end) const {
    constexpr uint32_t kDepth = 4;
    const uint32_t first = group.rank() * sizeof(Unit), stride = group.size() * sizeof(Unit);
    const uint32_t bytes =
        static_cast<uint32_t>(detail::least<size_t>(end - done, kDepth * stride));
    const detail::Move tile{m.way, m.near, m.far, m.near_offset + done, m.far_offset + done, bytes};
    detail::Total<T, Unit> totals[kDepth];
    MULTIPEER_NO_UNROLL
    for (int i = 0; i < h_.size(); ++i) {
      const detail::ChannelData from = channel_to(i);
      const char* elements = tile.far_end(from.watch.peer);
      if (from.entry.queued || !tile.has_part(detail::Move::kGet, elements)) {
        const Status got = from.entry.queued ? detail::move_queued(group, from, tile, true, {})
                                             : detail::move_on_visit(group, from, tile, true);
        if (!got) return got;
        elements = tile.near_end();
      }
      elements = detail::in_global(elements);
      Unit held[kDepth] = {};
      MULTIPEER_UNROLL
      for (uint32_t k = 0; k < kDepth; ++k) {
        if (first + k * stride < bytes) held[k] = detail::load<Unit>(elements + first + k * stride);
      }
      MULTIPEER_UNROLL
      for (uint32_t k = 0; k < kDepth; ++k) {
        i == 0 ? totals[k].start(held[k]) : totals[k].take(op, held[k]);
      }
    }
    MULTIPEER_UNROLL
    for (uint32_t k = 0; k < kDepth; ++k) {
      if (first + k * stride < bytes)
        detail::store(tile.near_end() + first + k * stride, totals[k].result());
    }
    done += bytes;
    return Code::ok;
  }

  Handle h_;
  uint32_t channel_;
};

}  // namespace multipeer
