// Targets: calls on one rank's part of a window, whose local end is a value or any pointer.
#pragma once

#include <multipeer/detail/target_calls.cuh>
#include <multipeer/element.cuh>

namespace multipeer {

// A change to an aligned 64-bit word of a window.
struct Flag {
  size_t offset;
  bool adds;
  uint64_t value;

  // One store. Like any store, it must not meet an add or another atomic.
  MULTIPEER_FN static Flag set(size_t offset, uint64_t value) { return {offset, false, value}; }

  // Atomic among all ranks, and with their other atomics.
  MULTIPEER_FN static Flag add(size_t offset, uint64_t value = 1) { return {offset, true, value}; }
};

// Any thread or group may make these calls at any time: they need no channel. Offsets count bytes.
//
// Puts and atomics take effect in any order, but for Handle::fence and signals, and are visible
// after a flush or barrier. A message does not publish them.
class Target {
 public:
  // It loads the address of the part and, if the Target puts, that of the peer's inbox.
  MULTIPEER_FN Target(const Handle& handle, int rank, const Window& window)
      : data_{handle, {}, rank} {
    // nvcc's pass for the host keeps initialisers, but does not know what Access::data returns.
    data_.window = detail::Access::data(window);
    const detail::HandleData& h = detail::Access::data(handle);
    const detail::WindowData& w = data_.window;
    if (MULTIPEER_LIKELY((h.version == detail::kVersion) & (rank >= 0) & (rank < h.size) &
                         (w.owner == detail::transport_state(h.state)) & !w.registered()) &&
        !detail::is_freed(w)) {
      const int32_t world = h.members ? detail::in_global(h.members)[rank].world : rank;
      mapped_ = detail::in_global(w.parts)[world].mapped;
      inbox_ = detail::in_global(h.peers)[world].inbox;
    }
  }

  // One thread writes or reads a value of 1, 2, 4 or 8 bytes, at a multiple of its size. A value of
  // 4 or 8 bytes arrives whole.
  template <class T>
  MULTIPEER_FN Status put_value(size_t offset, T value) const {
    const auto bits = detail::bit_cast<detail::Bits<T>>(value);
    if (MULTIPEER_LIKELY(is_direct<T>(offset))) {
      const bool lost = is_lost(detail::Move::kPut);
      detail::store_after_fence(at<detail::Bits<T>>(offset), bits);
      if (MULTIPEER_LIKELY(!lost)) return Code::ok;
    }
    uint64_t word = bits;
    return move_value(detail::Move::kPut, offset, word, sizeof(T));
  }

  template <class T>
  MULTIPEER_FN Status get_value(size_t offset, T& value) const {
    if (MULTIPEER_LIKELY(is_direct<T>(offset))) {
      value = detail::bit_cast<T>(detail::load_before_fence(at<detail::Bits<T>>(offset)));
      return Code::ok;
    }
    uint64_t word = 0;
    const Status status = move_value(detail::Move::kGet, offset, word, sizeof(T));
    value = from_word<T>(word);
    return status;
  }

  // One thread changes a word of 4 or 8 bytes, atomically among all ranks. All work on the word's
  // bits, as on an integer. They order nothing: pass a fence after taking a lock.
  template <class T>
  MULTIPEER_FN Status atomic(AtomicOp op, size_t offset, T value) const {
    if (MULTIPEER_LIKELY(is_direct<T>(offset) & gpus_execute())) {
      detail::update(op, at<detail::Bits<T>>(offset), detail::bit_cast<detail::Bits<T>>(value));
      return Code::ok;
    }
    T unused;
    return apply(detail::AtomicCall::kUpdates, offset, atomic_of(op, value), unused);
  }

  // These two are done on return, and leave the word's earlier value in `old`.
  template <class T>
  MULTIPEER_FN Status fetch_atomic(AtomicOp op, size_t offset, T value, T& old) const {
    return fetch(offset, atomic_of(op, value), old);
  }

  template <class T>
  MULTIPEER_FN Status compare_swap(size_t offset, T expected, T value, T& old) const {
    detail::Atomic a = atomic_of(AtomicOp::swap, value);
    a.kind = detail::Atomic::kCompareSwap;
    a.expected = detail::bit_cast<detail::Bits<T>>(expected);
    return fetch(offset, a, old);
  }

  // These are like a channel's calls of the same names. Their local end is any memory that all of
  // the group's threads can reach. Toward a network peer it is copied once more, unless it lies in
  // the same window.
  template <class Group>
  MULTIPEER_FN Status put(const Group& group, size_t offset, const void* src, size_t bytes) const {
    return move(group, {detail::Move::kPut, true, writable(src), offset, bytes});
  }

  template <class Group>
  MULTIPEER_FN Status put_async(const Group& group, size_t offset, const void* src,
                                size_t bytes) const {
    return move(group, {detail::Move::kPut, false, writable(src), offset, bytes});
  }

  template <class Group>
  MULTIPEER_FN Status get(const Group& group, void* dst, size_t offset, size_t bytes) const {
    return move(group, {detail::Move::kGet, true, writable(dst), offset, bytes});
  }

  template <class Group>
  MULTIPEER_FN Status get_async(const Group& group, void* dst, size_t offset, size_t bytes) const {
    return move(group, {detail::Move::kGet, false, writable(dst), offset, bytes});
  }

  // Like put and get, for `count` elements of 1, 2, 4, 8 or 16 bytes. Strides count elements, and
  // may be negative.
  template <class Group, class T>
  MULTIPEER_FN Status put_strided(const Group& group, size_t offset, int64_t stride, const T* src,
                                  int64_t src_stride, size_t count) const {
    return move<T>(
        group, {detail::Move::kPut, sizeof(T), writable(src), src_stride, offset, stride, count});
  }

  template <class Group, class T>
  MULTIPEER_FN Status get_strided(const Group& group, T* dst, int64_t dst_stride, size_t offset,
                                  int64_t stride, size_t count) const {
    return move<T>(
        group, {detail::Move::kGet, sizeof(T), writable(dst), dst_stride, offset, stride, count});
  }

  // Changes a flag, once for the whole group. It follows all that the group has sent to this rank
  // through any Target, and the group's own stores.
  template <class Group>
  MULTIPEER_FN Status signal(const Group& group, Flag flag) const {
    if (MULTIPEER_LIKELY(group.all(is_direct(flag)))) return raise(group, flag);
    return put_and_signal(group, {detail::Move::kPut, false, nullptr, 0, 0}, flag);
  }

  // A put and then a signal. On return the source may be reused.
  template <class Group>
  MULTIPEER_FN Status put_signal(const Group& group, size_t offset, const void* src, size_t bytes,
                                 Flag flag) const {
    const detail::Copy c{detail::Move::kPut, false, writable(src), offset, bytes};
    if (MULTIPEER_LIKELY(group.all(is_direct(c) & is_direct(flag)) && copy(group, c)))
      return raise(group, flag);
    return put_and_signal(group, c, flag);
  }

 private:
  MULTIPEER_FN const detail::HandleData& handle() const {
    return detail::Access::data(data_.handle);
  }
  MULTIPEER_FN static char* writable(const void* p) {
    return static_cast<char*>(const_cast<void*>(p));
  }
  template <class T = char>
  MULTIPEER_FN T* at(size_t offset) const {
    return reinterpret_cast<T*>(detail::address(mapped_) + data_.window.offset + offset);
  }
  template <class T>
  MULTIPEER_FN static T from_word(uint64_t word) {
    return detail::bit_cast<T>(static_cast<detail::Bits<T>>(word));
  }

  // Whether the part is mapped and the rank healthy. The failure word's load does not wait for the
  // address, so the two travel together. A handle of all zeros has no such word.
  MULTIPEER_FN bool is_direct() const {
    const detail::Watch watch{handle().state, 0, 0};
    return (watch.rank && watch.healthy()) & (mapped_ != nullptr);
  }
  template <class T>
  MULTIPEER_FN bool is_direct(size_t offset) const {
    return is_direct() & detail::fits(data_.window.bytes, offset, sizeof(T)) &
           (offset % sizeof(T) == 0);
  }
  MULTIPEER_FN bool is_direct(const detail::Copy& c) const {
    return is_direct() & detail::fits(data_.window.bytes, c.offset, c.bytes) &
           c.suits(at(c.offset));
  }
  MULTIPEER_FN bool is_direct(Flag flag) const {
    return is_direct<uint64_t>(flag.offset) & (!flag.adds | gpus_execute());
  }
  MULTIPEER_FN bool gpus_execute() const { return !handle().atomic_peers; }

  // Whether a direct put goes to a peer that has closed. It is then made again out of line, where
  // it is noted. The load comes before the put's stores, and its result is used only after them, so
  // it does not delay them. L1 may serve it: a call that starts after the peer's Close has acquired
  // that news, or its kernel has been launched since.
  MULTIPEER_FN bool is_lost(detail::Move::Way way) const {
    return way == detail::Move::kPut && inbox_ &&
           detail::load_cached(reinterpret_cast<const uint32_t*>(inbox_ + detail::kDepartedOffset));
  }

  // Each call out of line gets copies of its arguments. Only those copies must then be in memory,
  // and they are written only on the way there.
  MULTIPEER_FN detail::TargetData copied() const { return data_; }

  MULTIPEER_FN Status move_value(detail::Move::Way way, size_t offset, uint64_t& word,
                                 uint32_t bytes) const {
    return carry_out(Thread(), copied(),
                     detail::Elements{way, bytes, writable(&word), 1, offset, 1, 1});
  }

  template <class T>
  MULTIPEER_FN static detail::Atomic atomic_of(AtomicOp op, T value) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8, "an atomic has 4 or 8 bytes");
    return {static_cast<detail::Atomic::Kind>(op), detail::bit_cast<detail::Bits<T>>(value), 0,
            sizeof(T)};
  }

  template <class T>
  MULTIPEER_FN Status fetch(size_t offset, detail::Atomic a, T& old) const {
    if (!MULTIPEER_LIKELY(is_direct<T>(offset) & gpus_execute()))
      return apply(detail::AtomicCall::kFetches, offset, a, old);
    old = detail::bit_cast<T>(detail::apply_mapped(at<detail::Bits<T>>(offset), a));
    return Code::ok;
  }

  template <class T>
  MULTIPEER_FN Status apply(detail::AtomicCall::Use use, size_t offset, detail::Atomic a,
                            T& old) const {
    detail::AtomicCall call{use, offset, a};
    const Code code = carry_out(copied(), call);
    old = from_word<T>(call.old);
    return code;
  }

  // Copies between the barrier that has found the call direct and one of its own. Returns false
  // for a put that is lost.
  template <class Group>
  MULTIPEER_FN bool copy(const Group& group, const detail::Copy& c) const {
    const bool lost = is_lost(c.way);
    char* far = detail::in_global(at(c.offset));
    const char* src = c.way == detail::Move::kPut ? c.local : far;
    char* dst = c.way == detail::Move::kPut ? far : c.local;
    const size_t grain = detail::address(c.local) | c.offset | c.bytes, mine = 8 * group.rank();
    if ((grain % 8 == 0) & (c.bytes <= 8 * group.size())) {
      if (mine < c.bytes) detail::store(dst + mine, detail::load<uint64_t>(src + mine));
    } else if ((grain % 16 == 0) & (!Group::kHasScratch | (c.bytes <= 128 * group.size()))) {
      detail::copy_vectors<detail::kRoundVectors, false>({group.rank(), group.size()},
                                                         {src, dst, nullptr, c.bytes, 0}, 0,
                                                         c.bytes, detail::Identity{});
    } else {
      detail::copy_general(group, src, dst, c.bytes);
    }
    return group.all(!lost);
  }

  template <class Group>
  MULTIPEER_FN Status move(const Group& group, const detail::Copy& c) const {
    if (MULTIPEER_LIKELY(group.all(is_direct(c)) && copy(group, c))) return Code::ok;
    detail::Copy own = c;
    return carry_out(group, copied(), own);
  }

  template <class T, class Group>
  MULTIPEER_FN Status move(const Group& group, const detail::Elements& e) const {
    static_assert(sizeof(T) <= 16 && (sizeof(T) & (sizeof(T) - 1)) == 0,
                  "an element has 1, 2, 4, 8 or 16 bytes");
    if (MULTIPEER_LIKELY(group.all(is_direct() & e.fit(data_.window.bytes) & e.is_aligned() &
                                   (e.offset % alignof(T) == 0) & (e.local != nullptr)))) {
      const bool lost = is_lost(e.way);
      T *far = detail::in_global(at<T>(e.offset)), *near = reinterpret_cast<T*>(e.local);
      for (int64_t i = group.rank(); i < static_cast<int64_t>(e.count); i += group.size()) {
        if (e.way == detail::Move::kPut) far[i * e.stride] = near[i * e.local_stride];
        if (e.way == detail::Move::kGet) near[i * e.local_stride] = far[i * e.stride];
      }
      if (MULTIPEER_LIKELY(group.all(!lost))) return Code::ok;
    }
    return carry_out(group, copied(), detail::Elements(e));
  }

  // The group has just passed a barrier, so the leader's release covers all its threads.
  template <class Group>
  MULTIPEER_FN Status raise(const Group& group, Flag flag) const {
    if (!group.is_leader()) return Code::ok;
    if (flag.adds) detail::add_release(at<uint64_t>(flag.offset), flag.value);
    if (!flag.adds) detail::store_release(at<uint64_t>(flag.offset), flag.value);
    return Code::ok;
  }

  template <class Group>
  MULTIPEER_FN Status put_and_signal(const Group& group, detail::Copy c, Flag flag) const {
    return detail::put_and_signal(group, copied(), c, flag.offset, flag.adds, flag.value);
  }

  detail::TargetData data_;
  char* mapped_ = nullptr;  // null unless a call may use the part directly
  const char* inbox_ = nullptr;
};

}  // namespace multipeer
