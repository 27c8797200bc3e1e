// Signals: 64-bit words that one rank raises and another waits on. Each ordered pair of ranks has
// its own, all zero at first.
#pragma once

#include <multipeer/detail/link.cuh>

namespace multipeer {

// A change to one of the peer's signals from this rank.
struct Signal {
  uint32_t slot;
  bool adds;
  uint64_t value;

  MULTIPEER_FN static Signal set(uint32_t slot, uint64_t value) { return {slot, false, value}; }

  // Atomic among all groups of this rank, on any link. It wraps at 2^64.
  MULTIPEER_FN static Signal add(uint32_t slot, uint64_t value = 1) { return {slot, true, value}; }
};

// How a signal (on the left) must compare with a value, both unsigned.
enum class Compare { ge, le, gt, lt, eq, ne };

namespace detail {

struct Satisfies {
  Compare compare;

  template <class T>
  MULTIPEER_FN bool operator()(T signal, T value) const {
    switch (compare) {
      case Compare::eq:
        return signal == value;
      case Compare::ne:
        return signal != value;
      case Compare::lt:
        return signal < value;
      case Compare::le:
        return signal <= value;
      case Compare::gt:
        return signal > value;
      default:
        return signal >= value;
    }
  }
};

MULTIPEER_FN Code check_signal(const Link& link, uint32_t slot) {
  if (link.status != Code::ok) return link.status;
  return slot < link.shape.signals ? Code::ok : Code::bad_signal;
}

// Raises a signal over a link that carries stores but no atomics. The rank keeps a local copy of
// the signal, which its groups change and store under a lock. The lock orders those stores, and
// makes each of them release what the earlier holders released.
MULTIPEER_COLD bool raise_with_lock(Watch watch, uint32_t* lock, uint64_t* local_copy,
                                    uint64_t* word, Signal signal) {
  for (Spin spin; !claim(lock, 1);) {
    if (!spin.again(watch, {Wait::signal_lock, signal.slot, 0, 1})) return false;
  }
  *local_copy = signal.value + (signal.adds ? *local_copy : 0);
  store_release(word, *local_copy);
  unlock(lock, 0);
  return true;
}

MULTIPEER_FN WordUpdate signal_update(const Link& link, Signal signal) {
  const QueuePath path = link.queue_path();
  return {&path.remote->inbox, path.offset_of(link.shape.signal(link.entry.outbox, signal.slot)),
          signal.value, signal.adds};
}

// Adds to a mapped word or sets it, with release order.
MULTIPEER_FN void raise_word(uint64_t* word, bool adds, uint64_t value) {
  if (adds) return add_release(word, value);
  store_release(word, value);
}

MULTIPEER_FN void raise_atomically(const Link& link, Signal signal) {
  raise_word(link.shape.signal(link.entry.outbox, signal.slot), signal.adds, signal.value);
}

// Raises a signal on a mapped link. The group must have passed a barrier, which orders all its
// threads' accesses before the leader's release.
template <class Group>
MULTIPEER_FN Status raise(const Group& group, const Link& link, Signal signal) {
  if (MULTIPEER_LIKELY(link.entry.native_atomics)) {
    if (group.is_leader()) raise_atomically(link, signal);
    return Code::ok;
  }
  char* state = link.entry.state;
  return link.watch.group_status(
      group, !group.is_leader() ||
                 raise_with_lock(link.watch, link.shape.signal_lock(state),
                                 &link.shape.signal_state(state, signal.slot)->raised,
                                 link.shape.signal(link.entry.outbox, signal.slot), signal));
}

MULTIPEER_FN bool consume_signal(const Link& link, uint32_t slot, uint64_t count) {
  uint64_t& consumed = in_global(link.shape.signal_state(link.entry.state, slot))->consumed;
  uint64_t seen;
  return await_counter(link.watch, Wait::signal, slot, link.shape.signal(link.entry.inbox, slot),
                       consumed += count, seen, link.inbox_on_host());
}

}  // namespace detail
}  // namespace multipeer
