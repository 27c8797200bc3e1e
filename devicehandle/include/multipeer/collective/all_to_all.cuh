// Large all-to-alls: each piece goes straight to its place, as a second level would save nothing.
#pragma once

#include <multipeer/collective/call.cuh>

namespace multipeer::collective {

// The sizes of an all_to_all_v. Pieces lie end to end in the order of ranks, in input and output.
struct Counts {
  const uint64_t* send;  // elements for each member
  uint64_t* received;    // gets the elements from each; apart from `send`
  size_t element_bytes;
  size_t capacity;  // of the output, in elements

  // Several lanes can share the call: each gives its `part` of `parts`, and moves that of every
  // piece.
  uint32_t part = 0, parts = 1;
};

namespace detail {

template <class Group>
MULTIPEER_OUTLINE bool all_to_all_large(Call<Group> call, Place dst, Place src, size_t bytes,
                                        size_t stride) {
  const Place home = dst + call.rank * stride;
  if (!call.enter()) return false;
  if (dst.here() != src.here()) {
    return call.deliver([&](int peer) { return parcel(home, src + peer * stride, bytes); }) &&
           call.leave();
  }
  // In place, every member moves a round's pieces out of the way before any is overwritten.
  const size_t piece = call.w.stage_bytes / call.size / 128 * 128;
  for (size_t at = 0; at < bytes; at += piece) {
    const auto bytes_for = [&](int peer) {
      return peer == call.rank ? 0 : smaller(piece, bytes - at);
    };
    for (int peer = 0; peer < call.size; ++peer) {
      if (!call.put(call.rank, parcel(call.stage() + peer * piece, src + (peer * stride + at),
                                      bytes_for(peer))))
        return false;
    }
    const auto staged = [&](int peer) {
      return parcel(home + at, call.stage() + peer * piece, bytes_for(peer));
    };
    if (!call.meet() || !call.deliver(staged) || !call.flush()) return false;
  }
  return call.meet();
}

// Gives each member `word_for(member)`, in a row of its own lane.
template <class Group, class F>
MULTIPEER_FN bool trade_words(Call<Group>& call, Row row, const F& word_for) {
  const Place mine = call.word(row, call.rank);
  return call.agree(call.for_members([&](int peer) {
    return call.channel(peer).set_flag(this_thread(), mine.window, mine.offset, word_for(peer));
  })) && call.meet();
}

constexpr uint64_t kTooMany = ~uint64_t{0};

// The sum of the first `n` counts, or kTooMany.
MULTIPEER_FN uint64_t sum_of(const uint64_t* counts, int n) {
  uint64_t sum = 0;
  MULTIPEER_NO_UNROLL
  for (int i = 0; i < n; ++i) sum = counts[i] > kTooMany - sum ? kTooMany : sum + counts[i];
  return sum;
}

// Senders say how much they have. Receivers answer where it goes, or all refuse everything.
template <class Group>
MULTIPEER_FN bool all_to_all_v(Call<Group>& call, Place dst, Place src, const Counts& counts,
                               bool& fits) {
  const uint64_t *theirs = call.template row<uint64_t>(kCounts),
                 *offsets = call.template row<uint64_t>(kOffsets);
  if (!call.enter() || !trade_words(call, kCounts, [&](int peer) { return counts.send[peer]; }))
    return false;
  fits = sum_of(theirs, call.size) <= counts.capacity &&
         sum_of(counts.send, call.size) <= (src.window.size() - src.offset) / counts.element_bytes;
  const auto answer = [&](int peer) {
    if (counts.part == 0) counts.received[peer] = theirs[peer];
    return fits ? sum_of(theirs, peer) : kTooMany;
  };
  if (!trade_words(call, kOffsets, answer)) return false;
  MULTIPEER_NO_UNROLL
  for (int peer = 0; peer < call.size; ++peer) fits &= offsets[peer] != kTooMany;
  if (!fits) return true;

  const auto part_for = [&](int peer) {
    const size_t bytes = counts.send[peer] * counts.element_bytes;
    const size_t each = ((bytes + counts.parts - 1) / counts.parts + 127) / 128 * 128;
    const size_t at = smaller(counts.part * each, bytes);
    return parcel(dst + (offsets[peer] * counts.element_bytes + at),
                  src + (sum_of(counts.send, peer) * counts.element_bytes + at),
                  smaller(each, bytes - at));
  };
  return call.deliver(part_for) && call.leave();
}

}  // namespace detail
}  // namespace multipeer::collective
