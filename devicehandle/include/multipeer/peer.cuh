// Peers: one rank as seen from another, or from itself.
#pragma once

#include <multipeer/channel.cuh>
#include <multipeer/detail/atomic.cuh>
#include <multipeer/detail/flush.cuh>
#include <multipeer/packet.cuh>

namespace multipeer {

// Making a peer or a channel reads the peer table. Keep them across a loop.
class Peer {
 public:
  // Returns ok, or the reason why every call on this peer would be refused. Asking does not fail
  // the transport, unless the answer is bad_version.
  MULTIPEER_FN Status status() const { return detail::status_of(data_); }

  // Returns the same peer with another timeout for each wait. Its channels inherit that.
  MULTIPEER_FN Peer within(uint64_t timeout_ns) const {
    Peer peer = *this;
    peer.data_.watch.timeout_ns = detail::with_timeout(data_.watch.timeout_ns, timeout_ns);
    return peer;
  }

  // Returns the same peer for a caller that handles refusals, which then do not fail the transport.
  // Its channels inherit that.
  MULTIPEER_FN Peer lenient() const {
    Peer peer = *this;
    peer.data_.watch.timeout_ns |= detail::kLenient;
    return peer;
  }

  MULTIPEER_FN Channel channel(uint32_t index) const {
    detail::ChannelData data{data_, index};
    if (connected() && index >= data_.shape.channels) data.status = Code::bad_channel;
    return detail::Access::make<Channel>(data);
  }

  // The size of the peer's part of a window. It is 0 if the peer has none, or does not exist.
  MULTIPEER_FN size_t size(const Window& window) const {
    const detail::WindowData& w = detail::Access::data(window);
    return exists() && detail::owns(w, data_.watch.rank) ? detail::bytes_at(w, data_.watch.peer)
                                                         : 0;
  }

  // The address of `bytes` in the peer's part of a window, for the kernel's own loads and stores.
  // It is null if that part is not mapped, which fails nothing. A window from a token counts as not
  // mapped, because an address could not be withdrawn. A rank that does not exist, or a range that
  // is not in the part, gives null too, and is a refusal.
  template <class T = char>
  MULTIPEER_FN T* pointer(const Window& window, size_t offset = 0, size_t bytes = sizeof(T)) const {
    const detail::WindowData& w = detail::Access::data(window);
    if (!MULTIPEER_LIKELY(exists() & detail::holds_plainly(w, data_.watch.rank, offset, bytes))) {
      if (const size_t there = size(window); there == 0 || !detail::fits(there, offset, bytes)) {
        (void)refuse(exists() ? Code::bad_window : data_.status,
                     "pointer to {} bytes at offset {} of a window of {} bytes at {peer}", bytes,
                     offset, detail::bytes_to_report(data_, w));
        return nullptr;
      }
      if (detail::form_of(w) == detail::Form::opened) return nullptr;
    }
    if (!connected() || data_.entry.queued) return nullptr;
    char* part = w.parts[data_.watch.peer].mapped;
    return part ? reinterpret_cast<T*>(part + w.offset + offset) : nullptr;
  }

  // Waits until the comparison of the peer's signal with `value` is true. Then all threads of the
  // group see what the peer did before raising the signal.
  template <class Group>
  MULTIPEER_FN Status wait(const Group& group, uint32_t slot, Compare compare,
                           uint64_t value) const {
    if (const Code why = detail::check_signal(data_, slot); why != Code::ok)
      return refuse(why, "wait for signal {} from {peer}", slot);
    return await(group, detail::Wait::signal, slot, data_.shape.signal(data_.entry.inbox, slot),
                 compare, value);
  }

  // The same for a word in this rank's part of a window, which the peer sets with
  // Channel::set_flag.
  template <class Group>
  MULTIPEER_FN Status wait_flag(const Group& group, const Window& window, size_t offset,
                                Compare compare, uint64_t value) const {
    if (const Code why = check_word(window, offset); why != Code::ok) {
      return refuse(why, "wait_flag for {peer} at offset {} of a window of {} bytes", offset,
                    window.size());
    }
    return await(group, detail::Wait::flag, static_cast<uint32_t>(offset),
                 window.data<uint64_t>() + offset / 8, compare, value);
  }

  // Reads such a word with acquire order, for the calling thread alone.
  MULTIPEER_FN Status read_flag(const Window& window, size_t offset, uint64_t& value) const {
    if (const Code why = check_word(window, offset); why != Code::ok) {
      return refuse(why, "read_flag of {peer} at offset {} of a window of {} bytes", offset,
                    window.size());
    }
    return read_word(window.data<uint64_t>() + offset / 8, value);
  }

  // Waits, for the calling thread alone, until the peer has stored a packet with this tag.
  MULTIPEER_FN Status wait_packet(const Packet* at, uint32_t tag, Packet& packet,
                                  uint32_t mask = ~0u) const {
    if (!connected()) return refuse(data_.status, "wait_packet from {peer} with tag {}", tag);
    for (detail::Spin spin; !(packet = Packet::load(at)).has(tag, mask);) {
      if (!spin.again(data_.watch, {detail::Wait::flag, 0, tag, 0})) return data_.watch.failure();
    }
    return Code::ok;
  }

  // Like wait, but returns Code::pending instead of waiting.
  template <class Group>
  MULTIPEER_FN Status test(const Group& group, uint32_t slot, Compare compare,
                           uint64_t value) const {
    if (const Code why = detail::check_signal(data_, slot); why != Code::ok)
      return refuse(why, "test of signal {} from {peer}", slot);
    const uint64_t seen =
        group.is_leader() ? detail::load_acquire(data_.shape.signal(data_.entry.inbox, slot)) : 0;
    return detail::answer_test(group, data_.watch, detail::Satisfies{compare}(seen, value),
                               {detail::Wait::signal, slot, value, seen});
  }

  // Waits until the peer has added `count` more to a signal than earlier calls have consumed. The
  // tally is in device memory, so a kernel can be launched again, or a graph replayed, with no
  // reset. One group at a time consumes a signal.
  template <class Group>
  MULTIPEER_FN Status consume(const Group& group, uint32_t slot, uint64_t count = 1) const {
    if (const Code why = detail::check_signal(data_, slot); why != Code::ok)
      return refuse(why, "consume of signal {} from {peer}", slot);
    MULTIPEER_USE_ALONE(use, group, data_.watch, "consume", consumed_signal(data_, slot));
    return data_.watch.group_status(
        group, !group.is_leader() ||
                   (data_.watch.healthy() && detail::consume_signal(data_, slot, count)));
  }

  // Returns ok if consume would not wait, and else Code::pending. It consumes nothing.
  template <class Group>
  MULTIPEER_FN Status test_consume(const Group& group, uint32_t slot, uint64_t count = 1) const {
    if (const Code why = detail::check_signal(data_, slot); why != Code::ok)
      return refuse(why, "test_consume of signal {} from {peer}", slot);
    return detail::answer_test(group, data_.watch,
                               group.is_leader() && detail::can_consume(data_, slot, count),
                               {detail::Wait::signal, slot, count, 0});
  }

  // Reads the peer's signal with acquire order, for the calling thread alone.
  MULTIPEER_FN Status read(uint32_t slot, uint64_t& value) const {
    if (const Code why = detail::check_signal(data_, slot); why != Code::ok)
      return refuse(why, "read of signal {} from {peer}", slot);
    return read_word(data_.shape.signal(data_.entry.inbox, slot), value);
  }

  // Atomics on an aligned word in the peer's part of a window, for the calling thread alone. They
  // are atomic among all ranks on any transports, done on return, and leave the word's earlier
  // value in `old`. They acquire, but do not release: flush first to publish earlier puts.
  MULTIPEER_FN Status fetch_add(const Window& window, size_t offset, uint64_t value,
                                uint64_t& old) const {
    return apply(window, offset, {detail::Atomic::kAdd, value, 0}, old);
  }
  MULTIPEER_FN Status swap(const Window& window, size_t offset, uint64_t value,
                           uint64_t& old) const {
    return apply(window, offset, {detail::Atomic::kSwap, value, 0}, old);
  }
  MULTIPEER_FN Status compare_swap(const Window& window, size_t offset, uint64_t expected,
                                   uint64_t value, uint64_t& old) const {
    return apply(window, offset, {detail::Atomic::kCompareSwap, value, expected}, old);
  }

  // Returns when the group's earlier puts to the peer are visible there, and its gets are done.
  template <class Group>
  MULTIPEER_FN Status flush(const Group& group) const {
    return connected() ? detail::flush_peer(group, data_) : refuse(data_.status, "flush of {peer}");
  }

 private:
  friend struct detail::Access;

  MULTIPEER_FN explicit Peer(const detail::Link& link) : data_(link) {}

  MULTIPEER_FN bool connected() const { return data_.status == Code::ok; }
  MULTIPEER_FN bool exists() const { return connected() || data_.status == Code::unconnected; }

  template <class... Values>
  MULTIPEER_FN Status refuse(Code why, const char* text, Values... values) const {
    return detail::refuse(data_.watch, why, text, values...);
  }

  MULTIPEER_FN Code check_word(const Window& window, size_t offset) const {
    if (!connected()) return data_.status;
    return detail::holds_word(detail::Access::data(window), data_.watch.rank, offset)
               ? Code::ok
               : Code::bad_window;
  }

  MULTIPEER_FN Status read_word(const uint64_t* word, uint64_t& value) const {
    const uint64_t seen = detail::load_acquire(word);
    if (!data_.watch.healthy()) return data_.watch.failure();
    value = seen;
    return Code::ok;
  }

  template <class Group>
  MULTIPEER_FN Status await(const Group& group, detail::Wait wait, uint32_t index,
                            const uint64_t* word, Compare compare, uint64_t value) const {
    const detail::Watch& watch = data_.watch;
    const bool backs_off =
        wait == detail::Wait::signal && data_.inbox_on_host();  // no inbox holds a flag
    uint64_t seen;
    const detail::Satisfies met{compare};
    return watch.group_status(
        group, !group.is_leader() ||
                   (watch.healthy() &&
                    detail::await_word(watch, wait, index, word, met, value, seen, backs_off)));
  }

  MULTIPEER_FN Status apply(const Window& window, size_t offset, detail::Atomic atomic,
                            uint64_t& old) const {
    const Code code =
        detail::apply_atomic(data_, detail::Access::data(window), offset, atomic, old);
    if (MULTIPEER_LIKELY(code == Code::ok) || !detail::is_refusal(code)) return code;
    return detail::refuse_atomic(
        data_, code,
        atomic.kind == detail::Atomic::kAdd
            ? "fetch_add at offset {} of a window of {} bytes at {peer}"
        : atomic.kind == detail::Atomic::kSwap
            ? "swap at offset {} of a window of {} bytes at {peer}"
            : "compare_swap at offset {} of a window of {} bytes at {peer}",
        detail::Access::data(window), offset);
  }

  detail::Link data_;
};

}  // namespace multipeer
