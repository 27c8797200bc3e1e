// Channels: ordered, independent paths to one peer.
#pragma once

#include <multipeer/detail/direct.cuh>
#include <multipeer/detail/message.cuh>
#include <multipeer/signal.cuh>

namespace multipeer {

// Calls on one channel take effect at the peer in order: once it has seen a signal or received a
// message, it sees the channel's earlier puts and signals too.
//
// One group at a time sends on a channel, and one receives. Any number may put, get and signal on
// it while none sends. All sizes are in bytes; source and destination must not overlap.
class Channel {
 public:
  // Why no call on this channel can work, if so.
  MULTIPEER_FN Status status() const { return data_.status; }

  // The same channel with another deadline for each wait.
  MULTIPEER_FN Channel within(uint64_t timeout_ns) const {
    Channel channel = *this;
    channel.data_.watch.timeout_ns = timeout_ns;
    return channel;
  }

  // Copies from this rank's part of `src` to the peer's part of `dst`. On return the source may be
  // reused. The data is visible to the peer after a later signal, message, flush or barrier.
  template <class Group>
  MULTIPEER_FN Status put(const Group& group, const Window& dst, size_t dst_offset,
                          const Window& src, size_t src_offset, size_t bytes) const {
    return then_sync(group, put_async(group, dst, dst_offset, src, src_offset, bytes));
  }

  // Like put, but the source may be reused only after a flush or barrier.
  template <class Group>
  MULTIPEER_FN Status put_async(const Group& group, const Window& dst, size_t dst_offset,
                                const Window& src, size_t src_offset, size_t bytes) const {
    return copy(group, {dst, dst_offset, peer()}, {src, src_offset, detail::Place::kHere}, bytes);
  }

  // Copies from the peer's part of `src` to this rank's part of `dst`. On return all threads of the
  // group see the data.
  template <class Group>
  MULTIPEER_FN Status get(const Group& group, const Window& dst, size_t dst_offset,
                          const Window& src, size_t src_offset, size_t bytes) const {
    return then_sync(group, get_async(group, dst, dst_offset, src, src_offset, bytes));
  }

  // Like get, but the data is there only after a flush or barrier.
  template <class Group>
  MULTIPEER_FN Status get_async(const Group& group, const Window& dst, size_t dst_offset,
                                const Window& src, size_t src_offset, size_t bytes) const {
    return copy(group, {dst, dst_offset, detail::Place::kHere}, {src, src_offset, peer()}, bytes);
  }

  // A put and then a signal.
  template <class Group>
  MULTIPEER_FN Status put_signal(const Group& group, const Window& dst, size_t dst_offset,
                                 const Window& src, size_t src_offset, size_t bytes,
                                 Signal signal) const {
    Status status = detail::check_signal(data_, signal.slot);
    if (status) status = put(group, dst, dst_offset, src, src_offset, bytes);
    return status ? detail::raise(group, data_, signal) : status;
  }

  // Raises a signal, once for the group, after its earlier calls on this channel and its stores
  // through Peer::pointer.
  template <class Group>
  MULTIPEER_FN Status signal(const Group& group, Signal signal) const {
    Status status = detail::check_signal(data_, signal.slot);
    if (status) status = data_.watch.settle(group, data_.watch.healthy());
    if (!status) return status;
    status = detail::raise(group, data_, signal);
    data_.mark_unfenced(group);
    return status;
  }

  // Sends a message from any memory. On return the source may be reused. It waits for the receiver
  // only if the message is longer than Handle::buffered_bytes, or earlier ones are still unread.
  template <class Group, class F = detail::Identity>
  MULTIPEER_FN Status send(const Group& group, const void* src, size_t bytes,
                           const F& functor = {}) const {
    if (!status()) return status();
    if (!detail::suits<F>(src, bytes)) return Code::bad_argument;
    return detail::send(group, data_, static_cast<const char*>(src), bytes, functor);
  }

  // Receives the next message, which must have this length, into any memory. On return all threads
  // of the group see the data.
  template <class Group, class F = detail::Identity>
  MULTIPEER_FN Status recv(const Group& group, void* dst, size_t bytes,
                           const F& functor = {}) const {
    if (!status()) return status();
    if (!detail::suits<F>(dst, bytes)) return Code::bad_argument;
    return detail::recv(group, data_, static_cast<char*>(dst), bytes, functor);
  }

 private:
  friend struct detail::Access;

  MULTIPEER_FN explicit Channel(const detail::Lane& lane) : data_(lane) {}

  MULTIPEER_FN int32_t peer() const { return data_.watch.peer; }

  template <class Group>
  MULTIPEER_FN Status copy(const Group& group, detail::Place to, detail::Place from,
                           size_t bytes) const {
    if (!status()) return status();
    if (!detail::holds(to.window, data_.watch.rank, to.offset, bytes) ||
        !detail::holds(from.window, data_.watch.rank, from.offset, bytes)) {
      return Code::bad_window;
    }
    if (!detail::copy_between(group, data_.watch, to, from, bytes)) return data_.watch.failure();
    data_.mark_unfenced(group);
    return Code::ok;
  }

  template <class Group>
  MULTIPEER_FN static Status then_sync(const Group& group, Status status) {
    if (status) group.sync();
    return status;
  }

  detail::Lane data_;
};

// Sends one message while it receives another. A ring of these never deadlocks, whatever the
// lengths. The functor sees the message received.
template <class Group, class F = detail::Identity>
MULTIPEER_FN Status send_recv(const Group& group, const Channel& to, const void* src,
                              size_t send_bytes, const Channel& from, void* dst, size_t recv_bytes,
                              const F& functor = {}) {
  if (!to.status()) return to.status();
  if (!from.status()) return from.status();
  if (!detail::suits<detail::Identity>(src, send_bytes) || !detail::suits<F>(dst, recv_bytes)) {
    return Code::bad_argument;
  }
  return detail::send_recv(group, detail::Access::data(to), static_cast<const char*>(src),
                           send_bytes, detail::Access::data(from), static_cast<char*>(dst),
                           recv_bytes, functor);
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
  if (!from.status()) return from.status();
  if (!to.status()) return to.status();
  if ((detail::address(keep) | bytes) % sizeof(typename F::Element) != 0) return Code::bad_argument;
  return detail::forward(group, detail::Access::data(from), detail::Access::data(to),
                         static_cast<char*>(keep), bytes, functor);
}

}  // namespace multipeer
