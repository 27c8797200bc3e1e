// Peers: one rank as seen from another, or from itself.
#pragma once

#include <multipeer/channel.cuh>
#include <multipeer/detail/flush.cuh>

namespace multipeer {

// Making a peer or a channel reads the peer table. Keep them across a loop.
class Peer {
 public:
  // Why no call on this peer can work, if so.
  MULTIPEER_FN Status status() const { return data_.status; }

  // The same peer with another deadline for each wait, its channels' too.
  MULTIPEER_FN Peer within(uint64_t timeout_ns) const {
    Peer peer = *this;
    peer.data_.watch.timeout_ns = timeout_ns;
    return peer;
  }

  MULTIPEER_FN Channel channel(uint32_t index) const {
    detail::Lane lane{data_, index};
    if (status() && index >= data_.shape.channels) lane.status = Code::bad_channel;
    return detail::Access::make<Channel>(lane);
  }

  // The address of `bytes` in the peer's part of a window, for the kernel's own loads and stores.
  // Null if the peer is not mapped or the range is not in the window.
  template <class T = char>
  MULTIPEER_FN T* pointer(const Window& window, size_t offset = 0, size_t bytes = sizeof(T)) const {
    const detail::WindowData& w = detail::Access::data(window);
    if (!status() || data_.entry.queued || !detail::holds(w, data_.watch.rank, offset, bytes))
      return nullptr;
    return reinterpret_cast<T*>(w.parts[data_.watch.peer].mapped + offset);
  }

  // Waits until the peer's signal compares so with `value`. Then all threads of the group see what
  // the peer did before raising it.
  template <class Group>
  MULTIPEER_FN Status wait(const Group& group, uint32_t slot, Compare compare,
                           uint64_t value) const {
    if (const Status valid = detail::check_signal(data_, slot); !valid) return valid;
    return data_.watch.settle(
        group, !group.is_leader() ||
                   (data_.watch.healthy() && detail::await_signal(data_, slot, compare, value)));
  }

  // Like wait, but returns Code::pending instead of waiting.
  template <class Group>
  MULTIPEER_FN Status test(const Group& group, uint32_t slot, Compare compare,
                           uint64_t value) const {
    uint64_t seen = 0;
    if (const Status valid = detail::check_signal(data_, slot); !valid) return valid;
    const bool met =
        !group.is_leader() || (read(slot, seen) && detail::satisfies(seen, compare, value));
    if (group.all(met)) return Code::ok;
    const Status alive =
        data_.watch.settle(group, !group.is_leader() || still_wanted(slot, value, seen));
    return alive ? Code::pending : alive;
  }

  // Waits until the peer has added `count` more to a signal than earlier calls have consumed. The
  // tally is in device memory, so a kernel can be launched again, or a graph replayed, with no
  // reset. One group at a time consumes a signal.
  template <class Group>
  MULTIPEER_FN Status consume(const Group& group, uint32_t slot, uint64_t count = 1) const {
    if (const Status valid = detail::check_signal(data_, slot); !valid) return valid;
    return data_.watch.settle(
        group, !group.is_leader() ||
                   (data_.watch.healthy() && detail::consume_signal(data_, slot, count)));
  }

  // Reads the peer's signal with acquire order, for the calling thread alone.
  MULTIPEER_FN Status read(uint32_t slot, uint64_t& value) const {
    if (const Status valid = detail::check_signal(data_, slot); !valid) return valid;
    value = detail::load_acquire(data_.shape.signal(data_.entry.inbox, slot));
    return data_.watch.healthy() ? Code::ok : data_.watch.failure();
  }

  // Returns when the group's earlier puts to the peer are visible there, and its gets are done.
  template <class Group>
  MULTIPEER_FN Status flush(const Group& group) const {
    return status() ? detail::flush_peer(group, data_) : status();
  }

 private:
  friend struct detail::Access;

  MULTIPEER_FN explicit Peer(const detail::Link& link) : data_(link) {}

  // A caller's own loop of tests has no deadline, but it does end on an abort.
  MULTIPEER_FN bool still_wanted(uint32_t slot, uint64_t value, uint64_t seen) const {
    const detail::Watch watch = within(~uint64_t{0}).data_.watch;
    return watch.healthy() &&
           detail::Spin().again(watch, {detail::Wait::signal, slot, value, seen});
  }

  detail::Link data_;
};

}  // namespace multipeer
