// The quick kernels for small calls in one domain of 2 to 8 members: one step of packets, as in
// multipeer/collective/packets.cuh. They take only whole, aligned words. A member whose buffers are
// otherwise runs the general kernel, which exchanges the same packets and gets the same bits.
#pragma once

#include "quick.cuh"

namespace multipeer::collective::stream {

// One thread's words. The other mates are numbered from 0 in the order of their ranks.
template <class T, int kOthers>
class WordExchange {
 public:
  MULTIPEER_FN WordExchange(const Call& call, const Job& job)
      : call_(call),
        slots_(call.slots()),
        stamp_(slots_.tag, call.signature().packed()),
        others_(call.size - 1),
        dst_(job.dst.here()),
        src_(job.src.here()),
        bytes_(job.bytes),
        stride_(job.stride),
        spreads_(spreads<T>(job)),
        sum_(job.how.op, call.size) {}

  // A thread sends all its words before it overwrites any, so the call may be in place.
  MULTIPEER_FN bool run() const {
    const uint32_t first = 8 * call_.group.rank(), step = 8 * call_.group.size(), end = bytes_;
    if (first >= end) return true;
    const size_t own_slot = slots_.from(call_.rank);
    const Pointers<kOthers> there(others_,
                                  [&](int i) { return call_.w.at_mate(mate(i), own_slot); });
    MULTIPEER_NO_UNROLL
    for (uint32_t at = first; at < end; at += step) send(there, at);
    MULTIPEER_NO_UNROLL
    for (uint32_t at = first; at < end; at += step) {
      if (!MULTIPEER_LIKELY(receive(at))) return false;
    }
    return true;
  }

 private:
  MULTIPEER_FN int mate(int other) const { return other + (other >= call_.rank); }
  MULTIPEER_FN bool has(int other) const { return other <= kOthers / 2 || other < others_; }

  MULTIPEER_FN uint64_t word_for(int member, uint32_t at) const {
    return base::load<uint64_t>(base::in_global(src_ + (spreads_ ? member * stride_ : 0) + at));
  }

  MULTIPEER_FN void keep(int piece, uint32_t at, uint64_t word) const {
    base::store(base::in_global(dst_ + piece * stride_ + at), word);
  }

  MULTIPEER_FN void send(const Pointers<kOthers>& there, uint32_t at) const {
    uint64_t words[kOthers] = {word_for(mate(0), at)};
    MULTIPEER_UNROLL
    for (int i = 1; i < kOthers; ++i)
      words[i] = spreads_ && has(i) ? word_for(mate(i), at) : words[0];
    MULTIPEER_UNROLL
    for (int i = 0; i < kOthers; ++i) {
      if (has(i))
        base::store_halves(reinterpret_cast<Vector*>(there.at[i] + 2 * at), stamp_.on(words[i]));
    }
  }

  MULTIPEER_FN const Packet* packet(int other, uint32_t at) const {
    return slots_.packets(slots_.from(mate(other)) + 2 * at);
  }

  MULTIPEER_FN bool await(Vector (&got)[kOthers], uint32_t at) const {
    constexpr uint32_t kQuickPolls = 64;
    MULTIPEER_UNROLL
    for (int i = 0; i < kOthers; ++i) got[i] = stamp_.on(0);
    for (uint32_t polls = 0;; ++polls) {
      int late = -1;
      MULTIPEER_UNROLL
      for (int i = 0; i < kOthers; ++i)
        base::load_halves_if(has(i), reinterpret_cast<const Vector*>(packet(i, at)), got[i]);
      MULTIPEER_UNROLL
      for (int i = 0; i < kOthers; ++i) late = stamp_.difference(got[i]) != 0 ? i : late;
      if (MULTIPEER_LIKELY(late < 0)) return true;
      if (!MULTIPEER_LIKELY(polls < kQuickPolls) &&
          !detail::await_data(slots_, call_.signature(), mate(late), packet(late, at)))
        return false;
    }
  }

  MULTIPEER_FN bool receive(uint32_t at) const {
    const int rank = call_.rank;
    const uint64_t own = word_for(rank, at);
    Vector got[kOthers];
    if (!await(got, at)) return false;
    if constexpr (kSums<T>) {
      uint64_t terms[kOthers + 1];
      MULTIPEER_UNROLL
      for (int i = 0; i <= kOthers; ++i)
        terms[i] = i == rank ? own
                             : base::data_of(i < rank ? got[smaller(i, kOthers - 1)]
                                                      : got[detail::larger(i - 1, 0)]);
      keep(0, at, sum_.of<T>(terms, call_.size));
    } else {
      keep(rank, at, own);
      MULTIPEER_UNROLL
      for (int i = 0; i < kOthers; ++i) {
        if (has(i)) keep(mate(i), at, base::data_of(got[i]));
      }
    }
    return true;
  }

  const Call& call_;
  const detail::Slots slots_;
  const detail::Stamp stamp_;
  const int others_;
  char *const dst_, *const src_;
  const uint32_t bytes_;
  const size_t stride_;
  const bool spreads_;
  const Sum sum_;
};

template <class T>
MULTIPEER_FN bool exchange_words(const Call& call, const Job& job) {
  const Signature mine = call.signature();
  // The last threads compare the headers, as they have the fewest words.
  const auto for_headers = [&](const auto& f) {
    MULTIPEER_NO_UNROLL
    for (int mate = call.group.size() - 1 - call.group.rank(); mate < call.size;
         mate += call.group.size()) {
      if (mate != call.rank) f(mate);
    }
  };
  if (!mine.can_pack())
    for_headers([&](int mate) { detail::header_of(mine).send(call.slots(), mate); });
  bool ok = MULTIPEER_LIKELY(call.size == 2)   ? WordExchange<T, 1>(call, job).run()
            : MULTIPEER_LIKELY(call.size <= 4) ? WordExchange<T, 3>(call, job).run()
                                               : WordExchange<T, 7>(call, job).run();
  if (!mine.can_pack()) {
    for_headers([&](int mate) {
      ok = ok && detail::header_of(mine).check(call.slots(), mate) != detail::Entry::failed;
    });
  }
  let_next_kernel_start();
  return call.group.all(ok);
}

template <class T>
MULTIPEER_FN void quick_packets(const Communicator& c, const Lifetimes& lifetimes, const Turn& turn,
                                const Task& task) {
  // These loads then overlap with that of the lane's counters.
  const auto fetch_ahead = [&] {
    const Block block = this_block();
    const size_t at = block.id() * task.share + 32 * block.rank();
    if (32 * block.rank() < task.share && at < task.bytes)
      base::prefetch(task.src.place().here() + at);
    base::prefetch(base::Access::data(c).bases());
  };
  run_quick(c, lifetimes, turn, task, fetch_ahead,
            [](const Call& call, const Job& job) { return exchange_words<T>(call, job); });
}

}  // namespace multipeer::collective::stream
