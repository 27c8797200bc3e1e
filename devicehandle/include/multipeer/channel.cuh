// Channels: ordered, independent paths to one peer.
#pragma once

#include <multipeer/detail/arrival.cuh>
#include <multipeer/detail/direct.cuh>
#include <multipeer/detail/exclusive.cuh>
#include <multipeer/detail/short_message.cuh>
#include <multipeer/signal.cuh>

namespace multipeer {

// Calls on one channel take effect at the peer in order: once the peer has seen a signal or
// received a message, it sees the channel's earlier puts and signals too.
//
// One group at a time may send on a channel, and one may receive. Any number of groups may put, get
// and signal on it, but a message is ordered behind such a call only if no other message was being
// sent during the call. All sizes are in bytes. A put or get within one rank is refused if its two
// ranges overlap in part.
class Channel {
 public:
  // Returns ok, or the reason why every call on this channel would be refused. Asking does not fail
  // the transport, unless the answer is bad_version.
  MULTIPEER_FN Status status() const { return detail::status_of(data_); }

  // Returns the same channel with another timeout for each wait.
  MULTIPEER_FN Channel within(uint64_t timeout_ns) const {
    Channel channel = *this;
    channel.data_.watch.timeout_ns = detail::with_timeout(data_.watch.timeout_ns, timeout_ns);
    return channel;
  }

  // Returns the same channel for a caller that handles refusals, which then do not fail the
  // transport.
  MULTIPEER_FN Channel lenient() const {
    Channel channel = *this;
    channel.data_.watch.timeout_ns |= detail::kLenient;
    return channel;
  }

  // Copies from this rank's part of `src` to the peer's part of `dst`. On return the source may be
  // reused. The data is visible to the peer after a later signal, message, flush or barrier.
  template <class Group>
  MULTIPEER_FN Status put(const Group& group, const Window& dst, size_t dst_offset,
                          const Window& src, size_t src_offset, size_t bytes) const {
    return move(group, outward(dst, dst_offset, src, src_offset, bytes), true);
  }

  // Like put, but the source may be reused only after a flush or barrier.
  template <class Group>
  MULTIPEER_FN Status put_async(const Group& group, const Window& dst, size_t dst_offset,
                                const Window& src, size_t src_offset, size_t bytes) const {
    return move(group, outward(dst, dst_offset, src, src_offset, bytes), false);
  }

  // Copies from the peer's part of `src` to this rank's part of `dst`. On return all threads of the
  // group see the data.
  template <class Group>
  MULTIPEER_FN Status get(const Group& group, const Window& dst, size_t dst_offset,
                          const Window& src, size_t src_offset, size_t bytes) const {
    return move(group, inward(dst, dst_offset, src, src_offset, bytes), true);
  }

  // Like get, but the data is there, and the peer may change its source, only after a flush or
  // barrier.
  template <class Group>
  MULTIPEER_FN Status get_async(const Group& group, const Window& dst, size_t dst_offset,
                                const Window& src, size_t src_offset, size_t bytes) const {
    return move(group, inward(dst, dst_offset, src, src_offset, bytes), false);
  }

  // A put and then a signal.
  template <class Group>
  MULTIPEER_FN Status put_signal(const Group& group, const Window& dst, size_t dst_offset,
                                 const Window& src, size_t src_offset, size_t bytes,
                                 Signal signal) const {
    const detail::Move m = outward(dst, dst_offset, src, src_offset, bytes);
    if (MULTIPEER_LIKELY(is_direct(m) & (signal.slot < data_.shape.signals) &
                         data_.entry.native_atomics)) {
      if (!MULTIPEER_LIKELY(detail::move_mapped(group, data_, m))) return end_failed(m);
      if (group.is_leader()) detail::raise_atomically(data_, signal);
      return Code::ok;
    }
    Code why = check(m, detail::check_signal(data_, signal.slot));
    const bool plain = is_plain(m.far);
    if (why == Code::ok && !plain) why = detail::move_on_visit(group, data_, m, true);
    if (why != Code::ok) {
      if (!detail::is_refusal(why)) return why;
      return detail::refuse(
          data_.watch, why,
          "put_signal of {} bytes from offset {} of a window of {} bytes to offset "
          "{} of one of {} bytes at {peer}, with signal {} on channel {}",
          bytes, src_offset, src.size(), dst_offset, detail::bytes_to_report(data_, m.far),
          signal.slot, data_.index);
    }
    if (data_.entry.queued) {
      detail::Transfer transfer = detail::transfer_of(m, m.near.parts, data_.watch.peer, true);
      if (!plain) transfer.bytes = 0;
      return detail::post_as_group(group, data_, transfer, detail::signal_update(data_, signal));
    }
    if (plain && !detail::move_mapped(group, data_, m)) return end_failed(m);
    return detail::raise(group, data_, signal);
  }

  // Raises a signal, once for the whole group. It is ordered behind the group's earlier puts,
  // signals and flags on this channel, and behind its stores through Peer::pointer.
  template <class Group>
  MULTIPEER_FN Status signal(const Group& group, Signal signal) const {
    if (const Code why = detail::check_signal(data_, signal.slot); why != Code::ok) {
      return detail::refuse(data_.watch, why, "signal {} to {peer} on channel {}", signal.slot,
                            data_.index);
    }
    if (data_.entry.queued)
      return detail::post_as_group(group, data_, {}, detail::signal_update(data_, signal));
    data_.mark_unfenced(group);
    return group.all(data_.watch.healthy()) ? detail::raise(group, data_, signal)
                                            : data_.watch.failure();
  }

  // Like a signal, but it sets an aligned 64-bit word in the peer's part of a window. So a library
  // can have as many flags as it likes, and leave the signals to the program's other kernels.
  template <class Group>
  MULTIPEER_FN Status set_flag(const Group& group, const Window& window, size_t offset,
                               uint64_t value) const {
    const detail::WindowData& w = detail::Access::data(window);
    const Code code = detail::set_flag(group, data_, w, offset, value);
    if (MULTIPEER_LIKELY(!detail::is_refusal(code))) return code;
    return detail::refuse(data_.watch, code,
                          "set_flag at offset {} of a window of {} bytes at {peer}, on channel {}",
                          offset, detail::bytes_to_report(data_, w), data_.index);
  }

  // Makes many puts, gets and flags on one window for the price of one, where each would have to
  // look up the peer's part, check a token or flush a queue. It returns `body(channel, window)`,
  // which must make those calls with the channel and the window that it is given, and no others.
  // There `window.size()` is the size of the peer's part.
  //
  // A rank that withdraws the window's token waits for the body, so that must not wait for a peer.
  template <class Group, class Body>
  MULTIPEER_FN Status visit(const Group& group, const Window& window, const Body& body) const {
    detail::Link via = data_;
    detail::Visit visit(detail::Access::data(window));
    if (const Code why = visit.begin(group, via); why != Code::ok) {
      return detail::refuse(data_.watch, why, "visit to a window at {peer}, on channel {}",
                            data_.index);
    }
    // A failed call is held only once it has left the gate, or the owner could not withdraw.
    via.watch.timeout_ns &= ~detail::kHolds;
    const Status status = visit.end(
        group, via, body(Channel({via, data_.index}), detail::Access::make<Window>(visit.far)));
    if (!status && !data_.watch.healthy()) (void)data_.watch.failure();
    return status;
  }

  // Sends a message from any memory. On return the source may be reused. It waits for the receiver
  // only if the message is longer than Handle::buffered_bytes, or earlier ones are still unread.
  template <class Group, class F = detail::Identity>
  MULTIPEER_FN Status send(const Group& group, const void* src, size_t bytes,
                           const F& functor = {}) const {
    MULTIPEER_USE_ALONE(use, group, data_.watch, "send", sending_side(data_), src, bytes);
    return detail::send_any(group, data_, static_cast<const char*>(src), bytes, functor);
  }

  // Receives the next message, which must have this length, into any memory. On return all threads
  // of the group see the data.
  template <class Group, class F = detail::Identity>
  MULTIPEER_FN Status recv(const Group& group, void* dst, size_t bytes,
                           const F& functor = {}) const {
    MULTIPEER_USE_ALONE(use, group, data_.watch, "recv", receiving_side(data_), dst, bytes);
    return detail::recv_any(group, data_, static_cast<char*>(dst), bytes, functor);
  }

  // Returns ok if the peer has begun to send the next message, and else Code::pending. It receives
  // nothing. Only the group that receives on the channel may ask.
  template <class Group>
  MULTIPEER_FN Status test_recv(const Group& group) const {
    if (data_.status != Code::ok) {
      return detail::refuse(data_.watch, data_.status, "test_recv from {peer} on channel {}",
                            data_.index);
    }
    return detail::answer_test(group, data_.watch,
                               group.is_leader() && detail::message_has_begun(data_),
                               {detail::Wait::packet, data_.index, 1, 0});
  }

 private:
  friend struct detail::Access;

  MULTIPEER_FN explicit Channel(const detail::ChannelData& channel) : data_(channel) {}

  MULTIPEER_FN static detail::Move outward(const Window& dst, size_t dst_offset, const Window& src,
                                           size_t src_offset, size_t bytes) {
    return {detail::Move::kPut,
            detail::Access::data(src),
            detail::Access::data(dst),
            src_offset,
            dst_offset,
            bytes};
  }

  MULTIPEER_FN static detail::Move inward(const Window& dst, size_t dst_offset, const Window& src,
                                          size_t src_offset, size_t bytes) {
    return {detail::Move::kGet,
            detail::Access::data(dst),
            detail::Access::data(src),
            dst_offset,
            src_offset,
            bytes};
  }

  // Whether a move is valid and its peer is mapped. This usual case is one test, which the compiler
  // can hoist out of a caller's loop.
  MULTIPEER_FN bool is_direct(const detail::Move& m) const {
    return data_.mapped() & m.is_within(data_.watch.rank) &
           ((data_.entry.type != Type::self) | !m.overlaps_in_part());
  }

  template <class Group>
  MULTIPEER_FN Status move(const Group& group, const detail::Move& m, bool blocks) const {
    if (MULTIPEER_LIKELY(is_direct(m))) {
      return detail::move_mapped(group, data_, m) ? Code::ok : end_failed(m);
    }
    Code why = check(m, data_.status);
    if (why == Code::ok) {
      if (is_plain(m.far)) return detail::move_queued(group, data_, m, blocks, {});
      why = detail::move_on_visit(group, data_, m, blocks);
      if (!detail::is_refusal(why)) return why;
    }
    return detail::refuse(
        data_.watch, why,
        m.way == detail::Move::kPut
            ? "put of {} bytes from offset {} of a window of {} bytes to offset {} "
              "of one of {} bytes at {peer}, on channel {}"
            : "get of {} bytes to offset {} of a window of {} bytes from offset {} "
              "of one of {} bytes at {peer}, on channel {}",
        m.bytes, m.near_offset, m.near.bytes, m.far_offset, detail::bytes_to_report(data_, m.far),
        data_.index);
  }

  MULTIPEER_FN static bool is_plain(const detail::WindowData& w) {
    return detail::form_of(w) == detail::Form::plain;
  }

  MULTIPEER_FN Code end_failed(const detail::Move& m) const {
    const Code code = detail::end_failed_move(data_.watch, m.far.parts);
    MULTIPEER_ASSUME(code != Code::ok);
    return code;
  }

  // Returns ok, or why a move must be refused. `so_far` is the outcome of the earlier checks. If
  // the far window is not plain, its visit checks that end.
  MULTIPEER_FN Code check(const detail::Move& m, Code so_far) const {
    if (so_far != Code::ok) return so_far;
    if (!detail::holds(m.near, data_.watch.rank, m.near_offset, m.bytes)) return Code::bad_window;
    if (!is_plain(m.far)) return Code::ok;
    if (!m.is_within(data_.watch.rank) ||
        (data_.entry.queued && m.far.parts[data_.watch.peer].region.remote == 0))
      return Code::bad_window;
    return detail::overlaps_itself(data_, m) ? Code::bad_argument : Code::ok;
  }

  detail::ChannelData data_;
};

// Sends one message while it receives another. A ring of these never deadlocks, whatever the
// lengths. The functor sees the message received. Two messages of more than 16 KiB move at the same
// time, so the call is refused if their buffers overlap.
template <class Group, class F = detail::Identity>
MULTIPEER_FN Status send_recv(const Group& group, const Channel& to, const void* src,
                              size_t send_bytes, const Channel& from, void* dst, size_t recv_bytes,
                              const F& functor = {}) {
  const detail::ChannelData &out = detail::Access::data(to), &in = detail::Access::data(from);
  if (const Code why = detail::check_message<detail::Identity>(out, src, send_bytes);
      why != Code::ok) {
    return detail::refuse(out.watch, why,
                          "send_recv, sending {} bytes at {x} to {peer} on channel {}", send_bytes,
                          detail::address(src), out.index);
  }
  if (const Code why = detail::check_message<F>(in, dst, recv_bytes); why != Code::ok) {
    return detail::refuse(in.watch, why,
                          "send_recv, receiving {} bytes at {x} from {peer} on channel {}",
                          recv_bytes, detail::address(dst), in.index);
  }
  // Unless both messages are large, it is safe to send first. A small send does not wait for its
  // receiver. A large send does, but that receiver is not stuck in its own send: its own is small,
  // or it sends and receives together below.
  if (!detail::is_staged(send_bytes) || !detail::is_staged(recv_bytes)) {
    const Status sent = to.send(group, src, send_bytes);
    return sent ? from.recv(group, dst, recv_bytes, functor) : sent;
  }
  const uint64_t gap = detail::address(dst) - detail::address(src);
  if (gap < send_bytes || -gap < recv_bytes) {
    return detail::refuse(out.watch, Code::bad_argument,
                          "send_recv of {} bytes at {x} to {peer}, and of {} bytes into {x}; "
                          "give it two buffers that do not overlap",
                          send_bytes, detail::address(src), recv_bytes, detail::address(dst));
  }
  MULTIPEER_USE_ALONE(sending, group, out.watch, "send_recv", sending_side(out), src, send_bytes);
  MULTIPEER_USE_ALONE(receiving, group, in.watch, "send_recv", receiving_side(in), dst, recv_bytes);
  const char* leaving = static_cast<const char*>(src);
  char* coming = static_cast<char*>(dst);
  return out.entry.queued | in.entry.queued
             ? detail::send_and_recv<true>(group, out, leaving, send_bytes, in, coming, recv_bytes,
                                           functor)
             : detail::send_and_recv<false>(group, out, leaving, send_bytes, in, coming, recv_bytes,
                                            functor);
}

// The same, with one length for both.
template <class Group, class F = detail::Identity>
MULTIPEER_FN Status send_recv(const Group& group, const Channel& to, const void* src,
                              const Channel& from, void* dst, size_t bytes, const F& functor = {}) {
  return send_recv(group, to, src, bytes, from, dst, bytes, functor);
}

// Receives a message and sends it on as it arrives, after the functor. Unless `keep` is null, it
// gets a copy of what is sent.
template <class Group, class F = detail::Identity>
MULTIPEER_FN Status forward(const Group& group, const Channel& from, const Channel& to, void* keep,
                            size_t bytes, const F& functor = {}) {
  const detail::ChannelData &in = detail::Access::data(from), &out = detail::Access::data(to);
  if (in.status != Code::ok || (detail::address(keep) | bytes) % sizeof(typename F::Element) != 0) {
    return detail::refuse(in.watch, in.status == Code::ok ? Code::bad_argument : in.status,
                          "forward of {} bytes from {peer} on channel {}, with a copy at {x}",
                          bytes, in.index, detail::address(keep));
  }
  if (out.status != Code::ok) {
    return detail::refuse(out.watch, out.status, "forward of {} bytes to {peer} on channel {}",
                          bytes, out.index);
  }
  MULTIPEER_USE_ALONE(receiving, group, in.watch, "forward", receiving_side(in), keep, bytes);
  MULTIPEER_USE_ALONE(sending, group, out.watch, "forward", sending_side(out));
  char* copy = static_cast<char*>(keep);
  return in.entry.queued | out.entry.queued
             ? detail::forward<true>(group, in, out, copy, bytes, functor)
             : detail::forward<false>(group, in, out, copy, bytes, functor);
}

}  // namespace multipeer
